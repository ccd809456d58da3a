"""`clip_grad_norm`, which leaves its factor for the next step. The contract tries every rule."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import optim_registry
from optim_registry.sweeps.compiler.levels import ELEMENT
from optim_registry.testing.case import (
    Case,
    available_backends,
    error,
    run,
    same,
    set_grads,
    snapshot,
)
from settings import OPTIONS

SHAPES = [(70, 67), (4, 3, 3, 3), (5,), (0, 3)]
each_backend = pytest.mark.parametrize("backend", ["numba", "torch"])


def pair(name="adagrad_clip", backend="numba", **options):
    """Two equal optimizers from zero weights, with equal gradients, and their weights."""
    case = Case(name, OPTIONS[name] | options, backend)
    optimizers = [case.build([torch.zeros(shape) for shape in SHAPES]) for _ in range(2)]
    weights = [run(optimizer, []) for optimizer in optimizers]
    for own in weights:
        set_grads(own, 0)
    return *optimizers, *weights


def run_a_backward_pass():
    torch.ones(1, requires_grad=True).sum().backward()


def gap(ours, theirs):
    return error(ours, theirs, [torch.zeros_like(weight) for weight in ours])


@each_backend
@pytest.mark.parametrize("name", ["adamw", "adagrad_clip"])
@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_steps_with_and_without_a_clip_match_torchs(name, state_dtype, backend):
    ours, theirs, weights, clipped = pair(name, backend, state_dtype=state_dtype)
    for step, max_norm in enumerate([0.3, 0.3, None, 2.0, math.inf]):
        for own in (weights, clipped):
            set_grads(own, step, scale=0.7)
            own[2].grad = None if step == 1 else own[2].grad
        if max_norm:
            expected = clip_grad_norm_(clipped, max_norm)
            assert ours.clip_grad_norm(max_norm) == pytest.approx(float(expected), rel=1e-6)
        ours.step()
        theirs.step()
    assert gap(weights, clipped) < (1e-5 if state_dtype == "float32" else 2e-3)


@pytest.mark.parametrize("backend", available_backends())
def test_each_back_end_applies_the_factor_and_reuses_the_norms(backend):
    case = Case("adagrad_clip", {"grad_clip": 0.1, "eps": 0.1}, backend)
    with case.active():
        ours, theirs = (case.build(case.weights()) for _ in range(2))
        for optimizer in (ours, theirs):
            set_grads(run(optimizer, []), 0)
        ours.clip_grad_norm(0.3)
        clip_grad_norm_(run(theirs, []), 0.3)
        ours.step()
        theirs.step()
    assert error(run(ours, []), run(theirs, []), case.weights()) < 1e-3


@pytest.mark.parametrize("view", [lambda grad: grad, lambda grad: grad.data], ids=["grad", "data"])
def test_a_rule_that_needs_each_tensors_norm_reuses_it_unless_a_gradient_has_changed(view):
    ours, theirs, weights, clipped = pair()
    for passes in (1, 2):
        ours.clip_grad_norm(0.3)
        clip_grad_norm_(clipped, 0.3)
        if passes == 2:
            for own in (weights, clipped):
                view(own[0].grad).mul_(0.01)
        ours.step()
        assert type(weights[0].grad) is torch.Tensor and ours.backends == ("numba",)
        theirs.step()
        (batch,) = ours._stepper.plan.batches
        assert sum(sweep.level == ELEMENT for sweep in batch.schedule.sweeps) == passes
        assert gap(weights, clipped) < 1e-5
        for own in (weights, clipped):
            set_grads(own, 1)


@pytest.mark.parametrize("how", ["another optimizer", "inference mode"])
def test_norms_are_not_reused_if_a_write_could_have_gone_unnoticed(how):
    ours, theirs, weights, clipped = pair()
    with torch.inference_mode(how == "inference mode"):
        set_grads(weights, 0)
        ours.clip_grad_norm(0.3)
        if how == "another optimizer":
            other = optim_registry.create("adagrad_clip", weights, lr=0, grad_clip=1, fused=True)
            other.grad_norm()
            other.step()
        weights[0].grad.data.mul_(0.01)
        ours.step()
    clip_grad_norm_(clipped, 0.3)
    clipped[0].grad.mul_(0.01)
    theirs.step()
    assert gap(weights, clipped) < 1e-5


def test_gradients_keep_their_class_unless_the_rule_reuses_their_norms():
    ours, _, weights, _ = pair("adamw")
    ours.clip_grad_norm(0.3)
    assert {type(weight.grad) for weight in weights} == {torch.Tensor}


def test_factors_multiply_and_the_norm_counts_them():
    ours, theirs, weights, clipped = pair("adamw", eps=1.0)
    ours.scale_grads(torch.tensor([0.25]))
    for weight in clipped:
        weight.grad *= 0.25
    for max_norm in (3.0, 1.0):
        expected = clip_grad_norm_(clipped, max_norm)
        assert ours.clip_grad_norm(max_norm) == pytest.approx(float(expected), rel=1e-6)
    assert ours.grad_norm() == pytest.approx(1.0, rel=1e-5)
    ours.step()
    theirs.step()
    assert gap(weights, clipped) < 1e-5


@pytest.mark.parametrize("how", ["the optimizer's", "in place", "the model's", "a step"])
def test_a_factor_goes_with_its_gradients(how):
    ours, theirs, weights, unclipped = pair("adamw", eps=1.0)
    ours.clip_grad_norm(1e-3)
    if how == "a step":
        ours.step()
        clip_grad_norm_(unclipped, 1e-3)
        theirs.step()
        set_grads(unclipped, 0)
    elif how == "in place":
        ours.zero_grad(set_to_none=False)
        for weight, other in zip(weights, unclipped, strict=True):
            weight.grad += other.grad
    else:
        if how == "the optimizer's":
            ours.zero_grad()
        else:
            run_a_backward_pass()
        set_grads(weights, 0)
    ours.step()
    theirs.step()
    assert gap(weights, unclipped) < 1e-5


@each_backend
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_norm_that_is_not_finite_acts_as_in_torch_and_can_be_skipped(bad, backend):
    ours, theirs, weights, clipped = pair("adamw", backend)
    for own in (weights, clipped):
        own[0].grad[0, 0] = bad
    assert str(float(ours.clip_grad_norm(1))) == str(bad)
    for weight, other in zip(weights, clipped, strict=True):  # the loop skips, and clears by hand
        weight.grad.copy_(other.grad.nan_to_num(0, 0))
    run_a_backward_pass()
    assert ours.clip_grad_norm(1).isfinite()
    weights[0].grad[0, 0] = bad
    ours.clip_grad_norm(1)
    clip_grad_norm_(clipped, 1)
    ours.step()
    theirs.step()
    torch.testing.assert_close(weights, clipped, equal_nan=True)


def test_a_factor_outlasts_an_edit_but_not_a_pass_after_the_model_is_cleared():
    model = torch.nn.Linear(4, 2)
    optimizer = optim_registry.create("adamw", model)
    model(torch.ones(4)).sum().backward()
    optimizer.scale_grads(1e-3)
    for weight in model.parameters():
        weight.grad[0] = 0
    assert optimizer.clip_grad_norm(1) == pytest.approx(1e-3 * 5**0.5)

    optimizer.scale_grads(math.nan)
    model.zero_grad(set_to_none=False)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert model.weight.isfinite().all()


def replace_each(weights):
    for weight in weights:
        weight.grad = torch.nan_to_num(weight.grad)


def log_and_edit_each(weights):
    torch.ones(1, requires_grad=True).norm()
    for weight in weights:
        weight.grad.mul_(2)


def clip_elsewhere_and_replace_each(weights):
    pair()[0].clip_grad_norm(1)
    replace_each(weights)


def train_in_another_thread_and_edit_each(weights):
    with ThreadPoolExecutor() as pool:
        pool.submit(run_a_backward_pass).result()
    for weight in weights:
        weight.grad.mul_(2)


@pytest.mark.parametrize(
    "edit",
    [
        replace_each,
        log_and_edit_each,
        clip_elsewhere_and_replace_each,
        train_in_another_thread_and_edit_each,
    ],
)
def test_a_factor_outlasts_anything_short_of_a_backward_pass(edit):
    ours, theirs, weights, clipped = pair("adamw", eps=1.0)
    ours.clip_grad_norm(0.01)
    clip_grad_norm_(clipped, 0.01)
    for optimizer, own in ((ours, weights), (theirs, clipped)):
        edit(own)
        optimizer.step()
    assert gap(weights, clipped) < 1e-5


def with_scaled_gradients(weights):
    """Returns the scaler."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(torch.ones(()))
    set_grads(weights, 0, scale=1024)
    return scaler


@pytest.mark.parametrize("factor", [None, 0.5])
def test_a_norm_for_the_log_changes_nothing_under_a_scaler(factor):
    ours, theirs, weights, unmeasured = pair()
    for optimizer, own in ((ours, weights), (theirs, unmeasured)):
        scaler = with_scaled_gradients(own)
        if optimizer is ours:
            ours.grad_norm()
        if factor:
            scaler.unscale_(optimizer)
            optimizer.scale_grads(factor)
            optimizer.step()
        else:
            scaler.step(optimizer)
    assert same(weights, unmeasured)


def test_no_norm_from_before_a_scalers_unscaling_is_reused():
    ours, theirs, weights, clipped = pair()
    for optimizer, own in ((ours, weights), (theirs, clipped)):
        scaler = with_scaled_gradients(own)
        if optimizer is ours:
            ours.clip_grad_norm(1024)
        else:
            clip_grad_norm_(own, 1024)
        scaler.step(optimizer)
    assert gap(weights, clipped) < 1e-5


def test_sparse_and_16_bit_gradients_are_clipped_with_the_rest():
    def build():
        torch.manual_seed(0)
        table, dense = torch.nn.Embedding(9, 4, sparse=True), torch.ones(64, dtype=torch.bfloat16)
        table(torch.tensor([1, 3, 1])).sum().backward()
        dense.grad = torch.full_like(dense, 0.25)
        return optim_registry.create("adagrad", [table.weight, dense], eps=1.0)

    ours, theirs = build(), build()
    assert ours.clip_grad_norm(24**0.5 / 2) == pytest.approx(24**0.5)
    for weight in run(theirs, []):
        weight.grad = weight.grad / 2
    ours.step()
    theirs.step()
    torch.testing.assert_close(run(ours, []), run(theirs, []))
    assert not same(run(ours, []), run(build(), []))


def test_a_clip_changes_no_weight_or_state_and_leaves_the_graph_usable():
    weight = torch.ones(3, requires_grad=True)
    optimizer, loss = optim_registry.create("adamw", [weight]), weight.square().sum()
    assert optimizer.clip_grad_norm("1e-3") == 0
    loss.backward(retain_graph=True)
    before = snapshot(optimizer)
    assert optimizer.clip_grad_norm(1) == pytest.approx(12**0.5)
    loss.backward()
    assert same(snapshot(optimizer), before)


def test_what_cannot_be_clipped_is_refused():
    optimizer, *_ = pair()
    for bad in (0, -1, math.nan, None):
        with pytest.raises(ValueError, match="max_norm must be"):
            optimizer.clip_grad_norm(bad)
    optimizer, *_ = pair(in_backward=True)
    with pytest.raises(RuntimeError, match="max_grad_norm=0"):
        optimizer.clip_grad_norm(1)


def test_per_example_statistics_see_the_clip():
    results = []
    for is_folded in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        start = [x.clone() for x in model.parameters()]
        optimizer = optim_registry.AutoAdam.published(model, ewma=0.5, lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)) - 1).square().mean().backward()
            if is_folded:
                optimizer.clip_grad_norm(0.1)
            else:
                clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        results.append(list(model.parameters()))
    assert error(*results, start) < 1e-4


@pytest.mark.newest
def test_a_clip_works_under_compiled_autograd():
    ours, theirs, weights, uncompiled = pair("adamw", eps=1.0)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        ours.clip_grad_norm(0.01)
    theirs.clip_grad_norm(0.01)
    ours.step()
    theirs.step()
    assert same(weights, uncompiled)
