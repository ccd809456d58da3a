"""A host's clip, folded into the step wherever nothing could tell the difference."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from .. import step_hooks
from ..optimizer import Optimizer
from ..resuming.wrappers import layers
from ..sweeps.runtime import flat

#: Accelerate's kinds of run in which the optimizer's own gradients, or DTensors, give the norm.
_WHOLE_GRADIENTS = ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU", "FSDP")


def may_defer_scaling(optimizer: Any) -> bool:
    """Whether `optimizer` is ours, and no hook or subclass sees the gradients around its step."""
    if not isinstance(optimizer, Optimizer) or optimizer.in_backward:
        return False
    if step_hooks.any_for(optimizer):
        return False
    # torch wraps `step` anew in each class that is instantiated, so compare what is inside.
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(Optimizer.step)


def can_clip_for(accelerator: Any, wrapper: Any, parameters: Iterable[torch.Tensor]) -> bool:
    """Whether the optimizer in Accelerate's `wrapper` can stand in for a clip of `parameters`."""
    *outer, optimizer = layers(wrapper)
    if accelerator.distributed_type not in _WHOLE_GRADIENTS or not may_defer_scaling(optimizer):
        return False
    if not accelerator.sync_gradients:  # no step follows, and more gradients will be added
        return False
    if not all(hasattr(layer, "gradient_state") for layer in outer):  # another library's wrapper
        return False
    own = [x for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
    clipped = {id(weight) for weight in parameters if weight.grad is not None}
    return clipped == set(map(id, own)) and not flat.marked(own)
