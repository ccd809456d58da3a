"""The sweep compiler, on rules that it has never seen, and the back ends' safeguards."""

import logging
import random
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optim_registry
from benchmarks.rules import OPTIONS, PASSES
from optim_registry import sweeps
from optim_registry.sweeps import backends
from optim_registry.sweeps.backends.cpu import batch as cpu
from optim_registry.sweeps.backends.cpu import jobs
from optim_registry.sweeps.compiler.levels import ELEMENT
from optim_registry.sweeps.compiler.schedule import FIRST_STATE_OPERAND
from optim_registry.sweeps.compiler.unrolling import Unrolling
from optim_registry.testing import Parametrized
from optim_registry.testing.case import Case, available_backends, error, noise, run, same
from processes import PYTHON
from processes import run as run_process


class Eager:
    """The language of rules, carried out directly on one (matrices, rows, columns) tensor."""

    def __init__(self, weight):
        self.weight, self.states = weight, {}

    def state(self, key, per):
        dims = {"element": [], "row": [2], "column": [1], "tensor": [0, 1, 2]}[per]
        shape = [1 if dim in dims else n for dim, n in enumerate(self.weight.shape)]
        return self.states.setdefault(key, self.weight.new_zeros(shape))

    def store(self, key, value):
        self.states[key] = value.expand(self.states[key].shape)

    sqrt, maximum = staticmethod(torch.sqrt), staticmethod(torch.maximum)
    row_sum = staticmethod(lambda x: x.sum(2, keepdim=True))
    column_sum = staticmethod(lambda x: x.sum(1, keepdim=True))
    matrix_sum = staticmethod(lambda x: x.sum((1, 2), keepdim=True))
    tensor_sum = staticmethod(lambda x: x.sum((0, 1, 2), keepdim=True))


def random_rule(seed, x, ops):
    """Mix values of all levels, store some as state, and go on reading the old state after."""
    rng = random.Random(seed)
    kinds = {"a": "element", "b": "element", "c": "row", "d": "column", "e": "tensor"}
    sums = {"row": ops.row_sum, "column": ops.column_sum, "tensor": ops.tensor_sum}
    pool = [x.weight, x.grad, *(x.state(key, per) for key, per in kinds.items())]
    for key in rng.sample(list(kinds), len(kinds)):
        a, b, c = rng.choices(pool, k=3)
        value = rng.choice([a * b + x.grad, ops.maximum(a, b - x.grad), a - c * x.weight])
        if kinds[key] in sums:
            value = sums[kinds[key]](value)
        value = value / ops.sqrt(1 + value * value)
        x.store(key, value if rng.random() < 0.8 or key != "b" else pool[2])
        pool += [value, ops.matrix_sum(value * x.grad) / 50]
    x.weight = x.weight - 0.1 * sum(rng.sample(pool, 5)) - 0.1 * x.grad


def by_columns(tensor):
    return tensor.detach().mT.contiguous().mT


def by_matrices(tensor):
    return tensor.detach().permute(1, 2, 0).contiguous().permute(2, 0, 1)


def check_random_rule(backend, seed, shape, reorder=None):
    class Random(optim_registry.Optimizer):
        lr: float = optim_registry.option(default=0.1, help="Unused.")

        @staticmethod
        def rule(x, o):
            x.as_matrices("last_two")
            random_rule(seed, x, sweeps)

    with Case("", {}, backend).active() as case:
        (weight,) = case.weights([shape], torch.float64)
        if reorder:
            weight.data = reorder(weight)
        eager, optimizer = (
            Eager(weight.detach().clone()),
            Random([weight], fused=backend != "torch"),
        )
        for step in range(3):
            weight.grad = eager.grad = noise(shape, step).to(weight)
            optimizer.step()
            random_rule(seed, eager, eager)
    torch.testing.assert_close(weight.detach(), eager.weight)
    for key, value in eager.states.items():
        torch.testing.assert_close(optimizer.state[weight][key].flatten(), value.flatten())
    return optimizer


@pytest.mark.parametrize("backend", available_backends())
@settings(derandomize=True, deadline=None, max_examples=8, database=None)
@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(1, 5, 33), (3, 7, 6), (20, 2, 3), (17, 1, 1), (1, 140, 3)]),
    reorder=st.sampled_from([None, by_columns]),
)
def test_a_random_rule_equals_its_direct_evaluation(backend, seed, shape, reorder):
    check_random_rule(backend, seed, shape, reorder)


@pytest.mark.parametrize(
    ("shape", "unrolled"),
    [((70, 37, 2), (None, 2)), ((1100, 2, 19), (2, None)), ((3, 2, 2050), (2, None))],
)
def test_a_random_rule_is_right_on_a_stack_of_thin_matrices(shape, unrolled):
    optimizer = check_random_rule("numba", sum(shape), shape)
    (batch,) = optimizer._stepper.plan.batches
    assert batch.form.unrolled == Unrolling(*unrolled)


@pytest.mark.parametrize("shape", [(19, 5, 4), (3, 130, 2)])
def test_a_random_rule_is_right_with_the_stack_inside_the_matrices(shape):
    optimizer = check_random_rule("numba", sum(shape), shape, by_matrices)
    (batch,) = optimizer._stepper.plan.batches
    assert batch.form.unrolled.stack_as_columns


@pytest.mark.parametrize("name", PASSES)
def test_sweeps_move_the_bytes_that_the_benchmark_counts_as_the_floor(name):
    optimizer = optim_registry.create(name, [torch.zeros(4, 4)], fused=False, **OPTIONS[name])
    run(optimizer, range(1))
    (batch,) = optimizer._stepper.plan.batches
    passes = [sweep for sweep in batch.schedule.sweeps if sweep.level == ELEMENT]
    moved = [x.operand.number for sweep in passes for x in (*sweep.loads, *sweep.stores)]
    of_state = [number for number in moved if number >= FIRST_STATE_OPERAND]
    assert (len(moved) - len(of_state), len(of_state)) == PASSES[name]


class TestRounding(Parametrized):
    optimizers = {"sgdp": {"lr": 1}}

    @pytest.mark.parametrize(
        ("dtype", "start", "spacing"),
        [(torch.bfloat16, -1, 2**-7), (torch.float16, -1, 2**-10), (torch.float16, 0, 2**-24)],
    )
    def test_is_unbiased_and_the_same_on_every_back_end(self, case, dtype, start, spacing):
        def step(**options):
            weights = [torch.full((4096,), start, dtype=dtype, device=case.device) for _ in "ab"]
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            case.build(weights, lr=spacing / 4, **options).step()
            return [(start - weight.double()) / spacing for weight in weights]

        first, second = step()
        assert set(first.tolist()) == {0, 1}
        assert float(first.mean()) == pytest.approx(0.25, abs=0.03)
        for other in (second, first.roll(1)):
            assert float((first * other).mean()) == pytest.approx(1 / 16, abs=0.015)
        assert same([first, second], step(fused=False))
        assert not step(stochastic_rounding=False)[0].any()

    def test_nearest_is_torchs_and_nan_survives(self, case):
        (weight,) = case.weights([(500,)], torch.bfloat16)
        weight.grad = noise([500], 9).to(weight) / 64
        weight.grad[:2] = torch.tensor([float("nan"), float("inf")])
        expected = (weight.float() - weight.grad.float()).bfloat16()
        case.build([weight], stochastic_rounding=False).step()
        assert weight[0].isnan() and not weight[1].isfinite()
        assert torch.equal(weight[2:], expected[2:])


class TestTiles(Parametrized):
    optimizers = {"adafactor": {}}

    def test_sums_span_tiles_in_every_direction(self, case):
        shapes = (
            [(130, 300), (2, 3, 260)] if case.backend == "triton" else [(150, 9000), (3000, 6, 5)]
        )
        weights = case.weights(shapes)
        reference = run(case.reference(weights), range(1))
        assert error(run(case.build(weights), range(1)), reference, case.weights(shapes)) < 1e-4


def test_a_failed_compiler_is_reported_once_and_plain_torch_goes_on(monkeypatch, caplog):
    backends._warn_once.cache_clear()
    monkeypatch.setitem(sys.modules, cpu.__name__, None)
    case = Case("adamp", {}, "numba")
    with caplog.at_level(logging.WARNING):
        results = [run(case.build(case.weights(), fused=x), range(2)) for x in (None, None, False)]
    assert caplog.text.count("numba back end failed") == 1
    assert same(results[0], results[2])
    weights = case.weights()
    with pytest.raises(RuntimeError, match="fused=True"):
        run(case.build(weights), range(1))
    assert same(weights, case.weights())


def test_subclasses_and_shared_memory_run_as_plain_torch():
    class Tagged(torch.Tensor):
        pass

    base = torch.zeros(6)
    for weights in ([torch.zeros(3).as_subclass(Tagged)], [base[:4], base[2:]]):
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        with pytest.raises(RuntimeError, match="fused=True, but weight 0"):
            optim_registry.SGDP(weights, fused=True).step()
        optimizer = optim_registry.SGDP(weights, lr=1)
        optimizer.step()
        assert optimizer.backends == ("torch",) and weights[0][0] == -1
    assert base.tolist() == [-1, -1, -2, -2, -1, -1]


def test_threads_without_openmp_give_the_same_bits(monkeypatch):
    case, shapes = Case("adafactor", {}, "numba"), [(600, 300), (300, 300)]
    expected = run(case.build(case.weights(shapes)), range(2))
    monkeypatch.setattr(cpu, "_team", lambda: cpu._python_team)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert same(run(case.build(case.weights(shapes)), range(2)), expected)


@pytest.mark.hosts
def test_numba_is_lazy_keeps_its_code_and_survives_forked_workers():
    case = Case("adagrad", {}, "numba")
    run(case.build(case.weights()), range(1))
    script = f"""
import sys, torch, optim_registry
assert not {{"numba", "triton", "fairseq", "transformers", "accelerate"}} & set(sys.modules)
def step(_=None):
    weight = torch.zeros(500_000)
    weight.grad = torch.ones_like(weight)
    optimizer = optim_registry.Adagrad([weight], fused=True)
    optimizer.step()
    assert optimizer._stepper.plan.batches[0]._kernel.cache_hits == 1
    return float(weight[-1])
first = step()
assert "numba.np.arraymath" not in sys.modules  # a warm cache needs no compiler
workers = dict(num_workers=1, multiprocessing_context="fork")
loader = torch.utils.data.DataLoader([0, 1], collate_fn=step, **workers)
assert list(loader) + [step()] == [first] * 3 and torch.get_num_threads() == 2
from {jobs.__name__} import loop
print("cache hits:", loop().cache_hits)
"""
    assert "cache hits: 1" in run_process(
        PYTHON, "-c", script, OMP_NUM_THREADS=2, MKL_NUM_THREADS=2
    )
