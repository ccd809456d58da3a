"""The hooks that report each complete gradient. They go away with their optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

#: By a weight's id: the weight, which keeps that id from being reused, and its hook's handle.
_Handles = dict[int, tuple[torch.Tensor, Any]]

_in_use: weakref.WeakSet[Hooks] = weakref.WeakSet()


def _remove(handles: _Handles, keys: Iterable[int]) -> None:
    for key in list(keys):
        _, handle = handles.pop(key)
        handle.remove()


def _can_take_a_hook(weight: torch.Tensor) -> bool:
    return weight.requires_grad and not torch.nn.parameter.is_lazy(weight) and weight.is_leaf


class Hooks:
    """Calls a method with each weight whose gradient has been written. It keeps no owner alive."""

    def __init__(self, method: Callable[[torch.Tensor], None]) -> None:
        reference = weakref.WeakMethod(method)

        def hook(weight: torch.Tensor) -> None:
            if alive := reference():
                alive(weight)

        self._hook = hook
        self._handles: _Handles = {}
        weakref.finalize(self, _remove, self._handles, self._handles.keys())

    def __len__(self) -> int:
        return len(self._handles)

    def watch(self, weights: Sequence[torch.Tensor]) -> None:
        """Hook these weights, and no others."""
        _remove(self._handles, self._handles.keys() - map(id, weights))
        self.add(weights)

    def add(self, weights: Sequence[torch.Tensor]) -> None:
        """Hook those of these weights that are trainable by now."""
        for weight in weights:
            if id(weight) not in self._handles and _can_take_a_hook(weight):
                handle = weight.register_post_accumulate_grad_hook(self._hook)
                self._handles[id(weight)] = weight, handle
                _in_use.add(self)

    def comes_last(self, weight: torch.Tensor) -> bool:
        """Whether no hook of the user's runs after ours, and so still needs the gradient."""
        hooks: Any = weight._post_accumulate_grad_hooks
        return next(reversed(hooks.values())) is self._hook

    def move_last(self, weights: Sequence[torch.Tensor]) -> None:
        """Hook these weights anew, after all other hooks. No backward pass may be running."""
        _remove(self._handles, self._handles.keys() & map(id, weights))
        self.add(weights)

    def reattach(self, weights: Sequence[torch.Tensor]) -> None:
        """Undo what `swap_tensors` does: the weight still lists its hooks, but autograd has none.

        No backward pass may be running.
        """
        for weight in weights:
            if id(weight) in self._handles:
                # torch's setter hands the hooks to autograd.
                weight._post_accumulate_grad_hooks = weight._post_accumulate_grad_hooks

    def displace_others(self, weights: Sequence[torch.Tensor]) -> None:
        """Unhook any other optimizer of these weights. One that was replaced may still be alive."""
        for other in list(_in_use):
            if other is not self and not other._handles.keys().isdisjoint(map(id, weights)):
                other.watch([])


def after_this_pass(callback: Callable[[], None]) -> weakref.ref[Any]:
    """Call this when the running backward pass ends, after FSDP2 has delivered its last shards.

    The result dies with the pass. If that raises, it does so without the call.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def queue_last() -> None:
        queue(callback)

    queue(queue_last)
    return weakref.ref(queue_last)


def current_pass() -> int | None:
    """The number of the running backward pass. Each reentrant checkpoint runs one of its own."""
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


def ending_pass_is_nested() -> bool:
    """Within a callback of `after_this_pass`: whether an outer pass will go on."""
    return torch._C._current_autograd_node() is not None
