"""One weight's sum of squared per-example gradients, since its gradient was last cleared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from ...sweeps.runtime import shards
from ...sweeps.runtime.state import working_dtype
from . import layers

_TOLERANCE = 0.05  # of the gradient's norm; wide enough for 16-bit backward passes


class Tally:
    """Follows a gradient as it accumulates.

    Attributes:
        calls: The layer calls of this backward pass. None is one that mixes its examples up.
        norm: That of the gradient when backward last ended, before any clipping or unscaling.
    """

    def __init__(self, weight: Any) -> None:
        self.weight = weight
        self.squares = torch.empty(0)
        self.calls: list[layers.Use | None] = []
        self.norm: torch.Tensor | None = None
        self._passes: list[layers.Pass] = []
        self._exact = True
        self._adds_up: dict[int, bool] = {}  # to the gradient, by the count of calls
        self._version = -1

    @torch.no_grad()
    def add(self, grad: torch.Tensor, forward: layers.Pass) -> None:
        """Take in one backward pass. `grad` is its gradient, not yet accumulated."""
        calls, self.calls = self.calls, []
        uses = [use for use in calls if use and len(use.a) == forward.examples]
        old = self.weight.grad
        changed = old is not None and self.norm is not None and old._version != self._version
        if old is None or not self._passes or (changed and not old.any()):
            self._clear()
        # Examples that come back a second time have shares that were not added before squaring.
        self._exact &= 0 < len(uses) == len(calls) and forward not in self._passes
        self._exact &= self._adds_up.get(len(uses), True)
        self._passes.append(forward)
        self.norm = None
        if self._exact:
            with torch.autocast(grad.device.type, enabled=False):
                self._add_squares(uses, grad)

    def _add_squares(self, uses: Sequence[layers.Use], grad: torch.Tensor) -> None:
        # The first time, check the formulas: no hook sees a weight's use outside its layer.
        total = None if len(uses) in self._adds_up else torch.zeros_like(self.squares)
        layers.add_squares(uses, self.squares, total)
        if total is not None and 0 < (norm := float(_norm(grad))) < float("inf"):
            self._exact = float((total - grad).norm()) <= _TOLERANCE * norm
            self._adds_up[len(uses)] = self._exact

    def _clear(self) -> None:
        weight, dtype, old = self.weight, working_dtype(self.weight), self.squares
        if (old.shape, old.dtype, old.device) != (weight.shape, dtype, weight.device):
            self.squares = torch.empty_like(weight, dtype=dtype)
        self.squares.zero_()
        self._passes, self._exact = [], True

    def end_backward(self) -> None:
        """Note the gradient as the backward pass, and DDP after it, have left it."""
        self.calls = []
        if self.norm is None and (grad := self.weight.grad) is not None:
            self.norm, self._version = _norm(grad), grad._version

    def close(self) -> int:
        """End the tally. Returns its examples, or 0 if it is not exact."""
        if not self._passes or self.norm is None:
            self._clear()
        passes, self._passes = self._passes, []
        return sum(forward.examples for forward in passes) if self._exact else 0

    def write(self, state: dict[str, Any], examples: Any, ranks: int) -> None:
        """Put a closed tally into the weight's state, with the factor of any clip or unscaling."""
        norm = _norm(self.weight.grad)
        if "examples" not in state:
            state["examples"], state["example_gain"] = norm.new_zeros(()), norm.new_zeros(())
        state["example_squares"] = self.squares
        state["examples"].fill_(examples)
        before = norm
        if self.norm is not None:
            before = self.norm * ranks if ranks > 1 else self.norm  # DDP averaged what we summed
        torch.div(norm, before, out=state["example_gain"]).nan_to_num_(0.0, 0.0)


def _norm(grad: torch.Tensor) -> torch.Tensor:
    dense = grad.to_dense() if grad.is_sparse else grad.detach()
    return torch.linalg.vector_norm(dense, dtype=working_dtype(grad))  # type: ignore[no-any-return]


def add_ranks(tallies: Sequence[Tally], counts: list[Any]) -> tuple[list[Any], int]:
    """Under DDP, sum the squares and the examples over all ranks. Also returns their number."""
    if (ranks := shards.rank_count()) == 1:
        return counts, 1
    marks = tallies[0].squares.new_tensor([*counts, *(count > 0 for count in counts)])
    flat = torch.cat([x.squares.reshape(-1).to(marks.device) for x in tallies] + [marks])
    distributed.all_reduce(flat)
    *pieces, marks = flat.split([x.squares.numel() for x in tallies] + [len(marks)])
    for tally, piece in zip(tallies, pieces, strict=True):
        tally.squares.copy_(piece.view(tally.squares.shape))
    totals, exact = marks.view(2, -1)
    return list(torch.where(exact == ranks, totals, 0)), ranks
