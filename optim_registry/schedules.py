"""Move a learning rate without moving the position in its schedule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from . import record

_PER_GROUP = ("initial_lr", "max_lr", "min_lr")


def _parts(scheduler: Any) -> Iterator[Any]:
    """A scheduler, and those that it wraps or chains."""
    if scheduler is not None:
        yield scheduler
        inner = [getattr(scheduler, "scheduler", None), *getattr(scheduler, "_schedulers", ())]
        for part in inner:
            yield from _parts(part)


def _active(scheduler: Any) -> Any:
    """The scheduler that sets the rate at present."""
    if hasattr(scheduler, "_milestones"):  # SequentialLR
        passed = sum(scheduler.last_epoch >= milestone for milestone in scheduler._milestones)
        return _active(scheduler._schedulers[passed])
    return _active(scheduler.scheduler) if hasattr(scheduler, "scheduler") else scheduler


def base_rate(group: dict[str, Any], scheduler: Any) -> float:
    """A group's rate before its schedule. Under OneCycleLR, that is the peak."""
    for key in ("max_lr", "initial_lr"):
        if key in group:
            return float(group[key])
    known = record.read(group)
    return known.rate if known and scheduler is not None else float(group["lr"])


def set_base_rates(
    groups: Sequence[dict[str, Any]], scheduler: Any, rates: Sequence[float]
) -> None:
    """Scale each group's schedule to a new base rate, from the next step on."""
    active = _active(scheduler)
    floor = getattr(active, "eta_min", 0.0)  # cosine schedules end there, whatever their base
    for i, (group, new) in enumerate(zip(groups, rates, strict=True)):
        if (old := base_rate(group, scheduler)) == new:
            continue

        def scale(value: Any, floor: float = 0.0, old: float = old, new: float = new) -> float:
            if value == old or old == floor:
                return new
            return floor + (float(value) - floor) / (old - floor) * (new - floor)

        group["lr"] = scale(group["lr"], floor)
        group.update({key: scale(group[key]) for key in _PER_GROUP if key in group})
        for part in _parts(scheduler):
            if hasattr(part, "base_lrs"):
                part.base_lrs[i] = group.get("initial_lr", new)
            if hasattr(part, "max_lrs"):
                part.max_lrs[i] = scale(part.max_lrs[i])
    if isinstance(active, LambdaLR):
        # The functions are this run's, not the checkpoint's: a changed schedule applies at once.
        for group, rate, factor in zip(groups, active.base_lrs, active.lr_lambdas, strict=True):
            group["lr"] = rate * factor(active.last_epoch)
    for part in _parts(scheduler):
        if hasattr(part, "_last_lr"):
            part._last_lr = [group["lr"] for group in groups]
