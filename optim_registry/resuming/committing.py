"""Carry out a decision, and log it. Every refusal has come before this."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator

from .. import registry
from ..checkpoints import converting
from ..optimizer import Optimizer
from ..options.tensors import Filler, as_numbers, holds_tensor
from .deciding import Decision, GroupDecision

logger = logging.getLogger("optim_registry")


def commit(decision: Decision) -> None:
    """Change the optimizer and its scheduler as decided."""
    optimizer = decision.optimizer
    # Numbers while the rates move: groups may share one tensor, which would then move twice.
    for group, decided in zip(optimizer.param_groups, decision.groups, strict=True):
        group.update(as_numbers({key: group[key] for key in decided.tensors}))

    # Before the new records, because the old base rates may have to be read from the old records.
    base_rates = [decided.base_rate for decided in decision.groups]
    decision.schedule.set_base_rates(optimizer.param_groups, base_rates)
    if any(decided.cycle for decided in decision.groups):
        for group, decided in zip(optimizer.param_groups, decision.groups, strict=True):
            group.update(decided.cycle)
        base_rates = [decision.schedule.base_rate(group) for group in optimizer.param_groups]
        decision.schedule.set_base_rates(optimizer.param_groups, base_rates)  # the present rates

    for group, decided in zip(optimizer.param_groups, decision.groups, strict=True):
        group.update({key: value for key, value in decided.changes.items() if key != "lr"})
        if decided.record is not None:
            decided.record.write(group)
        for weight, key in decided.obsolete_state:
            del optimizer.state[weight][key]
    _fill_tensors_and_defaults(decision)

    if isinstance(optimizer, Optimizer):
        optimizer.fused = decision.run_options.get("fused", optimizer.fused)
        for group, decided in zip(optimizer.param_groups, decision.groups, strict=True):
            if "state_dtype" in decided.changes:
                converting.store_as_asked(optimizer, group)
        if "in_backward" in decision.run_options:
            optimizer.in_backward = decision.run_options["in_backward"]
            optimizer._driver.follow()
        optimizer.after_change()
    else:
        for group in optimizer.param_groups:
            group.update(decision.run_options)
    _log(decision)


def _fill_tensors_and_defaults(decision: Decision) -> None:
    filler, defaults = Filler(), decision.optimizer.defaults
    for group, decided in zip(decision.optimizer.param_groups, decision.groups, strict=True):
        for key, value in as_numbers({key: group[key] for key in decided.tensors}).items():
            group[key] = filler.fill(decided.tensors[key], value)
    for key, given in decision.new_defaults.items():
        # A tensor among the defaults stays, for the groups that are added later.
        defaults[key] = given if holds_tensor(given) else filler.fill(defaults.get(key), given)


def _log(decision: Decision) -> None:
    """As warnings, because that is the lowest level that every host shows by default."""
    groups_by_line = defaultdict(list)
    for number, decided in enumerate(decision.groups):
        for line in _lines(decided):
            groups_by_line[line].append(number)
    name = registry.name_of(type(decision.optimizer))
    for line, numbers in groups_by_line.items():
        where = "" if len(numbers) == len(decision.groups) else f" (groups {numbers})"
        logger.warning("%s: %s%s", name, line, where)


def _lines(decided: GroupDecision) -> Iterator[str]:
    for key, value in {**decided.changes, **decided.cycle}.items():
        yield f"{key} {decided.before.get(key)!r} -> {value!r}"
    for key, value in decided.stale_arguments.items():
        yield f"{key} keeps its saved {decided.before.get(key)!r}: {value!r} is no new argument"
