"""A schedule: the sweeps and typed instructions that the compiler hands to a back end."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .graph import Constant, Fact, Index, Spread
from .levels import ELEMENT, MATRIX, ROW
from .operations import Kind, Op

#: The numbers of the first operands. The states follow, in the program's order.
WEIGHT_OPERAND, GRAD_OPERAND, FIRST_STATE_OPERAND = range(3)


class Dtypes(NamedTuple):
    """The dtypes of a weight, of its gradient, and of its arithmetic, state and scratch."""

    weight: torch.dtype
    grad: torch.dtype
    working: torch.dtype


@dataclass(frozen=True)
class Operand:
    """A weight, gradient or state in memory, and the dtype that it is stored in."""

    number: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Load:
    """Read an operand. Unrolled, an operand has several `parts` for each element of the sweep."""

    operand: Operand
    parts: int
    part: int


@dataclass(frozen=True)
class Buffer:
    """Scratch that carries a value from one sweep to later ones. As an instruction: read it.

    `largest` says that its sum is a maximum.
    """

    number: int
    level: int
    largest: bool = False

    @property
    def empty_sum(self) -> float:
        """Its value for no terms at all."""
        return -math.inf if self.largest else 0.0


@dataclass(frozen=True)
class Scalar:
    """Read one of the numbers that Python has computed for this step, or the gradients' factor."""

    number: int
    is_factor: bool = False


class Instruction(NamedTuple):
    """One value of a sweep. `args` are the positions of earlier instructions."""

    source: Op | Constant | Scalar | Fact | Load | Index | Buffer | Spread
    kind: Kind
    args: tuple[int, ...] = ()


class Store(NamedTuple):
    """Write an operand, from the position of each of its parts."""

    operand: Operand
    positions: tuple[int, ...]


class Output(NamedTuple):
    """Fill a buffer from the value at a position."""

    buffer: Buffer
    position: int


class Sweep(NamedTuple):
    """One pass over every element, row, column, matrix or tensor.

    Attributes:
        stores: The operands that it writes.
        exports: Values that it leaves in buffers as they are.
        sums: Values that it adds up into buffers of a lower level.
    """

    level: int
    code: tuple[Instruction, ...]
    stores: tuple[Store, ...] = ()
    exports: tuple[Output, ...] = ()
    sums: tuple[Output, ...] = ()

    @property
    def loads(self) -> list[Load]:
        """What it reads of the operands."""
        return [x.source for x in self.code if isinstance(x.source, Load)]

    @property
    def reads(self) -> list[Buffer]:
        """The buffers that it reads."""
        return [x.source for x in self.code if isinstance(x.source, Buffer)]

    @property
    def parts(self) -> int:
        """The most parts that any of its operands has."""
        counts = [load.parts for load in self.loads] + [len(x.positions) for x in self.stores]
        return max(counts, default=1)

    def span(self, buffer: Buffer) -> int:
        """How a buffer varies over this sweep's own rows and columns.

        A sweep over rows or columns lays them along its columns, with one row per matrix.
        """
        if buffer.level == self.level:
            return ELEMENT
        return ROW if buffer.level == MATRIX else buffer.level

    def sums_by(self, span: int) -> list[Buffer]:
        """Those of its sums that have this span."""
        return [x.buffer for x in self.sums if self.span(x.buffer) == span]


class Schedule(NamedTuple):
    """All that a back end compiles.

    Attributes:
        dtype: That of the arithmetic and of the buffers.
        banded: Whether a few rows at a time, a *band*, go through all the sweeps. A buffer then
            holds one band, so it may have a value for each element.
    """

    dtype: torch.dtype
    operands: tuple[Operand, ...]
    buffers: tuple[Buffer, ...]
    scalar_count: int
    sweeps: tuple[Sweep, ...]
    banded: bool = False

    @property
    def factor(self) -> Scalar | None:
        """The scalar that holds the gradients' factor, if there is one."""
        sources = (x.source for sweep in self.sweeps for x in sweep.code)
        return next((x for x in sources if isinstance(x, Scalar) and x.is_factor), None)
