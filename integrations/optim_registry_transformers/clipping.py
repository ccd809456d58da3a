"""The Trainer's clip, and the norm for its log.

transformers 5 has a method for each. Version 4 calls its accelerator straight from the loop.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from optim_registry import hosts

_HAS_CLIP_METHODS = hasattr(Trainer, "_get_grad_norm")
#: The methods and the events that run while the clipped gradients exist.
_METHODS = ("_run_epoch", "_clip_grad_norm", "_get_grad_norm")
_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def _overrides(instance: Any, base: type, names: tuple[str, ...]) -> bool:
    methods = ((getattr(instance, name, None), getattr(base, name, None)) for name in names)
    return any(getattr(own, "__func__", own) is not stock for own, stock in methods)


def _can_fold(trainer: Any, weights: Iterable[Any]) -> bool:
    if not hosts.can_clip_for(trainer.accelerator, trainer.optimizer, weights):
        return False
    callbacks = trainer.callback_handler.callbacks
    is_watched = any(_overrides(callback, TrainerCallback, _EVENTS) for callback in callbacks)
    return not is_watched and not _overrides(trainer, Trainer, _METHODS)


def _clip(trainer: Any, max_norm: float) -> Any:
    trainer.accelerator.unscale_gradients()
    return hosts.unwrap(trainer.optimizer).clip_grad_norm(max_norm)


def _with_our_clip(stock: Any) -> Any:
    @functools.wraps(stock)
    def clip_grad_norm(self: Any, model: Any) -> Any:
        if _can_fold(self, model.parameters()):
            return _clip(self, self.args.max_grad_norm)
        return stock(self, model)

    return clip_grad_norm


def _with_our_norm(stock: Any) -> Any:
    @functools.wraps(stock)
    def get_grad_norm(self: Any, model: Any, grad_norm: Any = None) -> Any:
        if hosts.steps_in_backward(self.optimizer):
            return None  # most gradients are gone, and the Trainer then logs no norm
        if grad_norm is None and _can_fold(self, model.parameters()):
            return _clip(self, math.inf)
        return stock(self, model, grad_norm)

    return get_grad_norm


@contextlib.contextmanager
def with_clip_of_version_4(trainer: Any) -> Iterator[None]:
    """Around `train()`: fold the clip that the stock loop asks of this Trainer's accelerator."""
    accelerator = trainer.accelerator
    if _HAS_CLIP_METHODS or "clip_grad_norm_" in vars(accelerator):  # the user has replaced it
        yield
        return
    stock = accelerator.clip_grad_norm_

    def clip_grad_norm(parameters: Any, max_norm: float, *rest: Any, **kwargs: Any) -> Any:
        # Any other caller is the user's code, which may go on to read the gradients.
        caller = sys._getframe(1)
        is_from_loop = caller.f_globals.get("__name__") == Trainer.__module__
        if is_from_loop:
            parameters = list(parameters)
            if _can_fold(trainer, parameters):
                return _clip(trainer, max_norm)
        return stock(parameters, max_norm, *rest, **kwargs)

    accelerator.clip_grad_norm_ = clip_grad_norm
    try:
        yield
    finally:
        del accelerator.clip_grad_norm_


def install() -> None:
    """Have our optimizers take the norm, and apply the clip within their step."""
    host: Any = Trainer
    if _HAS_CLIP_METHODS:
        host._clip_grad_norm = _with_our_clip(host._clip_grad_norm)
        host._get_grad_norm = _with_our_norm(host._get_grad_norm)
