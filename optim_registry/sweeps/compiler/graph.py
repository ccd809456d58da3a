"""The expression graph that tracing a rule leaves behind."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch

from .levels import ELEMENT, HOST, MATRIX, ROW
from .operations import Kind, Op


@dataclass(frozen=True)
class Constant:
    """A number that is compiled in."""

    number: float


@dataclass(frozen=True)
class Option:
    """A numeric option, or one `item` of a tuple of numbers. Only its sign is compiled in."""

    name: str
    item: int | None
    sign: int


@dataclass(frozen=True)
class Step:
    """The tensor's step count."""


@dataclass(frozen=True)
class GradFactor:
    """The number that all gradients are yet to be multiplied by. It may be on the device."""


class Fact(enum.Enum):
    """A number that is fixed for each tensor. The salt starts the tensor's own random stream."""

    SALT = "salt"
    SIZE = "size"
    ROWS = "rows"
    COLUMNS = "columns"


@dataclass(frozen=True)
class Stored:
    """The weight, the gradient or a state, before the step. Unrolling splits it into `parts`."""

    name: str
    parts: int = 1
    part: int = 0


@dataclass(frozen=True)
class Index:
    """Each element's place in the weight's memory. Unrolling splits it into `parts`."""

    parts: int = 1
    part: int = 0


@dataclass(frozen=True)
class Sum:
    """The sum of the node's argument over the axes that the node lacks, or its `largest` term.

    A maximum is scheduled, folded and all-reduced just as a sum is, so it goes by that name.
    """

    largest: bool = False


@dataclass(frozen=True)
class Spread:
    """The node's argument, repeated along the axes that it lacks."""


@dataclass(frozen=True)
class MatrixFunction:
    """A function of the whole matrices of the node's first argument. The others are numbers."""

    compute: Callable[..., torch.Tensor]
    choose_dtype: Callable[[torch.device, int, int], torch.dtype] | None


Source = (
    Op
    | Constant
    | Option
    | Step
    | GradFactor
    | Fact
    | Stored
    | Index
    | Sum
    | Spread
    | MatrixFunction
)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value of a rule. `phase` counts the sums that must finish, in turn, before it."""

    source: Source
    level: int
    kind: Kind
    args: tuple[Node, ...]
    phase: int


@functools.cache
def _intern(source: Source, level: int, kind: Kind, args: tuple[Node, ...]) -> Node:
    phase = max((arg.phase for arg in args), default=0)
    if isinstance(source, Sum):
        phase += 1
    return Node(source, level, kind, args, phase)


def node(source: Source, level: int, *args: Node, kind: Kind = Kind.FLOAT) -> Node:
    """The one node with this meaning, so that a repeated expression is computed once."""
    return _intern(source, level, kind, args)


def constant(number: float) -> Node:
    """A float."""
    return node(Constant(float(number)), HOST)


def integer(number: int) -> Node:
    """An integer, wrapped to 32 bits as it is in the kernels."""
    return node(Constant((number + 2**31) % 2**32 - 2**31), HOST, kind=Kind.INT)


ZERO, ONE = constant(0), constant(1)


def apply(op: Op, *args: Node) -> Node:
    """The result of an elementwise operation."""
    if op in (Op.MUL, Op.DIV) and args[1] is ONE:
        return args[0]
    if op is Op.MUL and args[0] is ONE:
        return args[1]
    level = functools.reduce(operator.or_, (arg.level for arg in args))
    return node(op, level, *(_readable_at(level, arg) for arg in args), kind=op.value.result)


def spread(value: Node, level: int) -> Node:
    """`value`, repeated along the axes of `level` that it lacks."""
    if value.level == level:
        return value
    return node(Spread(), level, _readable_at(level, value))


def _readable_at(level: int, value: Node) -> Node:
    """`value` in a form that a sweep at `level` can read: buffers hold floats, for one axis."""
    if value.kind is Kind.BOOL and value.level != level:
        return apply(Op.LESS, ZERO, spread(apply(Op.WHERE, value, ONE, ZERO), level))
    if value.level == MATRIX and level == ELEMENT:
        return spread(value, ROW)
    return value


def reachable(
    roots: Iterable[Node], is_computed: Callable[[Node], bool] = lambda _: True
) -> list[Node]:
    """`roots` and all that they depend on, each after its arguments.

    The search ends at a node that is not computed, because its value is there already.
    """
    order: dict[Node, None] = {}

    def visit(value: Node) -> None:
        if value not in order:
            if is_computed(value):
                for arg in value.args:
                    visit(arg)
            order[value] = None

    for root in roots:
        visit(root)
    return list(order)


def substituted(
    stores: Mapping[str, tuple[Node, ...]], replacements: Mapping[Node, Node]
) -> dict[str, tuple[Node, ...]]:
    """`stores`, with other nodes of the same levels in place of some."""
    new = dict(replacements)
    roots = (value for parts in stores.values() for value in parts)
    for value in reachable(roots, lambda x: x not in replacements):
        if value not in new:
            args = (new[arg] for arg in value.args)
            new[value] = node(value.source, value.level, *args, kind=value.kind)
    return {name: tuple(new[value] for value in parts) for name, parts in stores.items()}
