"""`TrainingArguments`, as an optimizer's options."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from transformers.training_args import TrainingArguments

from optim_registry import hosts, registry, text
from optim_registry.declaration import options_of
from optim_registry.options import parse_options

from .names import our_name

logger = logging.getLogger("optim_registry")

_ADAM_FIELDS = ("adam_beta1", "adam_beta2", "adam_epsilon")


def _omitted(field: str, value: object) -> bool:
    """Whether `value` is the field's own default object.

    A number that the user typed is another object, even if it is equal. The default passes
    unchanged through subclasses, argparse and `dataclasses.replace`.
    """
    return value is TrainingArguments.__dataclass_fields__[field].default


def _typed(name: str, args: Any) -> dict[str, Any]:
    cls, given = registry.get(name), text.split_options(args.optim_args)
    for option, field in hosts.TRAINER_FIELDS.items():
        if option in given or field in given:
            raise ValueError(f"set {field} in TrainingArguments, not in optim_args")
    return parse_options(options_of(cls), given, cls.__name__)


def options_for(name: str, args: Any) -> dict[str, Any]:
    """The keywords for the optimizer's constructor. Weight decay arrives through the groups."""
    declared, typed = options_of(registry.get(name)), _typed(name, args)
    given = [field for field in _ADAM_FIELDS if not _omitted(field, getattr(args, field))]
    adam: dict[str, Any] = {}
    if "betas" in declared and {"adam_beta1", "adam_beta2"} & set(given):
        betas = list(declared["betas"].default)
        for i, field in enumerate(_ADAM_FIELDS[:2]):
            betas[i] = getattr(args, field) if field in given else betas[i]
        adam["betas"] = tuple(betas)
    if {"betas", "eps"} <= declared.keys() and "adam_epsilon" in given:
        adam["eps"] = args.adam_epsilon
    fields = TrainingArguments.__dataclass_fields__
    for field in given:
        option = "eps" if field == "adam_epsilon" else "betas"
        if getattr(args, field) != fields[field].default and (
            option in typed or option not in adam
        ):
            reason = (
                "optim_args overrides it" if option in adam else "set its options in optim_args"
            )
            logger.warning("%s does not use %s: %s", name, field, reason)
    if args.weight_decay and "weight_decay" not in declared:
        raise ValueError(f"{name} has no weight decay, but weight_decay is {args.weight_decay}")
    return hosts.defaults(name) | adam | typed | {"lr": args.learning_rate}


def passed(args: Any, built_with: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a group's constructor arguments that the user chose, and no default filled in."""
    chosen = {
        key: value
        for key, value in built_with.items()
        if not (key in hosts.TRAINER_FIELDS and _omitted(hosts.TRAINER_FIELDS[key], value))
    }
    if name := our_name(args.optim):
        typed = _typed(name, args)
        for key, value in hosts.defaults(name).items():
            if key not in typed and chosen.get(key) == value:
                del chosen[key]
        if "betas" in chosen and "betas" not in typed:
            omitted = [_omitted(field, getattr(args, field)) for field in _ADAM_FIELDS[:2]]
            if sum(omitted) == 1:
                betas = list(chosen["betas"])
                betas[omitted.index(True)] = group["betas"][omitted.index(True)]
                chosen["betas"] = tuple(betas)
    return chosen
