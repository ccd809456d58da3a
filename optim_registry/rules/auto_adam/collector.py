"""The hooks that feed each weight's tally during backward passes."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ...checkpoints.pickles import IdleHook
from ...sweeps.runtime import shards
from ...sweeps.runtime.state import working_dtype
from . import layers
from .tally import Tally, add_ranks

logger = logging.getLogger("optim_registry")


class _Hook:
    """Calls a collector while it lives. A copied or pickled model gets one that does nothing."""

    def __init__(self, method: Callable[..., None], *args: Any) -> None:
        self._method = weakref.WeakMethod(method)
        self._args = args

    def __call__(self, *args: Any) -> None:
        if method := self._method():
            method(*self._args, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleHook, ()


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()


def _without_view(output: torch.Tensor) -> Any:
    """The tensor that `output` only reshapes, or else `output`.

    A hook on a view is lost if the view is changed in place, as by ReLU(inplace=True).
    """
    base = output._base
    if base is None or base.numel() != output.numel():
        return output
    return base if base.is_contiguous() and output.is_contiguous() else output


class Collector:
    """Keeps one weight-sized buffer per watched weight. Its hooks go away when it does."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tallies: dict[torch.Tensor, Tally] = {}
        self._handles: list[Any] = []
        self._frozen: list[Tally] = []
        self._reported: set[torch.Tensor] = set()
        self._forward = self._backward = layers.Pass(0)
        self._in_backward = False
        weakref.finalize(self, _remove, self._handles)

    def watch(self, weights: Sequence[torch.Tensor]) -> None:
        """Collect for these weights, and no others."""
        if list(map(id, weights)) == list(map(id, self._tallies)):
            return
        if any(map(shards.is_sharded, weights)):
            raise RuntimeError('variance="examples" cannot be used on sharded weights: use "steps"')
        _remove(self._handles)
        self._tallies = {weight: self._tallies.get(weight) or Tally(weight) for weight in weights}
        self._frozen = list(self._tallies.values())
        if not weights:
            return
        add = self._handles.append
        add(self._model.register_forward_pre_hook(_Hook(self._begin_forward), with_kwargs=True))
        # torch's transformer layers have the examples on their second axis, by default.
        time_first = {
            layer
            for block in self._model.modules()
            if not getattr(getattr(block, "self_attn", None), "batch_first", True)
            for layer in block.modules()
        }
        for layer in self._model.modules():
            owned = [
                (self._tallies[weight], formula)
                for name, formula in layers.formulas(layer).items()
                if (weight := getattr(layer, name, None)) in self._tallies
            ]
            if owned and layer not in time_first:
                add(layer.register_forward_hook(_Hook(self._layer_called, owned), prepend=True))

    def _begin_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        """The examples of a pass are the first axis of the model's first tensor argument."""
        if not torch.is_grad_enabled():
            return
        leaves = args[:1] if args and torch.is_tensor(args[0]) else tree_leaves((args, kwargs))
        self._forward = layers.Pass(
            next((len(x) for x in leaves if torch.is_tensor(x) and x.ndim), 0)
        )
        if self._in_backward:  # the last one raised
            self._end_backward()
        for tally in self._frozen:  # a weight takes a hook only once it requires a gradient
            if tally.weight.requires_grad:
                self._handles.append(tally.weight.register_hook(_Hook(self._gradient, tally)))
        self._frozen = [tally for tally in self._frozen if not tally.weight.requires_grad]

    def _layer_called(self, owned: Any, layer: nn.Module, args: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.requires_grad:
            a = args[0].detach() if args else None
            hook = functools.partial(self._output, owned, layer, a, output.shape, self._forward)
            _without_view(output).register_hook(hook)

    def _output(
        self, owned: Any, layer: Any, a: Any, shape: Any, forward: layers.Pass, d: torch.Tensor
    ) -> None:
        self._begin_backward()
        self._backward, d = forward, d.detach().reshape(shape)
        by_example = a is not None and layers.by_example(layer, a, d, forward.examples)
        for tally, formula in owned:
            dtype, use = working_dtype(tally.weight), None
            if by_example:
                use = layers.Use(
                    formula, layer, a.to(dtype) if a.is_floating_point() else a, d.to(dtype)
                )
            tally.calls.append(use)

    def _gradient(self, tally: Tally, grad: torch.Tensor) -> None:
        """Called once in a backward pass, after every layer that uses the weight."""
        self._begin_backward()
        tally.add(grad, self._backward)

    def _begin_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            # Queued from within a callback, it runs after DDP's, which averages the gradients.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._end_backward))

    def _end_backward(self) -> None:
        self._in_backward = False
        for tally in self._tallies.values():
            tally.end_backward()

    @torch.no_grad()
    def deliver(self, states: Mapping[Any, Any]) -> None:
        """Put each weight's statistic into its state. `examples` is 0 where none is exact."""
        tallies = [x for x in self._tallies.values() if x.weight.grad is not None]
        if not tallies:
            return
        counts = [tally.close() for tally in tallies]
        self._report({x.weight for x, count in zip(tallies, counts, strict=True) if not count})
        counts, ranks = add_ranks(tallies, counts)
        for tally, count in zip(tallies, counts, strict=True):
            tally.write(states[tally.weight], count, ranks)

    def _report(self, inexact: set[torch.Tensor]) -> None:
        """Warn, once for each weight, that its statistic is not exact."""
        new = inexact - self._reported
        if not new:
            return
        self._reported |= new
        names = [name for name, weight in self._model.named_parameters() if weight in new]
        if len(names) < len(new):
            names.append("weights outside the model")
        message = "no exact per-example variance, so successive steps estimate it, for: %s"
        logger.warning(message, ", ".join(names))
