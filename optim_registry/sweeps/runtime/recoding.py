"""Whole tensors into and out of the 8-bit code, for when a state changes its storage.

These evaluate the same nodes that the kernels are compiled from.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..compiler import codes
from ..compiler.codes import Code
from ..compiler.graph import Constant, Node, Stored, integer, node, reachable
from ..compiler.levels import ELEMENT
from ..compiler.operations import Kind, Op
from ..compiler.storage import EXPONENT_DTYPE

_BAND = 2**20  # elements at a time, since each node makes a temporary
_VALUE = node(Stored("value"), ELEMENT)
_CODE, _EXPONENT = (node(Stored(name), ELEMENT, kind=Kind.INT) for name in ("code", "exponent"))
_TO_THE_NEAREST = integer(2 ** (codes.DROPPED_BITS - 1))


def _evaluate(root: Node, given: Mapping[Node, torch.Tensor]) -> torch.Tensor:
    values: dict[Node, Any] = {
        key: x.to(torch.int32 if key.kind is Kind.INT else torch.float32)
        for key, x in given.items()
    }
    for value in reachable([root]):
        if isinstance(value.source, Constant):
            values[value] = value.source.number
        elif isinstance(value.source, Op):
            function: Any = value.source.value.torch
            values[value] = function(*(values[arg] for arg in value.args))
    result: torch.Tensor = values[root]
    return result


def _bands(exponents: torch.Tensor, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """A few leading indices at a time, with the exponents in a shape that broadcasts."""
    tensors = tuple(map(torch.atleast_1d, tensors))
    length, *rest = tensors[0].shape
    inner = (1,) * (tensors[0].ndim - exponents.ndim)
    exponents = exponents.reshape((*exponents.shape, *inner))
    exponents = exponents.expand(length, *exponents.shape[1:])
    height = max(_BAND // max(math.prod(rest), 1), 1)
    for start in range(0, length, height):
        yield [x[start : start + height] for x in (exponents, *tensors)]


def decoded(coded: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """The float32 values of some codes. `exponents` has their leading dimensions."""
    root = codes.BY_DTYPE[coded.dtype].decode(_CODE, _EXPONENT)
    values = torch.empty_like(coded, dtype=torch.float32)
    for exponent, code, target in _bands(exponents, coded, values):
        target.copy_(_evaluate(root, {_CODE: code, _EXPONENT: exponent}))
    return values


def largest(values: torch.Tensor, leading: int) -> torch.Tensor:
    """The largest magnitude for each index of the first `leading` dimensions, NaN aside."""
    result = values.new_zeros(values.shape[:leading], dtype=torch.float32)
    if not values.numel():
        return result
    for target, band in _bands(result, values):
        found = band.abs().nan_to_num_(0.0).amax(list(range(leading, band.ndim)), keepdim=True)
        if leading:
            target.copy_(found)
        else:
            result.clamp_(min=found.reshape(()))
    return result


def exponents_for(magnitudes: torch.Tensor) -> torch.Tensor:
    """The exponent of each row, from its largest magnitude."""
    return _evaluate(codes.exponent_for(_VALUE), {_VALUE: magnitudes}).to(EXPONENT_DTYPE)


def encoded(values: torch.Tensor, exponents: torch.Tensor, code: Code) -> torch.Tensor:
    """The nearest code to each value."""
    root = code.encode(_VALUE, _EXPONENT, _TO_THE_NEAREST)
    coded = torch.empty_like(values, dtype=code.dtype)
    for exponent, value, target in _bands(exponents, values, coded):
        target.copy_(_evaluate(root, {_VALUE: value, _EXPONENT: exponent}))
    return coded
