"""A roster: the weights of one batch, and the test on each step that they are as they were.

Every step does this for every weight, and on a small model that is most of its time. So the work
maps over lists with an item for each weight: a loop in Python would take twice as long.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType, NoneType
from typing import Any

import torch

from ..compiler import storage
from ..compiler.schedule import FIRST_STATE_OPERAND, GRAD_OPERAND
from ..runtime import shards
from ..runtime.batch import Form, Member, Runner, Update
from ..runtime.memory import data_ptr
from . import guards

States = Mapping[torch.Tensor, dict[str, Any]]

_NO_STATES: Iterator[Any] = itertools.repeat(MappingProxyType({}))
_INT = frozenset({int})
_storage_offset = torch.Tensor.storage_offset


def _pick(slots: Sequence[int], *lists: list[Any]) -> list[list[Any]]:
    return [[items[slot] for slot in slots] for items in lists]


def _any_freed(grads: list[Any], addresses: list[int], item_sizes: list[int]) -> bool:
    """A view of a freed buffer keeps its offset, from address 0."""
    if all(addresses) and not any(map(_storage_offset, grads)):  # the usual case
        return False
    for grad, address, size in zip(grads, addresses, item_sizes, strict=True):
        if size and address == _storage_offset(grad) * size:
            return True
    return False


class Roster:
    """Members are planned all at once, but each is admitted only when it first has a gradient.

    Attributes:
        positions: Each member's place among the optimizer's weights.
        batch: The back end's side. It is built when the first member is admitted.
    """

    def __init__(self, form: Form) -> None:
        self.form = form
        self.members: list[Member] = []
        self.positions: list[int] = []
        self.batch: Runner | None = None
        self._keys = tuple(storage.tensors(form.program))
        self._groups: list[int] = []
        self._guards: list[guards.Guard | None] = []
        self._slots: list[int] = []
        #: By operand. Those of the gradients are free to change.
        self._addresses: list[list[int]] = [
            [] for _ in range(FIRST_STATE_OPERAND + len(self._keys))
        ]
        #: The bytes of an element of each gradient, or 0 if that needs no memory.
        self._item_sizes: list[int] = []

    def add(self, member: Member, position: int, group: int) -> int:
        """Plan one more member, and return its slot."""
        self._slots.append(len(self.members))
        self.members.append(member)
        self.positions.append(position)
        self._groups.append(group)
        self._guards.append(None)
        for items in (*self._addresses, self._item_sizes):
            items.append(0)
        return self._slots[-1]

    def admit(self, slot: int, weight: Any, grad: Any, entry: Mapping[str, Any]) -> None:
        """Remember how a member's tensors lie, now that they have been checked in full."""
        assert self.batch is not None
        self._guards[slot] = None
        shard, grad_shard = shards.local(weight), shards.local(grad)
        state = [shards.local(entry[key]) for key in self._keys]
        # A gradient that is split otherwise than its weight gets the shard's shape on each step.
        like_grad = grad_shard if grad_shard.shape == shard.shape else shard
        self.batch.bind(slot, [shard, like_grad, *state])
        if not self.form.real:
            return  # such tensors are checked in full on every step
        for items, tensor in zip(self._addresses, [shard, grad_shard, *state], strict=True):
            items[slot] = data_ptr(tensor)
        self._item_sizes[slot] = grad.element_size() if data_ptr(grad_shard) else 0
        wrappers = [weight, grad] if self.form.sharding else []
        self._guards[slot] = guards.guard([shard, grad_shard, *state, *wrappers])

    def collect(self, weights: Sequence[Any], grads: Sequence[Any], states: States) -> Update:
        """The members that have a gradient. `weights` and `grads` are the whole optimizer's."""
        positions, groups, slots = self.positions, self._groups, self._slots
        own_grads = [grads[at] for at in positions]
        if NoneType in map(type, own_grads):
            slots = [slot for slot, grad in enumerate(own_grads) if grad is not None]
            positions, groups, own_grads = _pick(slots, positions, groups, own_grads)
        own_weights = [weights[at] for at in positions]
        entries = list(map(states.get, own_weights, _NO_STATES))
        operands = [own_weights, own_grads]
        for key in self._keys:
            operands.append([entry.get(key) for entry in entries])
        return Update(slots, groups, operands, entries, [entry.get("step") for entry in entries])

    def is_familiar(self, update: Update) -> bool:
        """Whether all these members are as they were admitted."""
        checks, addresses, sizes = self._guards, self._addresses, self._item_sizes
        if len(update.slots) < len(checks):
            checks, sizes, *addresses = _pick(update.slots, checks, sizes, *addresses)
        operands = watched = update.operands
        if self.form.sharding:
            operands = [list(map(shards.local, items)) for items in operands]
            watched = operands + watched[:FIRST_STATE_OPERAND]
        if not guards.all_hold(checks, watched) or not _INT.issuperset(map(type, update.steps)):
            return False
        for number, items in enumerate(operands):
            found = list(map(data_ptr, items))
            if number == GRAD_OPERAND:
                if _any_freed(items, found, sizes):
                    return False
            elif found != addresses[number]:
                return False
        return True

    def unfamiliar(self, update: Update) -> list[int]:
        """The positions of those members that are new, or no longer as they were admitted."""
        return [
            self.positions[slot]
            for index, slot in enumerate(update.slots)
            if self._guards[slot] is None or not self.is_familiar(update.of([index]))
        ]
