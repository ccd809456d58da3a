"""The contract's tests of state in bfloat16 and in 8 bits."""

from __future__ import annotations

import io
from typing import Any

import pytest
import torch

from ..resuming.changes import override
from .case import DRIFT, Case, error, run, same, snapshot

#: A weight that is large enough for narrow state, with rows that end within a vector.
SHAPES = ((70, 67),)
NARROW = ["bfloat16", "int8"]


def state_bytes(optimizer: Any) -> int:
    """The memory that an optimizer's state takes."""
    values = [x for entry in optimizer.state.values() for x in entry.values()]
    return sum(x.nbytes for x in values if torch.is_tensor(x))


def _limit(case: Case, state_dtype: str) -> float:
    return DRIFT[state_dtype] + case.product_error


class StorageTests:
    @pytest.mark.parametrize("state_dtype", NARROW)
    def test_narrow_state_follows_float32(self, quick_case: Case, state_dtype: str) -> None:
        wide, narrow = (
            quick_case.build(quick_case.weights(SHAPES), state_dtype=x)
            for x in ("float32", state_dtype)
        )
        weights = run(narrow, range(20)), run(wide, range(20))
        assert error(*weights, quick_case.weights(SHAPES)) < _limit(quick_case, state_dtype)
        assert narrow.backends == (quick_case.backend,)
        assert state_bytes(narrow) <= state_bytes(wide)

    @pytest.mark.parametrize("state_dtype", NARROW)
    def test_narrow_state_resumes_to_the_bit(self, quick_case: Case, state_dtype: str) -> None:
        unbroken = quick_case.build(quick_case.weights(SHAPES), state_dtype=state_dtype)
        resumed = quick_case.build([w.detach().clone() for w in run(unbroken, range(2))])
        file = io.BytesIO()
        torch.save(unbroken.state_dict(), file)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
        for optimizer in (unbroken, resumed):
            run(optimizer, range(2, 4))
        assert same(snapshot(resumed), snapshot(unbroken))

    @pytest.mark.parametrize("state_dtype", NARROW)
    def test_the_storage_can_change_both_ways(self, quick_case: Case, state_dtype: str) -> None:
        wide, changed, narrow = (
            quick_case.build(quick_case.weights(SHAPES), state_dtype=x)
            for x in ("float32", "float32", state_dtype)
        )
        for optimizer in (wide, changed, narrow):
            run(optimizer, range(5))
        for steps, like in ((range(5, 10), narrow), (range(10, 15), wide)):
            override(changed, state_dtype=like.defaults["state_dtype"])
            assert state_bytes(changed) == state_bytes(like)
            weights = run(changed, steps), run(wide, steps)
            assert error(*weights, quick_case.weights(SHAPES)) < _limit(quick_case, state_dtype)
