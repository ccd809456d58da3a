"""optim_registry in a hand-written Accelerate loop. Nothing is patched."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

import optim_registry
from optim_registry import hosts

__all__ = ["clip_grad_norm", "prepare", "resume"]

_LAST_RESUME = "_optim_registry_last_resume"


def prepare(
    accelerator: Any, name: str, model: torch.nn.Module, /, params: Any = None, **options: Any
) -> tuple[Any, Any]:
    """Build the optimizer `name`, and return it and the model as `accelerator.prepare` does.

    The two are prepared together, which FSDP2 needs. `params` may give parameter groups.
    """
    if (plugin := accelerator.state.deepspeed_plugin) is not None:
        hosts.check_deepspeed(name, plugin.deepspeed_config)
    optimizer = optim_registry.create(
        name, model.parameters() if params is None else params, **options
    )
    prepared_model, prepared_optimizer = accelerator.prepare(model, optimizer)
    # Accelerate has saved and loaded the optimizer, which left copies of a tensor such as `lr`.
    request = hosts.request_of(optimizer) or hosts.Request()
    for number, group in enumerate(optimizer.param_groups):
        group.update(request.tensors_of(number))
    if isinstance(optimizer, optim_registry.Optimizer):
        optimizer.observe(model)
    hosts.guard_wrapper(prepared_optimizer, optimizer)
    hosts.join_backward(prepared_optimizer, accelerator.gradient_accumulation_steps)
    return prepared_model, prepared_optimizer


def clip_grad_norm(
    accelerator: Any, model: torch.nn.Module, optimizer: Any, max_norm: float
) -> Any:
    """`accelerator.clip_grad_norm_` of the model's weights, folded into the step where it can be.

    Call it last before `optimizer.step()`: `.grad` may show no change.
    """
    if not hosts.can_clip_for(accelerator, optimizer, model.parameters()):
        return accelerator.clip_grad_norm_(model.parameters(), max_norm)
    accelerator.unscale_gradients()
    return hosts.unwrap(optimizer).clip_grad_norm(max_norm)


class _Resume(NamedTuple):
    """A call of `resume`. Its optimizer's wrapper keeps it, under the name `_LAST_RESUME`."""

    folder: Path
    scheduler: Any
    overrides: dict[str, Any]


def _latest_checkpoint(accelerator: Any) -> Path:
    """The folder that `accelerator.load_state()` would take."""
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("pass the checkpoint's folder: automatic_checkpoint_naming is off")
    parent = Path(accelerator.project_dir, "checkpoints")
    latest = hosts.last_numbered(parent, "checkpoint_")
    if latest is None:
        raise ValueError(f"{parent} has no checkpoint")
    return latest


def resume(
    accelerator: Any,
    checkpoint: str | os.PathLike[str] | None,
    optimizer: Any,
    scheduler: Any = None,
    **overrides: Any,
) -> None:
    """`accelerator.load_state`, and then `optim_registry.resume`: what this run passes wins.

    With several optimizers, call this for each.
    """
    hosts.parse_for(type(hosts.unwrap(optimizer)), overrides)  # fail before the model is loaded
    given = _latest_checkpoint(accelerator) if checkpoint is None else Path(checkpoint)
    folder = given.expanduser().resolve()
    with hosts.loading_from_file(), contextlib.ExitStack() as stack:
        for wrapper in accelerator._optimizers:
            stack.enter_context(hosts.expecting_if_sharded(hosts.unwrap(wrapper), folder))
        accelerator.load_state(os.fspath(folder))
    optim_registry.resume(optimizer, scheduler, **overrides)
    for wrapper in accelerator._optimizers:
        earlier = vars(wrapper).get(_LAST_RESUME)
        if hosts.unwrap(wrapper) is hosts.unwrap(optimizer):
            vars(wrapper)[_LAST_RESUME] = _Resume(folder, scheduler, overrides)
        elif earlier is not None and earlier.folder == folder:  # this load has undone that call
            optim_registry.resume(wrapper, earlier.scheduler, **earlier.overrides)
