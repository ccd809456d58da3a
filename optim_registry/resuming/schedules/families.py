"""One handler for each family of torch's schedulers, and for the wrappers around them."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, MultiplicativeLR, ReduceLROnPlateau

from ... import living
from .custom import Custom, Unknown
from .schedule import RATE_KEYS, Groups, Move, Schedule, handler_of, move_base_rate


def schedule_for(scheduler: Any) -> Schedule:
    """The handler of a scheduler, which may be None."""
    if scheduler is None:
        return NoScheduler(None)
    if handler := handler_of(type(scheduler)):
        return handler(scheduler)
    return Custom(scheduler) if isinstance(scheduler, LRScheduler) else Unknown(scheduler)


def _in_torch(*names: str) -> tuple[str, ...]:
    return tuple(f"torch.optim.lr_scheduler.{name}" for name in names)


class NoScheduler(Schedule):
    """The rate is its own base rate, whatever an earlier run's scheduler left in the group."""

    def base_rate(self, group: dict[str, Any]) -> float:
        return float(group["lr"])

    def move_own_rates(self, move: Move, group: dict[str, Any]) -> None:
        group.update(dict.fromkeys(RATE_KEYS & group.keys(), move.new))


class _TorchSchedule(Schedule):
    """What all of torch's schedulers have in common."""

    relies_on = ("get_lr", "step")

    def survives_zero(self) -> bool:
        return False  # most compute each rate from the one before

    def note_present_rates(self, groups: Groups) -> None:
        self.scheduler._last_lr = [group["lr"] for group in groups]


class Proportional(_TorchSchedule):
    """The whole curve is proportional to the base rate."""

    handles = _in_torch(
        "ConstantLR",
        "ExponentialLR",
        "LinearLR",
        "MultiStepLR",
        "MultiplicativeLR",
        "PolynomialLR",
        "StepLR",
    )

    def move_own_rates(self, move: Move, group: dict[str, Any]) -> None:
        move_base_rate(self.scheduler, move, group)


class OneCycle(Proportional):
    """Up to a peak and down again. The groups hold its rates, and the peak is the base rate."""

    handles = _in_torch("OneCycleLR")

    def recompute(self, groups: Groups, base_rates: Sequence[float]) -> None:
        scheduler = self.scheduler
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
        # It reads its own optimizer's groups, which may be a wrapper's copies of these.
        trial = copy.copy(scheduler)
        trial.optimizer = SimpleNamespace(param_groups=groups)
        trial._get_lr_called_within_step = True
        for group, rate in zip(groups, trial.get_lr(), strict=True):
            group["lr"] = rate


class Lambda(Proportional):
    """The base rate times a function of the step. Most of the Trainer's schedules are these."""

    handles = _in_torch("LambdaLR")

    def survives_zero(self) -> bool:
        return True

    def recompute(self, groups: Groups, base_rates: Sequence[float]) -> None:
        # The functions are this run's, not the checkpoint's: a changed schedule applies at once.
        scheduler = self.scheduler
        known = zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
        rates = [
            (group, base * factor_at(scheduler.last_epoch)) for group, base, factor_at in known
        ]
        is_lowered = any(x["lr"] < rate and not math.isclose(x["lr"], rate) for x, rate in rates)
        if is_lowered and self._shares_with_a_plateau():  # this one was only the warm-up
            return
        for group, rate in rates:
            group["lr"] = rate

    def _shares_with_a_plateau(self) -> bool:
        optimizer = self.scheduler.optimizer
        plateaus = living.instances(lambda kind: issubclass(kind, ReduceLROnPlateau), optimizer)
        return any(vars(plateau).get("optimizer") is optimizer for plateau in plateaus)


class Cosine(Proportional):
    """From the base rate down to `eta_min`, which does not move with it."""

    handles = _in_torch("CosineAnnealingLR", "CosineAnnealingWarmRestarts")

    def floor(self) -> float:
        return float(self.scheduler.eta_min)


class Cyclic(Proportional):
    """Between the base rate and a peak, which moves with it."""

    handles = _in_torch("CyclicLR")

    def move_own_rates(self, move: Move, group: dict[str, Any]) -> None:
        super().move_own_rates(move, group)
        peaks = self.scheduler.max_lrs
        if move.number < len(peaks):
            peaks[move.number] = move.scale(peaks[move.number])


class Plateau(_TorchSchedule):
    """Lowers the rate when a metric stalls. A new base rate gets the reductions made so far."""

    handles = _in_torch("ReduceLROnPlateau")

    def lowest_rate(self, number: int) -> float:
        floors = self.scheduler.min_lrs  # a group added later gets one at the next reduction
        if number < len(floors):
            return float(floors[number])
        return float(getattr(self.scheduler, "default_min_lr", None) or 0)

    def moved_rate(self, move: Move, group: dict[str, Any]) -> float:
        # A rate that was raised to the floor no longer shows the reductions. So they are kept in
        # the scheduler, whose state dict has all its attributes.
        raised = vars(self.scheduler).setdefault("rates_below_the_floor", {})
        shown, true = raised.pop(move.number, (None, None))
        true = move.scale(true if group["lr"] == shown else group["lr"])
        rate = max(true, min(self.lowest_rate(move.number), move.new))
        if rate != true:
            raised[move.number] = rate, true
        return rate


class _Composite(_TorchSchedule):
    def inner(self) -> list[Schedule]:
        return [schedule_for(scheduler) for scheduler in self.scheduler._schedulers]


class Chained(_Composite):
    """Several schedulers, all of which act on every step."""

    handles = _in_torch("ChainedScheduler")

    def floor(self) -> float:
        return max(handler.floor() for handler in self.inner())

    def check(self, groups: Groups, moves: Sequence[Move]) -> None:
        if self.floor() and len(self.inner()) > 1:
            raise ValueError(
                "cannot change lr under a ChainedScheduler with a cosine that has eta_min: the "
                "rate depends on all earlier ones. SequentialLR has no such limit."
            )


class Sequential(_Composite):
    """Several schedulers, which take over from each other at milestones."""

    handles = _in_torch("SequentialLR")

    def active(self) -> Schedule:
        reached = [x for x in self.scheduler._milestones if x <= self.scheduler.last_epoch]
        return self.inner()[len(reached)].active()

    def check(self, groups: Groups, moves: Sequence[Move]) -> None:
        # Every other scheduler starts from the base rate when it takes over.
        for before, after in itertools.pairwise(self.inner()):
            if before.floor() and isinstance(after.scheduler, MultiplicativeLR):
                raise ValueError("cannot change lr where MultiplicativeLR follows an eta_min")


class Wrapped(Schedule):
    """Accelerate's and Lightning's wrappers, which only decide when the scheduler inside steps."""

    handles = (
        "accelerate.scheduler.AcceleratedScheduler",
        "accelerate.utils.deepspeed.DeepSpeedSchedulerWrapper",
        "lightning.pytorch.utilities.types.LRSchedulerConfig",
        "pytorch_lightning.utilities.types.LRSchedulerConfig",
    )

    def inner(self) -> list[Schedule]:
        return [schedule_for(self.scheduler.scheduler)]

    def active(self) -> Schedule:
        return self.inner()[0].active()

    def set_base_rates(self, groups: Groups, base_rates: Sequence[float]) -> None:
        self.inner()[0].set_base_rates(groups, base_rates)
