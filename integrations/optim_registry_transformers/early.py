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


def _members(optimizer: Any) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _twin(trainer: Any) -> Any:
    """What `create_optimizer` builds from the present arguments. The Trainer keeps its own.

    None, unless that has the class and the first groups of the Trainer's own.
    """
    kept, trainer.optimizer = trainer.optimizer, None
    try:
        trainer.create_optimizer()
        twin = hosts.unwrap(trainer.optimizer)
    finally:
        trainer.optimizer = kept
    own = hosts.unwrap(kept)
    if type(twin) is not type(own) or hosts.request_of(twin) is None:
        return None
    return twin if _members(twin) == _members(own)[: len(twin.param_groups)] else None


def has_early_optimizer(trainer: Any) -> bool:
    """Whether `create_optimizer` built the Trainer's optimizer. Ask before any field is filled."""
    optimizer = hosts.unwrap(trainer.optimizer)
    request = hosts.request_of(optimizer)
    if request is None or optimizer in _handed_over:
        return False
    if optimizer in _created:
        return True
    # We do not see a subclass's method run, and the user may have assigned an optimizer instead.
    twin = _twin(trainer) if builds_its_own(trainer) else None
    if twin is None:
        return False
    numbers = range(len(twin.param_groups))
    return all(twin.request.for_group(number) == request.for_group(number) for number in numbers)


def follow_arguments(trainer: Any) -> None:
    """Give an early optimizer the request that it would have, had it been built just now."""
    optimizer, twin = hosts.unwrap(trainer.optimizer), _twin(trainer)
    if twin is None:
        return
    optimizer.request.shared = twin.request.shared
    # Groups that the user has added keep their own.
    optimizer.request.own[: len(twin.param_groups)] = twin.request.own
    optimizer.defaults["lr"] = twin.defaults["lr"]  # a schedule's floor is a share of this
