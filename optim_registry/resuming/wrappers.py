"""The wrappers that hosts and libraries put around an optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from ..options.request import Request

#: These keep groups of their own, and copy them into the optimizer `optim` on every step.
_MIRRORS = {
    "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer",
    "fairscale.optim.oss.OSS",
}


def _is_mirror(wrapper: Any) -> bool:
    return any(f"{x.__module__}.{x.__qualname__}" in _MIRRORS for x in type(wrapper).__mro__)


def _inside(wrapper: Any) -> Any:
    """The optimizer or further wrapper that `wrapper` holds, or None."""
    attributes = getattr(wrapper, "__dict__", {})
    if isinstance(attributes.get("request"), Request):  # built by us, whatever else it holds
        return None
    if (inner := getattr(wrapper, "optimizer", None)) is not None:
        return inner
    held = {x for x in attributes.values() if isinstance(x, torch.optim.Optimizer)}
    return held.pop() if len(held) == 1 else None


def layers(optimizer: Any) -> list[Any]:
    """`optimizer` and all that lies within it, from the outside in."""
    found = [optimizer]
    while (inner := _inside(found[-1])) is not None and not any(inner is x for x in found):
        found.append(inner)
    return found


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside any wrappers, such as those of Accelerate, DeepSpeed or fairseq."""
    return layers(optimizer)[-1]


def check(wrapper: Any) -> None:
    """Raise ValueError unless a change to the innermost groups reaches every later step."""
    *outer, optimizer = layers(wrapper)
    cls = type(optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer) or _takes_an_optimizer(cls):
        raise _refusal(cls)
    groups = optimizer.param_groups
    for layer in reversed(outer):
        own = getattr(layer, "param_groups", groups)
        if not _is_mirror(layer) and list(map(id, own)) != list(map(id, groups)):
            raise _refusal(type(layer))
        groups = own


def _takes_an_optimizer(cls: type) -> bool:
    """Whether this is a wrapper, though we could not find what it wraps."""
    names = inspect.signature(cls).parameters
    return "lr" not in names and any("optim" in name for name in names)


def _refusal(cls: type) -> ValueError:
    return ValueError(
        f"cannot tell which options {cls.__name__} will step with, so a change might not hold: "
        "pass the optimizer that it wraps"
    )


def _copy_options(sources: Sequence[dict[str, Any]], targets: Sequence[dict[str, Any]]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update({key: x for key, x in source.items() if key not in ("params", "param_names")})


def copy_inwards(wrapper: Any) -> None:
    """Do now what the next step would: bring the inner groups up to date with the wrappers'."""
    for layer in filter(_is_mirror, layers(wrapper)):
        _copy_options(layer.param_groups, layer.optim.param_groups)


def copy_outwards(wrapper: Any) -> None:
    """Give the inner groups' options to the wrappers that would otherwise overwrite them."""
    for layer in filter(_is_mirror, reversed(layers(wrapper))):
        _copy_options(layer.optim.param_groups, layer.param_groups)
        for key in layer.defaults.keys() & layer.optim.defaults.keys():  # for groups added later
            layer.defaults[key] = layer.optim.defaults[key]
