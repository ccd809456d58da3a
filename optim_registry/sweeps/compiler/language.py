"""The arithmetic that a rule is written in.

A `Value` stands for numbers that do not exist yet. Each of Python's operators on it either adds
to the expression graph, or raises and says what to write instead. A condition, such as `g > 0`,
counts as 1 or 0 in arithmetic.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec

import numpy as np
import torch

from . import graph
from .graph import ONE, ZERO, MatrixFunction, Node, Option, Sum
from .levels import COLUMN, ELEMENT, HOST, MATRIX, ROW, TENSOR
from .operations import Kind, Op
from .scalars import evaluator, on_numbers

_Arguments = ParamSpec("_Arguments")
_COMPARISONS = (Op.LESS, Op.AT_MOST, Op.EQUAL)


def _refused(advice: str) -> Callable[..., NoReturn]:
    def refuse(self: Value, *args: Any) -> NoReturn:
        raise TypeError(f"a rule runs on symbols, not on numbers or tensors: {advice}")

    return refuse


class Value:
    """A symbol for a number of each element, row, column, matrix or tensor, or for an option."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # numpy's numbers then leave an operator to us

    def __init__(self, node: Node) -> None:
        self.node = node

    def __add__(self, other: Number) -> Value:
        return _arithmetic(Op.ADD, self, other)

    def __sub__(self, other: Number) -> Value:
        return _arithmetic(Op.SUB, self, other)

    def __rsub__(self, other: float) -> Value:
        return _arithmetic(Op.SUB, other, self)

    def __mul__(self, other: Number) -> Value:
        return _arithmetic(Op.MUL, self, other)

    def __truediv__(self, other: Number) -> Value:
        return _arithmetic(Op.DIV, self, other)

    def __rtruediv__(self, other: float) -> Value:
        return _arithmetic(Op.DIV, other, self)

    def __neg__(self) -> Value:
        return self * -1

    def __pos__(self) -> Value:
        return self * 1

    def __abs__(self) -> Value:
        return _arithmetic(Op.ABS, self)

    def __pow__(self, exponent: Number) -> Value:
        if as_number(exponent) is graph.constant(2):
            return self * self
        return _on_host(
            Op.POWER, "a power other than 2: use *, /, sqrt(), exp() and log()", self, exponent
        )

    def __rpow__(self, base: float) -> Value:
        return Value(as_number(base)) ** self

    def __mod__(self, other: Number) -> Value:
        return _on_host(Op.REMAINDER, "%: use where()", self, other)

    def __rmod__(self, other: float) -> Value:
        return Value(as_number(other)) % self

    def __floordiv__(self, other: Number) -> Value:
        return _on_host(Op.FLOOR_DIV, "//: use /", self, other)

    def __rfloordiv__(self, other: float) -> Value:
        return Value(as_number(other)) // self

    def __lt__(self, other: Number) -> Value:
        return _arithmetic(Op.LESS, self, other)

    def __le__(self, other: Number) -> Value:
        return _arithmetic(Op.AT_MOST, self, other)

    def __gt__(self, other: Number) -> Value:
        return _arithmetic(Op.LESS, other, self)

    def __ge__(self, other: Number) -> Value:
        return _arithmetic(Op.AT_MOST, other, self)

    def __eq__(self, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return False  # as for any number
        return _arithmetic(Op.EQUAL, self, other)

    def __ne__(self, other: Any) -> Any:
        equal = self == other
        return True if equal is False else ~equal

    def __and__(self, other: Number) -> Value:
        return _logic(Op.AND, self, other)

    def __or__(self, other: Number) -> Value:
        return _logic(Op.OR, self, other)

    def __xor__(self, other: Number) -> Value:
        return _logic(Op.XOR, self, other)

    def __invert__(self) -> Value:
        return _logic(Op.NOT, self)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __bool__(self) -> bool:
        return _decide(as_condition(self))

    __float__ = __int__ = __index__ = __round__ = __trunc__ = _refused(
        "use operators, and the functions of optim_registry.sweeps in place of math's or torch's"
    )
    __hash__ = _refused("compare with == and combine with |, in place of a set or a dict")
    __len__ = __iter__ = __getitem__ = _refused("use x.size, or row_sum() and its kin")
    __matmul__ = __rmatmul__ = _refused("there is no @; use tensor_sum(a * b), or map_matrices()")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refused("use * or / in place of a shift")
    __divmod__ = __rdivmod__ = _refused("use // and % in place of divmod()")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a rule runs on symbols, which have no {name!r}: use operators, and the functions "
            "of optim_registry.sweeps"
        )


Number = Value | float


def as_number(x: Number) -> Node:
    """The node of `x` as a float."""
    if isinstance(x, Value):
        return graph.apply(Op.WHERE, x.node, ONE, ZERO) if x.node.kind is Kind.BOOL else x.node
    if not isinstance(x, numbers.Real | np.bool_):
        raise TypeError(f"a rule computes with its symbols and plain numbers, not with {type(x)}")
    return graph.constant(float(x))


def as_condition(x: Number) -> Node:
    """The node of `x` as a condition. A number holds if it is not 0."""
    if isinstance(x, Value) and x.node.kind is Kind.BOOL:
        return x.node
    return graph.apply(Op.NOT, graph.apply(Op.EQUAL, as_number(x), ZERO))


def _arithmetic(op: Op, *operands: Number) -> Value:
    return Value(graph.apply(op, *map(as_number, operands)))


def _on_host(op: Op, what: str, *operands: Number) -> Value:
    result = _arithmetic(op, *operands)
    if result.node.level != HOST:
        raise TypeError(f"only options and the step count take {what}")
    return result


def _logic(op: Op, *operands: Number) -> Value:
    for x in operands:
        if not (x.node.kind is Kind.BOOL if isinstance(x, Value) else isinstance(x, bool)):
            raise TypeError("&, |, ^ and ~ take conditions, each in brackets: (a > 0) & (b != 0)")
    return Value(graph.apply(op, *map(as_condition, operands)))


def _decide(condition: Node) -> bool:
    """Whether a condition holds, if the signs of options settle that: only they are compiled in."""
    op, args = condition.source, condition.args
    assert isinstance(op, Op)
    if op not in _COMPARISONS:
        return bool(on_numbers(op, *map(_decide, args)))
    if ZERO in args and all(arg is ZERO or isinstance(arg.source, Option) for arg in args):
        signs = [arg.source.sign if isinstance(arg.source, Option) else 0 for arg in args]
        return bool(on_numbers(op, *signs))
    raise TypeError(
        "in a rule, if, and, or, not, min() and max() can only compare an option with 0: "
        "use where(), &, |, ~, minimum() and maximum() for the rest"
    )


def _public(function: Callable[_Arguments, Value]) -> Callable[_Arguments, Value]:
    """Make a function of the language also serve for plain numbers, and for the reference's values.

    The contract's reference runs a rule on real tensors. Its values have a `__sweep__` method,
    which is handed the call.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def dispatch(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        arguments = signature.bind(*args, **kwargs).args
        for argument in arguments:
            if hasattr(argument, "__sweep__"):
                return argument.__sweep__(function.__name__, *arguments)
        result = function(*args, **kwargs)
        if result.node.level != HOST or any(isinstance(x, Value) for x in arguments):
            return result
        (number,) = evaluator((result.node,))({}, 1)
        return float(number)

    return dispatch


@_public
def sqrt(x: Number) -> Value:
    """The square root."""
    return _arithmetic(Op.SQRT, x)


@_public
def exp(x: Number) -> Value:
    """e to the power of `x`."""
    return _arithmetic(Op.EXP, x)


@_public
def log(x: Number) -> Value:
    """The natural logarithm."""
    return _arithmetic(Op.LOG, x)


@_public
def sign(x: Number) -> Value:
    """1 above zero, -1 below it, and otherwise 0."""
    return _arithmetic(Op.SIGN, x)


@_public
def where(condition: Value, a: Number, b: Number) -> Value:
    """`a` where the condition holds and `b` elsewhere. Both are always computed."""
    return Value(graph.apply(Op.WHERE, as_condition(condition), as_number(a), as_number(b)))


@_public
def maximum(a: Number, b: Number) -> Value:
    """The larger of the two. A NaN in `a` is kept."""
    return where(_arithmetic(Op.LESS, a, b), b, a)


@_public
def minimum(a: Number, b: Number) -> Value:
    """The smaller of the two. A NaN in `a` is kept."""
    return where(_arithmetic(Op.LESS, b, a), b, a)


@_public
def row_sum(x: Value) -> Value:
    """The sum of each row's elements."""
    return Value(graph.node(Sum(), ROW, graph.spread(as_number(x), ELEMENT)))


@_public
def column_sum(x: Value) -> Value:
    """The sum of each column's elements."""
    return Value(graph.node(Sum(), COLUMN, graph.spread(as_number(x), ELEMENT)))


@_public
def matrix_sum(x: Value) -> Value:
    """The sum over each matrix, of a value per element, row or column."""
    terms = as_number(x)
    if terms.level not in (ELEMENT, ROW, COLUMN):
        raise TypeError("matrix_sum() takes a value per element, row or column")
    if terms.level == ELEMENT:
        terms = row_sum(x).node
    return Value(graph.node(Sum(), MATRIX, terms))


def _over_tensor(function: str, kind: Sum, terms: Node) -> Value:
    if terms.level in (HOST, TENSOR):
        raise TypeError(f"{function}() takes a value that varies within the tensor")
    return Value(graph.node(kind, TENSOR, terms))


@_public
def tensor_sum(x: Value) -> Value:
    """The sum over each whole tensor, of a value per element, row, column or matrix."""
    return _over_tensor("tensor_sum", Sum(), as_number(x))


def _without_nan(x: Value) -> Node:
    """Devices and collectives disagree on the maximum of a NaN. As infinity it is never lost."""
    return as_number(where(x == x, x, math.inf))  # noqa: PLR0124


@_public
def row_max(x: Value) -> Value:
    """The largest of each row's elements. A NaN counts as infinity."""
    return Value(graph.node(Sum(largest=True), ROW, graph.spread(_without_nan(x), ELEMENT)))


@_public
def tensor_max(x: Value) -> Value:
    """The largest value in each whole tensor. A NaN counts as infinity."""
    return _over_tensor("tensor_max", Sum(largest=True), _without_nan(x))


def map_matrices(
    function: Callable[..., torch.Tensor],
    x: Value,
    *numbers: Number,
    choose_dtype: Callable[[torch.device, int, int], torch.dtype] | None = None,
) -> Value:
    """A function of each whole matrix of `x`, computed with torch. A rule may have one.

    `function(matrices, *numbers)` gets a tensor of (count, rows, columns) and floats. It returns
    a tensor of that shape, and may overwrite the one that it was given. `numbers` may depend on
    options and the step count. `choose_dtype(device, rows, columns)` may pick bfloat16 for the
    matrices, in place of float32.
    """
    if hasattr(x, "__sweep__"):  # the contract's reference, as in `_public`
        result: Value = x.__sweep__("map_matrices", function, x, *numbers)
        return result
    arguments = list(map(as_number, numbers))
    if any(argument.level != HOST for argument in arguments):
        raise TypeError("the numbers of map_matrices() may depend on options and the step only")
    call = MatrixFunction(function, choose_dtype)
    return Value(graph.node(call, ELEMENT, graph.spread(as_number(x), ELEMENT), *arguments))
