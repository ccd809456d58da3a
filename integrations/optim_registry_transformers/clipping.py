"""The Trainer's clip, and the norm for its log. transformers 4 has neither method to patch."""

from __future__ import annotations

import functools
import math
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from optim_registry import hosts

#: The methods and the events that run while the clipped gradients exist.
_METHODS = ("_run_epoch", "_clip_grad_norm", "_get_grad_norm")
_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def _overrides(instance: Any, base: type, names: tuple[str, ...]) -> bool:
    methods = ((getattr(instance, name, None), getattr(base, name, None)) for name in names)
    return any(getattr(own, "__func__", own) is not stock for own, stock in methods)


def _can_fold(trainer: Any, model: Any) -> bool:
    if not hosts.can_clip_for(trainer.accelerator, trainer.optimizer, model.parameters()):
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
        if _can_fold(self, model):
            return _clip(self, self.args.max_grad_norm)
        return stock(self, model)

    return clip_grad_norm


def _with_our_norm(stock: Any) -> Any:
    @functools.wraps(stock)
    def get_grad_norm(self: Any, model: Any, grad_norm: Any = None) -> Any:
        if hosts.steps_in_backward(self.optimizer):
            return None  # most gradients are gone, and the Trainer then logs no norm
        if grad_norm is None and _can_fold(self, model):
            return _clip(self, math.inf)
        return stock(self, model, grad_norm)

    return get_grad_norm


def install() -> None:
    """Have our optimizers take the norm, and apply the clip within their step."""
    host: Any = Trainer
    if hasattr(host, "_get_grad_norm"):
        host._clip_grad_norm = _with_our_clip(host._clip_grad_norm)
        host._get_grad_norm = _with_our_norm(host._get_grad_norm)
