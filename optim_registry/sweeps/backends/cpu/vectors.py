"""Vectors of 16 lanes in LLVM: loading, storing and arithmetic.

Left to the auto-vectoriser, the order of a sum would depend on the processor and on how near two
tensors lie in memory. Here every sum runs in the same 16 lanes, and a row's tail is masked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from ...compiler.operations import Kind, Op

LANES = 16
_HALF, _RIFFLES = LANES // 2, 4
#: How many bytes ahead a loop asks for memory, as timed on an EPYC. With few operands it asks
#: further ahead, or too little would be on its way.
_AHEAD, _AHEAD_IF_FEW, _FEW_OPERANDS = 2048, 4096, 2
WORD, INT, _SHORT, _BYTE = (ir.IntType(bits) for bits in (64, 32, 16, 8))


class _Item(NamedTuple):
    """An LLVM type, and its name within the names of intrinsics."""

    type: Any
    suffix: str


_IN_MEMORY = {
    torch.float64: _Item(ir.DoubleType(), "f64"),
    torch.float32: _Item(ir.FloatType(), "f32"),
    torch.float16: _Item(_SHORT, "i16"),
    torch.bfloat16: _Item(_SHORT, "i16"),
    torch.int8: _Item(_BYTE, "i8"),
    torch.uint8: _Item(_BYTE, "i8"),
}


class Place(NamedTuple):
    """Elements of one dtype, from `index` on. If `valid` is given, no more than that exist."""

    address: Any
    index: Any
    dtype: torch.dtype
    valid: Any


def vector(item: Any) -> Any:
    """The type of a vector."""
    return ir.VectorType(item, LANES)


def lanes(numbers: Sequence[int]) -> Any:
    """A constant vector of integers."""
    return ir.Constant(ir.VectorType(INT, len(numbers)), list(numbers))


class Vectors:
    """Emits operations on vectors of the working dtype, whose LLVM type is `float`."""

    def __init__(self, builder: Any, dtype: torch.dtype, operands_read: int) -> None:
        self.builder = builder
        self._ahead = _AHEAD_IF_FEW if operands_read <= _FEW_OPERANDS else _AHEAD
        self.float, self._suffix = _IN_MEMORY[dtype]

    def _intrinsic(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, args)

    def filled(self, number: float) -> Any:
        """A constant in every lane."""
        return ir.Constant(vector(self.float), [number] * LANES)

    def combine(self, a: Any, b: Any, largest: bool) -> Any:
        """One step of a sum, or of a maximum."""
        if largest:
            return self.builder.select(self.builder.fcmp_ordered("<", a, b), b, a)
        return self.builder.fadd(a, b)

    def sign(self, x: Any) -> Any:
        """1, -1 or 0."""
        build, zero = self.builder, self.filled(0.0)
        at_most_zero = build.select(build.fcmp_ordered("<", x, zero), self.filled(-1.0), zero)
        return build.select(build.fcmp_ordered(">", x, zero), self.filled(1.0), at_most_zero)

    def larger(self, a: Any, b: Any) -> Any:
        """Of two integers."""
        return self.builder.select(self.builder.icmp_signed("<", a, b), b, a)

    def smaller(self, a: Any, b: Any) -> Any:
        """Of two integers."""
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def splat(self, scalar: Any) -> Any:
        """One number in every lane."""
        empty = ir.Constant(vector(scalar.type), None)
        return self.pick(self.builder.insert_element(empty, scalar, INT(0)), [0] * LANES)

    def pick(self, first: Any, chosen: Sequence[int], second: Any = None) -> Any:
        """Some lanes of one vector, or of two that are laid end to end."""
        return self.builder.shuffle_vector(first, second or first, lanes(chosen))

    def below(self, count: Any) -> Any:
        """A mask of the first `count` lanes. That may be any integer."""
        limit = self.splat(self.builder.trunc(count, INT))
        return self.builder.icmp_signed("<", lanes(range(LANES)), limit)

    def total(self, terms: Any, largest: bool) -> Any:
        """The sum of a vector's lanes, by halves."""
        while (half := terms.type.count // 2) > 0:
            low, high = self.pick(terms, range(half)), self.pick(terms, range(half, 2 * half))
            terms = self.combine(low, high, largest)
        return self.builder.extract_element(terms, INT(0))

    def separate(self, vectors: Sequence[Any]) -> list[Any]:
        """Of n vectors that lie end to end, every n-th number from the first, from the second...

        A riffle, as of cards, doubles each number's index modulo the last index. So four of them
        transpose 16 x n numbers, for any n, with one instruction a vector each.
        """
        count = len(vectors)
        for _ in range(_RIFFLES):
            halves = [(x, start) for x in vectors for start in (0, _HALF)]
            vectors = [
                self.pick(a, [lane for n in range(_HALF) for lane in (i + n, LANES + j + n)], b)
                for (a, i), (b, j) in zip(halves[:count], halves[count:], strict=True)
            ]
        return list(vectors)

    def interleave(self, parts: Sequence[Any]) -> list[Any]:
        """The reverse of `separate`."""
        for _ in range(_RIFFLES):
            halves = [(x, start) for start in (0, 1) for x in parts]
            parts = [
                self.pick(a, [*range(i, LANES, 2), *range(LANES + j, 2 * LANES, 2)], b)
                for (a, i), (b, j) in zip(halves[::2], halves[1::2], strict=True)
            ]
        return list(parts)

    def pointer(self, address: Any, index: Any, item: Any) -> Any:
        """A pointer to one item of the array at `address`."""
        return self.builder.gep(self.builder.inttoptr(address, item.as_pointer()), [index])

    def word(self, address: Any, index: int) -> Any:
        """One word of a table."""
        return self.builder.load(self.pointer(address, WORD(index), WORD))

    def _access(self, place: Place) -> tuple[Any, Any, str]:
        """The type, the pointer and the intrinsics' suffix, for a vector at a place."""
        item = _IN_MEMORY[place.dtype]
        kind = vector(item.type)
        first = self.pointer(place.address, place.index, item.type)
        return kind, self.builder.bitcast(first, kind.as_pointer()), f"v{LANES}{item.suffix}.p0"

    def prefetch(self, place: Place) -> None:
        """Ask for the memory that a later load will need. Past a tensor's end, that is harmless."""
        for_reading, in_every_cache, as_data = INT(0), INT(3), INT(1)
        index = self.builder.add(place.index, WORD(self._ahead // place.dtype.itemsize))
        item = self.pointer(place.address, index, _IN_MEMORY[place.dtype].type)
        byte = self.builder.bitcast(item, _BYTE.as_pointer())
        hints = for_reading, in_every_cache, as_data
        self._intrinsic("llvm.prefetch.p0", ir.VoidType(), byte, *hints)

    def load(self, place: Place) -> Any:
        """A vector, in the working dtype. Bytes become 32-bit integers."""
        build = self.builder
        kind, pointer, suffix = self._access(place)
        self.prefetch(place)
        if place.valid is None:
            raw = build.load(pointer, align=1)
        else:
            mask, rest = self.below(place.valid), ir.Constant(kind, None)
            raw = self._intrinsic(f"llvm.masked.load.{suffix}", kind, pointer, INT(1), mask, rest)
        if not place.dtype.is_floating_point:
            widen = build.sext if place.dtype.is_signed else build.zext
            return widen(raw, vector(INT))
        if place.dtype == torch.bfloat16:
            wide = build.shl(build.zext(raw, vector(INT)), lanes([16] * LANES))
            raw = build.bitcast(wide, vector(ir.FloatType()))
        elif place.dtype == torch.float16:
            raw = build.bitcast(raw, vector(ir.HalfType()))
        convert = build.fptrunc if place.dtype == torch.float64 else build.fpext
        return convert(raw, vector(self.float))

    def store(self, value: Any, place: Place) -> None:
        """Write a vector that is as `load` returns it."""
        build = self.builder
        kind, pointer, suffix = self._access(place)
        if not place.dtype.is_floating_point:
            value = build.trunc(value, kind)
        elif place.dtype == torch.bfloat16:  # already rounded
            high = build.lshr(build.bitcast(value, vector(INT)), lanes([16] * LANES))
            value = build.trunc(high, kind)
        elif place.dtype == torch.float16:
            value = build.bitcast(build.fptrunc(value, vector(ir.HalfType())), kind)
        if place.valid is None:
            build.store(value, pointer, align=1)
        else:
            name, mask = f"llvm.masked.store.{suffix}", self.below(place.valid)
            self._intrinsic(name, ir.VoidType(), value, pointer, INT(1), mask)

    def compute(self, op: Op, args: Sequence[Any]) -> Any:
        """One operation of the table."""
        assert op.value.llvm is not None, op
        name, *predicate = op.value.llvm.split()
        if name.startswith("llvm."):
            return self._intrinsic(f"{name}.v{LANES}{self._suffix}", args[0].type, *args)
        if name.startswith("vectors."):
            return getattr(self, name.removeprefix("vectors."))(*args)
        if name == "bitcast":
            item = INT if op.value.result is Kind.INT else self.float
            return self.builder.bitcast(args[0], vector(item))
        return getattr(self.builder, name)(*predicate, *args)
