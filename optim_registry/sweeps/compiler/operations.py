"""The table of elementwise operations, with each back end's spelling of each.

To add an operation, add its row. To let rules use it, call it from a function in `language.py`.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Kind(enum.Enum):
    """The type of a value. Integers have 32 bits and wrap; rules never see them."""

    FLOAT = enum.auto()
    INT = enum.auto()
    BOOL = enum.auto()


class Spelling(NamedTuple):
    """An operation's result, and how each back end computes it.

    Attributes:
        result: The kind of its result.
        python: An expression, with `{}` for each argument. `lib` is `math` or numpy.
        torch: A function of tensors. None, here and below, if only Python computes it.
        triton: An expression, with `{}` for each argument.
        llvm: A method of llvmlite's builder, with its predicate if any; an `llvm.` intrinsic; or,
            after `vectors.`, a method of the CPU back end's `Vectors`.
    """

    result: Kind
    python: str | None
    torch: Callable[..., Any] | None = None
    triton: str | None = None
    llvm: str | None = None


def _as_int32(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int32)


def _as_float32(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.float32)


FLOAT, INT, BOOL = Kind.FLOAT, Kind.INT, Kind.BOOL
# Under TRITON_DEBUG, Triton traps on a 32-bit overflow. In 64 bits there is none to trap, and
# LLVM narrows the arithmetic again.
_WRAPPING_ADD = "({}.to(tl.int64) + {}).to(tl.int32)"
_WRAPPING_MUL = "({}.to(tl.int64) * {}).to(tl.int32)"
_SIGN = "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)"


class Op(enum.Enum):
    """Every elementwise operation."""

    ADD = Spelling(FLOAT, "{} + {}", torch.add, "{} + {}", "fadd")
    SUB = Spelling(FLOAT, "{} - {}", torch.sub, "{} - {}", "fsub")
    MUL = Spelling(FLOAT, "{} * {}", torch.mul, "{} * {}", "fmul")
    DIV = Spelling(FLOAT, "{} / {}", torch.div, "{} / {}", "fdiv")
    ABS = Spelling(FLOAT, "abs({})", torch.abs, "tl.abs({})", "llvm.fabs")
    SQRT = Spelling(FLOAT, "lib.sqrt({})", torch.sqrt, "tl.sqrt({})", "llvm.sqrt")
    EXP = Spelling(FLOAT, "lib.exp({})", torch.exp, "tl.exp({})", "llvm.exp")
    LOG = Spelling(FLOAT, "lib.log({})", torch.log, "tl.log({})", "llvm.log")
    SIGN = Spelling(FLOAT, "number({0} > 0) - number({0} < 0)", torch.sign, _SIGN, "vectors.sign")
    WHERE = Spelling(FLOAT, "{1} if {0} else {2}", torch.where, "tl.where({}, {}, {})", "select")

    LESS = Spelling(BOOL, "{} < {}", operator.lt, "{} < {}", "fcmp_ordered <")
    AT_MOST = Spelling(BOOL, "{} <= {}", operator.le, "{} <= {}", "fcmp_ordered <=")
    EQUAL = Spelling(BOOL, "{} == {}", operator.eq, "{} == {}", "fcmp_ordered ==")
    NOT = Spelling(BOOL, "not {}", torch.logical_not, "~{}", "not_")
    AND = Spelling(BOOL, "{} and {}", operator.and_, "{} & {}", "and_")
    OR = Spelling(BOOL, "{} or {}", operator.or_, "{} | {}", "or_")
    XOR = Spelling(BOOL, "{} != {}", operator.xor, "{} ^ {}", "xor")

    # For options and the step count only.
    POWER = Spelling(FLOAT, "power({}, {})")
    REMAINDER = Spelling(FLOAT, "{} % {}")
    FLOOR_DIV = Spelling(FLOAT, "{} // {}")
    HASH = Spelling(INT, "mix(int({}))")

    # For rounding and for 8-bit state.
    BITS = Spelling(INT, None, _as_int32, "{}.to(tl.int32, bitcast=True)", "bitcast")
    FROM_BITS = Spelling(FLOAT, None, _as_float32, "{}.to(tl.float32, bitcast=True)", "bitcast")
    INT_ADD = Spelling(INT, None, operator.add, _WRAPPING_ADD, "add")
    INT_MUL = Spelling(INT, None, operator.mul, _WRAPPING_MUL, "mul")
    INT_AND = Spelling(INT, None, operator.and_, "{} & {}", "and_")
    INT_XOR = Spelling(INT, None, operator.xor, "{} ^ {}", "xor")
    INT_SHIFT = Spelling(INT, None, operator.rshift, "{} >> {}", "ashr")
    INT_MAX = Spelling(INT, None, torch.clamp_min, "tl.maximum({}, {})", "vectors.larger")
    INT_MIN = Spelling(INT, None, torch.clamp_max, "tl.minimum({}, {})", "vectors.smaller")

    def __repr__(self) -> str:
        return self.name


def mix(counter: int) -> int:
    """A 31-bit hash of a step count or of a tensor's position: where its random stream starts."""
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        counter = (counter + 1) * multiplier % 2**32
        counter ^= counter >> 15
    return counter >> 1
