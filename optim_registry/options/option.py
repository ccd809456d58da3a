"""A hyperparameter's one declaration: its type, default, range and meaning."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import reprlib
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from . import text
from .tensors import keep_tensors

#: Stands for a default that is not given.
UNSET: Any = inspect.Parameter.empty
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False, 1: True, 0: False}


@dataclasses.dataclass(frozen=True)
class Option:
    """A declared hyperparameter. `option()` describes the fields."""

    default: Any
    help: str
    range: str = "(-inf, inf)"
    flag: str | None = None
    host_default: Any = UNSET
    kw_only: bool = False
    clips_gradient: bool = False
    name: str = ""
    annotation: Any = Any

    @functools.cached_property
    def _union(self) -> tuple[Any, ...]:
        union = typing.get_origin(self.annotation) in (typing.Union, types.UnionType)
        return typing.get_args(self.annotation) if union else (self.annotation,)

    @property
    def kind(self) -> Any:
        """The annotation without `| None`."""
        return self._union[0]

    @property
    def _takes_none(self) -> bool:
        return type(None) in self._union

    @functools.cached_property
    def _bounds(self) -> tuple[float, ...]:
        return tuple(map(float, self.range[1:-1].split(",")))

    @property
    def accepts(self) -> str:
        """The values that are allowed, in words."""
        args = typing.get_args(self.kind)
        if typing.get_origin(self.kind) is Literal:
            words = " or ".join(map(repr, args))
        elif typing.get_origin(self.kind) is tuple:
            words = f"{len(args)} numbers in {self.range}"
        else:
            words = {
                float: f"a number in {self.range}",
                int: f"an integer in {self.range}",
                bool: "true or false",
                str: "text",
            }.get(self.kind, "any value")
        return f"{words}, or None" if self._takes_none else words

    def parse(self, given: Any) -> Any:
        """The clean form of a value or of its text. Raises ValueError if it is not allowed."""
        try:
            return self._parse(given)
        except ValueError as error:
            # torch's errors begin alike.
            raise ValueError(f"Invalid {self.name} value: {_brief(given)} ({error})") from None

    def _parse(self, given: Any) -> Any:
        value = text.literal(given) if isinstance(given, str) and self.kind is not str else given
        if value is None and self._takes_none:
            return self.default if self.name == "lr" else None  # schedulers need a number
        try:
            return self._convert(self.kind, value)
        except (TypeError, ValueError, KeyError, OverflowError, RuntimeError):
            for item in given if isinstance(given, tuple | list) else [given]:
                if isinstance(item, str):
                    text.refuse_decimal_comma(item)  # the likelier cause
            problem = f"{self.name} must be {self.accepts}"
            if self.kind is float and isinstance(given, torch.Tensor) and given.numel() != 1:
                problem += f": Tensor {self.name} must be 1-element"
            raise ValueError(problem) from None

    def _convert(self, kind: Any, value: Any) -> Any:
        if kind is float or kind is int:
            return self._convert_number(kind, value)
        if kind is bool:
            return _BOOLEANS[value.lower() if isinstance(value, str) else value]
        if typing.get_origin(kind) is Literal:
            value = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
            return {text.normal(x): x for x in typing.get_args(kind)}[text.normal(value)]
        if typing.get_origin(kind) is tuple:
            is_sequence = isinstance(value, Sequence) or hasattr(value, "shape")
            if isinstance(value, str) or not is_sequence:
                raise TypeError
            items = zip(typing.get_args(kind), value, strict=True)
            return tuple(self._convert(item_kind, item) for item_kind, item in items)
        return value

    def _convert_number(self, kind: Any, value: Any) -> Any:
        if type(value) is not float:
            if hasattr(value, "item"):  # a tensor, or one of numpy's numbers
                value = value.item()
            if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
                raise TypeError
        number = float(value)
        low, high = self._bounds
        above = low <= number if self.range.startswith("[") else low < number
        below = number <= high if self.range.endswith("]") else number < high
        if not (above and below and kind(number) == number):
            raise ValueError
        return kind(number)


def _brief(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def option(
    *,
    default: Any,
    help: str,
    range: str = "(-inf, inf)",
    flag: str | None = None,
    host_default: Any = UNSET,
    kw_only: bool = False,
    clips_gradient: bool = False,
) -> Any:
    """Declare a hyperparameter, as an annotated attribute of an `Optimizer` subclass.

    Args:
        default: The value when none is passed.
        help: What it means, in a sentence.
        range: The interval that holds a number, or each number of a tuple, such as "[0, 1)".
        flag: Its fairseq flag, with underscores, if not `<optimizer>_<option>`.
        host_default: Its default under the name that fairseq and the Trainer use, if that differs.
            That is each alias, or else the name itself. It holds in `get` and `create` too.
        kw_only: Whether the constructor takes it by keyword only.
        clips_gradient: Whether it is a limit on each tensor's gradient norm. The Trainer then
            warns if its own clip of the whole gradient leaves this one nothing to do.
    """
    return Option(default, help, range, flag, host_default, kw_only, clips_gradient)


def parse_options(
    declared: Mapping[str, Option], given: Mapping[str, Any], owner: str
) -> dict[str, Any]:
    """Clean names and values for `given`. Raises ValueError on any that `owner` cannot take.

    A tensor is checked, and stays that tensor.
    """
    parsed = {}
    for spelling, value in given.items():
        name = spelling if spelling in declared else text.normal(spelling)
        if name not in declared:
            raise UnknownOptionError(text.unknown(f"{owner} option", spelling, declared))
        if name in parsed:
            raise ValueError(f"option {name!r} is given twice")
        parsed[name] = keep_tensors(value, declared[name].parse(value))
    return parsed


class UnknownOptionError(TypeError, ValueError):
    """A TypeError, as for any unexpected keyword, and a ValueError, as for any bad option."""
