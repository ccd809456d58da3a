"""A further call of `train()`, for which the Trainer would keep its optimizer as it is."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import optim_registry
from optim_registry import hosts

from . import arguments, origins
from .names import our_name

_LAST_CALL = "_optim_registry_last_call"


@dataclasses.dataclass(frozen=True)
class _Call:
    """An optimizer that `train()` built, and our name and options for it when that call ended."""

    optimizer: Any
    name: str | None
    options: dict[str, Any]
    in_optim_args: frozenset[str]


@contextlib.contextmanager
def with_present_arguments(trainer: Any, *, resumes: bool) -> Iterator[None]:
    """Bring the optimizer of an earlier call up to date. One that the user gave is left alone."""
    last = getattr(trainer, _LAST_CALL, None)
    is_from_last_call = last is not None and last.optimizer is hosts.unwrap(trainer.optimizer)
    if last is not None and is_from_last_call:
        _update(trainer, last, resumes)
    if trainer.optimizer is None:
        origins.hide(trainer.args)
    builds_optimizer = is_from_last_call or trainer.optimizer is None
    try:
        yield
    finally:
        if builds_optimizer and trainer.optimizer is not None:
            args, optimizer = trainer.args, hosts.unwrap(trainer.optimizer)
            name = our_name(args.optim)
            call = _Call(optimizer, name, _options(name, args), _in_optim_args(name, args))
            setattr(trainer, _LAST_CALL, call)


def _in_optim_args(name: str | None, args: Any) -> frozenset[str]:
    return frozenset(arguments.optim_args_of(name, args) if name else ())


def _options(name: str | None, args: Any) -> dict[str, Any]:
    if name is None:
        return {}
    declared = hosts.options_of(optim_registry.get(name))
    options = {key: x.default for key, x in declared.items()} | arguments.options_for(name, args)
    if "weight_decay" in declared:
        options["weight_decay"] = args.weight_decay
    return options


def _update(trainer: Any, last: _Call, resumes: bool) -> None:
    name = our_name(trainer.args.optim)
    if name is None and last.name is None:
        return
    if resumes or name != last.name or trainer.model_init is not None:
        trainer.optimizer = trainer.lr_scheduler = None
        return
    # As with the Trainer's own optimizers, the moments carry over to a call that does not resume.
    if name and (removed := last.in_optim_args - _in_optim_args(name, trainer.args)):
        behind = arguments.options_behind(name)  # these fields still show what the text asked for
        origins.hide(trainer.args, [field for field in behind if behind[field] in removed])
    options = _options(name, trainer.args)
    if edits := {key: value for key, value in options.items() if value != last.options.get(key)}:
        optim_registry.override(last.optimizer, trainer.lr_scheduler, **edits)
