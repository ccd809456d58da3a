"""What the contract compares each back end with: the rule's own Python function, in float64."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ..optimizer import Optimizer
from ..options import roles
from .eager import ONE_ROW, EagerTensors


def _as_option(value: Any, x: EagerTensors) -> Any:
    """Floats become values, so that `sqrt(o.eps)` is computed and not traced."""
    if isinstance(value, tuple):
        return tuple(_as_option(item, x) for item in value)
    if isinstance(value, float):
        return x.number(value)
    return value


class Reference:
    """Steps in place of an optimizer of float64 weights, with no tracer, scheduler or back end."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._views: dict[torch.Tensor, str] = {}
        self.param_groups, self.state = optimizer.param_groups, optimizer.state

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    @torch.no_grad()
    def step(self) -> None:
        """Update every weight that has a gradient."""
        self._optimizer.before_update()
        for group in self.param_groups:
            for weight, role in zip(group["params"], roles.of(group), strict=True):
                if weight.grad is not None:
                    self._update(weight, role, group)

    def _update(self, weight: torch.Tensor, role: str, group: Mapping[str, Any]) -> None:
        view = self._views.get(weight, ONE_ROW)
        x = self._call_rule(weight, role, group, view)
        if x.view != view:  # `as_matrices` also holds for the lines of the rule before it
            self._views[weight] = x.view
            x = self._call_rule(weight, role, group, x.view)
        weight.copy_(x.new_weight())
        self.state[weight].update(x.new_state())

    def _call_rule(
        self, weight: torch.Tensor, role: str, group: Mapping[str, Any], view: str
    ) -> EagerTensors:
        x = EagerTensors(weight, self.state[weight], view, role)
        options = {
            name: _as_option(option.parse(group[name]), x)
            for name, option in self._optimizer.options.items()
            if name in group
        }
        self._optimizer.rule(x, SimpleNamespace(**options))  # type: ignore[arg-type]
        return x
