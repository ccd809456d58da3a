"""Sharded matrices on their way to the ranks that take them whole, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from . import shards


def share_out(count: int, cost: int, loads: list[int]) -> list[int]:
    """The owners of `count` equal tensors. `loads` has each rank's work so far, and grows."""
    idlest_first = sorted(range(len(loads)), key=loads.__getitem__)
    owners = [idlest_first[number % len(loads)] for number in range(count)]
    for owner in owners:
        loads[owner] += cost
    return owners


def _in_a_stack(placement: Any) -> Any:
    return shards.along(placement, placement.dim + 1) if hasattr(placement, "dim") else placement


class Exchange:
    """Equal DTensors in one stack, of which each rank owns an equal run, partly empty.

    Attributes:
        length: That of the stack.
        seats: Each tensor's place in the stack.
    """

    def __init__(self, like: Any, owners: Sequence[int]) -> None:
        self._mesh, self._placements = like.device_mesh, list(map(_in_a_stack, like.placements))
        counts = [0] * self._mesh.size()
        run = -(-len(owners) // len(counts))
        self.length, self.seats = run * len(counts), []
        for owner in owners:
            self.seats.append(owner * run + counts[owner])
            counts[owner] += 1
        rank = 0
        for size, index in zip(self._mesh.shape, self._mesh.get_coordinate(), strict=True):
            rank = rank * size + index
        self._owned = counts[rank]
        self._whole = torch.empty((self.length, *like.shape), device="meta")

    def _moved(self, local: torch.Tensor, source: list[Any], target: list[Any]) -> torch.Tensor:
        from torch.distributed.tensor import DTensor

        shape, stride = self._whole.shape, self._whole.stride()
        stack = DTensor.from_local(local, self._mesh, source, shape=shape, stride=stride)
        moved: torch.Tensor = stack.redistribute(placements=target).to_local()
        return moved.contiguous()

    @property
    def _by_owner(self) -> list[Any]:
        from torch.distributed.tensor import Shard

        return [Shard(0)] * self._mesh.ndim

    def gather(self, own_shards: torch.Tensor) -> torch.Tensor:
        """From this rank's shards of the whole stack, to the whole tensors that it owns."""
        self._run = self._moved(own_shards, self._placements, self._by_owner)
        return self._run[: self._owned]

    def scatter(self) -> torch.Tensor:
        """The reverse, with what has been written to the gathered tensors since."""
        return self._moved(self._run, self._by_owner, self._placements)
