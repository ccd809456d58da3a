"""Find live objects by their class. Nothing leads from an optimizer to those that act on it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def _objects(older: object) -> list[Any]:
    objects = gc.get_objects()
    if not gc.get_freeze_count() or id(older) in map(id, objects):
        return objects
    # `gc.freeze()` hides objects from that list. Freezing again must not catch any garbage.
    del objects
    gc.collect()
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects


def instances(is_wanted: Callable[[type], bool], older: object) -> list[Any]:
    """The instances of the wanted classes.

    Pass as `older` something that was made before them. Only if `gc.freeze()` has hidden that
    object are the hidden ones searched too.
    """
    objects = _objects(older)
    wanted = set(filter(is_wanted, set(map(type, objects))))
    return [x for x in objects if type(x) in wanted] if wanted else []


def are_under_ddp(weights: Sequence[torch.Tensor]) -> bool:
    """Whether a DistributedDataParallel holds any of these weights."""
    if (
        not weights
        or not torch.distributed.is_available()
        or not torch.distributed.is_initialized()
    ):
        return False
    wrappers = instances(lambda kind: issubclass(kind, DistributedDataParallel), weights[0])
    built = [wrapper for wrapper in wrappers if "reducer" in vars(wrapper)]
    return any(not set(wrapper.parameters()).isdisjoint(weights) for wrapper in built)
