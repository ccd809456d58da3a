"""A checkpoint's optimizer options, as fields of `TrainingArguments`.

The groups are the authority. The saved arguments only say which of several groups' values was the
whole run's, and stand in where the checkpoint has no groups that we can read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import optim_registry
from optim_registry import hosts

from . import arguments, fields, origins
from .saved import SavedRun


def kept(given: Any, saved: SavedRun, name: str | None, *, builds_its_own: bool) -> dict[str, Any]:
    """The values of the optimizer's fields that were omitted, and the whole of `optim_args`."""
    values = {}
    for option, field in hosts.TRAINER_FIELDS.items():
        value = _rate_or_decay(saved, option, field)
        if value is not None and not origins.passed(given, field):
            values[field] = value
    if name is None:
        return values

    claimed = _claimed_optim_args(saved, name)
    options = _saved_options(saved, name, claimed)
    for field, value in arguments.adam_fields(name, options).items():
        if not origins.passed(given, field):
            values[field] = value
    if builds_its_own:
        # The others may be keywords of its `create_optimizer`, which must not get them twice.
        options = {key: value for key, value in options.items() if key in claimed}
    values["optim_args"] = _optim_args(given, saved, name, claimed, options)
    return values


def _one_of(values: Sequence[Any], claimed: Any) -> Any:
    return claimed if claimed in values or not values else values[0]


def _rate_or_decay(saved: SavedRun, option: str, field: str) -> Any:
    if field in saved.built_with:
        return saved.built_with[field]  # `create_optimizer` may give each group a multiple of it
    claimed = saved.arguments.get(field)
    values = [group.get(option) for group in saved.groups]
    return of_the_whole_run([x for x in values if isinstance(x, int | float)], claimed)


def of_the_whole_run(values: Sequence[float], claimed: Any) -> Any:
    """The rate or decay that stands for these of the groups: `claimed`, or else the largest."""
    if any(values):
        values = [value for value in values if value]  # not of groups that are exempt or frozen
    return _one_of(sorted(values, reverse=True), claimed)


def _claimed_optim_args(saved: SavedRun, name: str) -> dict[str, Any]:
    """The options in the saved `optim_args`. The Trainer's own optimizers read it otherwise."""
    try:
        typed = hosts.text.split_options(saved.arguments.get("optim_args"))
        return hosts.parse_for(optim_registry.get(name), typed)
    except ValueError:
        return {}


def _default(name: str, option: hosts.Option) -> Any:
    return arguments.defaults_of_alias(name).get(option.name, option.default)


def _saved_options(saved: SavedRun, name: str, claimed: Mapping[str, Any]) -> dict[str, Any]:
    """Each option but the rate, the decay and those that belong to one run, such as `fused`."""
    declared = hosts.group_options(optim_registry.get(name))
    betas = tuple(saved.arguments.get(field) for field in fields.BETAS)
    in_adam_fields = {
        option: betas if field in fields.BETAS else saved.arguments.get(field)
        for field, option in arguments.options_behind(name).items()
    }
    options = {}
    for key, option in declared.items():
        if key in hosts.TRAINER_FIELDS:
            continue
        likely = _default(name, option)
        if saved.arguments:
            likely = in_adam_fields.get(key, likely)
        values = [group[key] for group in saved.groups if key in group]
        try:
            # By way of text, so that a value which `optim_args` cannot spell is left out.
            options[key] = option.parse(_spelt(_one_of(values, claimed.get(key, likely))))
        except ValueError:
            continue  # loading the state restores it, or refuses another optimizer's
    return options


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else repr(value)


def _optim_args(
    given: Any, saved: SavedRun, name: str, claimed: Mapping[str, Any], options: Mapping[str, Any]
) -> Any:
    declared = hosts.options_of(optim_registry.get(name))
    adam, behind = arguments.adam_fields(name, options), arguments.options_behind(name)
    passed_to_adam = {behind[field] for field in adam if origins.passed(given, field)}
    in_adam_fields = {behind[field] for field in adam}

    needed = {}
    for key, value in options.items():
        if key in passed_to_adam:
            continue  # `optim_args` would win over the field that was passed
        if key in claimed or (key not in in_adam_fields and value != _default(name, declared[key])):
            needed[key] = value

    typed = hosts.text.split_options(given.optim_args)
    if not origins.passed(given, "optim_args"):
        if needed == claimed:
            return saved.arguments.get("optim_args") if needed else None
        typed = {key: value for key, value in typed.items() if key not in options}
    if needed.keys() <= typed.keys() and origins.passed(given, "optim_args"):
        return given.optim_args
    if isinstance(given.optim_args, Mapping):
        return needed | typed
    return as_text(needed | typed)


def as_text(options: Mapping[str, Any]) -> str | None:
    """These options as a value of `optim_args`."""
    return ", ".join(f"{key}={_spelt(value)}" for key, value in options.items()) or None
