"""A batch: the weights that one schedule updates together, and what a back end must do for them."""

from __future__ import annotations

import abc
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

from ..compiler.halves import Half
from ..compiler.lowering import lower
from ..compiler.scaling import Scaling
from ..compiler.schedule import FIRST_STATE_OPERAND, WEIGHT_OPERAND, Buffer, Dtypes, Sweep
from ..compiler.tracing import WEIGHT, Program
from ..compiler.unrolling import Unrolling
from . import shards
from .layout import Layout, Shape
from .shards import Sharding

#: The checked options of each parameter group.
Options = Sequence[Mapping[str, Any]]

_BUMPS_MANY = torch.__version__ >= "2.5"


class Form(NamedTuple):
    """All that the weights of a batch have in common.

    Attributes:
        stochastic: Whether they are rounded stochastically.
        unrolled: The sides of their matrices that the program is unrolled for, if any.
        planar: Whether, unrolled, each entry of the matrices is a run of its own in memory.
        banded: Whether a few of their rows at a time go through all the sweeps.
        real: Whether they and their gradients are real memory: not sparse, wrapped or traced.
        scaling: What the batch is given of a pending factor on the gradients.
        half: For a rule with a function of matrices, the half of it that the batch runs.
    """

    program: Program
    dtypes: Dtypes
    stochastic: bool
    unrolled: Unrolling | None
    planar: bool
    banded: bool
    real: bool
    device: torch.device
    sharding: Sharding | None
    backend: str
    scaling: Scaling
    half: Half | None = None


class Facts(NamedTuple):
    """The value of each `Fact` for one weight. They describe the whole weight, not a shard."""

    salt: int
    size: int
    rows: int
    columns: int


class Member(NamedTuple):
    """One weight of a batch. Its place in the batch is its *slot*.

    Attributes:
        shape: That of the whole weight. `layout` describes this rank's shard.
        address: Where that shard starts, or 0 if it is no real memory.
        overlaps: Whether it shares memory with another weight.
        placements: Those of a DTensor.
    """

    shape: Shape
    layout: Layout
    facts: Facts
    address: int
    overlaps: bool
    placements: tuple[Any, ...]


@dataclasses.dataclass(slots=True)
class Update:
    """One step, for those members of a batch that have a gradient. The lists go by those members.

    Attributes:
        slots: Their slots, in rising order.
        groups: The numbers of their parameter groups.
        operands: For each operand, their tensors.
        entries, steps: Their entries in the optimizer's state, and the step counts there.
        factor: What their gradients are yet to be multiplied by, if the form has a scaling.
    """

    slots: list[int]
    groups: list[int]
    operands: list[list[Any]]
    entries: list[dict[str, Any]]
    steps: list[Any]
    factor: torch.Tensor | float = 1.0

    def of(self, indices: Sequence[int]) -> Update:
        """The update of some of the members."""

        def pick(items: list[Any]) -> list[Any]:
            return [items[i] for i in indices]

        operands = list(map(pick, self.operands))
        return Update(
            pick(self.slots),
            pick(self.groups),
            operands,
            pick(self.entries),
            pick(self.steps),
            self.factor,
        )

    def begin(self, writes_weights: bool) -> None:
        """Count the step, and tell autograd of it. Call this just before the first write.

        The counts live in the state alone. So after any exception, going on is the same as
        resuming from the state.
        """
        written = self.operands[WEIGHT_OPERAND].copy() if writes_weights else []
        for items in self.operands[FIRST_STATE_OPERAND:]:
            written += items
        for tensors in [written] if _BUMPS_MANY else written:
            increment_version(tensors)
        for entry in self.entries:
            entry["step"] += 1


@dataclasses.dataclass(slots=True)
class Scalars:
    """A row of scalars for each cohort, and each member's cohort.

    A cohort is the members with one parameter group and one step count.
    """

    rows: list[tuple[float, ...]]
    cohorts: list[int]


class Runner(abc.ABC):
    """What updates the weights of one form. It holds no weight, gradient or state between steps."""

    def __init__(self, form: Form, members: Sequence[Member]) -> None:
        self.form, self.members = form, members

    @property
    @abc.abstractmethod
    def batches(self) -> list[Batch]:
        """The batches that do its sweeps."""

    def bind(self, slot: int, operands: Sequence[torch.Tensor]) -> None:  # noqa: B027
        """Be shown a member's local tensors. Until the next call, only the gradient may move."""

    @abc.abstractmethod
    def run(self, update: Update, options: Options) -> None:
        """Run every sweep."""


class Batch(Runner):
    """What the back ends share."""

    def __init__(self, form: Form, members: Sequence[Member]) -> None:
        super().__init__(form, members)
        self.schedule, self._evaluate = lower(
            form.program,
            form.dtypes,
            form.stochastic,
            form.unrolled,
            form.banded,
            form.half,
            form.scaling,
        )

    @property
    def batches(self) -> list[Batch]:
        return [self]

    def begin(self, update: Update) -> None:
        """Begin the update, unless this is a first half, which changes nothing."""
        if self.form.half is None or not self.form.half.is_first:
            update.begin(WEIGHT in self.form.program.stores)

    def scalars_of(self, update: Update, options: Options) -> Scalars:
        """The scalars of this step."""
        groups, steps, count = update.groups, update.steps, len(update.slots)
        if groups[0] == groups[-1] and steps.count(steps[0]) == count:  # the usual case
            return Scalars([self._evaluate(options[groups[0]], steps[0] + 1)], [0] * count)
        keys = list(zip(groups, steps, strict=True))
        numbers = dict(zip(set(keys), itertools.count()))
        rows = [self._evaluate(options[group], done + 1) for group, done in numbers]
        return Scalars(rows, list(map(numbers.__getitem__, keys)))

    def local_operands(self, update: Update) -> list[list[torch.Tensor]]:
        """For each operand, this rank's part of each member's tensor."""
        if self.form.sharding is None:
            return update.operands
        weights, grads, *states = update.operands
        placed = list(map(shards.placed_like, grads, weights))
        weights, *states = (list(map(shards.local, items)) for items in (weights, *states))
        return [weights, placed, *states]

    def all_reduce(self, sweep: Sweep, sums: Callable[[Buffer], Iterable[torch.Tensor]]) -> None:
        """After a sweep, add the other ranks' share to its sums.

        `sums` gives a buffer's values for every member, in the order of their slots.
        """
        if self.form.sharding is None:
            return
        for largest in (False, True):
            by_axes = defaultdict[int, list[torch.Tensor]](list)
            for buffer, _ in sweep.sums:
                if buffer.largest == largest:
                    by_axes[sweep.level & ~buffer.level] += sums(buffer)
            self.form.sharding.all_reduce(by_axes, largest)
