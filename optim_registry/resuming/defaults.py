"""The options of groups that are added later. They follow the same promise as a group's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..checkpoints import record
from ..options.declaration import group_options, parse_for
from ..options.request import Request, request_of


class Defaults(NamedTuple):
    """The arguments last passed for the whole optimizer, and the overrides in force since."""

    shared: dict[str, Any]
    overridden: dict[str, Any]


def _saved(optimizer: Any, built_with: Request) -> Defaults:
    known = record.read(optimizer.param_groups[0])
    if known is not None and known.shared is not None:
        return Defaults(known.shared, known.overridden)
    # The checkpoint does not say. Take each option from a group that does not set it itself.
    shared: dict[str, Any] = {}
    for number, group in reversed(list(enumerate(optimizer.param_groups))):
        if (known := record.read(group)) is not None:
            followed = group_options(type(optimizer)).keys() - built_with.own_options(number).keys()
            values = {**group, "lr": known.rate}
            shared |= {key: values[key] for key in sorted(followed & values.keys())}
    return Defaults({}, shared)


def decide(optimizer: Any, request: Request, overrides: Mapping[str, Any]) -> Defaults:
    """The defaults once this run's `request` and `overrides` have been applied."""
    built_with = request_of(optimizer) or Request()
    saved = _saved(optimizer, built_with)
    # A host may list what was passed group by group.
    passed = dict(request.shared)
    for own in request.own:
        passed |= {key: x for key, x in built_with.shared.items() if key in own and own[key] == x}
    new = [key for key, value in passed.items() if not record.has_asked(saved.shared, key, value)]
    outranked = {key: value for key, value in built_with.shared.items() if key in overrides}
    lasting = {key: value for key, value in saved.overridden.items() if key not in new}
    return Defaults(saved.shared | outranked | passed, lasting | dict(overrides))


def values(optimizer: Any, defaults: Defaults) -> dict[str, Any]:
    """The options that differ from the class's own defaults, clean."""
    options = group_options(type(optimizer))
    given = defaults.shared | defaults.overridden
    # A record holds anything but plain data only as its description, which is no use here.
    plain = {
        key: value
        for key, value in given.items()
        if key in options and not (isinstance(value, str) and options[key].kind is Any)
    }
    return parse_for(type(optimizer), plain)
