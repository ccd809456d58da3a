"""DTensor weights: their local shards, the placement of their state, and sums across ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..compiler.levels import COLUMN_AXIS, ROW_AXIS
from ..compiler.tracing import View
from .layout import Shape, kept, roles


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a DTensor. Importing that class would slow every other program down."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """The elements of `tensor` that this process holds."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def placed_like(grad: Any, weight: Any) -> torch.Tensor:
    """The local part of `grad` that belongs to the local part of `weight`.

    Tensor parallelism leaves the gradient of a replicated weight as a partial sum.
    """
    if grad.placements != weight.placements:
        grad = grad.redistribute(placements=weight.placements).to_local()
        grad = (grad.wait() if hasattr(grad, "wait") else grad).contiguous()
    return local(grad)


def along(placement: Any, dim: int) -> Any:
    """The same split, of another dimension."""
    factor = getattr(placement, "split_factor", None)  # FSDP2 over tensor parallelism
    return type(placement)(dim, **{} if factor is None else {"split_factor": factor})


def state_placements(weight: Any, view: View, level: int) -> list[Any]:
    """Where state at `level` lives: split like its weight, and whole along the axes it lacks."""
    from torch.distributed.tensor import Replicate

    dims = kept(tuple(range(weight.ndim)), view, level)

    def follow(placement: Any) -> Any:
        if getattr(placement, "dim", None) not in dims:
            return Replicate()
        return along(placement, dims.index(placement.dim))

    return [follow(placement) for placement in weight.placements]


def like_weight(shard: torch.Tensor, weight: Any, placements: list[Any], shape: Shape) -> Any:
    """`shard` as a DTensor on the weight's mesh. It stays on its device, offloaded or not."""
    from torch.distributed.tensor import DTensor

    # `from_local` moves any but a meta tensor to the mesh's device.
    stand_in, whole = torch.empty_like(shard, device="meta"), torch.empty(shape, device="meta")
    mesh = weight.device_mesh
    template = DTensor.from_local(
        stand_in, mesh, placements, shape=whole.shape, stride=whole.stride()
    )
    return DTensor(shard, template._spec, requires_grad=False)


def first_element(weight: Any) -> int:
    """Where this shard starts in the whole weight, so that shards draw different random bits."""
    mesh, sizes, start = weight.device_mesh, list(weight.shape), 0
    for mesh_dim, placement in enumerate(weight.placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            sizes[dim] = -(-sizes[dim] // mesh.size(mesh_dim))
            start += mesh.get_local_rank(mesh_dim) * sizes[dim] * weight.stride(dim)
    return start


def rank_count() -> int:
    """How many processes train together."""
    distributed = torch.distributed
    running = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if running else 1


def on_any_rank(condition: bool, mesh: Any) -> bool:
    """Whether a condition holds on any rank of a mesh. Every one of them must ask."""
    count = torch.tensor(float(condition), device=mesh.device_type)
    for mesh_dim in range(mesh.ndim):
        torch.distributed.all_reduce(count, group=mesh.get_group(mesh_dim))
    return bool(count)


class Sharding(NamedTuple):
    """A device mesh, and the axis of the stack that each of its dimensions splits (0: none)."""

    mesh: Any
    axes: tuple[int, ...]

    @classmethod
    def of(cls, weight: Any, view: View) -> Sharding:
        """The sharding of a DTensor."""
        if any(placement.is_partial() for placement in weight.placements):
            raise ValueError("a weight must be sharded or replicated, not a partial sum")
        axes = roles(view, weight.ndim)
        split = (axes[p.dim] if hasattr(p, "dim") else 0 for p in weight.placements)
        return cls(weight.device_mesh, tuple(split))

    @property
    def splits_matrices(self) -> bool:
        """Whether the rows or the columns of one matrix lie on several ranks."""
        return ROW_AXIS in self.axes or COLUMN_AXIS in self.axes

    def all_reduce(self, sums: Mapping[int, Sequence[torch.Tensor]], largest: bool) -> None:
        """Finish local sums in place, with at most one collective per dimension of the mesh.

        `sums` maps the axes that were summed over to the tensors that hold those sums.
        `largest` says that they are maxima.
        """
        op = torch.distributed.ReduceOp.MAX if largest else torch.distributed.ReduceOp.SUM
        for mesh_dim, axis in enumerate(self.axes):
            pieces = [piece for axes, group in sums.items() if axes & axis for piece in group]
            if pieces and self.mesh.size(mesh_dim) > 1:
                flat = torch.cat([piece.reshape(-1) for piece in pieces])
                if self.mesh.device_type != "cpu":  # offloaded weights, on a mesh of GPUs
                    flat = flat.to(self.mesh.device_type)
                if self.mesh.size(mesh_dim) > 2 and not largest:
                    # The order of the ranks' terms depends on a sum's place in `flat`, and so on
                    # the batch. In float64 that order almost never reaches a float32 result.
                    flat = flat.double()
                torch.distributed.all_reduce(flat, op, group=self.mesh.get_group(mesh_dim))
                totals = flat.to(pieces[0].device).split([piece.numel() for piece in pieces])
                for piece, total in zip(pieces, totals, strict=True):
                    piece.copy_(total.view_as(piece))
