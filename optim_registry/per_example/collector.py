"""Hooks that sum the squares of each example's share of the gradient, during backward passes."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import distributed, nn
from torch.utils import _pytree

from ..sweeps import shards
from ..sweeps.state import working_dtype
from . import layers

logger = logging.getLogger("optim_registry")

_TOLERANCE = 0.05  # of the gradient's norm; wide enough for 16-bit backward passes


class _Hook:
    """Calls a collector while it lives. A copied or pickled model gets one that does nothing."""

    def __init__(self, method: Callable[..., None] | None = None, *args: Any) -> None:
        self._method, self._args = method and weakref.WeakMethod(method), args

    def __call__(self, *args: Any) -> None:
        if self._method and (method := self._method()):
            method(*self._args, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Tally:
    """One weight's statistic, since its gradient was last cleared."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight
        self.squares = torch.empty(0)
        self.uses: list[layers.Use | None] = []  # None: a call whose examples cannot be told apart
        self.examples = 0
        self.exact = True  # in every backward pass since then
        self.matches: dict[
            int, bool
        ] = {}  # by count of uses: do the shares add up to the gradient?
        self.norm: torch.Tensor | None = None  # of the gradient, when backward last ended
        self.version = -1


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


class Collector:
    """Keeps one weight-sized buffer per weight. Its hooks go away when it does."""

    def __init__(self, model: nn.Module, weights: Sequence[torch.Tensor]) -> None:
        self._model = model
        self._tallies: dict[torch.Tensor, _Tally] = {}
        self._handles: list[Any] = []
        self._inputs = self._batch = 0
        self._in_backward = self._reported = False
        weakref.finalize(self, _remove, self._handles)
        self._watch(weights)

    def _watch(self, weights: Sequence[torch.Tensor]) -> None:
        _remove(self._handles)
        self._tallies = {weight: _Tally(weight) for weight in weights}
        if any(map(shards.is_sharded, weights)):
            raise RuntimeError('variance="examples" cannot be used on sharded weights: use "steps"')
        if not weights:
            return
        add = self._handles.append
        add(self._model.register_forward_pre_hook(_Hook(self._count), with_kwargs=True))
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
                add(layer.register_forward_hook(_Hook(self._forward, owned), prepend=True))
        for weight, tally in self._tallies.items():
            if weight.requires_grad:
                add(weight.register_hook(_Hook(self._gradient, tally)))

    def _count(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        """The examples of a pass are the first axis of the model's first tensor argument."""
        if torch.is_grad_enabled():
            leaves = (
                args[:1]
                if args and torch.is_tensor(args[0])
                else _pytree.tree_leaves((args, kwargs))
            )
            self._inputs = next((len(x) for x in leaves if torch.is_tensor(x) and x.ndim), 0)
            if self._in_backward:  # the last one raised
                self._end_backward()

    def _forward(self, owned: Any, layer: nn.Module, args: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.requires_grad:
            a = args[0].detach() if args else None
            output.register_hook(functools.partial(self._output, owned, layer, a, self._inputs))

    def _output(self, owned: Any, layer: Any, a: Any, examples: int, d: torch.Tensor) -> None:
        self._begin_backward()
        self._batch = examples
        unbatched = owned[0][0].weight.ndim if hasattr(layer, "kernel_size") else 2
        by_example = a is not None and d.ndim >= unbatched and len(d) == len(a) == examples
        if by_example and not a.is_floating_point() and a.ndim == 1:
            by_example = not torch.equal(a, torch.arange(len(a), device=a.device))  # positions
        for tally, formula in owned:
            dtype, use = working_dtype(tally.weight), None
            if by_example:
                inputs = a.to(dtype) if a.is_floating_point() else a
                use = layers.Use(formula, layer, inputs, d.detach().to(dtype))
            tally.uses.append(use)

    def _gradient(self, tally: _Tally, grad: torch.Tensor) -> None:
        """Called once in a backward pass, after every layer that uses the weight."""
        self._begin_backward()
        calls, tally.uses = tally.uses, []
        uses = [use for use in calls if use]
        with torch.no_grad(), torch.autocast(grad.device.type, enabled=False):
            self._carry_over(tally)
            if not uses or len(uses) < len(calls) or not tally.matches.get(len(uses), True):
                tally.exact = False
            elif len(uses) in tally.matches:
                layers.add_squares(uses, tally.squares, None)
            else:
                # A weight may also be used outside its layer, where no hook sees it.
                total = torch.zeros_like(tally.squares)
                layers.add_squares(uses, tally.squares, total)
                error, norm = float((total - grad).norm()), float(grad.norm(dtype=total.dtype))
                if 0 < norm < float("inf"):
                    tally.matches[len(uses)] = error <= _TOLERANCE * norm
                    tally.exact &= tally.matches[len(uses)]
        tally.examples += self._batch
        tally.norm = None

    def _carry_over(self, tally: _Tally) -> None:
        """Keep the tally of an accumulating gradient, and drop that of one that was cleared."""
        weight, grad, dtype = tally.weight, tally.weight.grad, working_dtype(tally.weight)
        changed = grad is not None and tally.norm is not None and grad._version != tally.version
        if grad is None or not tally.examples or (changed and not grad.any()):
            squares = tally.squares
            if (squares.shape, squares.dtype, squares.device) != (
                weight.shape,
                dtype,
                weight.device,
            ):
                tally.squares = torch.empty_like(weight, dtype=dtype)
            tally.squares.zero_()
            tally.examples, tally.exact = 0, True

    def _begin_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            # Queued from within a callback, it runs after DDP's, which averages the gradients.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._end_backward))

    def _end_backward(self) -> None:
        self._in_backward = False
        for tally in self._tallies.values():
            tally.uses = []
        fresh = [x for x in self._tallies.values() if x.norm is None and x.weight.grad is not None]
        for tally, norm in zip(fresh, _norms(fresh), strict=True):
            tally.norm, tally.version = norm, tally.weight.grad._version  # type: ignore[union-attr]

    @torch.no_grad()
    def deliver(self, weights: Sequence[torch.Tensor], states: Mapping[Any, Any]) -> None:
        """Put each weight's statistic into its state, and start a new tally.

        `examples` is 0 where no exact statistic exists. `example_gain` is the factor by which
        the gradient was clipped or unscaled after the backward pass.
        """
        if list(map(id, weights)) != list(map(id, self._tallies)):
            self._watch(weights)
        tallies = [x for x in self._tallies.values() if x.weight.grad is not None]
        if not tallies:
            return
        seen = [x.examples > 0 and x.norm is not None for x in tallies]
        counts = [x.examples if ok and x.exact else 0 for x, ok in zip(tallies, seen, strict=True)]
        if any(seen) and not self._reported:
            self._report([x.weight for x, n in zip(tallies, counts, strict=True) if not n])
        for tally, ok in zip(tallies, seen, strict=True):
            if not ok:
                tally.examples = 0
                self._carry_over(tally)
        counts, ranks = _add_ranks(tallies, counts)
        for tally, count, norm in zip(tallies, counts, _norms(tallies), strict=True):
            state = states[tally.weight]
            if "examples" not in state:
                state["examples"], state["example_gain"] = norm.new_zeros(()), norm.new_zeros(())
            state["example_squares"] = tally.squares
            state["examples"].fill_(count)
            before = norm if tally.norm is None else tally.norm * ranks if ranks > 1 else tally.norm
            torch.div(norm, before, out=state["example_gain"]).nan_to_num_(0.0, 0.0)
            tally.examples = 0

    def _report(self, inexact: list[torch.Tensor]) -> None:
        self._reported = True
        if inexact:
            chosen = set(inexact)
            names = [name for name, x in self._model.named_parameters() if x in chosen]
            names += ["(not in the model)"] * (len(inexact) > len(names))
            logger.warning(
                "no exact per-example variance, so successive steps estimate it, for: %s",
                ", ".join(names),
            )


@torch.no_grad()
def _norms(tallies: Sequence[_Tally]) -> list[torch.Tensor]:
    grads: list[Any] = [x.weight.grad for x in tallies]
    return [(g.to_dense() if g.is_sparse else g).norm(dtype=working_dtype(g)) for g in grads]


def _add_ranks(tallies: Sequence[_Tally], counts: list[Any]) -> tuple[list[Any], int]:
    """Under DDP, sum the squares and the examples over all ranks. Also returns their number."""
    ranks = (
        distributed.get_world_size()
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )
    if ranks == 1:
        return counts, 1
    device = tallies[0].squares.device
    marks = tallies[0].squares.new_tensor([*counts, *(count > 0 for count in counts)])
    flat = torch.cat([x.squares.reshape(-1).to(device) for x in tallies] + [marks])
    distributed.all_reduce(flat)
    *pieces, marks = flat.split([x.squares.numel() for x in tallies] + [len(marks)])
    for tally, piece in zip(tallies, pieces, strict=True):
        tally.squares.copy_(piece.view(tally.squares.shape))
    totals, exact = marks.view(2, -1)
    return list(totals * (exact == ranks)), ranks
