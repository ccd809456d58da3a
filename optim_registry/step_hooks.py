"""torch's wrapper around `step`, which runs the step hooks and names the step for a profiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as torchs


def any_for(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook runs before or after this optimizer's step."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torchs._global_optimizer_pre_hooks
        or torchs._global_optimizer_post_hooks
    )


def wrap_when_needed(bare_step: Callable[..., Any]) -> Callable[..., Any]:
    """Leave the wrapper out while it has nothing to do: it is much of a small model's step."""
    wrapped_step = torch.optim.Optimizer.profile_hook_step(bare_step)

    @functools.wraps(bare_step)
    def step(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()  # compiled code would miss a later hook
        if is_compiling or any_for(self) or torch.autograd.profiler._is_profiler_enabled:
            return wrapped_step(self, *args, **kwargs)
        return bare_step(self, *args, **kwargs)

    return step
