"""Refuse a change that a scheduler would undo, or from which it could not come back."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from .. import living
from ..options.groups import weights_of
from .schedules import Move, Schedule
from .wrappers import layers, unwrap


def check_belongs(optimizer: Any, schedule: Schedule) -> None:
    """Raise ValueError if one of torch's schedulers drives another optimizer, of other weights."""
    for part in schedule.parts():
        if not isinstance(part.scheduler, LRScheduler):
            continue
        driven = unwrap(getattr(part.scheduler, "optimizer", None))
        if driven is optimizer or not isinstance(driven, torch.optim.Optimizer):
            continue
        if set(weights_of(driven)).isdisjoint(weights_of(optimizer)):
            raise ValueError(f"this {type(part.scheduler).__name__} drives another optimizer")


def check_rates(wrapper: Any, schedule: Schedule, moves: Sequence[Move]) -> None:
    """Raise ValueError unless these changes of base rates will hold."""
    if schedule.scheduler is None and _is_driven(wrapper):
        raise ValueError("a scheduler drives this optimizer, and would undo a new lr: pass it too")
    if any(move.new == 0 for move in moves) and not schedule.active().survives_zero():
        raise ValueError("lr=0 would lose the schedule's position: skip the steps instead")
    for part in schedule.parts():
        part.check(unwrap(wrapper).param_groups, moves)


def with_cycled_momentum(
    wrapper: Any, group: Mapping[str, Any], wanted: dict[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """`wanted`, with the present momentum if a scheduler sets that on every step."""
    if "max_momentum" not in group or not _is_driven(wrapper):  # OneCycleLR and CyclicLR put it
        return wanted
    if "betas" not in group:
        overridden, kept = "momentum" in overrides, {"momentum": group["momentum"]}
    else:
        # The second beta may change, if the first is repeated as it is now or as it was built.
        unchanged = group["betas"][0], unwrap(wrapper).defaults["betas"][0]
        overridden = "betas" in overrides and overrides["betas"][0] not in unchanged
        kept = {"betas": (float(group["betas"][0]), *wanted["betas"][1:])}
    if overridden:
        raise ValueError("the scheduler cycles the momentum: set its cycle_momentum=False")
    return wanted | kept


@functools.cache
def _is_scheduler(cls: type) -> bool:
    return any("schedul" in ancestor.__name__.lower() for ancestor in cls.__mro__)


def _is_driven(wrapper: Any) -> bool:
    """Whether a scheduler is attached, even one that the caller did not pass."""
    holders = layers(wrapper)
    if "initial_lr" not in holders[-1].param_groups[0]:
        return False
    if any("step" in vars(holder) for holder in holders):  # torch's leave a `step` of their own
        return True
    # Others, such as timm's, leave no sign but `initial_lr`, and a checkpoint brings that too.
    schedulers = living.instances(_is_scheduler, older=holders[-1])
    driven = [getattr(x, "__dict__", {}).get("optimizer") for x in schedulers]
    return not set(map(id, driven)).isdisjoint(map(id, holders))
