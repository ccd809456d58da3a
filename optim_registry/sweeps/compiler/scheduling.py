"""Cut a program into the fewest sweeps that its sums allow.

Nothing as large as a weight is kept between sweeps: a later sweep computes again what it needs,
or reads it from the state that an earlier one stored. Smaller values travel in scratch buffers,
and so do the new states of one band, in a banded schedule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .graph import Constant, Fact, GradFactor, Index, Node, Spread, Stored, Sum, reachable
from .levels import COLUMN, ELEMENT, HOST, MATRIX, ROW, TENSOR
from .operations import Op
from .scalars import Evaluator, evaluator
from .schedule import (
    Buffer,
    Dtypes,
    Instruction,
    Load,
    Operand,
    Output,
    Scalar,
    Schedule,
    Store,
    Sweep,
)
from .storage import StateTensor
from .tracing import GRAD, WEIGHT, Program

Stores = Mapping[str, tuple[Node, ...]]
#: The values that an earlier sweep of the same level has left in a state or in a buffer.
_Kept = Mapping[Node, Stored | Buffer]


class _Draft(NamedTuple):
    """A sweep, still in nodes."""

    nodes: list[Node]
    kept: _Kept
    stores: Stores
    exports: list[Node]
    sums: list[Node]


def _walk(roots: Iterable[Node], level: int, kept: _Kept) -> list[Node]:
    """What a sweep at `level` reads and computes for `roots`, in order of dependence."""

    def is_computed(value: Node) -> bool:
        return value.level == level and not isinstance(value.source, Sum) and value not in kept

    return reachable(roots, is_computed)


def _new_values(stores: Stores) -> list[Node]:
    return [value for parts in stores.values() for value in parts]


class _Scheduler:
    def __init__(
        self,
        program: Program,
        state: Mapping[str, StateTensor],
        dtypes: Dtypes,
        carried: list[Node],
    ) -> None:
        """`carried` are values that later sweeps read from a buffer, and do not compute again."""
        self.program, self.carried = program, carried
        stored = {WEIGHT: dtypes.weight, GRAD: dtypes.grad}
        stored |= {key: x.dtype or dtypes.working for key, x in state.items()}
        self.operands = {name: Operand(i, stored[name]) for i, name in enumerate(stored)}
        self.sums = [value for value in program.nodes if isinstance(value.source, Sum)]
        self.buffers: dict[Node, Buffer] = {}
        self.scalars: dict[Node, Scalar] = {}
        #: By level, the values that a higher level reads, and the phase in which it first does.
        self.wanted: dict[int, dict[Node, int]] = defaultdict(dict)

    def sweeps(self) -> tuple[Sweep, ...]:
        # A level learns what it must export from the levels above it, so those go first.
        found = {}
        for level in (ELEMENT, COLUMN, ROW, MATRIX, TENSOR):
            for phase, draft in self._drafts(level).items():
                found[phase, level] = self._emit(level, phase, draft)
        return tuple(found[key] for key in sorted(found))

    def _drafts(self, level: int) -> dict[int, _Draft]:
        stores = {k: parts for k, parts in self.program.stores.items() if parts[0].level == level}
        late = {WEIGHT}
        while True:
            drafts, overwritten = self._place(level, stores, late)
            if not overwritten:
                return drafts
            late |= overwritten

    def _place(
        self, level: int, stores: Stores, late: set[str]
    ) -> tuple[dict[int, _Draft], set[str]]:
        """Store each state in the first sweep that computes it anyway, or else in the last.

        Also returns the states whose old value a later sweep still needs: those must be `late`.
        """
        drafts, waiting, overwritten = {}, dict(stores), set()
        kept: dict[Node, Stored | Buffer] = {}
        own_sums = [total for total in self.sums if total.args[0].level == level]
        results = [total.args[0] for total in own_sums] + _new_values(stores)
        last = max([*(x.phase for x in results), *self.wanted[level].values()], default=-1)
        for phase in range(last + 1):
            sums = [total for total in own_sums if total.phase == phase + 1]
            exports = [value for value, due in self.wanted[level].items() if due == phase]
            roots = [total.args[0] for total in sums] + exports
            computed = set(_walk(roots, level, kept))
            carried = [x for x in self.carried if x in computed and x not in kept and phase < last]
            now = {
                name: parts
                for name, parts in waiting.items()
                if phase == last or (name not in late and computed.issuperset(parts))
            }
            nodes = _walk(roots + _new_values(now), level, kept)
            old = [x.source for x in nodes if isinstance(x.source, Stored) and x.level == level]
            overwritten |= {x.name for x in old} & (stores.keys() - waiting.keys())
            if nodes:
                drafts[phase] = _Draft(nodes, dict(kept), now, exports + carried, sums)
            kept |= {value: self._buffer(value) for value in carried}
            for name, parts in now.items():
                del waiting[name]
                kept |= {x: Stored(name, len(parts), i) for i, x in enumerate(parts) if x.args}
        return drafts, overwritten

    def _emit(self, level: int, phase: int, draft: _Draft) -> Sweep:
        position = {value: i for i, value in enumerate(draft.nodes)}
        code = []
        for value in draft.nodes:
            source = draft.kept.get(value, value.source)
            if isinstance(source, Constant | Fact | Buffer):
                code.append(Instruction(source, value.kind))
            elif value.level == HOST:
                scalar = self.scalars.setdefault(
                    value, Scalar(len(self.scalars), source == GradFactor())
                )
                code.append(Instruction(scalar, value.kind))
            elif isinstance(source, Sum):
                code.append(Instruction(self._buffer(value), value.kind))
            elif value.level != level:
                wanted = self.wanted[value.level]
                wanted[value] = min(phase, wanted.get(value, phase))
                code.append(Instruction(self._buffer(value), value.kind))
            elif isinstance(source, Stored):
                load = Load(self.operands[source.name], source.parts, source.part)
                code.append(Instruction(load, value.kind))
            else:
                assert isinstance(source, Op | Index | Spread)
                code.append(Instruction(source, value.kind, tuple(position[x] for x in value.args)))
        stores = [
            Store(self.operands[name], tuple(position[x] for x in parts))
            for name, parts in draft.stores.items()
        ]
        exports = [Output(self._buffer(value), position[value]) for value in draft.exports]
        sums = [Output(self._buffer(total), position[total.args[0]]) for total in draft.sums]
        return Sweep(level, tuple(code), tuple(stores), tuple(exports), tuple(sums))

    def _buffer(self, value: Node) -> Buffer:
        largest = value.source == Sum(largest=True)
        return self.buffers.setdefault(value, Buffer(len(self.buffers), value.level, largest))


def schedule_of(
    program: Program, state: Mapping[str, StateTensor], dtypes: Dtypes, carried: list[Node] | None
) -> tuple[Schedule, Evaluator]:
    """The sweeps of `program`, and the function that gives their scalars on each step.

    `state` has its operands after the gradient. With `carried` values, the schedule is banded.
    """
    scheduler = _Scheduler(program, state, dtypes, carried or [])
    sweeps = scheduler.sweeps()
    operands, buffers = tuple(scheduler.operands.values()), tuple(scheduler.buffers.values())
    banded = carried is not None
    schedule = Schedule(dtypes.working, operands, buffers, len(scheduler.scalars), sweeps, banded)
    return schedule, evaluator(tuple(scheduler.scalars))
