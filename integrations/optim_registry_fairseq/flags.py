"""Command-line flags and Hydra fields, generated from an optimizer's options."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from fairseq.dataclass import FairseqDataclass
from fairseq.optim import OPTIMIZER_DATACLASS_REGISTRY
from fairseq.optim.lr_scheduler import LR_SCHEDULER_DATACLASS_REGISTRY

import optim_registry
from optim_registry import hosts
from optim_registry.hosts import Option, text

from . import configs

#: The value of an option's field while nothing was passed for it. None is a value like any other.
OMITTED = "<omitted>"
#: Fields that the recipe sets: whether the rate was passed, and the composite's group.
LR_GIVEN, GROUP = "optim_registry_lr_given", "optim_registry_group"


def config_class(name: str) -> type:
    """The dataclass for Hydra and fairseq."""
    fields: list[Any] = [
        (field, Any, dataclasses.field(default=OMITTED, metadata={"help": option.help}))
        for field, option in hosts.fairseq_fields(name).items()
    ]
    fields += [("lr", Any, "${optimization.lr}"), (LR_GIVEN, Any, None), (GROUP, Any, None)]
    return dataclasses.make_dataclass(f"{name}_config", fields, bases=(FairseqDataclass,))


def twin_of(name: str) -> str | None:
    """The other name under which fairseq has the same rule, such as `adam` for `adamw`."""
    return getattr(optim_registry.get(name), "name_in_fairseq", None)


def changed_defaults(name: str) -> dict[str, Any]:
    """The defaults that an optimizer takes from its twin, so that only the name need change."""
    twins_config = OPTIMIZER_DATACLASS_REGISTRY.get(twin_of(name))
    return {
        option.name: getattr(twins_config, field)
        for field, option in hosts.fairseq_fields(name).items()
        if getattr(twins_config, field, option.default) != option.default
    }


def _checked(option: Option, value: str) -> Any:
    if value == OMITTED:  # argparse converts a default too, if it is text
        return value
    try:
        return option.parse(value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def add_flags(name: str, parser: argparse.ArgumentParser) -> None:
    """Add each option's flag, and its bare name too where nothing else in fairseq has that."""
    actions = parser._option_string_actions
    # The schedulers' flags are added after ours, and fairseq drops one that clashes in silence.
    reserved = {
        field.name
        for config in LR_SCHEDULER_DATACLASS_REGISTRY.values()
        for field in dataclasses.fields(config)
    }
    for field, option in hosts.fairseq_fields(name).items():
        flags = [_flag(field)]
        for other in (option.name, *hosts.SHORT_FLAGS.get(option.name, ())):
            if other != field and other not in reserved and _flag(other) not in actions:
                flags.append(_flag(other))
        if option.kind is bool:
            how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        else:
            how = {"type": functools.partial(_checked, option), "metavar": "VALUE"}
        default = changed_defaults(name).get(option.name, option.default)
        meaning = f"{option.help} (default: {default})".replace("%", "%%")
        parser.add_argument(*flags, dest=field, default=OMITTED, help=meaning, **how)
    _suggest_flags(name, parser)


def _fields_by_option(name: str) -> dict[str, str]:
    return {option.name: field for field, option in hosts.fairseq_fields(name).items()}


def _suggest_flags(name: str, parser: argparse.ArgumentParser) -> None:
    """Have the error for an unknown flag name the nearest known one."""
    report = parser.error
    fields = _fields_by_option(name)
    prefix = "unrecognized arguments: --"

    def error(message: str) -> None:
        if message.startswith(prefix):
            first_word, _, _ = message.removeprefix(prefix).partition(" ")
            typed, _, _ = first_word.partition("=")
            known = map(text.normal, parser._option_string_actions)
            if match := fields.get(text.normal(typed)) or text.nearest(typed, known, cutoff=0.7):
                message += f". Did you mean {_flag(match)}?"
        report(message)

    parser.error = error  # type: ignore[method-assign, assignment]


def check_fields(name: str, cfg: Mapping[str, Any]) -> None:
    """Refuse a key that the optimizer's config does not have. Hydra's own error names no other."""
    options = hosts.fairseq_fields(name)
    for key in cfg:
        if key not in OPTIMIZER_DATACLASS_REGISTRY[name].__dataclass_fields__:
            meant = _fields_by_option(name).get(text.normal(key), "")
            raise ValueError(text.unknown(f"{name} field", key, options, meant))


def as_written(name: str, cfg: Any) -> dict[str, Any]:
    """The value of each option's field in an optimizer's config."""
    present = cfg if isinstance(cfg, Mapping) else vars(cfg)
    return {
        field: configs.field(cfg, field) if field in present else OMITTED
        for field in hosts.fairseq_fields(name)
    }


def passed_options(name: str, cfg: Any) -> dict[str, Any]:
    """The options that this run passed, other than the rate."""
    options = hosts.fairseq_fields(name)
    return {
        options[field].name: options[field].parse(value)
        for field, value in as_written(name, cfg).items()
        if value != OMITTED
    }


def by_option(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`--optimizer-overrides`, whose keys may be flags or options, by option."""
    options = {field: option.name for field, option in hosts.fairseq_fields(name).items()}
    options |= {short: x for x, shorts in hosts.SHORT_FLAGS.items() for short in shorts}
    changes = {options.get(text.normal(k), text.normal(k)): v for k, v in overrides.items()}
    if len(changes) < len(overrides):
        raise ValueError(f"--optimizer-overrides names one option twice: {dict(overrides)}")
    if isinstance(changes.get("lr"), list | tuple) and len(changes["lr"]) == 1:
        changes["lr"] = changes["lr"][0]  # as fairseq's configs write it
    return changes
