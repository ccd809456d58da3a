"""One step's progress, from its first complete gradient until `step()`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from ..sweeps.planning.stepper import Group
from . import hooks, refusals
from .buckets import Buckets
from .seals import Seal


def outline(groups: Sequence[Group]) -> list[list[int]]:
    """Which weights are in which group."""
    return [list(map(id, group.weights)) for group in groups]


class Progress:
    """Gathers complete gradients until they fill a bucket.

    The smallest gradient, the *witness*, is always left for `step()`. Code that changes the
    gradients after backward, such as a global clip, changes that one too, and so is noticed.

    Attributes:
        groups: The groups, with their options as they were when the first gradient arrived.
        is_trial: Whether all updates wait for `step()`.
        arrived, updated: The positions of the weights that have got so far.
        has_ended: Whether the backward pass is over.
    """

    def __init__(self, buckets: Buckets, groups: Sequence[Group], is_trial: bool) -> None:
        self.buckets, self.is_trial = buckets, is_trial
        self.groups = [
            Group(list(x.weights), dict(x.options), x.structure, x.roles) for x in groups
        ]
        self.arrived: set[int] = set()
        self.updated: set[int] = set()
        self._witness: int | None = None
        self._gathered: list[int] = []
        self._gathered_bytes = 0
        self.has_ended = False
        self._open_passes: dict[int, weakref.ref[Any]] = {}
        self._seals: dict[int, Seal] = {}

    @property
    def was_cut_short(self) -> bool:
        """Whether the backward pass raised, as when memory ran out."""
        return any(alive() is None for alive in self._open_passes.values())

    def note_pass(self) -> None:
        """Ask to be told when the running backward pass ends."""
        if self._seals:  # a pass within another has ended, and the outer one goes on
            self.open_seals()
        number = hooks.current_pass()
        if number is not None and number not in self._open_passes:
            end = functools.partial(self._end_pass, number)
            self._open_passes[number] = hooks.after_this_pass(end)

    def _end_pass(self, number: int) -> None:
        del self._open_passes[number]
        self.has_ended = not self._open_passes and not hooks.ending_pass_is_nested()
        self.open_seals()
        weights = self.buckets.weights
        self._seals = {at: Seal(weights[at].grad) for at in self.arrived - self.updated}

    def open_seals(self) -> bool:
        """Leave the gradients as ordinary tensors. Returns whether all were unchanged."""
        seals, self._seals = self._seals, {}
        intact = [seal.open(self.buckets.weights[at].grad) for at, seal in seals.items()]
        return all(intact)

    def gather(self, position: int) -> list[int]:
        """Take in a complete gradient. Returns the positions of a full bucket, or none."""
        sizes = self.buckets.sizes
        if self._witness is None:
            self._witness = position
            return []
        if sizes[position] < sizes[self._witness]:
            position, self._witness = self._witness, position
        self._gathered.append(position)
        self._gathered_bytes += sizes[position]
        if self._gathered_bytes < self.buckets.limit:
            return []
        full, self._gathered, self._gathered_bytes = self._gathered, [], 0
        return full

    def refusal(self, groups: Sequence[Group]) -> RuntimeError | None:
        """The error, if an ordinary step would now see other options or gradients than backward."""
        weights, is_intact = self.buckets.weights, self.open_seals()
        same_options = [x.options for x in groups] == [x.options for x in self.groups]
        if not same_options or outline(groups) != outline(self.groups):
            return refusals.changed_groups()
        if not is_intact or any(weights[at].grad is not None for at in self.updated):
            return refusals.changed_gradients()
        return None
