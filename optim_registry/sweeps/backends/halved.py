"""A batch whose rule has a function of whole matrices: a half, the function, the other half.

Members of one shape go through the three together, as a *chunk* of bounded size. Each half of a
chunk is an ordinary batch on any back end.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..compiler.graph import MatrixFunction
from ..compiler.halves import Half
from ..compiler.scalars import evaluator
from ..compiler.schedule import WEIGHT_OPERAND
from ..runtime import exchange, memory, shards
from ..runtime.batch import Batch, Form, Member, Options, Runner, Update
from ..runtime.layout import Stack, matrices

#: The most elements that one rank holds in transit, unless a single weight has more.
#: A CPU's chunks stay in its cache. Elsewhere, fewer launches and collectives count for more.
_MOST_ON_ONE_CPU, _MOST_ELSEWHERE = 2**21, 2**26

Build = Callable[[Form, Sequence[Member]], Batch]


class _Chunk(NamedTuple):
    member: Member  # any of them
    dtype: torch.dtype
    first: Batch
    second: Batch


class _Job(NamedTuple):
    """Those members of a chunk that have a gradient, and give the function the same numbers."""

    chunk: _Chunk
    update: Update
    numbers: tuple[float, ...]


class HalvedBatch(Runner):
    """Where ranks share a matrix, one of them takes it whole. They share the matrices out."""

    def __init__(self, form: Form, members: Sequence[Member], build: Build) -> None:
        super().__init__(form, members)
        call = form.program.matrix_call
        assert call is not None and isinstance(call.source, MatrixFunction)
        self._function, self._evaluate = call.source, evaluator(call.args[1:])
        sharding = form.sharding
        self._ranks = sharding.mesh.size() if sharding and sharding.splits_matrices else 1
        on_one_cpu = form.device.type == "cpu" and sharding is None
        self._most = _MOST_ON_ONE_CPU if on_one_cpu else _MOST_ELSEWHERE

        self._chunks: list[_Chunk] = []
        #: By slot: the number of the member's chunk, and its slot there.
        self._seats: dict[int, tuple[int, int]] = {}
        for slots in self._slots_by_chunk():
            own = [self._as_swept(members[slot]) for slot in slots]
            dtype = self._transit_dtype(own[0])
            first, second = (build(form._replace(half=Half(x, dtype)), own) for x in (True, False))
            self._seats |= {slot: (len(self._chunks), seat) for seat, slot in enumerate(slots)}
            self._chunks.append(_Chunk(own[0], dtype, first, second))
        self.form = form._replace(backend=self._chunks[0].second.form.backend)

    def _slots_by_chunk(self) -> Iterator[list[int]]:
        """Nothing here depends on a shard, so all ranks make the same chunks."""
        alike = defaultdict[Any, list[int]](list)
        for slot, member in enumerate(self.members):
            alone = None if self.form.real else slot
            alike[member.shape, member.layout.order, member.placements, alone].append(slot)
        for (shape, *_), slots in alike.items():
            length = max(self._most // max(math.prod(shape), 1), 1) * self._ranks
            for start in range(0, len(slots), length):
                yield slots[start : start + length]

    def _as_swept(self, member: Member) -> Member:
        """If only the function needs rows, the sweeps take one long row, which is quicker."""
        if self.form.program.has_rows:
            return member
        layout = member.layout._replace(stack=Stack(1, 1, member.layout.stack.size))
        return member._replace(layout=layout)

    def _transit_dtype(self, member: Member) -> torch.dtype:
        working, choose = self.form.dtypes.working, self._function.choose_dtype
        if choose is None or working == torch.float64:
            return working
        device = self.form.device
        if self._ranks > 1 and self.form.sharding:  # offloaded weights meet on the mesh's device
            device = torch.device(self.form.sharding.mesh.device_type)
        dtype = choose(device, member.facts.rows, member.facts.columns)
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"a function of matrices takes float32 or bfloat16, not {dtype}")
        return dtype

    @property
    def batches(self) -> list[Batch]:
        return [half for chunk in self._chunks for half in (chunk.first, chunk.second)]

    def bind(self, slot: int, operands: Sequence[torch.Tensor]) -> None:
        number, seat = self._seats[slot]
        self._chunks[number].first.bind(seat, operands)
        self._chunks[number].second.bind(seat, operands)

    def _jobs(self, update: Update, options: Options) -> Iterator[_Job]:
        cohorts = list(zip(update.groups, update.steps, strict=True))
        numbers = {
            (group, done): self._evaluate(options[group], done + 1) for group, done in set(cohorts)
        }
        indices = defaultdict[tuple[int, tuple[float, ...]], list[int]](list)
        for index, slot in enumerate(update.slots):
            indices[self._seats[slot][0], numbers[cohorts[index]]].append(index)
        for (number, own_numbers), own in indices.items():
            part = update.of(own)
            part.slots = [self._seats[slot][1] for slot in part.slots]
            yield _Job(self._chunks[number], part, own_numbers)

    @torch.no_grad()
    def run(self, update: Update, options: Options) -> None:
        jobs = self._jobs(update, options)
        if self._ranks == 1:
            for job in jobs:
                transit = self._first_half(job, options, len(job.update.slots))
                self._apply(job, transit)
                self._run(job.chunk.second, job.update, transit.unbind(), options)
            return
        loads = [0] * self._ranks
        for wave in self._waves(jobs):
            self._run_shared(wave, options, loads)

    def _waves(self, jobs: Iterator[_Job]) -> Iterator[list[_Job]]:
        """Jobs that are in transit together, so that no rank waits for another after each shape."""
        wave, held = list[_Job](), 0
        for job in jobs:
            size = -(-len(job.update.slots) // self._ranks) * job.chunk.member.facts.size
            if wave and held + size > self._most:
                yield wave
                wave, held = [], 0
            wave.append(job)
            held += size
        yield wave

    def _run_shared(self, wave: list[_Job], options: Options, loads: list[int]) -> None:
        exchanges, gathered = [], []
        for job in wave:
            facts = job.chunk.member.facts
            cost = facts.size * min(facts.rows, facts.columns)  # as of a product of matrices
            owners = exchange.share_out(len(job.update.slots), cost, loads)
            route = exchange.Exchange(job.update.operands[WEIGHT_OPERAND][0], owners)
            gathered.append(route.gather(self._first_half(job, options, route.length, route.seats)))
            exchanges.append(route)
        for job, wholes in zip(wave, gathered, strict=True):
            self._apply(job, wholes)
        for job, route in zip(wave, exchanges, strict=True):
            transit = route.scatter().to(self.form.device)
            self._run(job.chunk.second, job.update, [transit[x] for x in route.seats], options)

    def _first_half(
        self, job: _Job, options: Options, length: int, seats: Sequence[int] | None = None
    ) -> torch.Tensor:
        """A stack of this length, with the function's arguments in it, or in its `seats`."""
        layout, dtype = job.chunk.member.layout, job.chunk.dtype
        shape, strides = (length, *layout.shape), (math.prod(layout.shape), *layout.strides())
        if self.form.real:
            with memory.really():
                transit = torch.empty_strided(shape, strides, dtype=dtype, device=self.form.device)
        else:
            weight = shards.local(job.update.operands[WEIGHT_OPERAND][0])
            transit = weight.new_empty(shape, dtype=dtype)
        own = transit.unbind() if seats is None else [transit[seat] for seat in seats]
        self._run(job.chunk.first, job.update, own, options)
        return transit

    @staticmethod
    def _run(half: Batch, update: Update, transit: Sequence[Any], options: Options) -> None:
        half.run(dataclasses.replace(update, operands=[*update.operands, list(transit)]), options)

    def _apply(self, job: _Job, tensors: torch.Tensor) -> None:
        """Replace a stack of whole tensors with the function of their matrices."""
        if not tensors.numel():
            return
        count, rows, columns = matrices(tuple(tensors.shape[1:]), self.form.program.view)
        given = tensors.reshape(len(tensors) * count, rows, columns)
        with torch._C._DisableAutocast():
            result = self._function.compute(given, *job.numbers)
        if result.shape != given.shape:
            raise ValueError(
                f"a function of matrices was given the shape {tuple(given.shape)}, and must return "
                f"that, not {tuple(result.shape)}"
            )
        if not torch._C._is_alias_of(result, tensors):  # type: ignore[attr-defined]
            tensors.copy_(result.reshape(tensors.shape))
        elif result is not given:  # another view of the same memory, such as its transpose
            tensors.copy_(result.clone().reshape(tensors.shape))
