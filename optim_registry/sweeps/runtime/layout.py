"""How a tensor's axes and memory map onto a stack of matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.levels import COLUMN, COLUMN_AXIS, ELEMENT, MATRIX, ROW, ROW_AXIS, STACK_AXIS
from ..compiler.tracing import Program, View
from ..compiler.unrolling import LIMIT, Unrolling

Shape = tuple[int, ...]

#: With fewer rows in all, or a single matrix with fewer columns, a kernel of its own does not pay.
_MANY = 2048
#: The rows of a larger matrix lie too far apart for one prefetch, and too near for one each.
_SMALL_MATRIX = 512


class Stack(NamedTuple):
    """The sizes of a stack of matrices, or of a piece of one."""

    matrices: int
    rows: int
    columns: int

    def pieces(self, piece: Stack) -> Stack:
        """How many pieces of this size cover the stack, along each axis."""
        return Stack(*(-(-size // side) for size, side in zip(self, piece, strict=True)))

    @property
    def size(self) -> int:
        """Its elements."""
        return self.matrices * self.rows * self.columns


def roles(view: View, rank: int) -> Shape:
    """The axis of the stack that each dimension of a tensor belongs to."""
    if view == "flat":
        return (COLUMN_AXIS,) * rank
    if view == "channels":
        return (ROW_AXIS,) + (COLUMN_AXIS,) * (rank - 1)
    if view == "channels, transposed":
        return (COLUMN_AXIS,) + (ROW_AXIS,) * (rank - 1)
    last_two = (ROW_AXIS, COLUMN_AXIS) if view == "last_two" else (COLUMN_AXIS, ROW_AXIS)
    return (STACK_AXIS,) * (rank - 2) + last_two


@functools.lru_cache(4096)
def kept(dims: Shape, view: View, level: int) -> Shape:
    """Those of a tensor's sizes that a value at `level` has too."""
    return tuple(n for n, role in zip(dims, roles(view, len(dims)), strict=True) if role & level)


@functools.lru_cache(4096)
def matrices(shape: Shape, view: View) -> Stack:
    """The stack that a tensor of this shape is seen as."""
    axes = STACK_AXIS, ROW_AXIS, COLUMN_AXIS
    return Stack(*(math.prod(kept(shape, view, axis)) for axis in axes))


def tiny_matrix(shape: Shape, view: View) -> Unrolling | None:
    """The sides of each matrix, if the tensor is a stack that is best unrolled."""
    count, rows, columns = matrices(shape, view)
    return Unrolling(rows, columns) if count > 1 and 0 < rows * columns <= LIMIT else None


def thin_matrix(shape: Shape, program: Program) -> Unrolling | None:
    """The short side, if it is less than a vector and the rule has values along the other."""
    count, rows, columns = stack = matrices(shape, program.view)
    if not stack.size or not program.levels & {ROW, COLUMN}:
        return None
    has_many_rows = count * rows >= _MANY
    if columns < min(rows, LIMIT):
        return Unrolling(None, columns) if has_many_rows else None
    if rows >= LIMIT or COLUMN not in program.levels:
        return None
    if columns >= _MANY or (has_many_rows and rows * columns <= _SMALL_MATRIX):
        return Unrolling(rows, None)
    return None


def channels_last_kernel(shape: Shape, strides: Shape, view: View) -> Unrolling | None:
    """The columns, if they are few and part of the stack lies inside the matrices in memory."""
    columns = matrices(shape, view).columns
    if columns <= LIMIT and _arrange(shape, strides, view, unrolled=True).planar:
        return Unrolling(None, columns, stack_as_columns=True)
    return None


def swept(stack: Stack, level: int) -> Stack:
    """The stack that a sweep at `level` runs over."""
    count, rows, columns = stack
    stacks = {
        ELEMENT: stack,
        ROW: Stack(1, count, rows),
        COLUMN: Stack(1, count, columns),
        MATRIX: Stack(1, 1, count),
    }
    return stacks.get(level, Stack(1, 1, 1))


def same_strides(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two tensors of this shape keep their elements in the same order and spacing."""
    return (
        a == b or 0 in shape or all(n == 1 or x == y for n, x, y in zip(shape, a, b, strict=True))
    )


class Layout(NamedTuple):
    """The memory order in which a kernel reads a weight, its gradient and its state."""

    shape: Shape
    view: View
    order: Shape  # dimensions, outermost first
    stack: Stack
    planar: bool = False  # unrolled, and each entry of the matrices is a run of its own

    @functools.lru_cache(4096)  # noqa: B019
    def strides(self, level: int = ELEMENT) -> Shape:
        """The strides of a dense tensor at `level`."""
        axes = roles(self.view, len(self.shape))
        strides, step = [0] * len(axes), 1
        for dim in reversed(self.order):
            if axes[dim] & level:
                strides[dim], step = step, step * max(self.shape[dim], 1)
        return kept(tuple(strides), self.view, level)


@functools.lru_cache(4096)
def arrange(shape: Shape, strides: Shape | None, view: View, unrolling: Unrolling | None) -> Layout:
    """The weight's own memory order if a kernel can read it, and otherwise the contiguous one."""
    if unrolling is not None and unrolling.stack_as_columns:
        layout = _arrange(shape, strides, view, unrolled=True)
        _, outer, inner = layout.stack
        return layout._replace(stack=Stack(outer, matrices(shape, view).rows, inner))
    is_stack = unrolling is not None and unrolling.long_axis == STACK_AXIS
    layout = _arrange(shape, strides, view, is_stack)
    if unrolling is None or is_stack:
        return layout
    count, rows, columns = layout.stack
    if unrolling.rows is None:
        return layout._replace(stack=Stack(1, count, rows))
    return layout._replace(stack=Stack(1, count, columns), planar=unrolling.rows > 1)


def is_in_order(shape: Shape, strides: Shape, view: View) -> bool:
    """Whether a tensor is dense, and lies in memory by matrices, rows and columns of this view."""
    return same_strides(shape, strides, arrange(shape, strides, view, None).strides())


def _arrange(shape: Shape, strides: Shape | None, view: View, unrolled: bool) -> Layout:
    axes, dims = roles(view, len(shape)), tuple(range(len(shape)))
    count, rows, columns = matrices(shape, view)
    stack = Stack(1, 1, count) if unrolled else Stack(count, rows, columns)
    if strides is not None:
        order = tuple(sorted(dims, key=lambda dim: -strides[dim]))
        sizes = [(axes[dim], shape[dim]) for dim in order if shape[dim] != 1]
        # Unrolled, part of the stack may lie inside the matrices, as in channels_last.
        lanes = 1
        while unrolled and sizes and sizes[-1][0] == STACK_AXIS:
            lanes *= sizes.pop()[1]
        planar = lanes > 1 and rows * columns > 1
        in_memory = Stack(1, count // lanes, lanes) if planar else stack
        layout = Layout(shape, view, order, in_memory, planar)
        ordered = [axis for axis, _ in sizes]
        if ordered == sorted(ordered) and same_strides(shape, strides, layout.strides()):
            return layout
    return Layout(shape, view, tuple(sorted(dims, key=axes.__getitem__)), stack)
