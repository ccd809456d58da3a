"""The source of the Triton kernel for one stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...compiler.graph import Constant, Fact, Index, Spread
from ...compiler.levels import COLUMN, COLUMN_AXIS, ELEMENT, ROW, TENSOR
from ...compiler.operations import Kind, Op
from ...compiler.schedule import (
    GRAD_OPERAND,
    Buffer,
    Instruction,
    Load,
    Operand,
    Scalar,
    Schedule,
    Store,
)
from ..tables import FACTS, GEOMETRY, INPUTS, RESTING, STORAGE
from .blocks import Block
from .interleaved import Transposition
from .stages import Fold, Task
from .walk import indented, tile_source

#: A job is one word: the tile in the lowest bits, then the member's slot, then the variant.
SLOT_SHIFT, VARIANT_SHIFT = 32, 54
PARAMETERS = ("jobs", "geometry", "storage", "facts", "inputs", "scalars", "scratch")

# bfloat16 travels as its bits: it is already rounded, and Triton's interpreter has no such type.
_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
}


class Variant(NamedTuple):
    """The code of one sweep for one kind of block. `sweep` is its number in the geometry."""

    sweep: int
    task: Task
    block: Block


class _Access(NamedTuple):
    """An offset from an address, and its mask."""

    offset: str
    mask: str


# By a buffer's span: where its values for this block are.
_IN_BUFFER = {
    ELEMENT: _Access("(line * width + first_column) + lanes", "mask"),
    COLUMN: _Access("(matrix * width + first_column) + lanes", "column_mask"),
    ROW: _Access("lines", "row_mask"),
}
# By a sum's span: where this tile's partials start, and how to reduce a block to it.
_PARTIAL = {
    ROW: ("across * count * height", "{}({}, 2)"),
    COLUMN: ("down * count * width", "{}({}, 1)[:, None, :]"),
}


def _empty(buffer: Buffer) -> str:
    return f"float('{buffer.empty_sum}')"


def _accumulate(buffer: Buffer, total: str, term: str) -> str:
    return f"{total} = tl.maximum({total}, {term})" if buffer.largest else f"{total} += {term}"


def _reduction(buffer: Buffer) -> str:
    return "tl.max" if buffer.largest else "tl.sum"


class _Writer:
    """Writes one variant, as the lines before its loop, inside it and after it."""

    def __init__(self, schedule: Schedule, variant: Variant, planar: bool, gather: bool) -> None:
        self.sweep, self.block = variant.task.sweep, variant.block
        self.planar, self.gather = planar, gather
        self.float = _TYPES[schedule.dtype]
        self.zeros = f"tl.zeros({tuple(self.block.shape)}, {self.float})"
        self.before: list[str] = []
        self.inside: list[str] = []
        self.after: list[str] = []
        #: An expression for each instruction that has been loaded ahead of the arithmetic.
        self.loaded: dict[Load | Buffer, str] = {}

        self._load_operands()
        for fold in variant.task.folds:
            self._fold(fold)
        for i, instruction in enumerate(self.sweep.code):
            lines, expression = self._value(instruction)
            if self.sweep.level == TENSOR and isinstance(instruction.source, Buffer | Fact):
                # Triton's interpreter cannot combine a condition on bare scalars with a block.
                expression += f" + {self.zeros}"
            lines.append(f"v{i} = {expression}")
        for store in self.sweep.stores:
            self._store(store)
        for buffer, i in self.sweep.exports:
            start = self._start(buffer, STORAGE.read)
            self.inside.append(f"tl.store({start} + {_IN_BUFFER[ELEMENT].offset}, v{i}, mask)")
        for buffer, i in self.sweep.sums:
            self._sum(buffer, f"tl.where(mask, v{i}, {_empty(buffer)})")

    def _once(self, name: str, expression: str) -> str:
        """Define a name before the loop."""
        if (line := f"{name} = {expression}") not in self.before:
            self.before.append(line)
        return name

    # Operands.

    def _address(self, operand: Operand) -> str:
        word = f"tl.load(own_inputs + {INPUTS.first_address + operand.number})"
        return self._once(f"address{operand.number}", word)

    def _pointer(self, operand: Operand, aligned: bool = True) -> str:
        pointer = f"{self._address(operand)}.to(tl.pointer_type({_TYPES[operand.dtype]}))"
        if aligned and self.block.vector > 1:
            return f"tl.multiple_of({pointer}, {self.block.vector * operand.dtype.itemsize})"
        return pointer

    def _offset(self, parts: int, part: int) -> str:
        if self.planar or parts == 1:
            return f"((line * {parts} + {part}) * width + first_column) + lanes"
        return f"first_column * {parts} + (lanes * {parts} + {part})"

    def _transposition(self, parts: int) -> Transposition | None:
        """Triton before 3.3 has no `gather`. There, each thread reads its own entries."""
        if self.planar or parts == 1 or self.sweep.level != ELEMENT or not self.gather:
            return None
        return Transposition(parts, self.block.shape.columns)

    def _read(self, operand: Operand, accesses: dict[str, _Access]) -> list[str]:
        """Load into the given names, and return expressions for their values. Bytes are int32."""

        def loads(aligned: bool) -> list[str]:
            pointer = self._pointer(operand, aligned)
            return [
                f"{x} = tl.load({pointer} + {at}, {mask})" for x, (at, mask) in accesses.items()
            ]

        if operand.number == GRAD_OPERAND and self.block.vector > 1:
            # A gradient may be a view into a flat buffer, at another place on each step. With
            # both ways to load it in one kernel, its sums are added in the same order either way.
            alignment = self.block.vector * operand.dtype.itemsize
            self.inside += [
                f"if {self._address(operand)} % {alignment} == 0:",
                *indented(loads(True)),
            ]
            self.inside += ["else:", *indented(loads(False))]
        else:
            self.inside += loads(True)
        if not operand.dtype.is_floating_point:
            return [f"{name}.to(tl.int32)" for name in accesses]
        if operand.dtype == torch.bfloat16:
            names = [f"({x}.to(tl.int32) << 16).to(tl.float32, bitcast=True)" for x in accesses]
        else:
            names = list(accesses)
        return [f"{name}.to({self.float})" for name in names]

    def _load_operands(self) -> None:
        """Start all loads before the first use of any. The gradient's go last, as they branch."""
        by_operand: dict[Operand, list[Load]] = {}
        for load in sorted(self.sweep.loads, key=lambda x: x.operand.number == GRAD_OPERAND):
            by_operand.setdefault(load.operand, []).append(load)
        rearranging: list[str] = []
        for operand, loads in by_operand.items():
            name, parts = f"operand{operand.number}", loads[0].parts
            if transposition := self._transposition(parts):
                numbers = range(transposition.chunks)
                chunks = {f"{name}_{i}": _Access(*transposition.access(i)) for i in numbers}
                entries = transposition.split(name, self._read(operand, chunks), rearranging)
                self.loaded |= {load: entries[load.part] for load in loads}
            else:
                own = {
                    f"{name}_{x.part}": _Access(self._offset(parts, x.part), "mask") for x in loads
                }
                self.loaded.update(zip(loads, self._read(operand, own), strict=True))
        self.inside += rearranging

    def _store(self, store: Store) -> None:
        operand, values = store.operand, [f"v{i}" for i in store.positions]
        if transposition := self._transposition(len(values)):
            values = transposition.join(f"operand{operand.number}", values, self.inside)
            accesses = [_Access(*transposition.access(i)) for i in range(len(values))]
        else:
            accesses = [_Access(self._offset(len(values), i), "mask") for i in range(len(values))]
        for value, (offset, mask) in zip(values, accesses, strict=True):
            if operand.dtype == torch.bfloat16:
                value = f"({value}.to(tl.int32, bitcast=True) >> 16)"
            stored = f"{value}.to({_TYPES[operand.dtype]})"
            self.inside.append(f"tl.store({self._pointer(operand)} + {offset}, {stored}, {mask})")

    # Buffers.

    def _storage(self, buffer: Buffer, field: int) -> str:
        word = f"tl.load(own_storage + {buffer.number * len(STORAGE) + field})"
        return self._once(f"{STORAGE._fields[field]}{buffer.number}", word)

    def _start(self, buffer: Buffer, field: int) -> str:
        return f"scratch + {self._storage(buffer, field)}"

    def _outlives_loop(self, span: int) -> bool:
        """Whether a value of this span is the same for every block of the tile."""
        return not span & self.block.along

    def _is_one_number(self, span: int) -> bool:
        """A tile walks along columns only if its stack is a single row."""
        return span == TENSOR or (span == ROW and self.block.along == COLUMN_AXIS)

    def _fold(self, fold: Fold) -> None:
        """Add up partials. A tensor's lie side by side, and any other's a whole stack apart."""
        parts, at_once = self._storage(fold[0], STORAGE.parts), self.block.partials
        first = f"first{fold[0].number}"
        if self.sweep.level == TENSOR:
            part = f"{first} + tl.arange(0, {at_once})"
            shape: tuple[int, ...] = (at_once,)
            accesses = [_Access(part, f"{part} < {parts}")]
        else:
            shape, accesses = tuple(self.block.shape), []
            for part in (f"({first} + {i})" for i in range(at_once)):
                offset = f"{part} * height * width + {_IN_BUFFER[ELEMENT].offset}"
                accesses.append(_Access(offset, f"mask & ({part} < {parts})"))
        self.inside.append(f"{first} = tl.full((), 0, tl.int64)")
        each_round = []
        for buffer in fold:
            total, start = f"folded{buffer.number}", self._start(buffer, STORAGE.written)
            self.inside.append(f"{total} = tl.full({shape}, {_empty(buffer)}, {self.float})")
            for offset, mask in accesses:
                load = f"tl.load({start} + {offset}, {mask}, {_empty(buffer)})"
                each_round.append(_accumulate(buffer, total, load))
            is_tensors = self.sweep.level == TENSOR
            self.loaded[buffer] = f"{_reduction(buffer)}({total})" if is_tensors else total
        each_round.append(f"{first} += {at_once}")
        self.inside += [f"while {first} < {parts}:", *indented(each_round)]

    def _sum(self, buffer: Buffer, terms: str) -> None:
        span, start = self.sweep.span(buffer), self._start(buffer, STORAGE.written)
        lines = self.inside
        if self._outlives_loop(span):
            empty = f"tl.full({tuple(self.block.shape)}, {_empty(buffer)}, {self.float})"
            total = self._once(f"total{buffer.number}", empty)
            self.inside.append(_accumulate(buffer, total, terms))
            lines, terms = self.after, total
        if self._is_one_number(span):
            lines.append(f"tl.store({start} + tile, {_reduction(buffer)}({terms}))")
        else:
            (partial, reduce), (offset, mask) = _PARTIAL[span], _IN_BUFFER[span]
            reduced = reduce.format(_reduction(buffer), terms)
            lines.append(f"tl.store({start} + {partial} + {offset}, {reduced}, {mask})")

    # Arithmetic.

    def _value(self, instruction: Instruction) -> tuple[list[str], str]:
        """The lines that an instruction belongs in, and its expression."""
        source, kind, args = instruction
        dtype = "tl.int32" if kind is Kind.INT else self.float
        match source:
            case Constant(number):
                literal = int(number) if kind is Kind.INT else f"float('{number!r}')"
                return self.before, f"tl.full((), {literal}, {dtype})"
            case Fact():
                return (
                    self.before,
                    f"tl.load(own_facts + {getattr(FACTS, source.value)}).to({dtype})",
                )
            case Scalar(number):
                return self.before, f"tl.load(own_scalars + {number}).to({dtype})"
            case Load() | Buffer() if source in self.loaded:
                return self.inside, self.loaded[source]
            case Buffer():
                span, start = self.sweep.span(source), self._start(source, STORAGE.read)
                if self._is_one_number(span):
                    return self.before, f"tl.load({start})"
                offset, mask = _IN_BUFFER[span]
                lines = self.before if self._outlives_loop(span) else self.inside
                load = f"tl.load({start} + {offset}, {mask})"
                # With all three axes, Triton would load a row's value once for each column.
                return lines, f"{load}[:, :, None]" if span == ROW else load
            case Index(parts, part):
                return self.inside, f"({self._offset(parts, part)}).to(tl.int32)"
            case Spread():
                return self.inside, f"v{args[0]} + {self.zeros}"
        assert isinstance(source, Op) and source.value.triton is not None, source
        return self.inside, source.value.triton.format(*(f"v{arg}" for arg in args))


def source(schedule: Schedule, variants: Sequence[Variant], planar: bool, gather: bool) -> str:
    """A function `stage`, in which each program runs the tile that its job names."""
    lines = [
        "job = tl.load(jobs + tl.program_id(0))",
        f"tile, variant = job.to(tl.int32), job >> {VARIANT_SHIFT}",
        f"slot = (job >> {SLOT_SHIFT}) & {2 ** (VARIANT_SHIFT - SLOT_SHIFT) - 1}",
        f"own_geometry = geometry + slot * {len(schedule.sweeps) * len(GEOMETRY)}",
        f"own_storage = storage + slot * {len(schedule.buffers) * len(STORAGE)}",
        f"own_facts = facts + slot * {len(FACTS)}",
        f"own_inputs = inputs + slot * {INPUTS.first_address + len(schedule.operands)}",
        f"cohort = tl.load(own_inputs + {INPUTS.cohort})",
        f"own_scalars = scalars + cohort * {schedule.scalar_count}",
    ]
    for number, variant in enumerate(variants):
        writer = _Writer(schedule, variant, planar, gather)
        body = tile_source(variant.sweep, variant.block, writer.before, writer.inside, writer.after)
        lines += [f"if (variant == {number}) & (cohort != {RESTING}):", *indented(body)]
    return "\n".join([f"def stage({', '.join(PARAMETERS)}):", *indented(lines), ""])
