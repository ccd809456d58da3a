"""Rounding to 16 bits, written as nodes so that all back ends draw the same bits."""

from __future__ import annotations

import dataclasses

import torch

from .graph import Fact, Index, Node, Step, apply, integer, node
from .language import Value, where
from .levels import ELEMENT, HOST, TENSOR
from .operations import Kind, Op, mix
from .tracing import WEIGHT, Program

_FP16_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny
#: The bits of a float32's fraction that each narrower dtype lacks.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
#: Each operand that is rounded has a stream of random bits of its own.
_WEIGHT_STREAM, FIRST_STATE_STREAM = 0, 1


def _bit_field(x: Node, lowest: int, count: int) -> Node:
    shifted = apply(Op.INT_SHIFT, x, integer(lowest))
    return apply(Op.INT_AND, shifted, integer(2**count - 1))


def noise(bits: int, stream: int) -> Node:
    """Random bits from (step, tensor, stream, element), by MurmurHash3's finaliser.

    The streams differ in its last multiplier alone, so each further one costs little.
    """
    last = 0xC2B2AE35 if stream == _WEIGHT_STREAM else 2 * mix(stream) + 1
    x = node(Index(), ELEMENT, kind=Kind.INT)
    x = apply(Op.INT_ADD, x, node(Fact.SALT, TENSOR, kind=Kind.INT))
    x = apply(Op.INT_ADD, x, apply(Op.HASH, node(Step(), HOST)))
    for shift, multiplier in ((16, 0x85EBCA6B), (13, last)):
        x = apply(Op.INT_XOR, x, _bit_field(x, shift, 32 - shift))
        x = apply(Op.INT_MUL, x, integer(multiplier))
    return _bit_field(x, 32 - bits, bits)


def _round(x: Value, dropped: int, stream: int | None) -> Value:
    """Add a carry to the bits that will be dropped, and clear them. A `stream` makes it random."""
    bits = apply(Op.BITS, x.node)
    if stream is not None:
        carry = noise(dropped, stream)
    else:  # just under a half, and one more if that makes the result even
        carry = apply(Op.INT_ADD, _bit_field(bits, dropped, 1), integer(2 ** (dropped - 1) - 1))
    kept = apply(Op.INT_AND, apply(Op.INT_ADD, bits, carry), integer(-(2**dropped)))
    return Value(apply(Op.FROM_BITS, kept))


def _keeping_nan(x: Value, result: Value) -> Node:
    """The carry could turn a NaN into a zero."""
    return where(x == x, result, x).node  # noqa: PLR0124


def to_bfloat16(value: Node, stream: int | None) -> Node:
    """`value` as a float32 that bfloat16 holds exactly: the nearest, unless there is a `stream`."""
    return _keeping_nan(Value(value), _round(Value(value), _DROPPED_BITS[torch.bfloat16], stream))


def rounded(program: Program, dtype: torch.dtype, stochastic: bool) -> Program:
    """`program`, with its new weight rounded to a float32 that `dtype` holds exactly.

    Rounding to the nearest float16 is left to the back end's conversion.
    """
    if WEIGHT not in program.stores:
        return program
    x = Value(program.stores[WEIGHT][0])
    if dtype == torch.bfloat16:
        result = to_bfloat16(x.node, _WEIGHT_STREAM if stochastic else None)
    elif dtype == torch.float16 and stochastic:
        # Subnormals are spaced like the lowest normal binade: round them there, and move back.
        lift = where(x < 0, -_FP16_SMALLEST_NORMAL, _FP16_SMALLEST_NORMAL)
        lift = where(abs(x) < _FP16_SMALLEST_NORMAL, lift, 0.0)
        result = _keeping_nan(x, _round(x + lift, _DROPPED_BITS[dtype], _WEIGHT_STREAM) - lift)
    else:
        return program
    return dataclasses.replace(program, stores={**program.stores, WEIGHT: (result,)})
