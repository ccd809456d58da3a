"""The patches that see which fields the user passes, on each route into `TrainingArguments`.

They change no value of the user's. They watch every object: `optim` may become ours later.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.hf_argparser import HfArgumentParser
from transformers.training_args import TrainingArguments

from . import fields, origins
from .names import our_name

#: For each `set_*` method: its parameters, and the field of the recipe that each sets.
_SETTERS = {
    "set_training": {"learning_rate": "learning_rate", "weight_decay": "weight_decay"},
    "set_optimizer": {
        "learning_rate": "learning_rate",
        "weight_decay": "weight_decay",
        "beta1": "adam_beta1",
        "beta2": "adam_beta2",
        "epsilon": "adam_epsilon",
        "args": "optim_args",
    },
    "set_lr_scheduler": {
        "name": "lr_scheduler_type",
        "warmup_steps": "warmup_steps",
        "warmup_ratio": "warmup_ratio",
    },
}
_WATCHED = "_optim_registry_watched"
_TYPED = "_optim_registry_typed"


def _named(method: Any, positional: Sequence[Any], keywords: Mapping[str, Any]) -> set[str]:
    """The parameters to which a call of a method gives values."""
    _, *parameters = inspect.signature(method).parameters
    return {*parameters[: len(positional)], *keywords}


def _init_fields(args: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(args) if field.init]


def _replaced(source: Any, keywords: Mapping[str, Any]) -> list[str]:
    """The changes in a call by `dataclasses.replace`, which appends the other fields in order."""
    position = {field: number for number, field in enumerate(source.__dataclass_fields__)}
    names = [name for name in keywords if name in position]
    start_of_rest = len(names) - 1
    while start_of_rest and position[names[start_of_rest - 1]] < position[names[start_of_rest]]:
        start_of_rest -= 1
    # Changes to the very first fields, in their own order, show only by their values.
    differing = [x for x in origins.present(source) if keywords.get(x) != getattr(source, x)]
    return list(dict.fromkeys(names[:start_of_rest] + differing))


def _watched_constructor(stock: Any) -> Any:
    @functools.wraps(stock)
    def init(self: Any, /, *positional: Any, **keywords: Any) -> None:
        stock(self, *positional, **keywords)
        # `dataclasses.replace` passes every field, and has no hook: only its frame has the source.
        caller = sys._getframe(1)
        named = _named(stock, positional, keywords)
        if caller.f_globals.get("__name__") == dataclasses.__name__:
            source = caller.f_locals[caller.f_code.co_varnames[0]]
            origins.inherit(self, source)
            origins.mark(self, _replaced(source, keywords), as_passed=True)
            origins.follow_optim(self)
        elif named.issuperset(_init_fields(self)):  # a dump of other arguments, defaults and all
            origins.note_without_names(self)
        else:
            origins.note(self, named)

    setattr(init, _WATCHED, init)
    return init


@functools.wraps(TrainingArguments.__init__)  # `inspect.signature` of the class reads this one
def _new(cls: Any, /, *positional: Any, **keywords: Any) -> Any:
    # A dataclass's constructor never calls its parent's, so each subclass needs its own wrapper.
    if getattr(cls.__init__, _WATCHED, None) is not cls.__init__:
        cls.__init__ = _watched_constructor(cls.__init__)
    return object.__new__(cls)


def _watched_assignment(stock: Any) -> Any:
    def assign(self: Any, name: str, value: Any) -> None:
        stock(self, name, value)
        # A constructor sets the fields one by one, and its wrapper then starts the notes anew.
        if name in fields.RECIPE and vars(self).keys() >= set(origins.present(self)):
            origins.mark(self, [name], as_passed=True)
        elif name == "optim":
            origins.follow_optim(self)

    return assign


def _watched_setter(stock: Any, field_of: Mapping[str, str]) -> Any:
    @functools.wraps(stock)
    def setter(self: Any, /, *positional: Any, **keywords: Any) -> Any:
        result = stock(self, *positional, **keywords)
        named = _named(stock, positional, keywords)
        reset = [field for parameter, field in field_of.items() if parameter not in named]
        origins.mark(self, reset, as_passed=False)
        return result

    return setter


def _state(self: Any) -> dict[str, Any]:
    """A run with one of the Trainer's own optimizers saves nothing of ours."""
    if our_name(vars(self).get("optim")):
        return dict(vars(self))
    ours = (*origins.NOTES, origins.BUILT_WITH)
    return {key: value for key, value in vars(self).items() if key not in ours}


def _watched_flags(stock: Any) -> Any:
    @functools.wraps(stock)
    def get_values(self: Any, action: Any, strings: Any) -> Any:
        # argparse calls this for each flag that was typed, and not for its defaults.
        vars(self).setdefault(_TYPED, set()).add(action.dest)
        return stock(self, action, strings)

    return get_values


def _watched_command_line(stock: Any) -> Any:
    @functools.wraps(stock)
    def parse_args_into_dataclasses(self: Any, *positional: Any, **keywords: Any) -> Any:
        typed = vars(self)[_TYPED] = set(self._defaults)  # config files come by `set_defaults`
        results = stock(self, *positional, **keywords)
        for result in results:
            if isinstance(result, TrainingArguments):
                origins.note(result, typed)
        return results

    return parse_args_into_dataclasses


def install() -> None:
    """Watch constructors, assignments, the `set_*` methods and the command line."""
    host: Any = TrainingArguments
    host.__new__ = staticmethod(_new)
    host.__setattr__ = _watched_assignment(host.__setattr__)
    host.__getstate__ = _state
    for method, field_of in _SETTERS.items():
        setattr(host, method, _watched_setter(getattr(host, method), field_of))
    parser: Any = HfArgumentParser
    parser._get_values = _watched_flags(parser._get_values)
    parser.parse_args_into_dataclasses = _watched_command_line(parser.parse_args_into_dataclasses)
