"""The gradients' global norm, and a factor on them that waits for the next step."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .backward import passes, seals
from .sweeps import Tensors, tensor_sum
from .sweeps.compiler.tracing import structure
from .sweeps.planning.stepper import Group, Scale, Stepper

#: Added to the norm that a clip divides by, as in torch and fairseq.
_EPS = 1e-6
_OPTIONS = {"stochastic_rounding": False, "state_dtype": "float32"}
_KEY = "squares"


def _measure(x: Tensors, o: Any) -> None:
    x.state(_KEY, "tensor")
    x.store(_KEY, tensor_sum(x.grad**2))


def factor_for(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """What brings `norm` within `max_norm`. As in torch, it is 0 for infinity, and NaN for NaN."""
    return (max_norm / (norm + _EPS)).clamp_(max=1.0)


def _gradients(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [grad for weight in weights if (grad := weight.grad) is not None]


def _versions(grads: Sequence[torch.Tensor]) -> list[int]:
    return [0 if grad.is_inference() else grad._version for grad in grads]


def _operations_recorded() -> int:
    """How many operations autograd has recorded in this thread. Each forward pass adds to it."""
    return torch._C._autograd._get_sequence_nr()


class _Pending:
    """A factor, and the gradients that it belongs to. It keeps none of them alive.

    Attributes:
        factor: None if the gradients have only been measured.
    """

    def __init__(self, grads: Sequence[torch.Tensor], factor: torch.Tensor | float | None) -> None:
        self._grads, self._versions = list(map(weakref.ref, grads)), _versions(grads)
        self._passes, self._operations = passes.count(), _operations_recorded()
        self.factor, self._has_seals = factor, False

    def seal(self) -> None:
        """Notice even a write through `.data`, which would make a sum of squares stale."""
        self._has_seals = True
        for held in self._grads:
            if (grad := held()) is not None:
                seals.seal(grad)

    def unseal(self) -> bool:
        """Leave the gradients as ordinary tensors. Returns whether all were still sealed."""
        if not self._has_seals:
            return False
        self._has_seals, grads = False, [held() for held in self._grads]
        all_sealed = all(map(seals.is_sealed, grads))
        for grad in grads:
            seals.unseal(grad)
        return all_sealed

    __del__ = unseal

    def is_for_exactly(self, grads: Sequence[torch.Tensor]) -> bool:
        """Whether these are its gradients, and nothing has written to them."""
        if _versions(grads) != self._versions:
            return False
        return all(held() is grad for held, grad in zip(self._grads, grads, strict=True))

    def outlives(self, grads: Sequence[torch.Tensor]) -> bool:
        """Whether these are still its gradients, edited or replaced, and not a later pass's."""
        if passes.count() == self._passes:
            return bool(grads)
        noted = {id(held()): x for held, x in zip(self._grads, self._versions, strict=True)}
        present = dict(zip(map(id, grads), _versions(grads), strict=True))
        kept = noted.keys() & present.keys()
        if _operations_recorded() == self._operations:  # then the pass was another thread's
            return bool(kept)
        # `zero_grad(set_to_none=False)` has written to all of them.
        return any(present[key] == noted[key] for key in kept)


class Clipper:
    """One optimizer's pending factor. The norm is a rule of its own, which writes no weight."""

    def __init__(self) -> None:
        self._stepper = Stepper(_measure)
        self._states = defaultdict[torch.Tensor, dict[str, Any]](dict)
        self._pending: _Pending | None = None

    @property
    def is_pending(self) -> bool:
        """Whether the next step may have anything to apply."""
        return self._pending is not None

    def drop(self) -> None:
        """Forget the factor."""
        self._pending = None

    def forget_squares(self) -> None:
        """Have the step take each gradient's sum of squares anew."""
        if self._pending is not None:
            self._pending.unseal()

    def _for_present_gradients(self, weights: Sequence[torch.Tensor]) -> _Pending:
        """The pending factor, without one whose step was skipped."""
        pending, grads = self._pending, _gradients(weights)
        if pending is None or not pending.is_for_exactly(grads):
            factor = pending.factor if pending is not None and pending.outlives(grads) else None
            pending = self._pending = _Pending(grads, factor)
        return pending

    def norm(
        self, weights: Sequence[torch.Tensor], fused: bool | None, may_reuse: bool
    ) -> torch.Tensor:
        """The norm of all gradients, as they will be once the pending factor is applied.

        `may_reuse` says that the step can take each gradient's sum of squares from here.
        """
        pending = self._for_present_gradients(weights)
        pending.unseal()
        group = Group(weights, _OPTIONS, structure(_OPTIONS), ())
        updates = self._stepper.step([group], self._states, fused, lambda *_: None)
        if may_reuse:
            pending.seal()
        totals = [torch.stack(update.operands[-1]).sum() for update in updates if update.slots]
        if not totals:
            return torch.zeros(())
        total = totals[0]
        for other in totals[1:]:
            total = total + other.to(total.device)
        norm = total.sqrt()
        return norm if pending.factor is None else (norm * pending.factor).abs()

    def multiply(self, weights: Sequence[torch.Tensor], factor: torch.Tensor | float) -> None:
        """Have the next step multiply the gradients by `factor` too."""
        pending = self._for_present_gradients(weights)
        pending.factor = factor if pending.factor is None else pending.factor * factor

    def scale(self, weights: Sequence[torch.Tensor]) -> Scale | None:
        """What a step must apply, if anything."""
        pending = self._for_present_gradients(weights)
        has_squares = pending.unseal()
        # After a bare norm, a GradScaler may have unscaled the gradients, which leaves no mark.
        if pending.factor is None:
            return None
        return Scale(pending.factor, self._squares if has_squares else None)

    def _squares(self, weight: torch.Tensor) -> Any:
        return self._states[weight][_KEY]

    @torch.no_grad()
    def apply_now(self, weights: Sequence[torch.Tensor]) -> None:
        """Write the factor into the gradients, for code that is about to read them."""
        if (scale := self.scale(weights)) is not None:
            for grad in _gradients(weights):
                grad.mul_(torch.as_tensor(scale.factor).to(grad.device))
        self.drop()
