"""Turn a program over tiny or thin matrices into an elementwise program along their long axis.

For 3x3 and 1x1 kernels the row and column vectors are as large as the weights, and a row is
shorter than a vector register. Unrolled, each entry of a matrix is a value of its own, the sums
within a matrix are a few additions, and the kernel vectorises across matrices. Larger matrices
with one short side are unrolled along that side alone. Each becomes one row, along its other side.

A large channels_last kernel lies in memory by output channel, row, column and input channel. Its
columns are unrolled, and the input channels take their place: each output channel becomes a matrix
with a column for each input channel.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import NamedTuple

from .graph import Fact, Index, Node, Spread, Stored, Sum, apply, constant, node, spread
from .levels import COLUMN, COLUMN_AXIS, ELEMENT, HOST, ROW, ROW_AXIS, STACK_AXIS, TENSOR
from .operations import Op
from .tracing import Program

#: The most entries that an unrolled matrix may have.
LIMIT = 16


class Unrolling(NamedTuple):
    """The sides of a matrix that are unrolled. A side that is not unrolled is None.

    With `stack_as_columns`, the innermost axis of the stack takes the unrolled columns' place.
    """

    rows: int | None
    columns: int | None
    stack_as_columns: bool = False

    @property
    def long_axis(self) -> int:
        """The axis that the sweeps run along."""
        if self.rows is None:
            return ROW_AXIS
        return COLUMN_AXIS if self.columns is None else STACK_AXIS


def _add(a: Node, b: Node) -> Node:
    return apply(Op.ADD, a, b)


def _larger(a: Node, b: Node) -> Node:
    return apply(Op.WHERE, apply(Op.LESS, a, b), b, a)


def unrolled(program: Program, how: Unrolling) -> Program:
    """`program` for matrices with exactly these sides, with one element for each long index."""
    rows, columns = how.rows, how.columns

    def new_level(value: Node) -> int:
        if value.level & how.long_axis:
            return ELEMENT
        if value.level & STACK_AXIS:
            return COLUMN if how.stack_as_columns else ROW
        return HOST if value.level == HOST else TENSOR

    def entries(axes: int) -> list[tuple[int, int]]:
        height = rows if rows and axes & ROW_AXIS else 1
        width = columns if columns and axes & COLUMN_AXIS else 1
        return list(itertools.product(range(height), range(width)))

    def at(value: Node, i: int, j: int) -> Node:
        row = i if value.level & ROW_AXIS else 0
        column = j if value.level & COLUMN_AXIS else 0
        return entry(value, row, column)

    @functools.cache
    def entry(value: Node, i: int, j: int) -> Node:
        level = new_level(value)
        match value.source:
            case Fact.ROWS if rows is not None:
                return constant(rows)
            case Fact.COLUMNS if columns is not None:
                return constant(columns)
            case Stored() | Index() as whole:
                parts = entries(value.level)
                part = dataclasses.replace(whole, parts=len(parts), part=parts.index((i, j)))
                return node(part, level, kind=value.kind)
            case Sum(largest) as kind:
                (terms,) = value.args
                own = [at(terms, i + a, j + b) for a, b in entries(terms.level & ~value.level)]
                total = functools.reduce(_larger if largest else _add, own)
                return total if level == new_level(terms) else node(kind, level, total)
            case Spread():
                return spread(at(value.args[0], i, j), level)
            case Op() as op:
                args = [at(arg, i, j) for arg in value.args]
                if op is Op.DIV and args[1] is constant(1) and args[0].level == level:
                    return args[0]
                return node(op, level, *args, kind=value.kind)
        return value

    stores = {
        name: tuple(spread(at(value, *x), new_level(value)) for x in entries(value.level))
        for name, (value,) in program.stores.items()
    }
    return dataclasses.replace(program, stores=stores)
