"""Our rules against the installed originals, and against what their papers claim."""

import functools
import itertools
import math

import adamp
import pytest
import torch
from transformers.optimization import Adafactor

import optim_registry
from optim_registry.testing import Parametrized
from optim_registry.testing.case import Case, error, noise, run, set_grads


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def worst_error(ours, theirs, start):
    """The largest error of any one tensor. Python's own `max` would pass over a NaN."""
    errors = [error([a], [b], [c]) for a, b, c in zip(ours, theirs, start, strict=True)]
    return float(torch.tensor(errors).max())


class TestAdagrad(Parametrized):
    optimizers = {"adagrad": {}}

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"lr": 0.1, "lr_decay": 0.3, "weight_decay": 0.2},
            {"initial_accumulator_value": 2.0, "eps": 0.5},
            {"maximize": True, "weight_decay": 0.2},
        ],
    )
    def test_follows_torch(self, case, options):
        theirs = run(torch.optim.Adagrad(case.weights(), **options), range(8))
        ours = run(case.build(case.weights(), **options), range(8))
        assert error(ours, theirs, case.weights()) < 1e-5


class TestClip(Parametrized):
    optimizers = {"adagrad_clip": {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.2, "grad_clip": 2}}

    @pytest.mark.parametrize("max_scaling", [None, 0.8])
    def test_follows_the_rule_in_float64(self, case, max_scaling):
        exact = [w.detach().double() for w in case.weights()]
        sums, clipped = [torch.zeros_like(w) for w in exact], set()
        for step in range(8):
            set_grads(exact, step)
            for w, total in zip(exact, sums, strict=True):
                g, rate = w.grad + 0.2 * w, 0.1 / (1 + step * 0.1)
                clipped.add(bool(g.norm() > 2))
                if g.norm() > 2:
                    rate *= 2 / (g.norm() + 1e-10)
                total += g * g
                if max_scaling:
                    w -= rate * g / total.sqrt().clamp(min=1 / max_scaling)
                else:
                    w -= rate * g / (total.sqrt() + 1e-10)
        ours = run(case.build(case.weights(), max_scaling=max_scaling), range(8))
        assert clipped == {True, False}
        assert error(ours, exact, case.weights()) < 1e-5


def error_after_100_steps(case, original, options, scale=lambda step: 1.01**step):
    """The default `scale` keeps round gradients from cancelling a momentum exactly."""
    shapes = [(8, 4, 3, 3), (30, 17), (11,)]
    sides = case.build(case.weights(shapes), **options), original(case.weights(shapes), **options)
    for step, optimizer in itertools.product(range(100), sides):
        run(optimizer, [step], scale(step))
    return worst_error(*(run(x, []) for x in sides), case.weights(shapes))


class TestAdamW(Parametrized):
    optimizers = {"adamw": {}}

    @pytest.mark.parametrize(
        "options",
        [
            {},
            *grid(amsgrad=[False, True], maximize=[False, True], weight_decay=[0, 0.5]),
            *grid(lr=[0.03], betas=[(0.0, 0.0), (0.5, 0.6)], eps=[1e-12, 0.3], amsgrad=[True]),
        ],
    )
    def test_follows_torch(self, quick_case, options):
        assert error_after_100_steps(quick_case, torch.optim.AdamW, options) < 1e-3


class TestStableAdamW(Parametrized):
    optimizers = {"stable_adamw": {}}

    @pytest.mark.newest
    @pytest.mark.parametrize(
        "options",
        [
            {"lr": 1e-3},
            *grid(
                lr=[0.01], betas=[(0.9, 0.999), (0.0, 0.5)], weight_decay=[0, 0.5], eps=[1e-8, 2]
            ),
        ],
    )
    def test_follows_optimi_through_spikes(self, quick_case, options):
        import optimi

        def spikes(step):
            return 30 if step % 25 == 24 else 1

        # Left to choose, optimi would run its Triton kernels in the interpreter.
        original = functools.partial(optimi.StableAdamW, triton=False)
        assert error_after_100_steps(quick_case, original, options, spikes) < 1e-3


class TestLion(Parametrized):
    optimizers = {"lion": {}}

    @pytest.mark.newest
    @pytest.mark.parametrize(
        "options", [{}, *grid(lr=[0.01], betas=[(0.95, 0.98), (0.0, 0.5)], weight_decay=[0, 0.5])]
    )
    def test_follows_pytorch_optimizer(self, quick_case, options):
        from pytorch_optimizer import Lion

        assert error_after_100_steps(quick_case, Lion, options) < 1e-3


class TestAdafactor(Parametrized):
    optimizers = {"adafactor": {}}

    @pytest.mark.parametrize(
        "options",
        [
            *grid(scale_parameter=[True, False], beta1=[None, 0.9], weight_decay=[0, 0.1]),
            *grid(lr=[0.003], relative_step=[False], scale_parameter=[True, False]),
            {"warmup_init": True, "scale_parameter": False},
            {"clip_threshold": 0.3, "decay_rate": -0.5, "eps": (1e-3, 0.5)},
        ],
    )
    def test_follows_transformers(self, quick_case, options):
        shapes = [(64, 3, 3, 3), (3, 3, 3, 3), (8, 4, 1, 1), (2, 9, 20), (30, 17), (11,)]
        sides = quick_case.weights(shapes), quick_case.weights(shapes)
        ours, theirs = quick_case.build(sides[0], **options), Adafactor(sides[1], **options)
        for step, (weights, optimizer) in itertools.product(
            range(100), zip(sides, (ours, theirs), strict=True)
        ):
            set_grads(weights, step)
            weights[1].grad *= torch.tensor([1, 100, 1e-3], device=quick_case.device)[:, None, None]
            optimizer.step()
        assert worst_error(*sides, quick_case.weights(shapes)) < 1e-3
        for a, b in zip(*sides, strict=True):
            shapes = [
                {k: torch.as_tensor(x).shape for k, x in s.items()}
                for s in (ours.state[a], theirs.state[b])
            ]
            assert shapes[0] == shapes[1]

    def test_channels_are_the_flattened_matrix(self, case):
        (kernel,) = case.weights([(6, 4, 3, 3)])
        (matrix,) = case.weights([(6, 36)])
        run(case.build([kernel], factor_by="channels"), range(3))
        assert error([kernel], run(Adafactor([matrix]), range(3)), case.weights([(6, 36)])) < 1e-4


def test_channels_keep_resnet50s_second_moments_under_a_mebibyte():
    from benchmarks.models import weights

    optimizer = optim_registry.Adafactor(
        weights("resnet50", torch.float32, "cpu"), factor_by="channels"
    )
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = weight.detach().clone()
    optimizer.step()
    moments = [x for state in optimizer.state.values() for k, x in state.items() if "_sq" in k]
    assert 0.5 * 2**20 < sum(x.untyped_storage().nbytes() for x in moments) < 2**20


def _set_projection_grads(weights, step):
    """Gradients that are orthogonal by channel, orthogonal as a whole, and not orthogonal."""
    set_grads(weights, step)
    for weight, rows in zip(weights, (8, 1), strict=False):
        w, g = weight.detach().view(rows, -1), weight.grad.view(rows, -1)
        g -= w * (g * w).sum(1, keepdim=True) / w.square().sum(1, keepdim=True)
    weights[2].grad += 20 * weights[2].detach()


class TestProjection(Parametrized):
    optimizers = {"adamp": {"lr": 1e-3}, "sgdp": {"lr": 1e-3, "momentum": 0.9}}

    @pytest.mark.parametrize(
        "options", grid(nesterov=[False, True], weight_decay=[0, 0.5], other=[False, True])
    )
    def test_follows_the_authors(self, quick_case, options):
        case, options = quick_case, dict(options)
        if options.pop("other"):
            options |= {"wd_ratio": 0.5, "delta": 0.05, "eps": 1e-6}
            options |= {"betas": (0.8, 0.9)} if case.name == "adamp" else {"dampening": 0.3}
        shapes = [(8, 4, 3, 3), (12, 20), (10, 7), (9,)]
        sides, views = (case.weights(shapes), case.weights(shapes)), set()
        original = {"adamp": adamp.AdamP, "sgdp": adamp.SGDP}[case.name]
        theirs = original(sides[1], **case.options, **options)
        optimizers = case.build(sides[0], **options), theirs
        for step in range(100):
            for weights, optimizer in zip(sides, optimizers, strict=True):
                _set_projection_grads(weights, step)
                views |= {_view(w, theirs.defaults["delta"]) for w in weights[:3]}
                optimizer.step()
        assert views == {"channel", "layer", None}
        assert worst_error(*sides, case.weights(shapes)) < 1e-3


def _view(weight, delta):
    for name, rows in (("channel", len(weight)), ("layer", 1)):
        w, g = weight.detach().view(rows, -1), weight.grad.view(rows, -1)
        if torch.cosine_similarity(w, g).abs().max() < delta / math.sqrt(w.shape[1]):
            return name
    return None


@pytest.mark.parametrize(
    ("name", "original", "options"),
    [
        ("adamp", torch.optim.Adam, {"lr": 0.01}),
        ("sgdp", torch.optim.SGD, {"lr": 0.3, "momentum": 0.9}),
    ],
)
def test_projection_slows_the_growth_of_norms_before_batch_norm(name, original, options):
    growth = []
    for build in (original, Case(name, {}, "numba").build):
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        model.extend([nn.Flatten(), nn.Linear(8 * 16, 4)])
        optimizer, before = build(model.parameters(), **options), model[0].weight.norm().item()
        for step in range(150):
            x = noise((32, 3, 6, 6), step).float()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), x.flatten(1)[:, :4].argmax(1)).backward()
            optimizer.step()
        growth.append(model[0].weight.norm().item() - before)
    print(f"growth of the norm: {original.__name__} {growth[0]:.3f}, {name} {growth[1]:.3f}")
    assert 0 < growth[1] < 0.7 * growth[0]
