"""What this run passed. A resume compares it with what the checkpoint's run passed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .tensors import as_numbers, only_tensors


@dataclasses.dataclass
class Request:
    """The options that were passed, as opposed to left at their defaults.

    Attributes:
        shared: Those passed for the whole optimizer.
        own: For each parameter group, those that the group set for itself.
        tensors: For each group, those that came as tensors. `shared` and `own` have the numbers
            that these held then, because a scheduler writes to them.
        cycles: By group, what a OneCycleLR had put there when a checkpoint was first loaded.
        replaced_rates: By group, the base rate that a scheduler had put in place of the passed
            `lr` by then, as OneCycleLR and CyclicLR do.
    """

    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    own: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tensors: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    cycles: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)
    replaced_rates: dict[int, float] = dataclasses.field(default_factory=dict)

    def note_cycles(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Note the rates that this run's scheduler put in the groups. A load overwrites them."""
        for number, group in enumerate(groups):
            if cycle := cycle_of(group):
                self.cycles.setdefault(number, cycle)
            base_rate = group.get("max_lr") or group.get("initial_lr")
            if isinstance(base_rate, float) and base_rate != self.for_group(number).get("lr"):
                self.replaced_rates.setdefault(number, base_rate)

    def add_group(self, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Note what one more group set for itself, and which of its options are tensors."""
        self.own.append(as_numbers(own))
        self.tensors.append(only_tensors({**defaults, **own}))

    def tensors_of(self, number: int) -> dict[str, Any]:
        """The options that were passed for a group as tensors."""
        return self.tensors[number] if number < len(self.tensors) else {}

    def own_options(self, number: int) -> dict[str, Any]:
        """What a group set for itself."""
        return self.own[number] if number < len(self.own) else {}

    def for_group(self, number: int) -> dict[str, Any]:
        """All that was passed for a group. Nothing, for one that was added without our seeing."""
        return self.shared | self.own[number] if number < len(self.own) else {}


def cycle_of(group: Mapping[str, Any]) -> dict[str, float]:
    """The arguments of the OneCycleLR that has set up this group, if one has."""
    if not group.keys() >= {"initial_lr", "max_lr", "min_lr"}:
        return {}
    keys = "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"
    return {key: float(group[key]) for key in keys if key in group}


def request_of(optimizer: object) -> Request | None:
    """The request of an optimizer that `create` or one of our classes built; otherwise None."""
    request = getattr(optimizer, "request", None)
    return request if isinstance(request, Request) else None
