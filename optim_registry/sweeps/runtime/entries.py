"""A weight's entry in the optimizer's state: which states it holds, and whether they fit.

An entry may hold a state in any storage, whatever the options ask for at present.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..compiler import codes
from ..compiler.storage import CODES, EXPONENT_DTYPE, EXPONENTS
from ..compiler.tracing import Program
from .layout import Shape, kept

_MAX_STEP = 2**53  # rules compute with the count as a float, which is exact up to here
#: What a state dict has under the usual key of an 8-bit state. Another library fails on it,
#: where it might have started that state afresh if the key were missing.
PLACEHOLDER = 8


def shapes(program: Program, weight: torch.Tensor) -> dict[str, Shape]:
    """The shape of each state that `program` keeps for `weight`."""
    return {key: kept(weight.shape, program.view, x.level) for key, x in program.state.items()}


def is_coded(entry: Mapping[str, Any], key: str) -> bool:
    """Whether `entry` holds the state `key` in 8 bits."""
    return key + CODES in entry and not isinstance(entry.get(key), torch.Tensor)


def missing(program: Program, entry: Mapping[str, Any]) -> list[str]:
    """The states that `entry` does not hold at all."""
    return [key for key in program.state if key not in entry and not is_coded(entry, key)]


def keys_for(states: Iterable[str], entry: Mapping[str, Any]) -> list[str]:
    """The keys under which `entry` holds these states."""
    return [x for key in states for x in (key, key + CODES, key + EXPONENTS) if x in entry]


def problem(program: Program, weight: torch.Tensor, entry: Mapping[str, Any]) -> str | None:
    """What is wrong with the step count and the states that `entry` has, if anything."""
    for key, shape in shapes(program, weight).items():
        found = None
        if is_coded(entry, key):
            found = _tensor_problem(entry, key + CODES, weight, shape)
            found = found or _code_problem(entry, key, weight)
        elif shape and isinstance(entry.get(key), int) and entry[key] == PLACEHOLDER:
            found = f"state {key!r} is in 8 bits, but its codes are missing: pass state_dtype=int8"
        elif key in entry:
            found = _tensor_problem(entry, key, weight, shape)
        if found:
            return found
    return _step_problem(entry.get("step", 0))


def _tensor_problem(entry: Mapping[str, Any], key: str, weight: Any, shape: Shape) -> str | None:
    value = entry[key]
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < _MAX_STEP)
    if not (is_number or isinstance(value, torch.Tensor)):
        return f"state {key!r} is a {type(value).__name__}, not a tensor"
    if isinstance(value, torch.Tensor) and not _holds_real_numbers(value):
        return f"state {key!r} is no ordinary tensor of real numbers"
    if isinstance(value, torch.Tensor) and value.is_meta and not weight.is_meta:
        return f"state {key!r} is on the meta device, and so has no values"
    if (found := tuple(getattr(value, "shape", ()))) != shape:
        return (
            f"state {key!r} has shape {found}, "
            f"but a weight of shape {tuple(weight.shape)} needs {shape}"
        )
    return None


def _code_problem(entry: Mapping[str, Any], key: str, weight: Any) -> str | None:
    coded, exponents = entry[key + CODES], entry.get(key + EXPONENTS)
    if not (isinstance(coded, torch.Tensor) and isinstance(exponents, torch.Tensor)):
        return f"the 8-bit state {key!r} needs two tensors, its codes and its exponents"
    is_dense = coded.layout == exponents.layout == torch.strided
    if not is_dense or coded.dtype not in codes.BY_DTYPE or exponents.dtype != EXPONENT_DTYPE:
        return f"the 8-bit state {key!r} has been cast to {coded.dtype} and {exponents.dtype}"
    rows = tuple(weight.shape)[:-1][: exponents.ndim]
    return _tensor_problem(entry, key + EXPONENTS, weight, rows)


def _step_problem(step: Any) -> str | None:
    if isinstance(step, torch.Tensor) and step.numel() == 1 and _holds_real_numbers(step):
        step = step if step.is_meta else step.item()
    if isinstance(step, int | float | np.integer) and 0 <= step < _MAX_STEP and not step % 1:
        return None
    return f"its step count is {reprlib.repr(step)}"


def _holds_real_numbers(tensor: torch.Tensor) -> bool:
    return not (tensor.is_complex() or tensor.is_quantized or tensor.is_nested)
