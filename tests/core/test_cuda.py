"""What only a real GPU can show. The contract runs there too."""

import pytest
import torch

from optim_registry.testing.case import Case, error, run, same, set_grads
from settings import OPTIONS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_reads_nothing_back_and_follows_the_current_stream(name):
    case, shapes = Case(name, OPTIONS[name], "triton"), [(700, 520), (33,), (8, 6, 3, 3)]
    expected, weights = run(case.build(case.weights(shapes)), range(3)), case.weights(shapes)
    optimizer, stream = case.build(weights), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for step in range(3):
            set_grads(weights, step)
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            try:
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert same(weights, expected)


@pytest.mark.parametrize("name", OPTIONS)
def test_weights_may_be_spread_over_devices_and_move(name):
    case = Case(name, OPTIONS[name], "triton")
    weights = case.weights()
    optimizer, reference = case.build(weights), run(case.reference(weights), range(4))
    run(optimizer, range(2))
    weights[0].grad, weights[0].data = None, weights[0].data.cpu()
    assert error(run(optimizer, range(2, 4)), reference, case.weights()) < 1e-3
    assert optimizer.backends == ("numba", "triton")


def test_a_tensor_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    weight = torch.zeros(2**16 + 8, 2**15, dtype=torch.bfloat16, device="cuda")
    weight.grad = torch.ones_like(weight)
    options = {"lr": 0.5, "relative_step": False, "scale_parameter": False, "clip_threshold": 2}
    Case("adafactor", options, "triton").build([weight], stochastic_rounding=False).step()
    assert weight.min() == weight.max() == -0.5
