"""What can be learnt about a run at its first gradient, before any weight has changed."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from .. import living
from ..sweeps.compiler.levels import ELEMENT
from ..sweeps.compiler.tracing import Rule
from ..sweeps.planning.roster import States
from ..sweeps.planning.stepper import Group
from ..sweeps.runtime import flat, memory, shards, state
from . import refusals
from .buckets import gradient_bytes

logger = logging.getLogger("optim_registry")

#: A trial may raise the peak of memory by this much.
_SPARE_BYTES = 16 * 2**20


def _may_act_on_weights(kind: type) -> bool:
    return issubclass(kind, torch.amp.GradScaler | BackwardCFunction)


def _check_exchange(weights: Sequence[torch.Tensor]) -> None:
    """Refuse gradients that are averaged over ranks only after their hooks have run."""
    if flat.marked(weights):
        raise refusals.averaged_later("flat shards (FSDP1)")
    if shards.rank_count() > 1 and not any(map(shards.is_sharded, weights)):
        raise refusals.averaged_later("DDP, or other whole weights in a job of several ranks")


def _suspect(objects: Sequence[Any]) -> str | None:
    """What may be acting on these weights in a way that only a whole step can show."""
    for found in objects:
        if isinstance(found, BackwardCFunction) and "checkpoint" in type(found).__name__.lower():
            return "reentrant checkpointing (use_reentrant=False avoids this)"
        if isinstance(found, torch.amp.GradScaler) and vars(found).get("_scale") is not None:
            return "a GradScaler"
    return None


def _cost_of_a_trial(rule: Rule, groups: Sequence[Group], states: States) -> int:
    """The bytes by which all the gradients exceed the state that is yet to take their place."""
    cost = 0
    for group in groups:
        item_bytes = getattr(torch, group.options["state_dtype"]).itemsize
        for weight, role in zip(group.weights, group.each_role, strict=True):
            if not weight.requires_grad or torch.nn.parameter.is_lazy(weight):
                continue
            cost += gradient_bytes(weight)
            if not states.get(weight):
                specs = state.program_for(rule, group.structure, weight, role).state.values()
                cost -= sum(spec.level == ELEMENT for spec in specs) * weight.numel() * item_bytes
    return cost


def wants_a_trial(rule: Rule, groups: Sequence[Group], states: States) -> bool:
    """Whether the first step should keep all its gradients. Raises if no step can be exact.

    Such a *trial* shows what the loop does after backward, while no weight has changed yet.
    """
    weights = [weight for group in groups for weight in group.weights]
    _check_exchange(weights)
    if living.are_under_ddp(weights):
        raise refusals.averaged_later("DDP")
    if _cost_of_a_trial(rule, groups, states) <= _SPARE_BYTES:
        return True
    if suspect := _suspect(living.instances(_may_act_on_weights, older=weights[0])):
        logger.warning("in_backward: the first step keeps all gradients, to check %s", suspect)
    return suspect is not None


def must_wait(weights: Sequence[torch.Tensor]) -> set[int]:
    """The positions of the weights that only `step()` may update."""
    real = {at: x for at, x in enumerate(weights) if not torch.nn.parameter.is_lazy(x)}
    waiting = memory.overlapping(real)  # backward may yet read one through the other
    if shards.rank_count() > 1:  # FSDP2 leaves the gradients of these to be averaged by others
        waiting.update(at for at, weight in real.items() if not shards.is_sharded(weight))
    return waiting
