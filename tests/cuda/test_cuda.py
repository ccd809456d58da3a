"""What only a real GPU can show. The contract runs there too."""

import contextlib

import pytest
import torch

from optim_registry.testing.case import Case, error, run, same, set_grads, snapshot
from settings import OPTIONS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPES = [(700, 520), (33,), (8, 6, 3, 3)]
DTYPES = [torch.float32, torch.bfloat16]


@contextlib.contextmanager
def synchronising_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def bytes_ever_allocated():
    return torch.cuda.memory_stats()["allocated_bytes.all.allocated"]


def move_grads_into_one_buffer(weights):
    """Lay the gradients end to end, as DDP and FSDP2 do, none of them on a 16-byte boundary."""
    buffer = weights[0].new_zeros(1 + sum(weight.numel() for weight in weights))
    views = buffer[1:].split([weight.numel() for weight in weights])
    for weight, view in zip(weights, views, strict=True):
        weight.grad = view.view_as(weight).copy_(weight.grad)
        assert weight.grad.data_ptr() % 16


@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_reads_nothing_back_and_follows_the_current_stream(name):
    case = Case(name, OPTIONS[name], "triton")
    expected, weights = run(case.build(case.weights(SHAPES)), range(3)), case.weights(SHAPES)
    optimizer, stream = case.build(weights), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for step in range(3):
            set_grads(weights, step)
            with synchronising_raises() if step else contextlib.nullcontext():
                optimizer.step()
    stream.synchronize()
    assert same(weights, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_plain_torch_never_waits_for_the_device(name, dtype):
    case = Case(name, OPTIONS[name] | {"lr": 0.1}, "triton")
    weights = case.weights(SHAPES, dtype)
    optimizer = case.build(weights, fused=False)
    run(optimizer, range(1))
    before = snapshot(optimizer)[0]
    for step in range(1, 3):
        set_grads(weights, step)
        optimizer.param_groups[0]["lr"] /= 2  # new scalars must reach the device without a wait
        with synchronising_raises():
            optimizer.step()
    assert optimizer.backends == ("torch",)
    assert not same(weights, before)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_step_is_refused_while_a_cuda_graph_is_captured(fused, steps_before):
    case = Case("adagrad_clip", OPTIONS["adagrad_clip"], "triton")
    optimizer, undisturbed = (case.build(case.weights(), fused=fused) for _ in range(2))
    set_grads(run(optimizer, range(steps_before)), steps_before)
    before = snapshot(optimizer)
    graph, replays = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph):
        replays += 1
        with pytest.raises(RuntimeError, match="CUDA graph"):
            optimizer.step()
    graph.replay()  # whatever the step had launched would run only now
    assert replays == 1
    assert same(snapshot(optimizer), before)
    assert same(run(optimizer, [steps_before]), run(undisturbed, range(steps_before + 1)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_misaligned_views_of_one_buffer_give_the_same_bits_and_are_not_copied(name, dtype):
    # Every size is a multiple of 8, so that the aligned run may use its widest loads.
    case, shapes = Case(name, OPTIONS[name], "triton"), [(704, 512), (2**18,), (256, 128, 3, 3)]
    aligned = case.build(case.weights(shapes, dtype))
    run(aligned, range(3))
    weights = case.weights(shapes, dtype)
    optimizer = case.build(weights)
    for step in range(3):
        set_grads(weights, step)
        move_grads_into_one_buffer(weights)
        before = bytes_ever_allocated()
        optimizer.step()
        if step > 0:  # the first step creates the state
            assert bytes_ever_allocated() - before < min(w.grad.nbytes for w in weights)
    assert same(snapshot(optimizer), snapshot(aligned))
    assert not same(weights, case.weights(shapes, dtype))


@pytest.mark.parametrize("name", OPTIONS)
def test_weights_may_be_spread_over_devices_and_move(name):
    case = Case(name, OPTIONS[name], "triton")
    weights = case.weights()
    optimizer, reference = case.build(weights), run(case.reference(weights), range(4))
    run(optimizer, range(2))
    weights[0].grad, weights[0].data = None, weights[0].data.cpu()
    assert error(run(optimizer, range(2, 4)), reference, case.weights()) < 1e-3
    assert optimizer.backends == ("numba", "triton")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_in_backward_gives_the_same_bits_in_less_memory_and_never_waits(name, dtype):
    case, results = Case(name, OPTIONS[name], "triton"), []
    for in_backward in (False, True):
        weights = case.weights([(512, 512)] * 16, dtype)
        optimizer = case.build(weights, in_backward=in_backward)
        for step in range(4):
            optimizer.zero_grad()
            x = torch.ones(2, 512, dtype=dtype, device="cuda")
            for weight in weights:
                x = torch.tanh(x @ weight)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with synchronising_raises() if step > 1 else contextlib.nullcontext():
                x.sum().backward()
                optimizer.step()
        results.append((torch.cuda.max_memory_allocated() - before, snapshot(optimizer)))
    (ordinary_peak, expected), (peak, found) = results
    assert same(found, expected) and peak < ordinary_peak / 2


def test_a_tensor_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    weight = torch.zeros(2**16 + 8, 2**15, dtype=torch.bfloat16, device="cuda")
    weight.grad = torch.ones_like(weight)
    options = {"lr": 0.5, "relative_step": False, "scale_parameter": False, "clip_threshold": 2}
    Case("adafactor", options, "triton").build([weight], stochastic_rounding=False).step()
    assert weight.min() == weight.max() == -0.5


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_state_matches_the_cpus_and_needs_no_temporary(state_dtype):
    on_gpu, on_cpu = (Case("adamw", {"state_dtype": state_dtype}, x) for x in ("triton", "numba"))
    shapes = [(700, 520), (5000,), (64, 32, 3, 3)]
    optimizer = on_gpu.build(on_gpu.weights(shapes))
    set_grads(run(optimizer, range(2)), 2)
    before = bytes_ever_allocated()
    with synchronising_raises():
        optimizer.step()
    assert bytes_ever_allocated() - before < 5000
    expected = run(on_cpu.build(on_cpu.weights(shapes)), range(3))
    assert error(run(optimizer, []), expected, on_cpu.weights(shapes)) < 2e-3


@pytest.mark.parametrize("name", ["adafactor", "adamp"])
def test_a_thin_matrix_matches_the_cpus_with_almost_no_scratch(name):
    on_gpu, on_cpu = (Case(name, OPTIONS[name], x) for x in ("triton", "numba"))
    shapes = [(400_001, 1), (100_001, 3), (50_000, 6)]
    optimizer = on_gpu.build(on_gpu.weights(shapes))
    expected = run(on_cpu.build(on_cpu.weights(shapes)), range(3))
    assert error(run(optimizer, range(3)), expected, on_cpu.weights(shapes)) < 1e-3
    assert sum(batch.scratch.numel() for batch in optimizer._stepper.plan.batches) < 10_000


def test_muons_products_in_bfloat16_follow_float64():
    case, shapes = Case("muon", {}, "triton"), [(768, 768), (256, 1024), (1024, 256), (16, 512)] * 2
    reference = run(case.reference(case.weights(shapes)), range(3))
    weights = run(case.build(case.weights(shapes)), range(3))
    assert error(weights, reference, case.weights(shapes)) < case.drift


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("name", ["adamw", "adagrad_clip"])
def test_a_folded_clip_reads_nothing_back(name, fused):
    case = Case(name, OPTIONS[name] | {"eps": 1e-2}, "triton")
    ours, theirs = (case.build(case.weights(SHAPES), fused=fused) for _ in range(2))
    weights, clipped = run(ours, []), run(theirs, [])
    for step in range(3):
        set_grads(weights, step)
        set_grads(clipped, step)
        with synchronising_raises() if step else contextlib.nullcontext():
            norm = ours.clip_grad_norm(0.5)
            ours.step()
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(clipped, 0.5))
        theirs.step()
    assert error(weights, clipped, case.weights(SHAPES)) < 1e-3
