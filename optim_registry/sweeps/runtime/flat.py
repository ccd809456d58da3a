"""Flat shards: FSDP1, DeepSpeed ZeRO and fairscale hand an optimizer weights without shapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch.nn.parameter import is_lazy

# Set by FSDP1 (with and without `use_orig_params`) and by fairscale.
_MARKS = ("_fsdp_flattened", "_is_flat_param", "_orig_size")


class Shapes:
    """The weights that an optimizer was given. ZeRO marks nothing, but swaps them for others."""

    def __init__(self, seen: Iterable[tuple[int, ...]] = ()) -> None:
        self.seen = set(seen)
        self._ids: set[int] = set()

    def add(self, weights: Sequence[torch.Tensor]) -> None:
        """Remember a new group."""
        self._ids.update(map(id, weights))
        self.seen.update(tuple(weight.shape) for weight in weights if not is_lazy(weight))

    def lost(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether a group now holds flat shards."""
        if marked(weights):
            return True
        swapped = self._ids.isdisjoint(map(id, weights))
        if not swapped or any(is_lazy(weight) or weight.ndim != 1 for weight in weights):
            return False
        return any(tuple(weight.shape) not in self.seen for weight in weights)


def marked(weights: Sequence[torch.Tensor]) -> bool:
    """Whether any weight says that it is a flat shard."""
    return any(mark in vars(weight) for weight in weights for mark in _MARKS)


class FlatShardsError(RuntimeError):
    """A rule that needs whole tensors was given flat shards. A host may know another way out."""


def refusal(name: str, state_dtype: str) -> FlatShardsError:
    """The error of a rule, or of a storage, that needs whole tensors."""
    need, other_cure = "takes sums over each weight tensor", ""
    if state_dtype == "int8":
        need = "with int8 state keeps a scale for each row of a weight"
        other_cure = " A rule that takes no sums also works here with state_dtype=bfloat16."
    return FlatShardsError(
        f"{name} {need}, but it was given flat shards (FSDP1, "
        "DeepSpeed ZeRO or fairscale), which have lost the tensors' shapes. "
        "Use FSDP2 (torch.distributed.fsdp.fully_shard, or fsdp_version=2), where it is exact."
        + other_cure
    )


def partial_norm() -> FlatShardsError:
    """The error of a global norm over flat shards."""
    return FlatShardsError(
        "flat shards (FSDP1, DeepSpeed ZeRO or fairscale) hold only this rank's part of the "
        "gradient. Use that library's own clip, such as FSDP1's model.clip_grad_norm_."
    )
