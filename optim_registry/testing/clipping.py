"""The contract's test of a global clip that is folded into the step."""

from __future__ import annotations

import pytest
import torch

from .case import Case, error, run, same, set_grads


class ClippingTests:
    def test_a_folded_clip_equals_torchs_clip_and_then_a_step(self, quick_case: Case) -> None:
        case = quick_case
        # In float64, so that the rounding of the weights hides no error of the clip.
        ours, theirs = (case.build(case.weights(dtype=torch.float64)) for _ in range(2))
        weights, clipped = run(ours, []), run(theirs, [])
        for step, max_norm in enumerate([0.5, 1e6, 0.05]):
            set_grads(weights, step)
            set_grads(clipped, step)
            norm, grads = ours.clip_grad_norm(max_norm), [x.grad for x in weights]
            assert ours.needs_all_gradients or same(grads, [x.grad for x in clipped])
            expected = torch.nn.utils.clip_grad_norm_(clipped, max_norm)
            assert float(norm) == pytest.approx(float(expected), rel=1e-9)
            ours.step()
            theirs.step()
        assert error(weights, clipped, case.weights()) < 1e-9
        assert ours.backends == (case.backend,)
