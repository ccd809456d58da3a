"""Build an optimizer by name, whether its class is ours or another library's."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from . import registry
from .checkpoints import record
from .optimizer import Optimizer
from .options.declaration import group_options, parse_for
from .options.option import UNSET
from .options.request import Request
from .options.tensors import as_numbers


def create(name: Any = UNSET, params: Any = UNSET, /, **options: Any) -> torch.optim.Optimizer:
    """Build an optimizer by name, for a module, for parameters or for parameter groups.

    `name` and `params` may be keywords too. With `name` as a keyword, `params` may still come by
    position, which is how Hydra's `_partial_` and `functools.partial` call this.
    """
    if params is UNSET and "name" in options and not isinstance(name, str):
        name, params = options.pop("name"), name
    if params is UNSET:
        params = options.pop("params", UNSET)
    if name is UNSET or params is UNSET:
        raise TypeError('create() needs a name and params, as in create("adamp", model)')

    cls = registry.get(name)
    options = parse_for(cls, options)
    model = params if isinstance(params, torch.nn.Module) else None
    if model is not None:
        params = model.parameters()
    if not issubclass(cls, Optimizer):
        return _create_foreign(cls, list(params), options)
    optimizer = cls(params, **options)
    if model is not None:
        optimizer.observe(model)
    return optimizer


def _only_options(cls: type, given: dict[str, Any]) -> dict[str, Any]:
    known = group_options(cls)
    return {key: value for key, value in given.items() if key in known}


def _create_foreign(cls: Any, params: list[Any], options: dict[str, Any]) -> torch.optim.Optimizer:
    """Build another library's optimizer, with the request and records that `resume` needs."""
    # Read before the constructor runs: it fills its defaults into the groups.
    shared = _only_options(cls, options)
    request = Request(shared=as_numbers(shared))
    for group in [x for x in params if isinstance(x, dict)] or [{}]:
        request.add_group(_only_options(cls, group), shared)
    optimizer: torch.optim.Optimizer = cls(params, **options)
    # Weak, so that the optimizer's state is freed with its last reference.
    add_group = functools.partial(_add_foreign_group, weakref.ref(optimizer))
    vars(optimizer).update(request=request, add_param_group=add_group)
    for number, group in enumerate(optimizer.param_groups):
        rate = float(group["lr"] or 0)
        asked = request.for_group(number)
        record.Record(registry.name_of(cls), rate, asked, shared=request.shared).write(group)
    optimizer.register_load_state_dict_pre_hook(lambda x, _: request.note_cycles(x.param_groups))
    return optimizer


def _add_foreign_group(reference: weakref.ref[Any], param_group: dict[str, Any]) -> None:
    """The class's own `add_param_group`, and then the group's request and record."""
    optimizer: Any = reference()
    cls, request = type(optimizer), optimizer.request
    own = _only_options(cls, param_group) if isinstance(param_group, dict) else {}
    cls.add_param_group(optimizer, param_group)
    *earlier, group = optimizer.param_groups
    if len(earlier) == len(request.own):  # unless the class has made groups of its own
        request.add_group(own, optimizer.defaults)
        name, rate = registry.name_of(cls), float(group["lr"] or 0)
        record.for_new_group(name, rate, request.shared, as_numbers(own), earlier).write(group)
