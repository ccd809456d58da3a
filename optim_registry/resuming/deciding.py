"""Work out what a resume or an override changes, or refuse it. Nothing is changed here."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .. import registry
from ..checkpoints import record
from ..checkpoints.authors import author, mismatch
from ..options.declaration import ADDED_OPTIONS, RUN_OPTIONS, group_options, options_of, parse_for
from ..options.request import Request, request_of
from ..options.tensors import as_numbers, is_rounded, only_tensors
from . import defaults, one_cycle, scheduler_conflicts, state_changes, wrappers
from .overrides import with_overrides
from .schedules import Move, Schedule, schedule_for


@dataclasses.dataclass(frozen=True)
class GroupDecision:
    """What happens to one parameter group. In its options, `lr` is the base rate.

    Attributes:
        before: The options as they are.
        changes: The new value of each option that changes.
        stale_arguments: Arguments that lose to the saved value, because the checkpoint's run
            passed them too and then overrode them.
        record: The group's new record, or None for an optimizer that keeps none.
        obsolete_state: The state that the new options no longer need.
        tensors: The options that the group holds as tensors from now on. `commit` fills them.
        cycle: What a OneCycleLR with new arguments changes in the group, besides its peak.
    """

    before: Mapping[str, Any]
    changes: Mapping[str, Any]
    stale_arguments: Mapping[str, Any]
    record: record.Record | None
    obsolete_state: list[state_changes.StateKey]
    tensors: Mapping[str, Any]
    cycle: Mapping[str, float]

    @property
    def base_rate(self) -> Any:
        """The base rate from now on."""
        return self.changes.get("lr", self.before["lr"])


@dataclasses.dataclass(frozen=True)
class Decision:
    """All that `commit` needs. `run_options` are the overrides, such as `fused`, not saved."""

    optimizer: Any
    schedule: Schedule
    groups: list[GroupDecision]
    new_defaults: Mapping[str, Any]
    run_options: Mapping[str, Any]


def decide(
    wrapper: Any, scheduler: Any, request: Request, overrides: Mapping[str, Any]
) -> Decision:
    """The changes to the optimizer that `wrapper` is or holds. Raises ValueError to refuse them."""
    wrappers.check(wrapper)
    optimizer, schedule = wrappers.unwrap(wrapper), schedule_for(scheduler)
    scheduler_conflicts.check_belongs(optimizer, schedule)
    given = parse_for(type(optimizer), overrides)
    run_options = {key: value for key, value in given.items() if key in RUN_OPTIONS}
    given = _without_run_options(given)
    overrides = as_numbers(given)
    if request_of(optimizer) is not None:
        _check_author(optimizer)

    wanted = [_wanted(optimizer, i, schedule, request) for i in range(len(optimizer.param_groups))]
    new_defaults = defaults.decide(optimizer, request, overrides)
    groups, moves = [], []
    for number, options in enumerate(with_overrides(optimizer, wanted, overrides)):
        group = optimizer.param_groups[number]
        options = scheduler_conflicts.with_cycled_momentum(wrapper, group, options, overrides)
        decided = _decide_group(optimizer, number, schedule, request, given, options)
        if decided.record is not None:
            decided.record.shared, decided.record.overridden = new_defaults
        if "lr" in decided.changes or decided.cycle:
            moves.append(Move(number, decided.before["lr"], decided.base_rate))
        groups.append(decided)
    if moves:
        scheduler_conflicts.check_rates(wrapper, schedule, moves)
    values = defaults.values(optimizer, new_defaults) | given
    return Decision(optimizer, schedule, groups, values, run_options)


def _without_run_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in RUN_OPTIONS}


def _passed(request: Request, number: int) -> dict[str, Any]:
    return _without_run_options(request.for_group(number))


def _check_author(optimizer: Any) -> None:
    """Refuse another optimizer's groups, which a registered class of torch's loads unchecked."""
    name = registry.name_of(type(optimizer))
    needed = options_of(type(optimizer)).keys() & optimizer.defaults.keys() - ADDED_OPTIONS.keys()
    for group in optimizer.param_groups:
        known = record.read(group)
        if (known is not None and known.optimizer != name) or needed - group.keys():
            raise mismatch(author(group), name)


def _held_tensors(optimizer: Any, group: Mapping[str, Any]) -> dict[str, Any]:
    return only_tensors({key: group.get(key) for key in group_options(type(optimizer))})


def _present_options(optimizer: Any, group: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
    present = ADDED_OPTIONS | group | as_numbers(_held_tensors(optimizer, group))
    return present | {"lr": schedule.base_rate(group)}


def _wanted(optimizer: Any, number: int, schedule: Schedule, request: Request) -> dict[str, Any]:
    """A group's options, with those of this run's arguments that differ from the last ones."""
    group = optimizer.param_groups[number]
    known = record.read(group)
    asked = {} if known is None else known.asked
    new = {k: x for k, x in _passed(request, number).items() if not record.has_asked(asked, k, x)}
    built_with = request_of(optimizer) or Request()
    if "lr" in new and "lr" not in asked and request is built_with:
        # Another library's checkpoint cannot show that the unused argument is the same as before.
        new["lr"] = built_with.replaced_rates.get(number, new["lr"])
    cycle = one_cycle.built(group, built_with, number)
    present = _present_options(optimizer, group, schedule)
    return present | _beyond_rounding(group, present, new) | one_cycle.new_peak(group, cycle)


def _beyond_rounding(
    group: Mapping[str, Any], present: Mapping[str, Any], passed: Mapping[str, Any]
) -> dict[str, Any]:
    """`passed`, less each number of which the group holds the rounded value in a tensor."""
    return {
        key: value
        for key, value in passed.items()
        if not is_rounded(value, present.get(key), like=group.get(key))
    }


def _set_by_a_cycle(group: Mapping[str, Any], built_with: Request, number: int) -> set[str]:
    """The options for which OneCycleLR or CyclicLR ignores the optimizer's argument."""
    options = {"betas", "momentum"} if "max_momentum" in group else set()
    return options | {"lr"} if number in built_with.replaced_rates else options


def _decide_group(
    optimizer: Any,
    number: int,
    schedule: Schedule,
    request: Request,
    overrides: Mapping[str, Any],
    wanted: Mapping[str, Any],
) -> GroupDecision:
    group, passed = optimizer.param_groups[number], _passed(request, number)
    before = _present_options(optimizer, group, schedule)
    changes = {
        key: wanted[key]
        for key in group_options(type(optimizer))
        if key in wanted and wanted[key] != before.get(key)
    }
    built_with, known = request_of(optimizer), record.read(group)
    explained = {*changes, *overrides, *_set_by_a_cycle(group, built_with or Request(), number)}
    stale = {
        key: value
        for key, value in sorted(_beyond_rounding(group, before, passed).items())
        if key not in explained and value != before.get(key)
    }

    cycle = one_cycle.built(group, built_with or Request(), number)
    if known is None and built_with is not None:
        known = record.Record(registry.name_of(type(optimizer)), before["lr"], {})
    if known is not None:
        # An argument that is overridden has had its say: a later `resume` must not apply it.
        arguments = (built_with or Request()).for_group(number)
        outranked = {key: value for key, value in arguments.items() if key in overrides}
        asked = {**known.asked, **outranked, **passed}
        if cycle:
            asked[one_cycle.ASKED] = cycle
        known = dataclasses.replace(known, rate=changes.get("lr", known.rate), asked=asked)

    # Loading left copies in the group, so the tensors that this run passed take their places again.
    tensors = _held_tensors(optimizer, group) | request.tensors_of(number)
    for key, value in as_numbers(only_tensors(overrides)).items():
        if wanted[key] == value:  # not in a group with a rate of its own, or exempt from decay
            tensors[key] = overrides[key]

    obsolete = state_changes.obsolete_state(optimizer, group, changes)
    reshaped = one_cycle.reshaped(group, cycle, wanted["lr"])
    return GroupDecision(before, changes, stale, known, obsolete, tensors, reshaped)
