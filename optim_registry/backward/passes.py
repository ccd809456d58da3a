"""A count of the backward passes in this process, which torch keeps but does not show."""

from __future__ import annotations

import itertools
import threading
from typing import Any

import torch

from ..sweeps.runtime import memory
from .hooks import current_pass


def _without_compiled_autograd() -> Any:
    from torch._dynamo import compiled_autograd  # slow to import

    names = vars(compiled_autograd)
    return (names.get("_disable") or names["disable"])()  # the second, in older releases of torch


class _Counter:
    """torch numbers its passes in a row, but tells a number only within its pass. So run one."""

    def __init__(self) -> None:
        self._lock, self._own_passes, self._others = threading.Lock(), itertools.count(), 0
        with memory.really():
            self._leaf = torch.zeros((), device="cpu", requires_grad=True)
            self._leaf.register_hook(self._note)

    def _note(self, grad: torch.Tensor) -> None:
        self._others = (current_pass() or 0) - next(self._own_passes)

    def __call__(self) -> int:
        """How many backward passes have begun, in any thread."""
        with self._lock, _without_compiled_autograd(), memory.really():
            torch.autograd.grad(self._leaf, self._leaf, self._leaf.detach())
            return self._others


count = _Counter()
