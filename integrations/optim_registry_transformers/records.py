"""Keep the arguments true where the optimizer runs with other values than they asked for.

That is so after an override, and where `optim_args` or a default wins over an `adam_*` field.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import optim_registry
from optim_registry import hosts

from . import arguments, options, origins
from .names import our_name


def begin(args: Any, optimizer: Any, scheduler: Any) -> None:
    """Note what this run was built with, and show what it runs with."""
    vars(args)[origins.BUILT_WITH] = {x: getattr(args, x) for x in hosts.TRAINER_FIELDS.values()}
    show_options(args, optimizer, scheduler)


def show_options(args: Any, optimizer: Any, scheduler: Any) -> None:
    """Give the optimizer's fields the values that it runs with."""
    name, request = our_name(args.optim), hosts.request_of(optimizer)
    if name is None or request is None:
        return
    if not isinstance(optimizer, optim_registry.get(hosts.canonical(name))):
        return  # the user handed the Trainer another, of which the arguments say nothing
    schedule = hosts.schedule_for(scheduler)
    groups = [dict(group, lr=schedule.base_rate(group)) for group in optimizer.param_groups]

    shown = {}
    for option, field in hosts.TRAINER_FIELDS.items():
        shown[field] = _rate_or_decay(
            vars(args)[origins.BUILT_WITH][field], option, groups, request
        )
    common = _common_options(optimizer, groups)
    shown |= arguments.adam_fields(name, common)

    typed = arguments.optim_args_of(name, args)
    declared = hosts.options_of(type(optimizer))
    implied = {key: x.default for key, x in declared.items()} | arguments.defaults_of_alias(name)
    implied |= request.for_group(0)  # `create_optimizer` may have added keywords of its own
    behind = arguments.options_behind(name)
    implied |= {option: common[option] for field, option in behind.items() if field in shown}
    moved = {key: x for key, x in common.items() if x != (implied | typed)[key]}
    if moved:
        is_mapping = isinstance(args.optim_args, Mapping)
        shown["optim_args"] = typed | moved if is_mapping else options.as_text(typed | moved)
    origins.show(args, {field: x for field, x in shown.items() if x != getattr(args, field)})


def _rate_or_decay(
    built_with: Any, option: str, groups: list[dict[str, Any]], request: hosts.Request
) -> Any:
    """The value of the field for this option: `built_with`, unless the groups have moved."""
    values = [float(group.get(option) or 0) for group in groups]
    built = [request.for_group(number).get(option) or 0 for number in range(len(groups))]
    if all(map(math.isclose, values, built)):
        return built_with  # the groups may have multiples of it
    shared = request.shared.get(option)
    followers = [value for value, old in zip(values, built, strict=True) if old == shared]
    return options.of_the_whole_run(followers or values, built_with)


def _common_options(optimizer: Any, groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The options that `optim_args` can hold, and that are the same in every group."""
    first = groups[0]
    return {
        key: first[key]
        for key in hosts.group_options(type(optimizer))
        if key not in hosts.TRAINER_FIELDS
        and key in first
        and _is_plain(first[key])
        and all(group.get(key) == first[key] for group in groups)
    }


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, int | float | str | None) for item in items)
