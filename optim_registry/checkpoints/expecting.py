"""Prepare an optimizer for a load through torch.distributed.checkpoint.

That loader asks the optimizer for a state dict, the *template*, and fills it from the files. It
fails on a key that the checkpoint lacks, and skips a key that the template lacks. So the optimizer
first takes on the saved options, which decide what state it has, and then gives a template with
just the keys that were saved.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..options import roles
from ..options.declaration import ADDED_OPTIONS, Declared
from ..options.groups import weights_of
from . import loading, unstepped
from .summary import SavedOptimizer
from .unpickling import Global, Inert

_expected: weakref.WeakKeyDictionary[Declared, SavedOptimizer] = weakref.WeakKeyDictionary()


def choose(optimizer: Declared, found: Sequence[SavedOptimizer]) -> SavedOptimizer:
    """Of the optimizers in a checkpoint, the only one, or the only one with groups like these."""
    sizes = _sizes(optimizer.param_groups)
    fitting = found if len(found) == 1 else [x for x in found if _sizes(x.groups) == sizes]
    if len(fitting) != 1:
        raise ValueError(
            f"the checkpoint holds {len(found)} optimizers, and {len(fitting)} of them have groups "
            f"of {sizes} weights, as this one has: save each in a folder of its own"
        )
    return fitting[0]


def _sizes(groups: Sequence[Mapping[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def expect(optimizer: Declared, saved: SavedOptimizer) -> None:
    """Drop the optimizer's state, and have it describe that of `saved` in its place.

    Raises ValueError, and changes nothing, if it cannot continue the optimizer that was saved.
    """
    loading.check_outline({"state": saved.state, "param_groups": saved.groups})
    groups = saved.groups[: len(optimizer.param_groups)]
    changes = [_shaping_keys(optimizer, number, group) for number, group in enumerate(groups)]
    for live, change in zip(optimizer.param_groups, changes, strict=False):
        live.update(change)
    for weight in weights_of(optimizer):
        optimizer.state.pop(weight, None)
    _expected.pop(optimizer, None)
    if saved.is_sharded:  # a single file is read whole, whatever the template
        _expected[optimizer] = saved._replace(state=loading.by_members(saved.groups, saved.state))


def frozen_with_state(optimizer: Declared, saved: SavedOptimizer) -> list[torch.Tensor]:
    """The weights that are frozen now, and whose saved state torch would therefore leave out."""
    saved_state, found = loading.by_members(saved.groups, saved.state), []
    for group, saved_group in zip(optimizer.param_groups, saved.groups, strict=False):
        if len(group["params"]) == len(saved_group["params"]):
            members = zip(group["params"], saved_group["params"], strict=True)
            found += [x for x, key in members if saved_state.get(key) and not x.requires_grad]
    return found


def is_expecting(optimizer: Declared) -> bool:
    """Whether the next state dict is a template."""
    return optimizer in _expected


def make_template(optimizer: Declared, state_dict: dict[str, Any]) -> None:
    """Give the first state dict after `expect` the keys of the checkpoint."""
    saved = _expected.pop(optimizer, None)
    if saved is None or unstepped.has_stepped(optimizer):  # no load came, so this is a real save
        return
    for group, saved_group in zip(state_dict["param_groups"], saved.groups, strict=False):
        keys, state = group["params"], state_dict["state"]
        group.clear()
        group.update(_blank(saved_group), params=keys)
        saved_entries = [saved.state.get(key) for key in saved_group["params"]]
        _leave_out_unsaved(state, keys, saved_entries)
        example: Mapping[str, Any] = next(filter(None, saved_entries), {})
        for key in state.keys() & keys:
            state[key] = _counted_like(example, state[key])


def _shaping_keys(optimizer: Declared, number: int, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved group's options and roles. The load must still find this run's rate in the group."""
    readable = {key: value for key, value in saved.items() if _was_read(value)}
    _, settings = loading.restore_group(optimizer, number, readable)
    if settings is None:
        return {}
    keys = {name: value for name, value in settings.values.items() if name != "lr"}
    if loading.is_foreign(saved):
        keys |= ADDED_OPTIONS
    live = optimizer.param_groups[number]
    if roles.KEY in live and len(live["params"]) == len(saved["params"]):
        keys[roles.KEY] = list(roles.of(saved)) if saved.get(roles.KEY) else []
    return keys


def _was_read(value: Any) -> bool:
    """Whether a value is plain data. Other objects, such as numpy's numbers, are not unpickled."""
    return not any(isinstance(x, Inert | Global) for x in tree_leaves(value))


def _leave_out_unsaved(state: dict[Any, Any], keys: list[int], saved_entries: list[Any]) -> None:
    """Other optimizers, and release 0.1.0, save nothing for a weight that has had no gradient."""
    if len(keys) != len(saved_entries):
        return
    with_state = {key for key, entry in zip(keys, saved_entries, strict=True) if entry}
    # Positions stand for names here. Were the order another, the loader must still miss nothing.
    if with_state <= state.keys():
        for key in (state.keys() & keys) - with_state:
            state[key] = {}


def _counted_like(saved: Mapping[str, Any], entry: Mapping[str, Any]) -> dict[str, Any]:
    """`entry`, with the kind of step count that was saved: a number, a tensor or none."""
    counted = {key: value for key, value in entry.items() if key != "step"}
    if entry and "step" in saved:
        counted["step"] = _blank(saved["step"])
    return counted


def _blank(value: Any) -> Any:
    """A place for a saved value. The loader writes into tensors, and replaces all else."""
    if isinstance(value, torch.Tensor):
        return torch.zeros(value.shape, dtype=value.dtype, device="cpu")
    if not isinstance(value, dict):
        return value
    if value and value.keys() == set(range(len(value))):  # as a sharded checkpoint keeps a list
        return [_blank(value[position]) for position in range(len(value))]
    return {key: _blank(inner) for key, inner in value.items()}
