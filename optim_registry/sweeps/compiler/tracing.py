"""Run a rule once on symbols, and keep what it did as a `Program`."""

from __future__ import annotations

import functools
import math
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch

from .graph import (
    ZERO,
    Fact,
    MatrixFunction,
    Node,
    Option,
    Step,
    Stored,
    Sum,
    node,
    reachable,
    spread,
)
from .language import Number, Value, as_number
from .levels import COLUMN, ELEMENT, HOST, ROW, TENSOR

WEIGHT, GRAD = "<weight>", "<grad>"
LEVELS = {"element": ELEMENT, "row": ROW, "column": COLUMN, "tensor": TENSOR}

MatrixView = Literal["channels", "last_two"]
View = Literal["flat", MatrixView, "channels, transposed", "last_two, transposed"]
StateDtype = Literal["float32", "bfloat16", "int8"]


class StateSpec(NamedTuple):
    """One state, as the rule asked for it. `Tensors.state` describes the fields."""

    level: int
    initial: Node
    square: bool = False
    exact: bool = False

    @property
    def starts_as_weight(self) -> bool:
        """Whether it starts as a copy of the weight, and not from a number."""
        return self.level == ELEMENT and self.initial.source == Stored(WEIGHT)


@dataclass(frozen=True, eq=False)
class Program:
    """One step of one rule.

    Attributes:
        view: How a tensor's dimensions become a stack of matrices.
        state: The state that it keeps.
        stores: The new value of the weight and of each state that changes: one node, or one for
            each part once it is unrolled.
        state_dtype: How the states that have a value for each element are stored.
        scale_level: In 8 bits, whether each row has a scale, or the whole tensor shares one.
    """

    view: View
    state: Mapping[str, StateSpec]
    stores: Mapping[str, tuple[Node, ...]]
    state_dtype: StateDtype = "float32"
    scale_level: int = TENSOR

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """All that the step computes, in an order that is the same in every process."""
        return reachable(value for parts in self.stores.values() for value in parts)

    @functools.cached_property
    def matrix_call(self) -> Node | None:
        """Its function of whole matrices, if it has one."""
        calls = [value for value in self.nodes if isinstance(value.source, MatrixFunction)]
        if len(calls) > 1:
            raise ValueError("a rule may call map_matrices() once: do all its work in one function")
        return calls[0] if calls else None

    @functools.cached_property
    def levels(self) -> frozenset[int]:
        """Those of its values and of its states."""
        return frozenset([x.level for x in self.nodes] + [x.level for x in self.state.values()])

    @property
    def has_rows(self) -> bool:
        """Whether its sweeps must tell rows and columns apart."""
        return not self.levels | {self.scale_level} <= {HOST, TENSOR, ELEMENT}

    @functools.cached_property
    def starting_options(self) -> frozenset[str]:
        """The options that set a state's first value, and have no effect after that."""
        first_values = reachable(spec.initial for spec in self.state.values())
        return _options_in(first_values) - _options_in(self.nodes)

    @functools.cached_property
    def elementwise(self) -> bool:
        """Whether each element's update ignores the rest of its tensor."""
        looks_around = any(
            isinstance(value.source, Sum | Fact | MatrixFunction) for value in self.nodes
        )
        return self.view == "flat" and not looks_around


def _options_in(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset(value.source.name for value in nodes if isinstance(value.source, Option))


class Tensors:
    """What a rule sees of each weight that it updates.

    Attributes:
        weight: Each element of the weight. Assign to it to update the weight.
        grad: Each element of the gradient.
        step: The tensor's step count, from 1.
        size, rows, columns: The elements of the whole tensor, and the shape of each matrix.
        ndim: The number of the tensor's dimensions, as a plain integer.
        role: The word that the optimizer's `roles_in` gave the tensor, or "" if none is known.
        tiny: The smallest safe denominator: its square is the smallest normal float.
    """

    def __init__(self, ndim: int, role: str, dtype: torch.dtype) -> None:
        self.weight = Value(node(Stored(WEIGHT), ELEMENT))
        self.grad = Value(node(Stored(GRAD), ELEMENT))
        self.step = Value(node(Step(), HOST))
        self.size = Value(node(Fact.SIZE, TENSOR))
        self.rows = Value(node(Fact.ROWS, TENSOR))
        self.columns = Value(node(Fact.COLUMNS, TENSOR))
        self.tiny = math.sqrt(torch.finfo(dtype).tiny)
        self.ndim, self.role = ndim, role
        self._view: View = "flat"
        self._state: dict[str, StateSpec] = {}
        self._stores: dict[str, tuple[Node, ...]] = {}

    def as_matrices(self, view: MatrixView) -> bool:
        """Give rows and columns a meaning. Below rank 2, return False: the tensor is one row.

        "channels" is one matrix of (first axis) x (the rest). "last_two" is a stack of matrices
        made of the last two axes.
        """
        if view not in typing.get_args(MatrixView):
            raise ValueError(f'as_matrices() takes "channels" or "last_two", not {view!r}')
        if self._view not in ("flat", view):
            raise ValueError(f"a rule has one view, and this one has chosen {self._view!r}")
        if self.ndim > 1:
            self._view = view
        return self.ndim > 1

    def state(
        self,
        key: str,
        per: Literal["element", "row", "column", "tensor"] = "element",
        initial: Number = 0.0,
        *,
        square: bool = False,
        exact: bool = False,
    ) -> Value:
        """The state `key` as it was before this step. It starts at `initial`.

        That may be a number, an expression of options, or `x.weight` as it was before this step.
        The keywords matter only under a narrower `state_dtype`. A `square` is never negative, and
        spans the range of squared gradients. An `exact` state stays float32.
        """
        if key == "step":
            raise ValueError('the state "step" is the step count: read x.step, or use another key')
        if per not in LEVELS:
            raise ValueError(f"state is kept per {', '.join(LEVELS)}, not per {per!r}")
        spec = StateSpec(LEVELS[per], as_number(initial))
        if spec.initial.level != HOST and not spec.starts_as_weight:
            raise TypeError(
                f"state {key!r} can start only from numbers and options or, per element, from "
                "x.weight before it is assigned to"
            )
        known = self._state.setdefault(key, spec)
        if spec.level != known.level or spec.initial not in (known.initial, ZERO):
            raise ValueError(f"state {key!r} was first asked for with another `per` or `initial`")
        self._state[key] = known._replace(square=known.square or square, exact=known.exact or exact)
        return Value(node(Stored(key), spec.level))

    def store(self, key: str, value: Number) -> Value:
        """Keep `value` as the state `key` for the next step, and return it."""
        if key not in self._state:
            raise ValueError(f"call x.state({key!r}) before storing it")
        level, number = self._state[key].level, as_number(value)
        if number.level & ~level:
            raise TypeError(f"this value varies over more axes than the state {key!r} has")
        kept = spread(number, level)
        self._stores[key] = (kept,)
        return Value(kept)


Rule = Callable[[Tensors, Any], None]
#: All that a trace depends on of a group's options.
Structure = tuple[tuple[str, Any], ...]


class _Float(NamedTuple):
    """Stands for any float with this sign."""

    sign: int


_NEGATIVE, _ZERO, _POSITIVE = _Float(-1), _Float(0), _Float(1)


def _outline(value: Any) -> Any:
    if isinstance(value, float):
        return _POSITIVE if value > 0 else _NEGATIVE if value < 0 else _ZERO
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    return value


def structure(options: Mapping[str, Any]) -> Structure:
    """The options with each float reduced to its sign, so that a new value compiles nothing."""
    return tuple((name, _outline(value)) for name, value in options.items())


def _symbol(name: str, outline: Any, item: int | None = None) -> Any:
    if isinstance(outline, _Float):
        return Value(node(Option(name, item, outline.sign), HOST))
    if isinstance(outline, tuple):
        return tuple(_symbol(name, x, i) for i, x in enumerate(outline))
    return outline


@functools.cache
def trace(rule: Rule, options: Structure, ndim: int, role: str, dtype: torch.dtype) -> Program:
    """The program of `rule` for one kind of tensor, with arithmetic in `dtype`."""
    x = Tensors(ndim, role, dtype)
    rule(x, SimpleNamespace(**{name: _symbol(name, outline) for name, outline in options}))
    stores, weight = dict(x._stores), spread(as_number(x.weight), ELEMENT)
    if weight.source != Stored(WEIGHT) or not stores:  # a program needs something to do
        stores[WEIGHT] = (weight,)
    return _program(x._view, tuple(x._state.items()), tuple(stores.items()))


@functools.cache
def _program(view: View, state: Any, stores: Any) -> Program:
    """Equal programs are one object, so that their tensors share a batch."""
    return Program(view, dict(state), dict(stores))
