"""The guard against transformers' `AdafactorSchedule`, which many Adafactor scripts still use.

That class only reports the rate of transformers' Adafactor, and sets `lr` to 0 because that
Adafactor ignores it. Ours obeys `lr`, so it would learn nothing.
"""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

from .optimizer import Optimizer

# A torch scheduler replaces `optimizer.step` with a function that has one of these attributes.
_SCHEDULER_MARKS = ("_wrapped_by_lr_sched", "_with_counter")


def _is_schedulers_step(step: object) -> bool:
    return any(hasattr(step, mark) for mark in _SCHEDULER_MARKS)


def _refusal() -> ValueError:
    return ValueError(
        "AdafactorSchedule sets lr to 0, which here stops all learning: leave it out, "
        "or use get_constant_schedule"
    )


class RefusesAdafactorSchedule(Optimizer):
    """Raises in the optimizer's step or in the schedule's, whichever comes first."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Noted at once, because Accelerate's fp16 scaler replaces `step` again and hides the mark.
        if name == "step" and _is_schedulers_step(value):
            self._has_scheduler = True
        super().__setattr__(name, value)

    def before_update(self) -> None:
        # Every other torch scheduler that sets a rate of 0 leaves `initial_lr` in the group.
        group = self.param_groups[0]
        if not group["lr"] and "initial_lr" not in group and self._is_scheduled():
            raise _refusal()

    @property
    def needs_all_gradients(self) -> bool:
        return type(self).before_update is not RefusesAdafactorSchedule.before_update

    def _is_scheduled(self) -> bool:
        if hasattr(self, "_has_scheduler"):
            return True
        wrapper = self._wrapper() if hasattr(self, "_wrapper") else None
        return wrapper is not None and _is_schedulers_step(wrapper.step)

    def _get_lr(self, group: object, state: object) -> NoReturn:
        """The schedule's step calls this, and runs first if a scaler skips the optimizer's."""
        raise _refusal()

    def _guard(self, wrapper: Any) -> None:
        self._wrapper = weakref.ref(wrapper)
        wrapper._get_lr = self._get_lr


def guard_wrapper(wrapper: Any, optimizer: object) -> None:
    """Extend the guard to Accelerate's wrapper: a schedule built on that never sees `optimizer`."""
    if isinstance(optimizer, RefusesAdafactorSchedule) and wrapper is not optimizer:
        optimizer._guard(wrapper)
