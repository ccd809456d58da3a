"""A batch on the CPU: its tiles, and the rounds of jobs that torch's own threads take in turn."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from ...compiler.levels import COLUMN, ELEMENT
from ...compiler.schedule import Schedule, Sweep
from ...runtime import memory
from ...runtime.batch import Batch, Form, Member
from ...runtime.layout import Stack, swept
from ..fused import FusedBatch
from ..tables import GEOMETRY, Cut, Table, Tiling
from . import compiling, jobs
from .jobs import ALL_SWEEPS, ALL_TILES, BANDS_A_JOB, FOLD_ONLY
from .vectors import LANES

_TILE = 2**16  # elements
_WIDEST = 2**13  # columns of a tile of many rows
_LEAST_ROWS = 128  # rows of a tile with column sums: each tile costs a row of partials
_BAND = 2**14  # elements: with their new states, they stay in a core's own cache
_WORTH_THREADS = 2**15  # elements
_JOBS_A_THREAD = 8  # a tensor is too large for one thread if it is more than one such job
_APART = 64  # elements between the scratch of two threads, so that they share no cache line


def _cut(sweep: Sweep, whole: Stack) -> Cut:
    stack = swept(whole, sweep.level)
    rows, columns = max(stack.rows, 1), max(stack.columns, 1)
    area = _TILE // sweep.parts // LANES * LANES
    width = min(columns, max(_WIDEST, area // rows // LANES * LANES))
    height = max(area // width, _LEAST_ROWS if sweep.sums_by(COLUMN) else 1)
    tile = Stack(max(area // (rows * columns), 1), height, width)
    return Cut(tile, stack.pieces(tile))


def _band(sweep: Sweep, stack: Stack) -> Cut:
    """The same rows in each sweep. `stack` is the whole member's, as one matrix."""
    band = swept(Stack(1, max(_BAND // stack.columns, 1), stack.columns), sweep.level)
    return Cut(band, swept(stack, sweep.level).pieces(band))


def _cuts(schedule: Schedule, stacks: Sequence[Stack]) -> list[list[Cut]]:
    cut = _band if schedule.banded else _cut
    known = {stack: [cut(sweep, stack) for sweep in schedule.sweeps] for stack in set(stacks)}
    return [known[stack] for stack in stacks]


@functools.cache
def _team() -> Callable[[Any, int, int], object]:
    """A function that calls `work(context)` on several threads at once.

    torch's OpenMP threads spin for a while after each of its operators, so a second pool would
    compete with them for the cores. Using them also inherits torch's behaviour after a fork.
    """
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None:
        return _python_team
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return lambda work, context, threads: parallel(work.address, context, threads, 0)


def _python_team(work: Any, context: int, threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work.ctypes, [context] * threads))


class _Round(NamedTuple):
    """Jobs that may run at the same time: a packed context, its address, and the threads."""

    words: memoryview
    address: int
    threads: int


class NumbaBatch(FusedBatch):
    """One thread takes a small tensor through all of its sweeps, and so finds it in its cache.

    Such a tensor is *private*: it uses its thread's scratch. The tiles of a large or sharded
    tensor are shared among the threads, a sweep at a time. In a banded schedule they share the
    bands, and each band is private.
    """

    def __init__(self, form: Form, members: Sequence[Member]) -> None:
        super().__init__(form, members)
        self._loop = jobs.loop()
        self._kernel = compiling.kernel(self.schedule, form.planar)
        sizes = np.array([math.prod(member.layout.shape) for member in members], np.int64)
        total = int(sizes.sum())
        self._threads = torch.get_num_threads() if total > _WORTH_THREADS else 1
        self._shared: list[tuple[Sweep, list[_Round]]] = []
        if form.banded:
            self._plan_bands(total)
        else:
            self._plan_tiles(sizes)

    def _plan_bands(self, elements: int) -> None:
        wholes = [member.layout.stack for member in self.members]
        stacks = [Stack(1, x.matrices * x.rows, x.columns) for x in wholes]
        private = np.ones(len(stacks), bool)
        self.tiling = Tiling(self.schedule, stacks, _cuts(self.schedule, stacks), private)
        self._context = self._make_context()
        firsts = [np.arange(0, n, BANDS_A_JOB) for n in self.tiling.geometry[:, 0, GEOMETRY.tiles]]
        owners = np.arange(len(stacks)).repeat(list(map(len, firsts)))
        self._private = self._round(owners, ALL_SWEEPS, np.concatenate(firsts), elements)

    def _plan_tiles(self, sizes: Table) -> None:
        private = sizes <= max(_TILE, sizes.sum() // (_JOBS_A_THREAD * self._threads))
        if self.form.sharding:
            private[:] = False
        stacks = [member.layout.stack for member in self.members]
        self.tiling = Tiling(self.schedule, stacks, _cuts(self.schedule, stacks), private)
        self._context = self._make_context()

        small = np.flatnonzero(private)
        largest_first = small[np.argsort(-sizes[small], kind="stable")]
        self._private = self._round(largest_first, 0, ALL_TILES, int(sizes[small].sum()))
        if not private.all():
            for number, sweep in enumerate(self.schedule.sweeps):
                self._shared.append((sweep, self._rounds(np.flatnonzero(~private), number)))

    def _make_context(self) -> jobs.Context:
        schedule, tiling, item_bytes = self.schedule, self.tiling, self.schedule.dtype.itemsize
        own_size = tiling.private_size + _APART
        self.allocate_scratch(tiling.shared_size + self._threads * own_size)
        scratch = memory.address(self.scratch, self.form.device)
        return jobs.Context(
            threads=0,
            taken=0,
            jobs=0,
            kernel=self._kernel.address,
            sweeps=len(schedule.sweeps),
            buffers=len(schedule.buffers),
            input_width=self.inputs.shape[1],
            scalar_count=schedule.scalar_count,
            geometry=tiling.geometry.ctypes.data,
            storage=tiling.storage.ctypes.data,
            inputs=self.inputs.ctypes.data,
            facts=self.facts.ctypes.data,
            scalars=self.scalars.ctypes.data,
            item_bytes=item_bytes,
            shared_scratch=scratch,
            private_scratch=scratch + tiling.shared_size * item_bytes,
            private_bytes=own_size * item_bytes,
        )

    def _round(self, slots: Table, sweep: int, tiles: Any, elements: int) -> list[_Round]:
        """The round of one job for each of `slots`, unless there are none."""
        if not len(slots):
            return []
        words = jobs.packed(self._context, np.stack(np.broadcast_arrays(slots, sweep, tiles), 1))
        # A team of another size would make OpenMP start or end threads.
        threads = self._threads if len(slots) > 1 and elements > _WORTH_THREADS else 1
        return [_Round(words.data, words.ctypes.data, threads)]

    def _rounds(self, slots: Table, number: int) -> list[_Round]:
        """The tiles of one sweep, and then its folds."""
        sweep, counts = (
            self.schedule.sweeps[number],
            self.tiling.geometry[slots, number, GEOMETRY.tiles],
        )
        elements = sum(swept(self.members[slot].layout.stack, sweep.level).size for slot in slots)
        owners, tiles = slots.repeat(counts), np.concatenate([np.arange(n) for n in counts])
        # Neighbouring tiles write to one cache line of partial sums, so they must not run together.
        apart = np.argsort(np.arange(len(tiles)) % -(-len(tiles) // self._threads), kind="stable")
        owners, tiles = owners[apart], tiles[apart]
        # Every other pass starts where the last one ended, with what is still in the cache.
        if sum(earlier.level == ELEMENT for earlier in self.schedule.sweeps[:number]) % 2:
            owners, tiles = owners[::-1], tiles[::-1]
        rounds = self._round(owners, number, tiles, elements)
        if sweep.sums:
            rounds += self._round(slots, number, FOLD_ONLY, elements // _LEAST_ROWS)
        return rounds

    def _run(self, rounds: list[_Round]) -> None:
        for words, address, threads in rounds:
            jobs.rewind(words)
            if threads > 1:
                _team()(self._loop, address, threads)
            else:
                self._loop.ctypes(address)

    def launch(self) -> None:
        self._run(self._private)
        for sweep, rounds in self._shared:
            self._run(rounds)
            self.all_reduce(sweep, self.sums)


def build(form: Form, members: Sequence[Member]) -> Batch:
    """The back end's entry point."""
    return NumbaBatch(form, members)
