"""Which keys a parameter group may hold: any of the user's own, unless it is surely a mistake."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from . import roles, text
from .declaration import Declared, group_options
from .option import UnknownOptionError
from .tensors import holds_tensor

#: The key under which each group holds its record for checkpoints.
RECORD_KEY = "optim_registry"
#: Keys that torch, its schedulers and common training libraries keep in groups.
BOOKKEEPING = frozenset(
    {"params", "param_names", "name", RECORD_KEY, roles.KEY}
    | {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}
    | {"lr_scale", "lr_mult"}
)
#: Options of widely used optimizers. Whoever sets one expects it to act. Words that users also
#: choose for their own ends, such as `alpha` and `rank`, are left out.
_WELL_KNOWN = frozenset(
    {"momentum", "dampening", "nesterov", "momentum_decay", "rho", "centered"}
    | {"betas", "beta1", "beta2", "b1", "b2", "eps", "epsilon", "amsgrad"}
    | {"weight_decay", "decoupled_weight_decay", "maximize", "capturable", "differentiable"}
    | {"lr_decay", "initial_accumulator_value", "grad_clip"}
    | {"relative_step", "scale_parameter", "warmup_init", "clip_threshold"}
    | {"weight_decouple", "fixed_decay", "decouple_lr", "kahan_sum"}
    | {"cautious", "adanorm", "use_gc", "correct_bias", "bias_correction"}
)
_SYNONYMS = {"learning_rate": "lr", "wd": "weight_decay"}
#: A name this short is one letter away from many real keys, such as `r`, `ep` and `ema`.
_SHORT_NAME = 4
#: From this length on, a name may hold two slips.
_LONG_NAME = 10


def check_keys(cls: type[Declared], group: Mapping[str, Any], is_new: bool) -> None:
    """Raise on a near miss of an option; and, in a group that `is_new`, on an ignored setting."""
    options = group_options(cls)
    for key in _extra_keys(group, options):
        if meant := _option_meant(key, options):
            raise UnknownOptionError(
                f"unknown {cls.__name__} option {key!r}. Did you mean {meant!r}? "
                "A key of your own needs a name that is less like an option's."
            )
        if not (is_new and _is_switched_on(group[key])):
            continue
        if key in cls.options:
            raise ValueError(f"{key} is set for the whole optimizer, not for a group")
        if key in _WELL_KNOWN:
            raise UnknownOptionError(
                f"unknown {cls.__name__} option {key!r}: other optimizers have it, but here it "
                f"would do nothing. Choose from: {', '.join(options)}. To keep it as a key of "
                "your own, set it after the group is added."
            )


def is_another_optimizers(
    cls: type[Declared], saved: Mapping[str, Any], live: Mapping[str, Any]
) -> bool:
    """Whether a group that another library saved is not that of the original of `cls`."""
    options = group_options(cls)
    unexplained = {
        key
        for key in _extra_keys(saved, options)
        if key not in live and _is_setting(saved[key])  # a key of the live group is the user's
    }
    if not _is_switched_on(saved.get("weight_decay")):
        unexplained.discard("weight_decay")  # hosts set it whatever the optimizer
    if unexplained & _WELL_KNOWN:
        return True
    # Other keys are the user's if the original's options are there. Those are our positional
    # ones, though an original may lack one, as fairseq's clipped AdaGrad lacks `eps`.
    lacking = [name for name, x in options.items() if not x.kw_only and name not in saved]
    return len(lacking) > 1 and any(not _option_meant(key, options) for key in unexplained)


def _extra_keys(group: Mapping[Any, Any], options: Collection[str]) -> list[str]:
    names = [key for key in group if isinstance(key, str)]
    return [key for key in names if key not in options and key not in BOOKKEEPING]


def _is_setting(value: object) -> bool:
    """Whether a value is made of numbers, as opposed to a label or some other object."""
    return isinstance(value, int | float | tuple | list) or holds_tensor(value)


def _is_switched_on(value: Any) -> bool:
    """A setting of 0 or False asks for nothing, so nothing is lost by ignoring it."""
    return bool(value) if isinstance(value, int | float) else _is_setting(value)


def _option_meant(key: str, options: Collection[str]) -> str | None:
    """The option of which `key` is a near miss, if any."""
    key = text.normal(key).strip("_")
    for synonym, name in _SYNONYMS.items():
        if name in options and _is_near_miss(key, synonym):
            return name
    return next((name for name in options if _is_near_miss(key, name)), None)


def _is_near_miss(key: str, name: str) -> bool:
    typed, letters = _letters(key), _letters(name)
    if typed == letters:
        return True
    if f"_{name}_" in f"_{key}_":  # whole words are added, as in `lr_g` and `no_weight_decay`
        return False
    if len(letters) <= _SHORT_NAME:
        has_swap = len(letters) > 2 and sorted(typed) == sorted(letters)
        return (has_swap or len(typed) > len(letters)) and _is_within(1, typed, letters)
    return _is_within(2 if len(letters) >= _LONG_NAME else 1, typed, letters)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _is_within(slips: int, a: str, b: str) -> bool:
    """Whether so many letters added, dropped, replaced or swapped can turn `a` into `b`."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    if a == b or slips == 0:
        return a == b
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[:2][::-1]:
        rests.append((a[2:], b[2:]))
    return any(_is_within(slips - 1, *rest) for rest in rests)
