"""The base class of the handlers, and the order in which their methods are called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from ...checkpoints import record

Groups = Sequence[dict[str, Any]]

#: The rates that schedulers keep in a parameter group, besides the present one.
RATE_KEYS = frozenset({"initial_lr", "max_lr", "min_lr"})

_handlers: dict[str, type[Schedule]] = {}


class Move(NamedTuple):
    """A change of the base rate of the group with this number."""

    number: int
    old: float
    new: float

    def scale(self, rate: Any, floor: float = 0.0) -> float:
        """What `rate` becomes, on a curve from the base rate to a `floor` that stays put."""
        if rate == self.old or self.old == floor:
            return self.new
        return floor + (float(rate) - floor) / (self.old - floor) * (self.new - floor)


class Schedule:
    """Handles one scheduler. A subclass names its family, and overrides what is special to it.

    The defaults suit a scheduler that multiplies each group's rate, and keeps no rates itself.
    """

    #: The full names of the scheduler classes. Names, so that their libraries need no import.
    handles: ClassVar[tuple[str, ...]] = ()
    #: The handler also serves a subclass of those, unless that overrides one of these methods.
    relies_on: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        _handlers.update(dict.fromkeys(vars(cls).get("handles", ()), cls))

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    # What a family may override.

    def base_rate(self, group: dict[str, Any]) -> float:
        """A group's rate before this schedule."""
        rate = record.base_rate(group)
        return float(group["lr"] if rate is None else rate)

    def inner(self) -> list[Schedule]:
        """The handlers of the schedulers that this one wraps or combines."""
        return []

    def active(self) -> Schedule:
        """The handler of the scheduler that sets the rate at present."""
        return self

    def survives_zero(self) -> bool:
        """Whether the schedule can take up its course again after a base rate of 0."""
        return True

    def floor(self) -> float:
        """The rate at which the curve ends, whatever its base rate."""
        return 0.0

    def lowest_rate(self, number: int) -> float:
        """The rate at which the scheduler stops lowering that of a group."""
        return 0.0

    def check(self, groups: Groups, moves: Sequence[Move]) -> None:
        """Raise ValueError unless the schedule can become what it would have been after `moves`."""

    def moved_rate(self, move: Move, group: dict[str, Any]) -> float:
        """A group's present rate after a move."""
        lowest = min(self.lowest_rate(move.number), move.new)
        return max(move.scale(group["lr"], self.floor()), lowest)

    def move_own_rates(self, move: Move, group: dict[str, Any]) -> None:
        """Update the rates that the scheduler keeps for a group. The group is already moved."""

    def recompute(self, groups: Groups, base_rates: Sequence[float]) -> None:
        """Set the present rates anew, if they follow from the position alone. Always called."""

    def note_present_rates(self, groups: Groups) -> None:
        """Update what the scheduler reports as its last rates."""

    # What resuming calls.

    def parts(self) -> list[Schedule]:
        """This handler, and all those inside it."""
        return [self, *(part for handler in self.inner() for part in handler.parts())]

    def set_base_rates(self, groups: Groups, base_rates: Sequence[float]) -> None:
        """Scale each group's schedule to a new base rate, from the next step on."""
        active, parts = self.active(), self.parts()
        for number, (group, rate) in enumerate(zip(groups, base_rates, strict=True)):
            move = Move(number, old=self.base_rate(group), new=rate)
            if move.old == move.new:
                continue
            group["lr"] = active.moved_rate(move, group)
            for key in RATE_KEYS & group.keys():
                group[key] = move.scale(group[key])
            for part in parts:
                part.move_own_rates(move, group)
        active.recompute(groups, base_rates)
        for part in parts:
            part.note_present_rates(groups)


def move_base_rate(scheduler: Any, move: Move, group: dict[str, Any]) -> None:
    """Update the `base_lrs` of one of torch's schedulers. It has none for a group added later."""
    if move.number < len(scheduler.base_lrs):
        scheduler.base_lrs[move.number] = group.get("initial_lr", move.new)


def handler_of(cls: type) -> type[Schedule] | None:
    """The handler of a scheduler class, or else that of its nearest ancestor that has one."""
    overridden: set[str] = set()
    for ancestor in cls.__mro__:
        if handler := _handlers.get(f"{ancestor.__module__}.{ancestor.__qualname__}"):
            return handler if overridden.isdisjoint(handler.relies_on) else None
        overridden.update(vars(ancestor))
    return None
