"""A seal: the proof that nothing has written to a gradient. It reads no value from the device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..sweeps.runtime import shards
from ..sweeps.runtime.memory import UNSEALED_CLASS


def _get_data(grad: torch.Tensor) -> torch.Tensor:
    """`.data` has a version of its own, which hides writes. `detach()` shares the gradient's."""
    return grad.detach()


def _set_data(grad: torch.Tensor, value: torch.Tensor) -> None:
    increment_version(grad)
    vars(torch._C.TensorBase)["data"].__set__(grad, value)


def _count_foreach(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """A DTensor's own version misses the `_foreach` operators, which clips use."""
    name = getattr(function, "__name__", "")
    if name.startswith("_foreach_") and name.endswith("_"):
        for tensor in args[0]:
            increment_version(tensor)
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **(kwargs or {}))


@functools.cache
def _counting_every_write(kind: type) -> type:
    """The subclass, of Tensor or of DTensor, that a gradient has while it is sealed."""
    attributes: dict[str, Any] = {
        "__slots__": (),
        UNSEALED_CLASS: kind,
        "data": property(_get_data, _set_data),
        # A copy is not sealed, and a pickle must not name this class.
        "__deepcopy__": lambda grad, memo: grad.detach().clone(),
        "__reduce_ex__": lambda grad, protocol: grad.detach().__reduce_ex__(protocol),
    }
    if kind is torch.Tensor:  # so that operators return plain tensors
        attributes["__torch_function__"] = torch._C._disabled_torch_function_impl
    else:
        attributes["__torch_function__"] = classmethod(_count_foreach)
    return type("Sealed", (kind,), attributes)


def is_sealed(grad: torch.Tensor | None) -> bool:
    """Whether every write to `grad` raises its version."""
    return hasattr(grad, UNSEALED_CLASS)


def seal(grad: torch.Tensor) -> None:
    """Seal a gradient until `unseal`, if it is a tensor or a DTensor that has a version."""
    kind: type = type(grad)
    is_known = kind is torch.Tensor or shards.is_sharded(grad)
    if is_known and not is_sealed(grad) and not grad.is_inference():
        grad.__class__ = _counting_every_write(kind)


def unseal(grad: torch.Tensor | None) -> None:
    """Make a gradient an ordinary tensor again, if it is sealed."""
    if is_sealed(grad):
        grad.__class__ = getattr(grad, UNSEALED_CLASS)


def _versions(grad: torch.Tensor | None) -> tuple[int, ...]:
    return () if grad is None else (grad._version, shards.local(grad)._version)


class Seal:
    """A gradient as it is now. An operator that writes to a tensor raises its version."""

    def __init__(self, grad: torch.Tensor | None) -> None:
        self._grad, self._versions = grad, _versions(grad)
        if grad is not None:
            seal(grad)

    def open(self, grad: torch.Tensor | None) -> bool:
        """End the seal. Returns whether `grad` is the same gradient, and unchanged."""
        is_same = grad is self._grad
        self._release()
        return is_same and _versions(grad) == self._versions

    def _release(self) -> None:
        unseal(self._grad)
        self._grad = None

    __del__ = _release  # the optimizer may go away between backward and its step
