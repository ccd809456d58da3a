"""Roles: a word for what each weight does in its model, for a rule that treats weights differently.

A group holds its weights' roles as a list, in their order. So they are saved with it, and they hold
when a host swaps the weights for copies or shards. An empty word, or list, means not known.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

KEY = "weight_roles"
UNKNOWN = ""


def of(group: Mapping[str, Any]) -> Sequence[str]:
    """The role of each weight of a group."""
    roles, count = group.get(KEY, []), len(group["params"])
    is_words = isinstance(roles, list | tuple) and set(map(type, roles)) <= {str}
    if not is_words or len(roles) not in (0, count):
        raise ValueError(
            f"a group's {KEY!r} must have a word for each of its {count} weights. "
            "Add weights with add_param_group, and not to a group's list."
        )
    return roles or [UNKNOWN] * count


def assign(optimizer: torch.optim.Optimizer, roles: Mapping[torch.Tensor, str]) -> None:
    """Give each weight its role, unless it has one, or has state that it gathered without one."""
    for group in optimizer.param_groups:
        assigned = [
            known if known or optimizer.state.get(weight) else roles.get(weight, UNKNOWN)
            for weight, known in zip(group["params"], of(group), strict=True)
        ]
        group[KEY] = assigned if any(assigned) else []
