"""The tables that a fused kernel reads, and the scratch memory that they describe.

A sweep over one tensor is cut into *tiles*, which run independently. So a sum takes two stages:
each tile writes a *partial* sum, and a *fold* then adds the partials in a fixed order. Tiles
depend on shapes alone, so the result does not depend on how many run at once.

Every table holds 64-bit integers. Its first index is a member's slot, and its last is a field of
one of the records here: `geometry[slot, sweep, GEOMETRY.rows]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..compiler.levels import COLUMN, ROW
from ..compiler.schedule import Buffer, Schedule, Sweep
from ..runtime.batch import Facts
from ..runtime.layout import Stack, swept

Table = NDArray[np.int64]

WORD_BYTES = 8
#: In place of a cohort: the member has no gradient on this step, and its tiles do nothing.
RESTING = -1
#: In place of a sweep's number: the buffer holds no sum.
NO_SWEEP = -1
_LINE = 16  # the floats of a cache line, which a vector should not straddle


class Geometry(NamedTuple):
    """For a member and a sweep: the stack that it runs over, the size of a tile, and the tiles."""

    matrices: int
    rows: int
    columns: int
    tile_matrices: int
    tile_rows: int
    tile_columns: int
    tiles: int


class Storage(NamedTuple):
    """For a member and a buffer: its place in scratch. Offsets count elements.

    Attributes:
        written: Where sweeps write: `parts` runs of `length` partial sums.
        read: Where the finished values are. That is `written`, if there is just one part.
        summed_in: The sweep that writes the partial sums, or `NO_SWEEP`.
        largest: 1 if the sum is a maximum.
    """

    written: int
    read: int
    parts: int
    length: int
    summed_in: int
    largest: int


class Inputs(NamedTuple):
    """For a member, on this step: its row of scalars, and the addresses of its operands."""

    cohort: int
    first_address: int  # one more word follows for each further operand


#: The column of each field.
GEOMETRY = Geometry(*range(len(Geometry._fields)))
STORAGE = Storage(*range(len(Storage._fields)))
INPUTS = Inputs(*range(len(Inputs._fields)))
FACTS = Facts(*range(len(Facts._fields)))


class Cut(NamedTuple):
    """A back end's choice for one member and sweep: a tile's size, and the tiles on each axis."""

    tile: Stack
    counts: Stack


def starts(sizes: Table) -> Table:
    """Where each of a row of pieces begins."""
    return np.cumsum(sizes) - sizes


def partials(sweep: Sweep, buffer: Buffer, counts: Stack) -> int:
    """How many tiles add to each value of one of a sweep's sums."""
    span = sweep.span(buffer)
    if span == ROW:
        return counts.columns
    return counts.rows if span == COLUMN else counts.size


class Tiling:
    """The tables of a batch that do not change.

    Attributes:
        geometry, storage: A `Geometry` for each sweep, and a `Storage` for each buffer.
        shared_size: The scratch of all the members that are not `private`.
        private_size: The most scratch of a private one. Its offsets count from its own start.
    """

    def __init__(
        self,
        schedule: Schedule,
        stacks: Sequence[Stack],
        cuts: Sequence[Sequence[Cut]],
        private: NDArray[np.bool_] | None = None,
    ) -> None:
        """`stacks` has each member's stack, and `cuts` its cut for each sweep."""
        kinds = list(zip(stacks, map(tuple, cuts), strict=True))
        number = {kind: i for i, kind in enumerate(dict.fromkeys(kinds))}
        which = [number[kind] for kind in kinds]
        geometry, storage = zip(*(_records(schedule, *kind) for kind in number), strict=True)
        self.geometry: Table = np.array(geometry, np.int64)[which]
        shape = len(number), len(schedule.buffers), len(STORAGE)
        self.storage: Table = np.array(storage, np.int64).reshape(shape)[which]
        self._lay_out(np.zeros(len(stacks), bool) if private is None else private)

    def _lay_out(self, private: NDArray[np.bool_]) -> None:
        parts, lengths = self.storage[..., STORAGE.parts], self.storage[..., STORAGE.length]
        # By slot and buffer: the room for the partial sums, and for the finished values.
        room = np.stack([np.where(parts == 1, 0, parts * lengths), lengths], -1)
        offsets = np.empty_like(room)
        # Shared scratch goes by buffer first, so that each sum of the whole batch is one slice.
        shared = np.moveaxis(room[~private], 0, -1)
        offsets[~private] = np.moveaxis(starts(shared.ravel()).reshape(shared.shape), -1, 0)
        own = room[private].reshape(private.sum(), room[0].size)
        offsets[private] = (own.cumsum(1) - own).reshape(room[private].shape)
        of_partials, of_values = np.moveaxis(offsets, -1, 0)
        self.storage[..., STORAGE.written] = np.where(parts == 1, of_values, of_partials)
        self.storage[..., STORAGE.read] = of_values
        self.shared_size, self.private_size = int(shared.sum()), int(own.sum(1).max(initial=0))

    def whole(self, buffer: Buffer) -> slice:
        """The scratch that holds one buffer for every member. None may be private."""
        storage = self.storage[:, buffer.number]
        start = int(storage[0, STORAGE.read])
        return slice(start, start + int(storage[:, STORAGE.length].sum()))


def _records(
    schedule: Schedule, stack: Stack, cuts: Sequence[Cut]
) -> tuple[list[Geometry], list[Storage]]:
    geometry = []
    lengths = [swept(stack, x.level).size for x in schedule.buffers]
    if schedule.banded:  # the last sweep is over elements, so its tile is a band
        lengths = [swept(cuts[-1].tile, x.level).size for x in schedule.buffers]
        lengths = [-(-length // _LINE) * _LINE for length in lengths]
    storage = [
        Storage(0, 0, 1, length, NO_SWEEP, buffer.largest)
        for buffer, length in zip(schedule.buffers, lengths, strict=True)
    ]
    for number, (sweep, cut) in enumerate(zip(schedule.sweeps, cuts, strict=True)):
        geometry.append(Geometry(*swept(stack, sweep.level), *cut.tile, cut.counts.size))
        for buffer, _ in sweep.sums:
            parts = partials(sweep, buffer, cut.counts)
            storage[buffer.number] = storage[buffer.number]._replace(parts=parts, summed_in=number)
    return geometry, storage
