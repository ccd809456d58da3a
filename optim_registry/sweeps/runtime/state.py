"""State tensors: their first values, and keeping them in step with their weight and its options."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from ..compiler import storage
from ..compiler.codes import Code
from ..compiler.levels import ELEMENT, TENSOR
from ..compiler.scalars import evaluator
from ..compiler.storage import CODES, EXPONENTS, StateTensor
from ..compiler.tracing import Program, Rule, StateSpec, Structure, trace
from ..compiler.unrolling import Unrolling
from . import entries, flat, memory, recoding, shards
from .layout import Layout, arrange, kept, same_strides


def working_dtype(weight: torch.Tensor) -> torch.dtype:
    """The dtype of a weight's arithmetic, and of its state unless that is narrower."""
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


def program_for(rule: Rule, options: Structure, weight: torch.Tensor, role: str) -> Program:
    """The traced rule for one weight, with the storage of its state."""
    program = trace(rule, options, weight.ndim, role, working_dtype(weight))
    state_dtype = dict(options)["state_dtype"]
    if state_dtype == "float32" or weight.dtype == torch.float64:
        return program
    # A flat shard's size differs from rank to rank, but its state's dtype must not.
    if weight.numel() < storage.LEAST_ELEMENTS and not flat.marked([weight]):
        return program
    return storage.stored_as(program, state_dtype, tuple(weight.shape))


def layout_of(weight: torch.Tensor, program: Program, unrolling: Unrolling | None) -> Layout:
    """The memory order of a weight's state. Shards are contiguous, so that all ranks agree."""
    strides = weight.stride() if memory.is_real(weight) else None
    return arrange(tuple(shards.local(weight).shape), strides, program.view, unrolling)


def first_value(spec: StateSpec, weight: torch.Tensor, options: Mapping[str, Any]) -> Any:
    """What a state starts from: a number, or the weight itself, which is then to be copied."""
    if spec.starts_as_weight:
        return weight.detach()
    (first,) = evaluator((spec.initial,))(options, 1)
    return float(first)


def wide(entry: Mapping[str, Any], key: str) -> Any:
    """A state as floats. One that is held in 8 bits is decoded into a new tensor."""
    if not entries.is_coded(entry, key):
        return entry[key]
    coded, exponents = entry[key + CODES], entry[key + EXPONENTS]
    values = recoding.decoded(shards.local(coded), shards.local(exponents))
    if shards.is_sharded(coded):
        return shards.like_weight(values, coded, list(coded.placements), tuple(coded.shape))
    return values


def conformed(
    program: Program,
    layout: Layout,
    weight: Any,
    entry: Mapping[str, Any],
    options: Mapping[str, Any],
    copy: bool = False,
) -> dict[str, Any]:
    """A new entry with every state, in the program's storage and its weight's device and order.

    Tensors that are already so are kept, unless `copy` is set.
    """
    new, missing = dict(entry), entries.missing(program, entry)
    for key, spec in program.state.items():
        wanted, code = storage.tensors_of(program, key), storage.codes_of(program).get(key)
        if key in missing:
            first = first_value(spec, weight, options)
            values = [first] if code is None else _encoded_number(first, code)
            must_copy = True  # it may be the weight itself
        elif code is None:
            values = [wide(entry, key)]
            must_copy = copy and not entries.is_coded(entry, key)  # decoding makes a new tensor
        elif _has_code(program, weight, entry, key, code):
            values = [entry[name] for name in wanted]
            must_copy = copy
        else:
            values = _encoded(wide(entry, key), program, layout, weight, code)
            must_copy = False
        for name in entries.keys_for([key], entry):
            if name not in wanted:
                del new[name]
        for (name, tensor), value in zip(wanted.items(), values, strict=True):
            new[name] = _conformed(value, weight, layout, tensor, must_copy)
    return new


def replace(entry: dict[str, Any], new: Mapping[str, Any]) -> None:
    """Give an entry new contents. Users may hold on to the dict itself."""
    entry.update(new)
    for key in entry.keys() - new.keys():
        del entry[key]


def _has_code(
    program: Program, weight: Any, entry: Mapping[str, Any], key: str, code: Code
) -> bool:
    if not entries.is_coded(entry, key) or entry[key + CODES].dtype != code.dtype:
        return False
    return bool(
        entry[key + EXPONENTS].shape == kept(weight.shape, program.view, program.scale_level)
    )


def _encoded_number(number: float, code: Code) -> list[Any]:
    """The code and the exponent of a tensor that is filled with `number`."""
    with memory.really():
        value = torch.tensor(number, dtype=torch.float32, device="cpu")
        exponent = recoding.exponents_for(value.abs())
        return [int(recoding.encoded(value, exponent, code)), int(exponent)]


def _encoded(value: Any, program: Program, layout: Layout, weight: Any, code: Code) -> list[Any]:
    """The codes and the exponents of a state. Every rank with a shard of it must ask."""
    level = program.scale_level
    values = shards.local(_conformed(value, weight, layout, StateTensor(ELEMENT), copy=False))
    largest = recoding.largest(values, len(kept(layout.shape, layout.view, level)))
    if shards.is_sharded(weight):
        sharding = shards.Sharding.of(weight, layout.view)
        sharding.all_reduce({ELEMENT & ~level: [largest]}, largest=True)
    exponents = recoding.exponents_for(largest)
    coded = recoding.encoded(values, exponents, code)
    return [_placed(coded, weight, layout, ELEMENT), _placed(exponents, weight, layout, level)]


def _placements(weight: Any, layout: Layout, level: int) -> list[Any] | None:
    """Those of a state at `level`, if it is a DTensor."""
    if not shards.is_sharded(weight) or level == TENSOR:
        return None
    return shards.state_placements(weight, layout.view, level)


def _placed(shard: torch.Tensor, weight: Any, layout: Layout, level: int) -> Any:
    """The state at `level` of which `shard` is this rank's part."""
    if (placements := _placements(weight, layout, level)) is None:
        return shard
    return shards.like_weight(shard, weight, placements, kept(weight.shape, layout.view, level))


@torch.inference_mode(False)
@torch.no_grad()
def _conformed(value: Any, weight: Any, layout: Layout, wanted: StateTensor, copy: bool) -> Any:
    """`value` itself if it can serve as this tensor of a weight's state, or else a copy."""
    shard, level, dtype = shards.local(weight), wanted.level, wanted.dtype or working_dtype(weight)
    shape, strides = kept(layout.shape, layout.view, level), layout.strides(level)
    source, placed = _local_part(value, weight, _placements(weight, layout, level))
    real = memory.is_real(shard)
    if (
        placed
        and not copy
        and (source.dtype, source.device) == (dtype, shard.device)
        and same_strides(shape, source.stride(), strides)
        and (not real or _suits_a_kernel(source))
    ):
        return value

    with memory.really() if real else contextlib.nullcontext():
        if not real and type(shard) is torch.Tensor:  # such as a wrapper of torch.func's
            fresh = shard.new_empty(shape, dtype=dtype)
        elif real or level != ELEMENT:
            fresh = torch.empty_strided(shape, strides, dtype=dtype, device=shard.device)
        else:
            fresh = torch.empty_like(shard, dtype=dtype, memory_format=torch.contiguous_format)
        if not isinstance(source, torch.Tensor):
            fresh.fill_(source)
    if isinstance(source, torch.Tensor):
        fresh.copy_(source)
    return _placed(fresh, weight, layout, level)


def _suits_a_kernel(state: torch.Tensor) -> bool:
    if not memory.is_real(state) or state.is_neg():
        return False
    return memory.data_ptr(state) % memory.ALIGNMENT == 0


def _local_part(value: Any, weight: Any, placements: list[Any] | None) -> tuple[Any, bool]:
    """This rank's part of a state value, and whether the value was already placed that way."""
    if not isinstance(value, torch.Tensor):
        return value, False
    tensor: Any = value.to_dense() if value.layout != torch.strided else value
    if shards.is_sharded(tensor):
        if placements == list(tensor.placements) and tensor.device_mesh == weight.device_mesh:
            return shards.local(tensor), True
        tensor = tensor.full_tensor()
    if placements is not None:
        from torch.distributed.tensor import distribute_tensor

        tensor = distribute_tensor(tensor, weight.device_mesh, placements, src_data_rank=None)
    return shards.local(tensor), tensor is value
