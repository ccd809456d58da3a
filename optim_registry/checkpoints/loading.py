"""Check that a state dict fits an optimizer, and convert it. One that does not changes nothing."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import registry
from ..options import roles
from ..options.declaration import OPTION_OF_EVERY_RULE, RUN_OPTIONS, Declared, group_options
from ..options.groups import Settings
from ..options.keys import check_keys, is_another_optimizers
from ..options.request import Request
from ..sweeps.compiler.tracing import Program
from ..sweeps.planning import placing
from ..sweeps.runtime import entries, shards
from . import names, ownership, record, unstepped
from .authors import author, mismatch
from .saving import without_spent_rate

_Group = Mapping[str, Any]


class Restored(NamedTuple):
    """What an optimizer holds once it has loaded a state dict."""

    groups: list[dict[str, Any]]
    states: dict[Any, Any]


@contextlib.contextmanager
def hooks(optimizer: Declared, request: Request) -> Iterator[None]:
    """Within this, torch's `load_state_dict` checks and converts what it loads.

    That happens after the user's own pre-hooks, and before the user's post-hooks.
    """
    states: dict[Any, Any] = {}

    def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        restored = _restore(optimizer, saved)
        request.note_cycles(optimizer.param_groups)
        states.update(restored.states)
        return {"state": {}, "param_groups": restored.groups}  # torch would cast the state

    def put_state(_: Any) -> None:
        optimizer.state.update(states)

    with (
        optimizer.register_load_state_dict_pre_hook(convert),
        optimizer.register_load_state_dict_post_hook(put_state, prepend=True),
    ):
        yield


def check_outline(saved: object) -> None:
    """Raise ValueError unless `saved` has the outline of an optimizer's state dict."""
    groups = saved.get("param_groups") if isinstance(saved, dict) else None
    if not isinstance(groups, list | tuple) or not isinstance(saved.get("state"), Mapping):  # type: ignore[attr-defined]
        raise ValueError("this is no optimizer's state dict: it needs 'state' and 'param_groups'")
    for group in groups:
        members = group.get("params") if isinstance(group, Mapping) else None
        if not (
            isinstance(members, list | tuple)
            and all(isinstance(key, int | str) for key in members)
            and isinstance(group.get("param_names", ()), list | tuple)
        ):
            raise ValueError("the checkpoint's parameter groups are damaged")


def by_members(groups: Sequence[_Group], saved_state: Mapping[Any, Any]) -> dict[Any, Any]:
    """The saved state, with each weight's whole entry under the key that its group lists.

    torch.distributed.checkpoint turns integer keys into text. It fills the tensors under 0 in
    place, and puts all other values, such as the step count, under "0".
    """
    joined = dict(saved_state)
    for key in (key for group in groups for key in group["params"] if isinstance(key, int)):
        in_place, under_text = joined.get(key, {}), joined.get(str(key))
        if isinstance(in_place, Mapping) and isinstance(under_text, Mapping):
            joined[key] = {**in_place, **joined.pop(str(key))}
    return joined


def _restore(optimizer: Declared, saved: Mapping[str, Any]) -> Restored:
    """Convert the state dict `saved` for `optimizer`. Raises ValueError if it does not fit."""
    check_outline(saved)
    saved_state = by_members(saved["param_groups"], saved["state"])
    live_groups = optimizer.param_groups
    saved_groups = [_without_borrowed_record(x, saved_state) for x in saved["param_groups"]]
    restored = [restore_group(optimizer, i, group) for i, group in enumerate(saved_groups)]
    states = _users_entries(saved_groups, live_groups, saved_state)

    claims = ownership.Claims()
    for saved_group, (group, settings), live, keys in zip(
        saved_groups,
        restored,
        live_groups,
        names.in_live_order(saved_groups, live_groups),
        strict=True,
    ):
        if "param_names" in live:
            group["param_names"] = live["param_names"]
        role_of = dict(zip(saved_group["params"], roles.of(saved_group), strict=True))
        if saved_group.get(roles.KEY):
            group[roles.KEY] = [role_of[key] for key in keys]
        for key, weight in zip(keys, live["params"], strict=True):
            entry = saved_state.get(key, {})
            if not isinstance(entry, Mapping):
                raise ValueError(f"the checkpoint's state for weight {key!r} is damaged")
            if entry and is_foreign(saved_group):
                entry = _from_foreign(optimizer, saved_group, entry)
            if entry and (settings is None or torch.nn.parameter.is_lazy(weight)):
                states[weight] = copy.deepcopy(dict(entry))  # the next step checks it
            elif entry and settings is not None:
                program = optimizer.program(settings.structure, weight, role_of[key])
                _check_entry(optimizer, saved_group, program, weight, key, entry)
                if own := _restore_entry(optimizer, settings, program, weight, entry, claims):
                    states[weight] = own
    return Restored([group for group, _ in restored], states)


def _without_borrowed_record(group: _Group, saved_state: Mapping[Any, Any]) -> _Group:
    """Another library's group may have been given the record of the optimizer that loads it."""
    known = record.read(group)
    if known is None or not known.unstepped:
        return group
    own = dict(group)
    saved_entries = [saved_state.get(key) for key in group["params"]]
    counts = [entry.get("step", 0) for entry in saved_entries if isinstance(entry, Mapping)]
    if any(isinstance(count, torch.Tensor) or count != 0 for count in counts):  # ours are integers
        del own[record.KEY]
    else:
        dataclasses.replace(known, unstepped=False).write(own)
    return own


def restore_group(
    optimizer: Declared, number: int, saved: _Group
) -> tuple[dict[str, Any], Settings | None]:
    """The group, and its checked options, unless it was saved in a state that cannot step."""
    cls = type(optimizer)
    name, options = registry.name_of(cls), group_options(cls)
    group = {key: value for key, value in saved.items() if key not in RUN_OPTIONS}
    live = optimizer.param_groups[number] if number < len(optimizer.param_groups) else {}

    known = record.read(saved)
    if known is not None and known.optimizer != name:
        raise mismatch(known.optimizer, name)
    if known is not None and not is_foreign(saved):
        group.setdefault("state_dtype", known.state_dtype or "float32")
    if is_foreign(saved):
        cls.from_foreign(group)
        if is_another_optimizers(cls, group, live):
            raise mismatch(author(saved), name)
    elif known is not None and known.unchecked:
        dataclasses.replace(known, unchecked=False).write(group)
        return group, None
    check_keys(cls, group, is_new=False)

    group = {**optimizer.defaults, **{key: live[key] for key in options if key in live}, **group}
    settings = Settings(cls, without_spent_rate(group))
    if without_spent_rate(group) is group:
        group |= settings.to_hold(group)
    if known is None:
        base_rate = record.base_rate(group)
        rate = 0.0 if base_rate is None else options["lr"].parse(base_rate)
        record.Record(name, rate or settings.values["lr"], {}).write(group)
    return group, settings


def _users_entries(
    groups: Sequence[_Group], live_groups: Sequence[_Group], saved_state: Mapping[Any, Any]
) -> dict[Any, Any]:
    """What the user keeps in the state under keys of their own. Also checks the groups' members."""
    sizes = [len(group["params"]) for group in groups]
    wanted = [len(group["params"]) for group in live_groups]
    if sizes != wanted:
        raise ValueError(
            f"the checkpoint's parameter groups hold {sizes} weights, but the optimizer's {wanted}"
        )
    members = {key for group in groups for key in group["params"]}
    if len(members) != sum(sizes):
        raise ValueError("the checkpoint's parameter groups list a weight twice")
    others = {key: value for key, value in saved_state.items() if key not in members}
    for key, value in others.items():
        if type(key) in set(map(type, members)) and isinstance(value, Mapping):
            raise ValueError(f"the checkpoint has state for {key!r}, which is in no group")
    return copy.deepcopy(others)


def is_foreign(group: _Group) -> bool:
    """Whether another library's optimizer saved a group.

    One that a user registered has a record too, and may have had a name that is now a rule's.
    """
    return record.KEY not in group or OPTION_OF_EVERY_RULE not in group


def _from_foreign(optimizer: Declared, group: _Group, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Another library's entry. Some count the steps once for the whole group."""
    counted = {"step": group["step"]} if "step" in group else {}
    return counted | {k: x for k, x in entry.items() if k not in optimizer.unused_foreign_state}


def _check_entry(
    optimizer: Declared,
    group: _Group,
    program: Program,
    weight: torch.Tensor,
    key: Any,
    entry: Mapping[str, Any],
) -> None:
    missing = entries.missing(program, entry)
    if missing and is_foreign(group):
        raise mismatch(author(group), registry.name_of(type(optimizer)))
    problem = entries.problem(program, weight, entry)
    if missing:
        problem = f"it has no state {missing[0]!r}, which its saved options need"
        if shards.is_sharded(weight):
            problem += " (to load a sharded checkpoint, pass those options again)"
    elif "step" not in entry and optimizer.original_counts_steps:
        problem = "it has no step count"
    if problem:
        raise ValueError(f"the checkpoint does not fit weight {key!r}: {problem}")


def _restore_entry(
    optimizer: Declared,
    settings: Settings,
    program: Program,
    weight: torch.Tensor,
    saved: Mapping[str, Any],
    claims: ownership.Claims,
) -> dict[str, Any]:
    entry = {**saved, "step": int(saved.get("step", 0))}
    held = entries.keys_for(program.state, entry)
    tensors = {name: entry[name] for name in held if isinstance(entry[name], torch.Tensor)}
    keep = bool(tensors) and _already_in(optimizer.state.get(weight, {}), tensors)
    if not keep and unstepped.is_untouched(program, weight, settings.values, entry):
        return {key: value for key, value in entry.items() if key not in ("step", *held)}
    keep = keep or claims.adopt(tensors.values())
    return placing.ready_for_a_step(
        weight, program, optimizer.fused, entry, settings.values, copy=not keep
    )


def _already_in(live_state: Mapping[str, Any], tensors: Mapping[str, Any]) -> bool:
    """Whether these are the optimizer's own tensors, which a sharded loader fills in place."""
    return all(shards.local(x) is shards.local(live_state.get(key)) for key, x in tensors.items())
