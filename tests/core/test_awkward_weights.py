"""Thin, transposed and channels_last weights, for which the rule is rewritten."""

import pytest
import torch

from benchmarks.rules import OPTIONS
from optim_registry.sweeps.runtime import layout
from optim_registry.testing.case import Case, available_backends, error, run


@pytest.mark.parametrize(
    ("backend", "name", "shape"),
    [
        ("numba", "adafactor", (70_001, 1)),
        ("numba", "adafactor", (3, 30_001)),
        *(
            (backend, name, shape)
            for backend in available_backends()
            if backend != "torch"
            for name, shape in [("adafactor", (1, 70, 3)), ("adamp", (70, 3, 1, 1))]
        ),
    ],
)
def test_a_thin_matrix_follows_float64_with_almost_no_scratch(backend, name, shape, monkeypatch):
    monkeypatch.setattr(layout, "_MANY", 64)  # Triton's interpreter is slow
    with Case(name, OPTIONS[name], backend).active() as case:
        weights, start = case.weights([shape]), case.weights([shape])
        optimizer, reference = case.build(weights), case.reference(weights)
        assert error(run(optimizer, range(2)), run(reference, range(2)), start) < 1e-3
    for key, value in reference.state[run(reference, [])[0]].items():
        found = torch.as_tensor(optimizer.state[weights[0]][key]).double().cpu()
        expected = torch.as_tensor(value).double().cpu()
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    (batch,) = optimizer._stepper.plan.batches
    assert batch.form.unrolled and batch.scratch.numel() < 1000


@pytest.mark.parametrize("shape", [(60, 35, 3), (700, 3, 21)])
def test_thin_matrices_round_as_plain_torch_does(shape):
    case = Case("adafactor", {"beta1": 0.9, "state_dtype": "int8"}, "numba")
    ours, plain = (
        run(case.build(case.weights([shape], torch.bfloat16), fused=x), range(2))[0]
        for x in (True, False)
    )
    assert (ours != plain).float().mean() < 0.01


@pytest.mark.parametrize("backend", [x for x in available_backends() if x != "torch"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("adafactor", {}), ("sgdp", {"delta": 9}), ("lion", {"state_dtype": "int8"})],
)
def test_a_transposed_weight_is_updated_where_it_lies(backend, name, options):
    with Case(name, OPTIONS[name] | options, backend).active() as case:
        start = case.weights([(130, 35)])
        ours = case.build([start[0].detach().mT.contiguous().mT])
        by_rows = case.build(case.weights([(130, 35)]), fused=False)
        gap = error(run(ours, range(1)), run(by_rows, range(1)), start)
    assert gap < 1e-4
    (state,), (expected,) = ours.state.values(), by_rows.state.values()
    for key in expected.keys() - {"exp_avg_codes"}:  # random bits go by the place in memory
        torch.testing.assert_close(state[key], expected[key])
    (batch,) = ours._stepper.plan.batches
    assert not batch._copied


@pytest.mark.parametrize("shape", [(7, 3, 5, 5), (90, 37, 6, 5)])
def test_a_large_channels_last_kernel_is_updated_where_it_lies(shape):
    case = Case("adafactor", OPTIONS["adafactor"], "numba")
    (start,) = case.weights([shape])
    ours = case.build([start.detach().contiguous(memory_format=torch.channels_last)])
    contiguous = case.build(case.weights([shape]), fused=False)
    assert error(run(ours, range(2)), run(contiguous, range(2)), [start]) < 1e-4
    torch.testing.assert_close(*(list(x.state.values()) for x in (ours, contiguous)))
    (batch,) = ours._stepper.plan.batches
    assert not batch._copied
