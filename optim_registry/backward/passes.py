"""A count of the backward passes in this process, which torch keeps but does not show."""

from __future__ import annotations

import threading
from typing import Any

import torch

from ..sweeps.runtime import memory
from .hooks import current_pass


def _without_compiled_autograd() -> Any:
    from torch._dynamo import compiled_autograd  # slow to import

    if hasattr(compiled_autograd, "_disable"):
        return compiled_autograd._disable()
    return compiled_autograd.disable()  # type: ignore[attr-defined]  # as in torch 2.3


class _Counter:
    """torch numbers its passes 0, 1, 2 and so on, but tells a number only within that pass.

    So each call runs a tiny pass of its own, and takes its earlier ones off the number.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._own_passes = self._other_passes = 0
        with memory.really():
            self._leaf = torch.zeros((), device="cpu", requires_grad=True)
            self._leaf.register_hook(self._note)

    def _note(self, grad: torch.Tensor) -> None:
        self._other_passes = (current_pass() or 0) - self._own_passes
        self._own_passes += 1

    def __call__(self) -> int:
        """How many backward passes have begun, in any thread."""
        with self._lock, _without_compiled_autograd(), memory.really():
            torch.autograd.grad(self._leaf, self._leaf, self._leaf.detach())
            return self._other_passes


count = _Counter()
