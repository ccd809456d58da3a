"""Weights that have taken no step yet.

They hold no state, which saves memory and lets a host shard them first. But a state dict describes
them all the same, with their first values: other optimizers, and torch.distributed.checkpoint,
need an entry for every trainable weight.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import living
from ..options import roles
from ..options.declaration import ADDED_OPTIONS, Declared
from ..options.groups import Settings, weights_of
from ..sweeps.compiler.tracing import Program
from ..sweeps.planning import placing
from ..sweeps.runtime import entries, shards, state
from . import record

#: The most by which a narrow storage has rounded a first value, as a share of it.
_ROUNDING = 2**-4


def is_trainable(weight: torch.Tensor) -> bool:
    """Whether a weight may be stepped one day, and already has its shape and its memory."""
    if torch.nn.parameter.is_lazy(weight) or weight.is_meta:
        return False
    return weight.requires_grad or weight.grad is not None


def completed(
    optimizer: Declared,
    program: Program,
    settings: Settings,
    weight: torch.Tensor,
    entry: Mapping[str, Any],
) -> dict[str, Any]:
    """A copy of a weight's entry in the storage that is asked for, with all that it lacked."""
    entry = {"step": 0, **entry}
    return placing.ready_for_a_step(weight, program, optimizer.fused, entry, settings.values)


def is_untouched(
    program: Program, weight: torch.Tensor, options: Mapping[str, Any], entry: Mapping[str, Any]
) -> bool:
    """Whether an entry holds nothing but what `completed` would put there."""
    if entry.get("step") != 0:
        return False
    for key, spec in program.state.items():
        if key in entries.missing(program, entry):
            continue
        found = torch.as_tensor(shards.local(state.wide(entry, key)))
        first = shards.local(state.first_value(spec, weight, options))
        if spec.starts_as_weight and (found.shape, found.device) != (first.shape, first.device):
            return False
        matches = found == first
        is_narrow = entries.is_coded(entry, key) or found.dtype == torch.bfloat16
        if is_narrow and not spec.starts_as_weight:
            matches |= (found.float() - first).abs() <= _ROUNDING * abs(first)
        if not bool(matches.all()):
            return False
    return True


def may_yet_be_sharded(optimizer: Declared) -> bool:
    """Whether to describe no weight. Accelerate moves a state dict to the GPU before it shards."""
    if optimizer.state or shards.rank_count() == 1:
        return False
    weights = weights_of(optimizer)
    return not any(map(shards.is_sharded, weights)) and not living.are_under_ddp(weights)


def create_state(optimizer: Declared) -> None:
    """Give every trainable weight its state now, and not at its first step."""
    for group in optimizer.param_groups:
        rate = group["lr"] or record.base_rate(group)
        settings = Settings(type(optimizer), group | {"lr": rate})
        for weight, role in zip(group["params"], roles.of(group), strict=True):
            if is_trainable(weight):
                program = optimizer.program(settings.structure, weight, role)
                known = optimizer.state.get(weight, {})
                entry = completed(optimizer, program, settings, weight, known)
                state.replace(optimizer.state[weight], entry)


def has_stepped(optimizer: Declared) -> bool:
    """Whether any weight has been updated."""
    return any(optimizer.state.get(weight, {}).get("step") for weight in weights_of(optimizer))


def drop_added_options(group: dict[str, Any]) -> None:
    """Leave out of a group the defaults that an older checkpoint lacks.

    torch.distributed.checkpoint loads into the optimizer's own state dict, and fails on a key that
    only one side has. The record carries these options in their place.
    """
    for name, default in ADDED_OPTIONS.items():
        if group.get(name) == default:
            del group[name]


def answer_request_for_state(optimizer: Declared) -> None:
    """Prepare for torch.distributed.checkpoint, which also looks up each key of the live groups."""
    create_state(optimizer)
    for group in optimizer.param_groups:
        drop_added_options(group)  # the load, or else the next step, puts them back


def is_request_for_state(optimizer: Declared) -> bool:
    """Whether this step is torch.distributed.checkpoint's way to make a new optimizer's state.

    That is a first step, at a rate of 0, on gradients of 0. Taking it would change later updates,
    through the step count and the averages.
    """
    if any(group["lr"] for group in optimizer.param_groups) or has_stepped(optimizer):
        return False
    grads = [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]
    return bool(grads) and _all_zero(grads)


def _all_zero(grads: Sequence[Any]) -> bool:
    """Every rank that holds a part of these gradients gets the same answer."""
    if any(grad.layout != torch.strided or grad.is_meta for grad in grads):
        return False
    found = any(bool(shards.local(grad).any()) for grad in grads)
    meshes: Iterable[Any] = dict.fromkeys(x.device_mesh for x in grads if shards.is_sharded(x))
    for mesh in meshes:
        found = shards.on_any_rank(found, mesh)
    return not found
