"""The part of a rule that depends only on options and the step count, run in Python.

Python's floats raise where a kernel's would give infinity or NaN, as on a division by zero. Then
the same code runs again on numpy's float64, which is slower but behaves as the kernels do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .graph import Constant, GradFactor, Node, Option, Step, reachable
from .operations import Op, mix

#: From a group's options and a step count, to the scalars of that step.
Evaluator = Callable[[Mapping[str, Any], int], tuple[float, ...]]

_QUICK = {"lib": math, "power": math.pow, "number": float}
_LENIENT = {"lib": np, "power": np.power, "number": np.float64}


def _define(parameters: str, body: Sequence[str]) -> Callable[..., Any]:
    source = "\n    ".join([f"def function({parameters}):", *body])
    scopes: list[dict[str, Any]] = [{"mix": mix, **names} for names in (_QUICK, _LENIENT)]
    for scope in scopes:
        exec(source, scope)  # noqa: S102 - generated from the table of operations alone
    quick, lenient = (scope["function"] for scope in scopes)

    def function(*args: Any) -> Any:
        try:
            return quick(*args)
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return lenient(*args)

    return function


def _spell(op: Op, names: Iterable[str]) -> str:
    assert op.value.python is not None, op
    return op.value.python.format(*names)


@functools.cache
def evaluator(roots: tuple[Node, ...]) -> Evaluator:
    """A function that computes `roots`. It is straight-line code, as it runs on every step."""
    names: dict[Node, str] = {}
    body = []
    for value in reachable(roots):
        match value.source:
            case Constant(number):
                expression = (
                    f"number({number!r})" if math.isfinite(number) else f"number('{number}')"
                )
            case Option(option, item, _):
                index = "" if item is None else f"[{item}]"
                expression = f"number(options[{option!r}]{index})"
            case Step():
                expression = "number(step)"
            case GradFactor():
                expression = "1.0"  # the back end puts the factor in its place
            case Op() as op:
                expression = _spell(op, (names[arg] for arg in value.args))
        names[value] = f"v{len(names)}"
        body.append(f"{names[value]} = {expression}")
    results = "".join(f"{names[root]}, " for root in roots)
    return _define("options, step", [*body, f"return ({results})"])


@functools.cache
def _single(op: Op, arity: int) -> Callable[..., Any]:
    return _define("*args", [f"return {_spell(op, (f'number(args[{i}])' for i in range(arity)))}"])


def on_numbers(op: Op, *numbers: float) -> float:
    """The result of one operation on Python's numbers."""
    return float(_single(op, len(numbers))(*numbers))
