"""What the user passed: the optimizer's keywords, without those that were filled in."""

from __future__ import annotations

from typing import Any

from optim_registry import hosts

from . import arguments, origins
from .names import our_name
from .recipe import Recipe


def request_for(args: Any, recipe: Recipe, optimizer: Any) -> hosts.Request:
    """The request of a resumed run, for the optimizer that has just loaded its state."""
    built_with = hosts.request_of(optimizer) or hosts.Request()
    filled_in = _filled_in_options(args, recipe.given)
    omitted = _omitted_rate_and_decay(args, recipe.given, built_with)

    def not_filled_in(options: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in options.items() if key not in filled_in or x != filled_in[key]}

    shared = {key: x for key, x in not_filled_in(built_with.shared).items() if key not in omitted}
    own = []
    for number, group in enumerate(optimizer.param_groups):
        passed = not_filled_in(built_with.for_group(number))
        # `create_optimizer` may derive a group's rate or decay from the omitted field. A difference
        # is the user's doing only if the field is known to be just what it was.
        for key in omitted:
            if not (recipe.saved.built_with and _is_as_asked(group, key)):
                passed.pop(key, None)
        own.append(passed)
    return hosts.Request(shared=shared, own=own)


def _is_as_asked(group: dict[str, Any], key: str) -> bool:
    """Whether no override has moved the option since it was last passed."""
    known = hosts.record.read(group)
    value = hosts.record.base_rate(group) if key == "lr" else group.get(key)
    return known is not None and hosts.record.has_asked(known.asked, key, value)


def _omitted_rate_and_decay(args: Any, given: Any, built_with: hosts.Request) -> list[str]:
    omitted = [key for key, x in hosts.TRAINER_FIELDS.items() if not origins.passed(given, x)]
    if our_name(args.optim):
        return omitted
    # Without `optim`, they may have come as keywords, and not from the arguments.
    built = built_with.for_group(0)
    return [key for key in omitted if built.get(key) == getattr(args, hosts.TRAINER_FIELDS[key])]


def _filled_in_options(args: Any, given: Any) -> dict[str, Any]:
    """The other keywords that come from the checkpoint or from a default."""
    name = our_name(args.optim)
    if name is None:
        return {}
    behind = arguments.options_behind(name)
    passed = {option for field, option in behind.items() if origins.passed(given, field)}
    if origins.passed(given, "optim_args"):
        passed.update(arguments.optim_args_of(name, given))
    options = arguments.options_for(name, args)
    return {key: value for key, value in options.items() if key != "lr" and key not in passed}
