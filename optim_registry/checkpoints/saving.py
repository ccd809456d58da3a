"""Make torch's state dict one that describes every trainable weight, and that we can load."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ..options import roles
from ..options.declaration import Declared
from ..options.groups import Settings
from ..options.keys import check_keys
from ..sweeps.compiler import storage
from ..sweeps.runtime import entries
from . import record, unstepped


def finish(optimizer: Declared, saved: dict[str, Any], is_template: bool) -> None:
    """Complete `saved`, the state dict of `optimizer`. The optimizer is left as it is."""
    describe = is_template or not unstepped.may_yet_be_sharded(optimizer)
    is_new = not unstepped.has_stepped(optimizer)
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        settings = _settings(type(optimizer), group)
        can_step = settings is not None
        members = zip(group["params"], roles.of(group), saved_group["params"], strict=True)
        for weight, role, key in members:
            entry = saved["state"].get(key, {})
            if settings is None or not (entry or (describe and unstepped.is_trainable(weight))):
                continue
            program = optimizer.program(settings.structure, weight, role)
            if entries.problem(program, weight, entry):
                can_step = False
                continue
            if not entry.keys() >= {"step", *storage.tensors(program)}:
                entry = unstepped.completed(optimizer, program, settings, weight, entry)
            if coded := storage.codes_of(program):
                entry = entry | dict.fromkeys(coded, entries.PLACEHOLDER)
            saved["state"][key] = entry
        _update_record(saved_group, settings, can_step, is_new)
        unstepped.drop_added_options(saved_group)


def _update_record(
    group: dict[str, Any], settings: Settings | None, can_step: bool, is_new: bool
) -> None:
    known = record.read(group)
    if known is None:
        return
    state_dtype = "float32" if settings is None else settings.values["state_dtype"]
    present = dataclasses.replace(
        known,
        format=record.FORMAT,
        unchecked=not can_step,
        unstepped=is_new,
        state_dtype=None if state_dtype == "float32" else state_dtype,
    )
    if present != known:
        present.write(group)


def without_spent_rate(group: Mapping[str, Any]) -> Mapping[str, Any]:
    """The group, with 0 for the negative rate that a linear OneCycleLR leaves after its end."""
    rate = group.get("lr")
    if isinstance(rate, torch.Tensor) and rate.numel() == 1 and not rate.is_meta:
        rate = rate.item()
    if "initial_lr" in group and isinstance(rate, float) and rate < 0:
        return {**group, "lr": 0.0}
    return group


def _settings(cls: type[Declared], group: Mapping[str, Any]) -> Settings | None:
    """A group's options, unless something invalid has been written to it since the last step."""
    try:
        check_keys(cls, group, is_new=False)
        return Settings(cls, without_spent_rate(group))
    except (ValueError, KeyError):
        return None
