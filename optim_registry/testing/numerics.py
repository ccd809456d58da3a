"""The contract's tests of arithmetic: precision, zeros, determinism, and agreement of back ends."""

from __future__ import annotations

import contextlib
import io
import random
import typing
from typing import Any

import pytest
import torch

from .case import Case, Weights, error, flatten, run, same, set_grads, snapshot

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def _random_options(case: Case, rng: random.Random) -> dict[str, Any]:
    """Flip switches and move numbers, keeping each change that the optimizer accepts."""
    options: dict[str, Any] = {}
    for name, option in case.declared_options.items():
        if name in ("fused", "in_backward", "lr", "state_dtype") or rng.random() < 0.5:
            continue
        value: Any = option.default
        if option.kind is bool:
            value = not value
        elif option.kind is float:
            value = value * 0.9 if value else rng.choice([0.1, 0.5])
        elif typing.get_origin(option.kind) is typing.Literal:
            value = rng.choice(typing.get_args(option.kind))
        with contextlib.suppress(ValueError):
            if not case.build(case.weights(), **options, **{name: value}).needs_model:
                options[name] = value
    return options


def _random_weight(case: Case, rng: random.Random, dtype: torch.dtype) -> torch.Tensor:
    shape = [rng.choice([1, 2, 3, 5, 16, 19, 40]) for _ in range(rng.choice([0, 1, 2, 2]))]
    shape += rng.choice([[], [], [3, 3], [1, 1], [5, 5], [2]]) if len(shape) == 2 else []
    (values,) = case.weights([shape], dtype)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    gap = rng.choice([1, 1, 1, 2])
    memory = values.new_zeros([*(shape[dim] for dim in order), gap])[..., 0]
    return memory.permute([order.index(dim) for dim in range(len(shape))]).copy_(values.detach())


class NumericTests:
    @pytest.mark.parametrize("seed", range(4))
    def test_random_tensors_and_options_follow_float64(self, case: Case, seed: int) -> None:
        rng, dtype = random.Random(f"{case.name} {seed}"), [*DTYPES, torch.float64][seed]
        options = _random_options(case, rng)
        weights = [_random_weight(case, rng, dtype) for _ in range(3)]
        start, reference = flatten(weights), case.reference(weights, **options)
        optimizer = case.build(weights, **options)
        ours, theirs = (flatten(run(x, range(3))) for x in (optimizer, reference))
        assert optimizer.backends == (case.backend,)
        rounding = 3 * torch.finfo(dtype).eps * torch.maximum(theirs.abs(), start.abs()).norm()
        share = {torch.float64: 1e-9, torch.float32: 1e-4}.get(dtype, 1e-2)
        share += case.drift
        assert (ours - theirs).norm() <= share * (theirs - start).norm() + rounding

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_zero_gradients_move_nothing_at_any_eps(self, case: Case, dtype: torch.dtype) -> None:
        declared, no_decay = case.declared_options, case.without_decay()
        settings: list[dict[str, Any]] = [no_decay]
        if "eps" in declared:
            settings += [no_decay | {"eps": (0, 0) if declared["eps"].kind is not float else 0}]
        for options in settings:
            layer = torch.nn.Linear(16, 4).to(case.device, dtype)
            optimizer, before = case.build(layer, **options), layer.weight.clone()
            for _ in range(2):
                optimizer.zero_grad()
                layer(before.new_zeros(8, 16)).float().square().mean().backward()
                optimizer.step()
            assert torch.equal(layer.weight, before)
            assert layer.bias.isfinite().all()

    def test_an_idle_row_and_column_among_huge_ones_stay_finite(self, case: Case) -> None:
        (weight,) = case.weights([(6, 10)])
        before = weight.clone()
        weight.grad = torch.full_like(weight, 1e8)
        weight.grad[2], weight.grad[:, 3] = 0, 0
        optimizer = case.build([weight])
        optimizer.step()
        assert weight.isfinite().all()
        assert (weight - before)[2].abs().max() <= optimizer.param_groups[0].get("weight_decay", 0)

    @pytest.mark.parametrize("scale", [2.0**-13, 256.0])
    def test_extreme_float16_gradients_follow_float64(self, case: Case, scale: float) -> None:
        weights = case.weights(dtype=torch.float16)
        start, reference = flatten(weights), case.reference(weights)
        ours, theirs = (flatten(run(x, range(4), scale)) for x in (case.build(weights), reference))
        assert (ours - theirs).norm() <= 0.01 * (theirs - start).norm() + 2e-3 * theirs.norm()

    @pytest.mark.parametrize("dtype", DTYPES[1:])
    def test_small_steps_add_up_in_16_bits(self, quick_case: Case, dtype: torch.dtype) -> None:
        weight = torch.ones(128, 128, dtype=dtype, device=quick_case.device)
        rate = 1e-3 if dtype == torch.bfloat16 else 1e-4
        optimizers = quick_case.build([weight], lr=rate), quick_case.reference([weight], lr=rate)
        moved = []
        for optimizer in optimizers:
            (own,) = optimizer.param_groups[0]["params"]
            own.grad = torch.ones_like(own)
            for _ in range(100):
                optimizer.step()
            moved.append(1 - float(own.double().mean()))
        assert moved[0] == pytest.approx(moved[1], rel=0.03, abs=50 * 2**-24)  # float32's own limit

    def test_bfloat16_does_not_stall_in_a_long_run(self, quick_case: Case) -> None:
        weight = torch.zeros(2048, dtype=torch.bfloat16, device=quick_case.device)
        exact = torch.zeros(2048, dtype=torch.float64)
        optimizers = quick_case.build([weight]), quick_case.build([exact], fused=None)
        for step in range(1500):
            for own, optimizer in zip((weight, exact), optimizers, strict=True):
                own.grad = torch.full_like(own, 1.0 if step < 750 else 0.5)
                optimizer.step()
        assert float(weight.double().mean()) == pytest.approx(float(exact.mean()), rel=0.02)
        assert exact.mean() < 0

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_resume_repeats_every_bit(self, case: Case, dtype: torch.dtype) -> None:
        unbroken, file = case.build(case.weights(dtype=dtype)), io.BytesIO()
        halfway = [w.detach().clone() for w in run(unbroken, range(2))]
        torch.save(unbroken.state_dict(), file)
        resumed = case.build(halfway)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
        generator = torch.get_rng_state()
        for optimizer in (unbroken, resumed):
            run(optimizer, range(2, 4))
        assert same(snapshot(resumed), snapshot(unbroken))
        if dtype == torch.float32:  # in 16 bits, a few small steps may all round away
            assert not same(run(resumed, []), case.weights())
        assert torch.equal(torch.get_rng_state(), generator)
        states = [x for state in resumed.state.values() for x in state.values()]
        assert {x.dtype for x in states if torch.is_tensor(x)} <= {torch.float32}

    def test_the_thread_count_changes_no_bit(self, quick_case: Case) -> None:
        # Plain torch is left to its own reductions, which split only above 32,768 elements.
        large = [(700, 300), (150_000,), (96, 96, 3, 3)] if quick_case.backend != "torch" else []
        shapes, threads, results = [*large, (90, 300), (7,)], torch.get_num_threads(), []

        def two_steps(optimizer: Any) -> Weights:
            run(optimizer, [0])
            # Among so many round numbers, some would cancel exactly, and rounding decide a sign.
            return run(optimizer, [1], scale=0.5**0.5)

        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                optimizer = quick_case.build(quick_case.weights(shapes))
                two_steps(optimizer)
                assert torch.get_num_threads() == count
                results.append(snapshot(optimizer))
        finally:
            torch.set_num_threads(threads)
        assert same(*results) or quick_case.product_error
        reference = two_steps(quick_case.reference(quick_case.weights(shapes)))
        for weights, _ in results:
            assert error(weights, reference, quick_case.weights(shapes)) < 1e-3 + quick_case.drift

    def test_a_rate_of_zero_moves_nothing(self, case: Case) -> None:
        weights = case.weights(dtype=torch.bfloat16)
        optimizer = case.build(weights, lr=0)
        assert same(run(optimizer, range(2)), case.weights(dtype=torch.bfloat16))
        assert optimizer.param_groups[0]["lr"] == 0

    def test_gradients_and_the_rate_are_never_written(self, case: Case) -> None:
        weights = case.weights()
        optimizer = case.build(weights, lr=0.01)
        for step in range(2):
            set_grads(weights, step)
            grads = [w.grad.clone() for w in weights]  # type: ignore[union-attr]
            optimizer.step()
            assert same([w.grad for w in weights], grads)
        assert optimizer.param_groups[0]["lr"] == 0.01
        assert not same(weights, case.weights())
