"""Each optimizer's `__init__`, whose signature shows its options to tools such as LightningCLI."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .option import Option


def constructor_for(cls: type, options: Mapping[str, Option]) -> Callable[..., None]:
    """An `__init__` that shows `options`, but fills in no default.

    It hands on just what it is given, so that the base class knows which options were passed.
    """

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)  # type: ignore[arg-type]

    signature = _signature(options)
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    __init__.__annotations__ = {name: x.annotation for name, x in options.items()}
    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    __init__.__doc__ = _docstring(options)
    return __init__


def arguments_by_name(
    owner: str, options: Mapping[str, Option], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The options in a call of the constructor, with a name for each that came by position."""
    positional = [name for name, x in options.items() if not x.kw_only]
    if len(args) > len(positional):
        raise TypeError(f"{owner} takes only {', '.join(positional)} by position")
    named = dict(zip(positional, args, strict=False))
    if twice := kwargs.keys() & named.keys():
        raise TypeError(f"option {twice.pop()!r} is given twice")
    return named | kwargs


def is_generated(init: object) -> bool:
    """Whether `constructor_for` made this `__init__`, as opposed to the author of a class."""
    return getattr(init, "__module__", None) == __name__ and not hasattr(init, "__wrapped__")


def _signature(options: Mapping[str, Option]) -> inspect.Signature:
    either, keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter("self", either), inspect.Parameter("params", either)]
    for x in options.values():
        kind = keyword if x.kw_only else either
        parameters.append(
            inspect.Parameter(x.name, kind, default=x.default, annotation=x.annotation)
        )
    return inspect.Signature(parameters)


def _docstring(options: Mapping[str, Option]) -> str:
    lines = ["Build the optimizer.", "", "Args:", "    params: The weights, or groups of them."]
    return "\n".join(lines + [f"    {name}: {x.help}" for name, x in options.items()])
