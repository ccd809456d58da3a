"""State in fewer bits: which tensors hold it, and the decoding and encoding around a rule.

A rule computes with each state's new value as it is. Only the copy that is kept is rounded, always
stochastically. In 8 bits a state is two tensors, its *codes* and its rows' *exponents*.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from . import codes, rounding
from .codes import Code
from .graph import Fact, Node, Stored, Sum, apply, node, reachable, substituted
from .language import Value, where
from .levels import ELEMENT, HOST, ROW, TENSOR
from .operations import Kind, Op
from .tracing import Program, StateDtype, View

#: A weight with fewer elements keeps float32 state.
LEAST_ELEMENTS = 4096
#: Shorter rows share one exponent for the whole tensor: their own would take too much room.
LEAST_COLUMNS = 16
CODES, EXPONENTS = "_codes", "_exponents"
EXPONENT_DTYPE = torch.uint8


class StateTensor(NamedTuple):
    """One tensor in a weight's state. A `dtype` of None is that of the arithmetic."""

    level: int
    dtype: torch.dtype | None = None


def stored_as(program: Program, state_dtype: StateDtype, shape: tuple[int, ...]) -> Program:
    """`program`, for a weight of this shape whose state is kept as `state_dtype`."""
    if state_dtype == "float32" or not _narrow_keys(program):
        return program
    if state_dtype == "bfloat16":
        return _variant(program, state_dtype, program.view, TENSOR)
    view = program.view
    if view == "flat" and len(shape) > 1 and not _uses_rows(program):
        view = "last_two" if shape[-1] >= LEAST_COLUMNS else "channels"
    columns = shape[-1:] if view == "last_two" else shape[1:]
    if view == "flat" or math.prod(columns) < LEAST_COLUMNS:
        return _variant(program, state_dtype, program.view, TENSOR)
    return _variant(program, state_dtype, view, ROW)


@functools.cache
def _variant(program: Program, state_dtype: StateDtype, view: View, scale_level: int) -> Program:
    return dataclasses.replace(program, state_dtype=state_dtype, view=view, scale_level=scale_level)


def _narrow_keys(program: Program) -> list[str]:
    """The states that `state_dtype` applies to. A copy of the weight needs the weight's bits."""
    return [
        key
        for key, spec in program.state.items()
        if spec.level == ELEMENT and not (spec.exact or spec.starts_as_weight)
    ]


@functools.cache
def _uses_rows(program: Program) -> bool:
    """Whether giving a flat program rows would change its meaning."""
    counts_them = any(x.source in (Fact.ROWS, Fact.COLUMNS) for x in program.nodes)
    return counts_them or program.matrix_call is not None or program.has_rows


def _under_root(value: Node) -> Node:
    """`value`, less the factors and the epsilon that a rule puts around a square under a root."""
    varying = [arg for arg in value.args if arg.level == ELEMENT]
    if len(varying) != 1:
        return value
    adds_epsilon = value.source is Op.ADD and any(arg.level == HOST for arg in value.args)
    if adds_epsilon or value.source in (Op.MUL, Op.DIV):
        return _under_root(varying[0])
    return value


def _is_product(value: Node) -> bool:
    return value.source is Op.MUL and all(arg.level == ELEMENT for arg in value.args)


@functools.cache
def codes_of(program: Program) -> Mapping[str, Code]:
    """The code of each state that is kept in 8 bits.

    A state that gathers products, and whose root the rule takes, is a square even if undeclared.
    """
    if program.state_dtype != "int8":
        return {}
    under_roots = {_under_root(x.args[0]) for x in program.nodes if x.source is Op.SQRT}
    divisors = [x.args[1] for x in program.nodes if x.source is Op.DIV]
    in_divisors = set(reachable(divisors, lambda x: x.level == ELEMENT))
    chosen = {}
    for key in _narrow_keys(program):
        versions = [node(Stored(key), ELEMENT), *program.stores.get(key, ())]
        gathers_products = any(map(_is_product, reachable(versions, lambda x: x.level == ELEMENT)))
        if program.state[key].square or (gathers_products and under_roots.intersection(versions)):
            chosen[key] = codes.SQUARE
        else:
            chosen[key] = codes.DIVISOR if in_divisors.intersection(versions) else codes.SIGNED
    return chosen


@functools.cache
def tensors_of(program: Program, key: str) -> Mapping[str, StateTensor]:
    """The tensors that hold one state, by their keys."""
    if code := codes_of(program).get(key):
        return {
            key + CODES: StateTensor(ELEMENT, code.dtype),
            key + EXPONENTS: StateTensor(program.scale_level, EXPONENT_DTYPE),
        }
    if program.state_dtype == "bfloat16" and key in _narrow_keys(program):
        return {key: StateTensor(ELEMENT, torch.bfloat16)}
    return {key: StateTensor(program.state[key].level)}


@functools.cache
def tensors(program: Program) -> Mapping[str, StateTensor]:
    """All the tensors of a weight's state, in the order of their operands."""
    return {name: x for key in program.state for name, x in tensors_of(program, key).items()}


@functools.cache
def has_independent_rows(program: Program) -> bool:
    """Whether the scales of 8-bit state are all that one element's update owes to others."""
    return (
        program.scale_level == ROW
        and program.matrix_call is None
        and program.levels <= {HOST, ELEMENT}
    )


class Narrowed(NamedTuple):
    """A program's stores in terms of the tensors of its state, and the values that it encodes."""

    stores: dict[str, tuple[Node, ...]]
    encoded: list[Node]


def narrowed(program: Program, stores: Mapping[str, tuple[Node, ...]]) -> Narrowed:
    """Decode each narrow state of `program` where `stores` read it, and round what they keep."""
    chosen, decoded, encoded = codes_of(program), {}, []
    for key, code in chosen.items():
        old_code = node(Stored(key + CODES), ELEMENT, kind=Kind.INT)
        old_exponent = node(Stored(key + EXPONENTS), program.scale_level, kind=Kind.INT)
        decoded[node(Stored(key), ELEMENT)] = code.decode(old_code, old_exponent)
    stores = substituted(stores, decoded)
    for stream, key in enumerate(_narrow_keys(program), rounding.FIRST_STATE_STREAM):
        if program.state_dtype == "float32" or key not in stores:
            continue
        (value,) = stores.pop(key)
        if key not in chosen:
            stores[key] = (rounding.to_bfloat16(value, stream),)
            continue
        exponent = codes.exponent_for(_largest(value, program.scale_level))
        carry = rounding.noise(codes.DROPPED_BITS, stream)
        stores[key + EXPONENTS] = (exponent,)
        stores[key + CODES] = (chosen[key].encode(value, exponent, carry),)
        encoded.append(value)
    return Narrowed(stores, encoded)


def _largest(value: Node, level: int) -> Node:
    """The largest magnitude. A NaN is left out, so that it spoils no other element's state."""
    magnitude = Value(apply(Op.ABS, value))
    return node(Sum(largest=True), level, where(magnitude > 0, magnitude, 0).node)
