"""Real memory: the only kind of tensor whose address a kernel may follow.

torch has many tensors whose `data_ptr()` leads nowhere, such as fake, functional and batched
ones. So a tensor counts as real only if all that torch knows of it is on a short list.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .layout import Layout, same_strides

#: The bytes of the widest load. State always starts at a multiple of it.
ALIGNMENT = 16

#: The attribute that holds the class of a sealed gradient, whose memory is as it was.
UNSEALED_CLASS = "_unsealed_class"

data_ptr = torch.Tensor.data_ptr


@functools.cache
def _is_plain_class(kind: Any) -> bool:
    if torch.Tensor in (kind, getattr(kind, UNSEALED_CLASS, None)):
        return True
    parameter: Any = torch.nn.Parameter
    return (
        issubclass(kind, parameter)
        and kind.__torch_dispatch__ is parameter.__torch_dispatch__
        and kind.__torch_function__ is parameter.__torch_function__
    )


@functools.cache
def _are_plain_keys(keys: str, device_type: str) -> bool:
    """`keys` reads like "DispatchKeySet(CPU, ADInplaceOrView, AutogradCPU, AutocastCPU)"."""
    harmless = rf"{device_type}|ADInplaceOrView|Autograd\w+|Autocast\w+|Negative"
    return bool(re.fullmatch(rf"DispatchKeySet\((({harmless})(, )?)+\)", keys, re.IGNORECASE))


def is_real(tensor: Any) -> bool:
    """Whether `tensor` is dense memory on its device, which nothing gives another meaning."""
    kind: type = type(tensor)
    if not _is_plain_class(kind):
        return False
    return _are_plain_keys(repr(torch._C._dispatch_keys(tensor)), tensor.device.type)


def is_traced() -> bool:
    """Whether torch is recording or faking operators, and so would miss the work of a kernel."""
    if torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    # Only torch's own fake, proxy and functional modes have a key. Others merely watch.
    return any(hasattr(mode, "_mode_key") for mode in _get_current_dispatch_mode_stack())


@contextlib.contextmanager
def really() -> Iterator[None]:
    """Set every mode aside, so that new tensors are real memory, and serve in any mode later."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def address(tensor: torch.Tensor, device: torch.device) -> int:
    """The address that a kernel on `device` gets for `tensor`."""
    if not is_real(tensor) or tensor.device != device:
        raise RuntimeError(f"a kernel on {device} cannot use this tensor on {tensor.device}")
    return data_ptr(tensor)


def is_readable(tensor: torch.Tensor, layout: Layout) -> bool:
    """Whether a kernel can read `tensor` where it lies, in the order of `layout`."""
    return (
        is_real(tensor)
        and same_strides(layout.shape, tensor.stride(), layout.strides())
        and not tensor.is_neg()
        and data_ptr(tensor) % tensor.element_size() == 0
    )


def readable_copy(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A new tensor with the same values, in the order of `layout`."""
    with really():
        copy = torch.empty_strided(
            layout.shape, layout.strides(), dtype=tensor.dtype, device=tensor.device
        )
    return copy.copy_(tensor.detach())


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def is_freed(tensor: Any) -> bool:
    """Whether the storage under a real tensor has been made too small for it."""
    if not is_real(tensor) or not tensor.numel():
        return False
    needed = tensor.storage_offset() * tensor.element_size() + _extent(tensor)
    return bool(tensor.untyped_storage().nbytes() < needed)


def overlapping(tensors: Mapping[int, torch.Tensor]) -> set[int]:
    """The keys of those tensors that share memory with another."""
    spans = [
        (data_ptr(tensor), data_ptr(tensor) + _extent(tensor), key)
        for key, tensor in tensors.items()
        if is_real(tensor) and not tensor.is_meta and tensor.numel() and not is_freed(tensor)
    ]
    found, reach, owner = set(), 0, 0
    for start, end, key in sorted(spans):
        if start < reach:
            found |= {owner, key}
        if end > reach:
            reach, owner = end, key
    return found
