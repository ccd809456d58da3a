"""`TrainingArguments`, as an optimizer's options."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.training_args import TrainingArguments

import optim_registry
from optim_registry import hosts

from . import fields, names, origins, routes
from .names import our_name

logger = logging.getLogger("optim_registry")

#: Options of all our optimizers that none of the Trainer's own has.
_ONLY_OURS = ("state_dtype", "in_backward")


def optim_args_of(name: str, args: Any) -> dict[str, Any]:
    """The options in `optim_args`. Raises ValueError for any that the optimizer cannot take."""
    given = hosts.text.split_options(args.optim_args)
    for option, field in hosts.TRAINER_FIELDS.items():
        if option in given or field in given:
            raise ValueError(f"set {field} in TrainingArguments, not in optim_args")
    return hosts.parse_for(optim_registry.get(name), given)


def _differs_from_stock(args: Any, field: str) -> bool:
    """Whether the user, or the default of a subclass, has changed a field."""
    return bool(getattr(args, field) != TrainingArguments.__dataclass_fields__[field].default)


def options_behind(name: str) -> dict[str, str]:
    """For each `adam_*` field that an optimizer uses, the option that it sets."""
    declared = hosts.options_of(optim_registry.get(name))
    # An optimizer in which only some weights take Adam names their options `adam_betas` and so on.
    for prefix in ("", "adam_"):
        if prefix + "betas" in declared:
            options = {field: prefix + option for field, option in fields.ADAM.items()}
            return {field: option for field, option in options.items() if option in declared}
    return {}


def _adam_options(name: str, args: Any) -> dict[str, Any]:
    """The options that the `adam_*` fields set."""
    declared, options = hosts.options_of(optim_registry.get(name)), dict[str, Any]()
    for field, option in options_behind(name).items():
        is_set = origins.passed(args, field) or origins.filled(args, field)
        if not is_set and not _differs_from_stock(args, field):
            continue
        value = getattr(args, field)
        if field in fields.BETAS:
            betas = list(options.get(option, declared[option].default))
            betas[fields.BETAS.index(field)] = value
            value = tuple(betas)
        options[option] = value
    return options


def adam_fields(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the `adam_*` fields that stand for these options."""
    behind = options_behind(name)
    if not behind:
        return {}
    values = dict(zip(fields.BETAS, options.get(behind[fields.BETAS[0]]) or (), strict=False))
    if "adam_epsilon" in behind and isinstance(options.get(behind["adam_epsilon"]), int | float):
        values["adam_epsilon"] = options[behind["adam_epsilon"]]
    return values


def defaults_of_alias(name: str) -> dict[str, Any]:
    """The Trainer builds the registered class, with these as keywords, as for its own Adafactor."""
    return {} if name == hosts.canonical(name) else hosts.defaults(name)


def options_for(name: str, args: Any) -> dict[str, Any]:
    """The keywords for the optimizer's constructor. Weight decay arrives through the groups."""
    declared = hosts.options_of(optim_registry.get(name))
    if args.weight_decay and "weight_decay" not in declared:
        raise ValueError(f"{name} has no weight decay, but weight_decay is {args.weight_decay}")
    options = defaults_of_alias(name) | _adam_options(name, args) | optim_args_of(name, args)
    return options | {"lr": args.learning_rate}


def warn_of_unused_fields(name: str, args: Any) -> None:
    """Log each `adam_*` field that the user has changed in vain."""
    used = adam_fields(name, options_for(name, args))
    for field in fields.ADAM:
        if origins.filled(args, field) or not _differs_from_stock(args, field):
            continue
        if field not in used:
            logger.warning("%s does not use %s: set its options in optim_args", name, field)
        elif used[field] != getattr(args, field):
            logger.warning("%s does not use %s: optim_args overrides it", name, field)


def complaint_of_our_options(args: Any) -> str | None:
    """The message if `optim_args` asks one of the Trainer's own optimizers for what only ours do.

    None for any text that is not a request to us, such as a program's own use of the same word.
    """
    declared, asked = hosts.options_of(optim_registry.AdamW), []
    try:
        typed = hosts.text.split_options(args.optim_args)
        for name in _ONLY_OURS:
            if name in typed and declared[name].parse(typed[name]) != declared[name].default:
                asked.append(f"{name}={typed[name]}")
    except ValueError:
        return None
    if not asked:
        return None
    optim = getattr(args.optim, "value", args.optim)
    return (
        f"optim={optim!r} is one of the Trainer's own optimizers, which ignore {', '.join(asked)}. "
        "Choose one of optim_registry's, such as optim='adamw', or take that out of optim_args."
    )


def deepspeed_config(args: Any) -> dict[str, Any]:
    """The config that DeepSpeed will read. Empty without DeepSpeed."""
    return getattr(getattr(args, "hf_deepspeed_config", None), "config", {})


def _plain(value: Any) -> Any:
    """Dicts, lists and numbers in place of OmegaConf's and numpy's, which JSON cannot save."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        items = map(_plain, value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    return value.tolist() if hasattr(value, "tolist") else value


def install() -> None:
    """Accept our names, and a mapping in `optim_args`, and note which fields are passed."""
    names.install()
    routes.install()
    stock: Any = TrainingArguments.__post_init__

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        stock(self)
        if our_name(self.optim):
            vars(self)["optim_args"] = _plain(self.optim_args)

    TrainingArguments.__post_init__ = post_init  # type: ignore[method-assign]
