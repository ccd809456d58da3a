"""What new options mean for the state that an optimizer has gathered.

State that they no longer need is dropped. Options that need state which was never gathered, such
as a momentum buffer, are refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..checkpoints import unstepped
from ..checkpoints.saving import without_spent_rate
from ..optimizer import Optimizer
from ..options import roles
from ..options.groups import Settings
from ..sweeps.compiler.tracing import Program
from ..sweeps.runtime.entries import keys_for, shapes


class StateKey(NamedTuple):
    """One entry of one weight's state."""

    weight: torch.Tensor
    key: str


def obsolete_state(
    optimizer: Any, group: dict[str, Any], changes: dict[str, Any]
) -> list[StateKey]:
    """The state that a group no longer needs after `changes`. Raises ValueError to refuse them."""
    if not isinstance(optimizer, Optimizer) or changes.keys() <= {"lr"}:
        return []
    group = dict(without_spent_rate(group))
    old, new = Settings(type(optimizer), group), Settings(type(optimizer), group | changes)
    obsolete = []
    for weight, role in zip(group["params"], roles.of(group), strict=True):
        state = optimizer.state.get(weight)
        if not state:
            continue
        before = optimizer.program(old.structure, weight, role)
        after = optimizer.program(new.structure, weight, role)
        if unstepped.is_untouched(before, weight, old.values, state):
            is_alike = shapes(before, weight) == shapes(after, weight)
            # What still fits is kept, as it may be shared. The first step makes any other anew.
            if not (is_alike and unstepped.is_untouched(after, weight, new.values, state)):
                obsolete += [StateKey(weight, key) for key in keys_for(before.state, state)]
            continue
        if too_late := changes.keys() & after.starting_options:
            raise _refusal(min(too_late), group, changes, "it only sets the state's first value")
        if lacking := _lacking_state(before, after, weight):
            culprit = _culprit(optimizer, group, changes, before, weight, role)
            reason = f"the saved state has no {min(lacking)!r} of the shape that it needs"
            raise _refusal(culprit, group, changes, reason)
        dropped = before.state.keys() - after.state.keys()
        obsolete += [StateKey(weight, key) for key in keys_for(dropped, state)]
    return obsolete


def _lacking_state(before: Program, after: Program, weight: torch.Tensor) -> list[str]:
    """The state that `after` needs, and that `before` did not keep in that shape."""
    kept = shapes(before, weight)
    return [key for key, shape in shapes(after, weight).items() if kept.get(key) != shape]


def _culprit(
    optimizer: Optimizer,
    group: dict[str, Any],
    changes: Mapping[str, Any],
    before: Program,
    weight: torch.Tensor,
    role: str,
) -> str:
    """The option to name in the error: the first whose change alone needs new state."""
    for key, value in changes.items():
        try:
            alone = Settings(type(optimizer), group | {key: value})
        except ValueError:  # this change is valid only together with another
            continue
        if _lacking_state(before, optimizer.program(alone.structure, weight, role), weight):
            return key
    return next(iter(changes))


def _refusal(
    key: str, group: Mapping[str, Any], changes: Mapping[str, Any], reason: str
) -> ValueError:
    return ValueError(
        f"cannot change {key} from {group[key]!r} to {changes[key]!r} in mid-run: {reason}. "
        "Keep the saved value, or start with a fresh optimizer."
    )
