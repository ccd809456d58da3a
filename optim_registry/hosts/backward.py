"""`in_backward` under Accelerate's wrapper of an optimizer, which the Trainer uses too."""

from __future__ import annotations

import logging
from typing import Any

from ..backward import refusals
from ..optimizer import Optimizer
from ..resuming.wrappers import unwrap

logger = logging.getLogger("optim_registry")


def steps_in_backward(wrapper: Any) -> bool:
    """Whether the optimizer within is one of ours, with `in_backward` on."""
    optimizer = unwrap(wrapper)
    return isinstance(optimizer, Optimizer) and optimizer.in_backward


def _check(wrapper: Any, max_grad_norm: float | None) -> None:
    if max_grad_norm is not None and max_grad_norm > 0:
        raise refusals.global_clip(max_grad_norm)
    if wrapper.scaler is not None and wrapper.scaler.is_enabled():
        raise refusals.scaler()
    if wrapper.accelerator_state.distributed_type == "DEEPSPEED":
        raise refusals.averaged_later("DeepSpeed")


def join_backward(
    wrapper: Any, accumulation_steps: int, max_grad_norm: float | None = None
) -> None:
    """Refuse what cannot be exact, and update only in the passes after which the host steps."""
    optimizer = unwrap(wrapper)
    if not isinstance(optimizer, Optimizer) or not hasattr(wrapper, "gradient_state"):
        return
    if optimizer.in_backward:
        _check(wrapper, max_grad_norm)
        if accumulation_steps > 1:
            logger.warning(
                "in_backward: accumulation over %d passes keeps the gradients between them, so "
                "it saves little memory. Use a larger batch in place of accumulation.",
                accumulation_steps,
            )
    # Also while the option is off, because `override` may turn it on.
    gradient_state, driver = wrapper.gradient_state, optimizer._driver
    driver.rest()
    driver.host_will_step = lambda: gradient_state.sync_gradients
    driver.follow()  # FSDP2 has replaced the weights
    wrapper.accumulating = optimizer.accumulating


def leave_backward(wrapper: Any) -> None:
    """The host's loop is over. A later backward pass, as for a saliency map, updates nothing."""
    optimizer = unwrap(wrapper)
    if isinstance(optimizer, Optimizer):
        optimizer._driver.rest()
