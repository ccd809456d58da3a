"""Blocks: what one Triton program holds at a time, and how it walks through its tile."""

from __future__ import annotations

from typing import NamedTuple

from ...compiler.levels import COLUMN, COLUMN_AXIS, ELEMENT, ROW_AXIS, STACK_AXIS, TENSOR
from ...compiler.schedule import FIRST_STATE_OPERAND, Sweep
from ...runtime.layout import Stack
from ...runtime.memory import ALIGNMENT
from ..tables import Cut


class Tuning(NamedTuple):
    """The free choices. `python -m benchmarks.blocks` times others on a GPU.

    Attributes:
        warps: Of each program. One warp adds its sums with no barrier.
        thread_bytes: What each thread loads before it computes. This sets the registers.
        warp_elements: The least that a warp takes on, so that reading the tables is worth it.
        widest: The most columns in a block of a matrix.
    """

    warps: int = 1
    thread_bytes: int = 128
    warp_elements: int = 4096
    widest: int = 256


TUNING = Tuning()

_WARP = 32  # threads
# The most elements of a thread: in a sweep with no state and at most one sum, in any other, and
# where each element needs an access of its own. More would take over 128 registers.
_MOST_IF_LIGHT, _MOST, _MOST_IF_UNALIGNED = 16, 8, 4
_NARROW = (4, 16, 64)  # the widths of blocks for narrow matrices. Each is more code to compile.
_LEAST_ROWS = 128  # rows of a tile with column sums: each tile costs a row of partials
_SMALL_SWEEP_REPEATS = 4
_FEW_PARTIALS, _MANY_PARTIALS = 2, 16  # loaded at once by a fold
# A thread's partials in a fold over a whole tensor: of each sum, and of all its sums together.
_PARTIALS_OF_EACH, _PARTIALS_OF_ALL = 8, 24
#: Rows this far apart start at the same place within a 32-byte sector, in every dtype.
_PERIOD = 16
#: In a matrix with fewer rows or columns, shifted tiles would be mostly empty.
_WORTH_SHIFTING = 256


class Block(NamedTuple):
    """All that a sweep's code is specialised for.

    Attributes:
        along, repeats: A tile is this many blocks, along this axis.
        vector: The elements of one access. Every row of every operand starts at a multiple of it.
        period: A tile takes every `period`-th row. If that is not 1, its columns are shifted so
            that each access starts at a sector, though the rows do not.
        partials: How many partial sums a fold loads at once.
    """

    shape: Stack
    along: int
    repeats: int
    vector: int = 1
    period: int = 1
    partials: int = _FEW_PARTIALS

    @property
    def tile(self) -> Stack:
        """The elements of one program."""
        axes = STACK_AXIS, ROW_AXIS, COLUMN_AXIS
        factors = (self.repeats if axis == self.along else 1 for axis in axes)
        return Stack(*(side * factor for side, factor in zip(self.shape, factors, strict=True)))

    def cut(self, stack: Stack) -> Cut:
        """The tiles that cover `stack`."""
        rows, columns = -(-stack.rows // self.period), stack.columns + self.period - 1
        counts = stack._replace(rows=rows, columns=columns).pieces(self.tile)
        return Cut(self.tile, counts._replace(rows=counts.rows * self.period))


def _power_at_least(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _power_at_most(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def _fit(stack: Stack, area: int) -> tuple[Stack, int]:
    """A block of `area` elements that suits `stack`, and the axis to repeat it along."""
    if stack.matrices == stack.rows == 1:
        return Stack(1, 1, area), COLUMN_AXIS
    height, width = _power_at_least(stack.rows), _power_at_least(stack.columns)
    if stack.matrices > 1 and height * width <= area:
        return Stack(area // (height * width), height, width), STACK_AXIS
    width = min([narrow for narrow in _NARROW if narrow >= width] + [TUNING.widest, area])
    return Stack(1, area // width, width), ROW_AXIS


def _for_elements(sweep: Sweep, stack: Stack, aligned: bool) -> Block:
    loaded = sum(load.operand.dtype.itemsize for load in sweep.loads)
    operands = [x.operand for x in sweep.loads] + [x.operand for x in sweep.stores]
    light = len(sweep.sums) <= 1 and all(x.number < FIRST_STATE_OPERAND for x in operands)
    most = _MOST_IF_LIGHT if light else _MOST
    each = min(_power_at_most(TUNING.thread_bytes // max(loaded, 1)), most)
    if sweep.parts > 1:
        each = 1  # one tiny matrix
    # Wider accesses to a 16-bit operand would leave gaps between a warp's accesses to the state.
    vector = min(each, ALIGNMENT // max((x.dtype.itemsize for x in operands), default=4))
    if not aligned or stack.columns % vector:
        each, vector = min(each, _MOST_IF_UNALIGNED), 1

    shape, along = _fit(stack, TUNING.warps * _WARP * each)
    repeats = _power_at_least(TUNING.warps * TUNING.warp_elements // (shape.size * sweep.parts))
    period = 1
    if along == ROW_AXIS:
        if sweep.sums_by(COLUMN):
            repeats = max(repeats, _LEAST_ROWS // shape.rows)
        starts_anywhere = vector == 1 and sweep.parts == 1 and stack.columns % _PERIOD != 0
        if starts_anywhere and min(stack.rows, stack.columns) >= _WORTH_SHIFTING:
            period = _PERIOD
    return Block(shape, along, repeats, vector, period)


def block(sweep: Sweep, stack: Stack, aligned: bool, partials: int) -> Block:
    """The block of a sweep over `stack`.

    `aligned` says that the weight starts at a multiple of 16 bytes, as state always does.
    `partials` is the most partial sums of any value that the sweep folds.
    """
    threads = TUNING.warps * _WARP
    if sweep.level == ELEMENT:
        return _for_elements(sweep, stack, aligned)
    if sweep.level == TENSOR:
        each = min(_power_at_most(_PARTIALS_OF_ALL // max(len(sweep.reads), 1)), _PARTIALS_OF_EACH)
        return Block(Stack(1, 1, 1), COLUMN_AXIS, 1, partials=threads * each)
    if partials > _MANY_PARTIALS:  # a long fold waits for memory, so spread it over many programs
        at_once = max(_MANY_PARTIALS // len(sweep.reads), _FEW_PARTIALS)
        return Block(*_fit(stack, threads), repeats=1, partials=at_once)
    return Block(*_fit(stack, threads * _MOST_IF_UNALIGNED), repeats=_SMALL_SWEEP_REPEATS)
