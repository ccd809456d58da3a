"""A seal: the proof that nothing has written to a gradient. It reads no value from the device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..sweeps.runtime import shards


@functools.cache
def _counting_every_write(dtensor: type) -> type:
    """A subclass of DTensor, whose own version misses the `_foreach` operators that clips use."""

    def call(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name.startswith("_foreach_") and name.endswith("_"):
            for tensor in args[0]:
                increment_version(tensor)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    return type("Sealed", (dtensor,), {"__slots__": (), "__torch_function__": classmethod(call)})


def _versions(grad: torch.Tensor | None) -> tuple[int, ...]:
    return () if grad is None else (grad._version, shards.local(grad)._version)


class Seal:
    """A gradient as it is now. An operator that writes to a tensor raises its version."""

    def __init__(self, grad: torch.Tensor | None) -> None:
        kind: type = type(grad)
        self._grad: Any = grad
        self._class, self._versions = kind, _versions(grad)
        if grad is not None and shards.is_sharded(grad):
            self._grad.__class__ = _counting_every_write(kind)

    def open(self, grad: torch.Tensor | None) -> bool:
        """End the seal. Returns whether `grad` is the same gradient, and unchanged."""
        if type(self._grad) is not self._class:
            self._grad.__class__ = self._class
        return grad is self._grad and _versions(grad) == self._versions
