"""Parameter groups: their weights, and their checked options at each step."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from ..sweeps.compiler.tracing import structure
from .declaration import ADDED_OPTIONS, Declared, group_options
from .keys import check_keys
from .option import UNSET
from .tensors import holds_tensor, keep_tensors


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The weights of all groups, in order."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Settings:
    """One group's options, checked. Schedulers and users write to groups at any time.

    Attributes:
        values: The clean value of each option.
        structure: The options as the rule sees them. Another structure needs another program.
    """

    def __init__(self, cls: type[Declared], group: Mapping[str, Any]) -> None:
        self._cls, self._options = cls, group_options(cls)
        self._read = operator.itemgetter(*self._options)
        self._size = 0  # so that the first refresh checks the keys
        group = {**ADDED_OPTIONS, **group}
        self.values = {name: x.parse(group[name]) for name, x in self._options.items()}
        cls.check(self.values)
        self._seen: tuple[Any, ...] = (UNSET,) * len(self.values)
        self.structure = structure(self.values)

    def to_hold(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The values as `group` should hold them: clean, but with the tensors that it has."""
        return {name: keep_tensors(group[name], value) for name, value in self.values.items()}

    def refresh(self, group: dict[str, Any]) -> None:
        """Take over what has changed in `group`, or raise ValueError and stay as before."""
        if len(group) != self._size:
            check_keys(self._cls, group, is_new=False)
            group.update(ADDED_OPTIONS | group)
            self._size = len(group)
        current = self._read(group)
        if all(map(operator.is_, current, self._seen)):  # the usual case, on every step
            return
        changed = {
            name: x.parse(new)
            for (name, x), new, old in zip(self._options.items(), current, self._seen, strict=True)
            if new is not old
        }
        values = self.values | changed
        self._cls.check(values)
        if structure(changed) != structure({name: self.values[name] for name in changed}):
            self.structure = structure(values)
        self.values = values
        # Tensors and lists can change in place, so they are read again on every step.
        self._seen = tuple(
            new if new is old or _is_clean(new, value) else UNSET
            for new, old, value in zip(current, self._seen, values.values(), strict=True)
        )


def _is_clean(held: Any, clean: Any) -> bool:
    return type(held) is type(clean) and not holds_tensor(held) and held == clean
