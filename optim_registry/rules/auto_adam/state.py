"""AutoAdam's state, which the published rule leaves alone when a gradient is all zeros."""

from __future__ import annotations

from typing import Any, Literal

from ...sweeps import Tensors, Value, tensor_sum, where


class State:
    """A tensor's state. With `skip_zero_grad`, a gradient of all zeros leaves it as it was."""

    def __init__(self, x: Tensors, skip_zero_grad: bool) -> None:
        self._x = x
        self._has_gradient = tensor_sum(abs(x.grad)) > 0 if skip_zero_grad else None

    def unless_skipped(self, new: Any, old: Value) -> Any:
        return new if self._has_gradient is None else where(self._has_gradient, new, old)

    def scalar(self, key: str, initial: Any = 0.0) -> Value:
        """A state with one number for the whole tensor, as it was before this step."""
        return self._x.state(key, "tensor", initial)

    def store(
        self, key: str, new: Any, per: Literal["element", "tensor"] = "element", initial: Any = 0.0
    ) -> Value:
        return self._x.store(key, self.unless_skipped(new, self._x.state(key, per, initial)))

    def average(self, key: str, sample: Any, decay: Value) -> Value:
        """Move a scalar's running mean towards `sample`."""
        old = self.scalar(key)
        return self.store(key, old + (1 - decay) * (sample - old), "tensor")
