"""The language of rules, carried out at once on float64 tensors.

This shares no code with `optim_registry.sweeps`, so that a mistake in the tracer, the scheduler or
a back end cannot be made here too. A value keeps all the axes of its weight, with size 1 where it
does not vary, or has no axes at all. Broadcasting does the rest.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

#: The view of a tensor whose rule has not asked for matrices.
ONE_ROW = "one row"
_NEEDS_A_VALUE = (
    "a rule computes with optim_registry.sweeps: write sqrt(o.eps), not math.sqrt(o.eps)"
)


def _tensor(number: Any) -> torch.Tensor:
    """A condition is a tensor of 1 and 0."""
    if isinstance(number, EagerValue):
        return number.tensor
    if isinstance(number, numbers.Real):
        return torch.tensor(float(number), dtype=torch.float64)
    raise TypeError(_NEEDS_A_VALUE)


_Method = Callable[["EagerValue", Any], Any]


def _forward(function: Callable[[Any, Any], Any]) -> _Method:
    return lambda self, other: EagerValue(function(self.tensor, _tensor(other)), self.owner)


def _reflected(function: Callable[[Any, Any], Any]) -> _Method:
    return lambda self, other: EagerValue(function(_tensor(other), self.tensor), self.owner)


def _equality(function: Callable[[Any, Any], Any]) -> _Method:
    """None and text differ from every number."""

    def compare(self: EagerValue, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return function(0, other)
        return _forward(function)(self, other)

    return compare


class EagerValue:
    """A tensor that never changes in place: `g += 1` in a rule must leave the gradient alone."""

    __array_ufunc__ = None

    def __init__(self, tensor: torch.Tensor, owner: EagerTensors) -> None:
        self.tensor, self.owner = tensor.double(), owner

    __add__, __radd__ = _forward(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _forward(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _forward(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _reflected(operator.truediv)
    __pow__, __rpow__ = _forward(operator.pow), _reflected(operator.pow)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __mod__, __rmod__ = _forward(operator.mod), _reflected(operator.mod)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _reflected(operator.floordiv)
    __eq__, __ne__ = _equality(operator.eq), _equality(operator.ne)
    __and__ = __rand__ = _forward(torch.logical_and)
    __or__ = __ror__ = _forward(torch.logical_or)
    __xor__ = __rxor__ = _forward(torch.logical_xor)

    def __invert__(self) -> EagerValue:
        return EagerValue(self.tensor == 0, self.owner)

    def __pos__(self) -> EagerValue:
        return self

    def __neg__(self) -> EagerValue:
        return EagerValue(-self.tensor, self.owner)

    def __abs__(self) -> EagerValue:
        return EagerValue(self.tensor.abs(), self.owner)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> NoReturn:
        raise TypeError(_NEEDS_A_VALUE)

    def __sweep__(self, name: str, *arguments: Any) -> EagerValue:
        """Compute a function of `optim_registry.sweeps`. Each hands its call over to this."""
        x = self.owner
        if name == "map_matrices":
            return EagerValue(_mapped(x, *arguments), x)
        functions: dict[str, Callable[..., torch.Tensor]] = {
            "sqrt": torch.sqrt,
            "exp": torch.exp,
            "log": torch.log,
            "sign": torch.sign,
            "where": lambda condition, a, b: torch.where(condition != 0, a, b),
            "maximum": lambda a, b: torch.where(a < b, b, a),  # only a NaN in `a` is kept
            "minimum": lambda a, b: torch.where(a > b, b, a),
            "row_sum": lambda a: _sum(a.expand(x.shape), x.column_axes),
            "column_sum": lambda a: _sum(a.expand(x.shape), x.row_axes),
            "matrix_sum": lambda a: _sum(a, x.row_axes + x.column_axes),
            "tensor_sum": torch.sum,
            "row_max": lambda a: _largest(a.expand(x.shape), x.column_axes),
            "tensor_max": lambda a: _largest(a.flatten(), [0])[0],
        }
        return EagerValue(functions[name](*map(_tensor, arguments)), x)


def _mapped(x: EagerTensors, function: Any, value: EagerValue, *numbers: Any) -> torch.Tensor:
    given = value.tensor.expand(x.shape).clone()
    if not given.numel():
        return given
    matrices = given.reshape(-1, int(x.rows.tensor), int(x.columns.tensor))
    result: torch.Tensor = function(matrices, *(float(_tensor(number)) for number in numbers))
    return result.reshape(x.shape)


def _sum(tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
    # torch takes an empty list to mean all axes.
    return tensor.sum(axes, keepdim=True) if axes else tensor


def _largest(tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
    tensor = torch.where(tensor.isnan(), math.inf, tensor)
    if not tensor.numel():
        return _sum(tensor, axes) - math.inf
    return tensor.amax(axes, keepdim=True) if axes else tensor


class EagerTensors:
    """The `x` of a rule, for one step of one weight. It changes neither `weight` nor `state`.

    Attributes:
        view: How the rule sees the weight's axes.
        row_axes, column_axes: The axes that count a matrix's rows, and its columns.
    """

    tiny = math.sqrt(torch.finfo(torch.float64).tiny)

    def __init__(
        self, weight: torch.Tensor, state: Mapping[str, Any], view: str, role: str
    ) -> None:
        assert weight.grad is not None
        self.shape, self.ndim, self.role = weight.shape, weight.ndim, role
        self.weight = EagerValue(weight.detach().clone(), self)
        self.grad = EagerValue(weight.grad.clone(), self)
        self.step = self.number(state.get("step", 0) + 1)
        self.size = self.number(weight.numel())
        self._before = state
        self._initial: dict[str, torch.Tensor] = {}
        self._after: dict[str, torch.Tensor] = {}
        self._varies_over: dict[str, list[int]] = {}
        self._set_view(view)

    def number(self, number: float) -> EagerValue:
        """A number, as a value that the functions of the language recognise."""
        return EagerValue(_tensor(number), self)

    def _set_view(self, view: str) -> None:
        axes = list(range(len(self.shape)))
        self.view = view
        self.row_axes, self.column_axes = {
            ONE_ROW: ([], axes),
            "channels": (axes[:1], axes[1:]),
            "last_two": (axes[-2:-1], axes[-1:]),
        }[view]
        self.rows = self.number(math.prod(self.shape[axis] for axis in self.row_axes))
        self.columns = self.number(math.prod(self.shape[axis] for axis in self.column_axes))

    def as_matrices(self, view: str) -> bool:
        if len(self.shape) < 2:
            return False
        self._set_view(view)
        return True

    def state(
        self, key: str, per: str = "element", initial: Any = 0.0, **storage: bool
    ) -> EagerValue:
        axes = range(len(self.shape))
        constant_over = {
            "element": [],
            "row": self.column_axes,
            "column": self.row_axes,
            "tensor": list(axes),
        }[per]
        self._varies_over[key] = [axis for axis in axes if axis not in constant_over]
        shape = [1 if axis in constant_over else self.shape[axis] for axis in axes]
        if key in self._before:
            value = self._before[key].reshape(shape)
        else:
            value = self._initial.setdefault(key, _tensor(initial)).expand(shape)
        self._after.setdefault(key, value)
        return EagerValue(value, self)

    def store(self, key: str, value: Any) -> EagerValue:
        self._after[key] = _tensor(value).double().expand(self._after[key].shape)
        return EagerValue(self._after[key], self)

    def new_weight(self) -> torch.Tensor:
        """What the rule has left in `weight`."""
        return _tensor(self.weight).expand(self.shape)

    def new_state(self) -> dict[str, Any]:
        """The state after the rule, without the axes that it does not vary over."""
        state: dict[str, Any] = {"step": int(self.step.tensor)}
        for key, value in self._after.items():
            shape = [self.shape[axis] for axis in self._varies_over[key]]
            state[key] = value.reshape(shape).clone(memory_format=torch.contiguous_format)
        return state
