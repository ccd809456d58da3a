"""An optimizer that `create_optimizer` has built before `train()`.

On a resume, it was built before the omitted arguments were filled in. Its keywords hold their
defaults, which must not count as passed. The user may have added to it, so it is not replaced.
"""

from __future__ import annotations

import weakref
from typing import Any

from transformers.trainer import Trainer

from optim_registry import hosts

_handed_over: weakref.WeakSet[Any] = weakref.WeakSet()
_created: weakref.WeakSet[Any] = weakref.WeakSet()


def builds_its_own(trainer: Any) -> bool:
    """Whether the Trainer is of a subclass with its own `create_optimizer`."""
    return type(trainer).create_optimizer is not Trainer.create_optimizer


def note_handed_over(optimizer: Any) -> None:
    """Note the optimizer that a Trainer's constructor was given, if any."""
    if hosts.request_of(hosts.unwrap(optimizer)) is not None:
        _handed_over.add(hosts.unwrap(optimizer))


def note_created(optimizer: Any) -> None:
    """Note an optimizer that the Trainer's own `create_optimizer` has built."""
    if hosts.request_of(optimizer) is not None:
        _created.add(optimizer)


def _built_anew(trainer: Any) -> Any:
    """What `create_optimizer` builds from the present arguments. The Trainer keeps its own."""
    kept, trainer.optimizer = trainer.optimizer, None
    try:
        trainer.create_optimizer()
        return hosts.unwrap(trainer.optimizer)
    finally:
        trainer.optimizer = kept


def _members(optimizer: Any) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def follow_arguments(trainer: Any) -> None:
    """Give such an optimizer the request that it would have, had it been built just now."""
    optimizer = hosts.unwrap(trainer.optimizer)
    request = hosts.request_of(optimizer)
    if request is None or optimizer in _handed_over:
        return
    if optimizer not in _created and not builds_its_own(trainer):
        return
    twin = _built_anew(trainer)
    wanted = hosts.request_of(twin)
    if wanted is None or type(twin) is not type(optimizer):
        return
    count = len(twin.param_groups)
    if _members(twin) == _members(optimizer)[:count]:
        request.shared = wanted.shared
        request.own[:count] = wanted.own  # groups that the user has added keep theirs
        optimizer.defaults["lr"] = twin.defaults["lr"]  # a schedule's floor is a share of this
