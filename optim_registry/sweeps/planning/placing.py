"""Which batch a weight belongs to, and what must hold before it is updated."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .. import backends
from ..compiler import storage
from ..compiler.levels import COLUMN_AXIS
from ..compiler.operations import mix
from ..compiler.scaling import Scaling
from ..compiler.schedule import Dtypes
from ..compiler.tracing import Program
from ..compiler.transposing import TRANSPOSED_VIEW, transposed
from ..compiler.unrolling import Unrolling
from ..runtime import entries, memory, shards, state
from ..runtime.batch import Facts, Form, Member
from ..runtime.layout import (
    Layout,
    Stack,
    channels_last_kernel,
    is_in_order,
    matrices,
    thin_matrix,
    tiny_matrix,
)
from ..runtime.shards import Sharding

_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Gradient(NamedTuple):
    """What the choice of a batch depends on, of a gradient."""

    dtype: torch.dtype
    sparse: bool = False
    real: bool = True

    @classmethod
    def of(cls, grad: torch.Tensor) -> Gradient:
        """The traits of one gradient. A ZeroTensor has no memory, but a copy of it will do."""
        local = shards.local(grad)
        real = memory.is_real(local) or (type(local) is torch.Tensor and local._is_zerotensor())
        return cls(grad.dtype, local.layout != torch.strided, real)


class Place(NamedTuple):
    """A weight's batch, its entry there, and the reason if that must run as plain torch."""

    form: Form
    member: Member
    obstacle: str | None


class _Arrangement(NamedTuple):
    """How a back end goes through a weight. `program` may be the transposed one."""

    program: Program
    unrolling: Unrolling | None
    layout: Layout


def _obstacle(shard: torch.Tensor, gradient: Gradient, overlaps: bool) -> str | None:
    if shard.device.type not in backends.FOR_DEVICE:
        return f"is on {shard.device}"
    if gradient.sparse:
        return "has a sparse gradient"
    if not (memory.is_real(shard) and gradient.real):
        return "is a tensor subclass or wrapper, or has one as its gradient"
    if shard.dtype not in _FUSED_DTYPES or gradient.dtype not in _FUSED_DTYPES:
        return f"is {shard.dtype}, with a {gradient.dtype} gradient"
    if overlaps:
        return "shares memory with another"
    if memory.is_traced():
        return "is stepped while torch traces or fakes its operators"
    return None


def _backend(shard: torch.Tensor, obstacle: str | None, fused: bool | None) -> str:
    if fused is False or obstacle is not None:
        return backends.PLAIN
    return backends.FOR_DEVICE[shard.device.type]


def _is_transposed(weight: torch.Tensor, program: Program) -> bool:
    """Whether a kernel can read the weight where it lies only with rows and columns exchanged."""
    if program.view == "flat" or program.matrix_call is not None:
        return False
    shape, strides = tuple(weight.shape), weight.stride()
    if is_in_order(shape, strides, program.view):
        return False
    return is_in_order(shape, strides, TRANSPOSED_VIEW[program.view])


def _unrolling(
    weight: torch.Tensor, program: Program, backend: str, sharding: Sharding | None
) -> Unrolling | None:
    if backend == backends.PLAIN or program.matrix_call is not None:
        return None
    if sharding is not None and sharding.splits_matrices:
        return None
    shape = tuple(weight.shape)
    tiny = tiny_matrix(shape, program.view)
    if tiny is not None or sharding is not None:
        return tiny
    count, _, columns = matrices(shape, program.view)
    if backend == backends.NUMBA:
        kernel = channels_last_kernel(shape, weight.stride(), program.view)
        return kernel or thin_matrix(shape, program)
    if count == 1 and columns <= backends.MOST_THIN_COLUMNS:
        return thin_matrix(shape, program)
    return None


def _arrangement(
    weight: torch.Tensor, program: Program, backend: str, sharding: Sharding | None
) -> _Arrangement:
    if sharding is None and backend != backends.PLAIN and _is_transposed(weight, program):
        program = transposed(program)
    unrolling = _unrolling(weight, program, backend, sharding)
    return _Arrangement(program, unrolling, state.layout_of(weight, program, unrolling))


def ready_for_a_step(
    weight: torch.Tensor,
    program: Program,
    fused: bool | None,
    entry: Mapping[str, Any],
    options: Mapping[str, Any],
    copy: bool = False,
) -> dict[str, Any]:
    """A new entry, whole and in the memory order that a step will want, so that it keeps it."""
    shard, backend = shards.local(weight), backends.PLAIN
    if not shards.is_sharded(weight):  # a shard's state has one order on every back end
        backend = _backend(shard, _obstacle(shard, Gradient(weight.dtype), overlaps=False), fused)
    program, _, layout = _arrangement(weight, program, backend, sharding=None)
    return state.conformed(program, layout, weight, entry, options, copy)


def _is_banded(stack: Stack, program: Program, backend: str, sharding: Sharding | None) -> bool:
    if backend != backends.NUMBA or not storage.has_independent_rows(program):
        return False
    has_whole_rows = sharding is None or COLUMN_AXIS not in sharding.axes
    return has_whole_rows and stack.columns <= backends.LONGEST_BAND


def place(
    weight: torch.Tensor,
    position: int,
    gradient: Gradient,
    program: Program,
    *,
    stochastic: bool,
    fused: bool | None,
    overlaps: bool,
    scaling: Scaling,
) -> Place:
    """The place of the weight at `position`. Its batch never depends on the shape of a shard."""
    shard, shape = shards.local(weight), tuple(weight.shape)
    obstacle, real = _obstacle(shard, gradient, overlaps), memory.is_real(shard)
    backend = _backend(shard, obstacle, fused)
    sharding = None
    salt = mix(position + 2**31)
    if shards.is_sharded(weight):
        sharding = Sharding.of(weight, program.view)
        salt += shards.first_element(weight)
    program, unrolling, layout = _arrangement(weight, program, backend, sharding)
    stack = matrices(shape, program.view)
    form = Form(
        program=program,
        dtypes=Dtypes(weight.dtype, gradient.dtype, state.working_dtype(weight)),
        stochastic=stochastic and weight.element_size() == 2,
        unrolled=unrolling,
        planar=layout.planar,
        banded=unrolling is None and _is_banded(stack, program, backend, sharding),
        real=real and gradient.real and not memory.is_traced(),
        device=shard.device,
        sharding=sharding,
        backend=backend,
        scaling=scaling.used_by(program),
    )
    facts = Facts(salt % 2**31, stack.size, stack.rows, stack.columns)
    address = memory.data_ptr(shard) if real else 0
    placements = getattr(weight, "placements", ())
    return Place(form, Member(shape, layout, facts, address, overlaps, placements), obstacle)


def problem(weight: Any, grad: Any, program: Program, known: Mapping[str, Any]) -> str | None:
    """Why a weight, its gradient and its state do not fit each other, if they do not."""
    shard, grad_shard = shards.local(weight), shards.local(grad)
    keys = storage.tensors(program)
    tensors = [shard, grad_shard, *(shards.local(known.get(key)) for key in keys)]
    if any(map(memory.is_freed, tensors)):
        return "its memory, or that of its gradient or state, has been freed"
    if grad.shape != weight.shape or grad_shard.device != shard.device:
        return (
            f"it has shape {tuple(weight.shape)} on {shard.device}, "
            f"but its gradient has shape {tuple(grad.shape)} on {grad_shard.device}"
        )
    if shards.is_sharded(grad) != shards.is_sharded(weight):
        return "only one of it and its gradient is a DTensor"
    placed_alike = shards.is_sharded(weight) and grad.placements == weight.placements
    if placed_alike and grad_shard.shape != shard.shape:
        return "its gradient's shard has another shape"
    return entries.problem(program, weight, known)
