import copy
import gc
import itertools
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import BartConfig, BartModel, GPT2Config, GPT2LMHeadModel
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from benchmarks import tasks
from optim_registry import AutoAdam, create, override, resume
from optim_registry.rules.auto_adam import layers
from optim_registry.testing import Parametrized
from optim_registry.testing.case import error, run, same
from processes import ROOT

# Five steps of the authors' implementation, https://github.com/eBay/AutoOpt.
AUTHORS = json.loads(Path(__file__).with_name("auto_adam_published.json").read_text())


class TestRule(Parametrized):
    optimizers = {"auto_adam": {}}

    def test_published_reproduces_the_authors(self, case):
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).to(case.device)
        weights = list(model.parameters())
        for weight, values in zip(weights, AUTHORS["start"], strict=True):
            weight.data = weight.new_tensor(values)
        optimizer = AutoAdam.published(model, fused=case.backend != "torch", **AUTHORS["options"])
        for step in AUTHORS["steps"]:
            x, y = (torch.tensor(step[key], device=case.device) for key in "xy")
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            chosen = optimizer.auto_params().values()
            assert [x["lr"] / 10 for x in chosen] == pytest.approx(
                step["alpha"], abs=1e-4, rel=1e-3
            )
            assert [x["momentum"] for x in chosen] == pytest.approx(step["beta"], abs=1e-3)
            for weight, values in zip(weights, step["weights"], strict=True):
                torch.testing.assert_close(
                    weight.data, weight.new_tensor(values), atol=1e-3, rtol=0
                )

    @pytest.mark.parametrize("amsgrad", [False, True])
    def test_the_plain_rate_follows_its_statement_in_float64(self, case, amsgrad):
        (w,) = (x.detach().double() for x in case.weights([(6, 10)]))
        m = v = most = previous = 0
        c, scale = 0.999, 1
        options = {
            "lr": 0.01,
            "ewma": 0.7,
            "weight_decay": 0.3,
            "betas": (0.9, 0.5),
            "amsgrad": amsgrad,
            "signal": "momentum",
        }
        optimizer = case.build(case.weights([(6, 10)]), **options)
        for t in range(1, 7):
            g = run(optimizer, [t])[0].grad.double()
            m, v = 0.9 * m + 0.1 * g, 0.5 * v + 0.5 * g * g
            most = v.clamp(min=most)
            h = ((most if amsgrad else v).sqrt() + 1e-8) / (1 - 0.5**t) ** 0.5
            share = ((g - previous) ** 2 / h).sum() / 2 / (g * g / h).sum()
            c, previous = 0.7 * c + 0.3 * (min(float(share), 2) if t > 1 else 0.999), g
            c = min(c, 0.999)
            alpha = (1 - c) / (1 - c + c * 0.1 / 1.9)
            w = (1 - 0.01 * alpha * 0.3) * w - 0.01 * scale * alpha * m / (1 - 0.9**t) / h
            scale = float((w.square().mean().sqrt() / 0.01).clamp(1, 8)) if t == 1 else scale
        assert error(run(optimizer, []), [w], case.weights([(6, 10)])) < 1e-4

    @pytest.mark.parametrize("lr_decay", [1, 0.97])
    @pytest.mark.parametrize("peak", [0.02, 0.002])
    def test_the_default_follows_its_statement_in_float64(self, case, peak, lr_decay):
        def weights():
            return [(0.1 * x).detach() for x in case.weights([(6, 10)])]

        optimizer = case.build(weights(), ewma=0.7, weight_decay=0.3)
        w, m, v, previous, c, scale = weights()[0].double(), 0, 0, 0, 0.999, 1
        for t in range(1, 13):
            lr = optimizer.param_groups[0]["lr"] = peak * lr_decay ** (t - 1)
            g = run(optimizer, [t])[0].grad.double()
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            h = (v.sqrt() + 1e-8) / (1 - 0.999**t) ** 0.5
            share = ((g - previous) ** 2 / h).sum() / 2 / (g * g / h).sum()
            c = min(0.7 * c + 0.3 * (min(float(share), 2) if t > 1 else 0.999), 0.999)
            signal, previous = (1 - c) / (1 - c + c * 0.1 / 1.9), g
            fade = (1 + (t - 1) / 150) ** -0.25 if lr_decay == 1 else 1
            own = 0.0025 * scale * fade * max(signal, 0.4 * t / 50 * fade)
            rate = lr * min(own / peak, 1)
            w = (1 - rate * 0.3) * w - rate * m / (1 - 0.9**t) / h
            size = float((w.square().mean().sqrt() / 0.01).clamp(1, 16))
            if t == 1:
                scale = size
            elif t > 2 and lr_decay != 1:
                scale = min(size, 1.1 * scale)
        assert error(run(optimizer, []), [w], weights()) < 1e-4

    def test_degenerate_batches_give_no_nan_and_zero_gradients_are_skipped(self, case):
        model = nn.Linear(3, 2).to(case.device)
        optimizer = AutoAdam.published(model, eps=0, ewma=0.5, fused=case.backend != "torch")
        one = torch.ones(1, 3, device=case.device)
        for x, factor in [(one, 1), (one.expand(4, 3), 1), (one.expand(4, 3), 1), (one, 0)]:
            before = copy.deepcopy([model.weight, optimizer.state[model.weight].get("exp_avg_sq")])
            optimizer.zero_grad()
            (factor * model(x).mean()).backward()
            optimizer.step()
            assert all(
                torch.as_tensor(x).isfinite().all() for x in optimizer.state[model.weight].values()
            )
        assert same([model.weight, optimizer.state[model.weight]["exp_avg_sq"]], before)


def rates(lrs, mean=0.0, noise=1.0):
    """The default's rate at each of `lrs`, for a weight that starts at 0.02."""
    torch.manual_seed(0)
    weight = torch.full((1000,), 0.02)
    optimizer, found = AutoAdam([weight]), []
    for lr in lrs:
        optimizer.param_groups[0]["lr"] = lr
        weight.grad = mean + noise * torch.randn(1000)
        optimizer.step()
        found.append(optimizer.auto_params()[weight]["lr"])
    return found


def linear_decay(steps, peak=0.02):
    return [peak * (1 - step / steps) for step in range(steps)]


def test_more_noise_gives_a_lower_rate():
    steady, mixed, noisy = (rates([0.02] * 300, mean)[-1] for mean in (10, 0.35, 0))
    assert steady > 1.2 * mixed > 2 * noisy > 0


def test_noise_anneals_the_rate_only_where_no_schedule_does():
    constant = rates([0.02] * 2000)
    assert constant[-1] < constant[50] / 2
    lrs = linear_decay(2000)
    shares = [rate / lr for rate, lr in zip(rates(lrs), lrs, strict=True)]
    assert min(shares[50:]) > 0.9 * shares[50] and max(shares) <= 1 + 1e-6


@pytest.mark.parametrize("later", [[0.002] * 20, linear_decay(100)], ids=["drop", "decay"])
def test_a_late_change_of_lr_passes_straight_to_the_rate(later):
    """The weights have grown by then, which must not raise the scale."""
    lrs = [0.02] * 300 + later
    shares = [rate / lr for rate, lr in zip(rates(lrs, mean=10), lrs, strict=True)]
    assert shares[300:] == pytest.approx([shares[299]] * len(later), rel=0.03)


def test_a_schedule_that_starts_late_raises_the_scale_by_degrees():
    found = rates([0.02] * 100 + linear_decay(1000)[:200], mean=10)
    assert found[-1] > 2 * found[100]
    assert all(new <= 1.1 * old for old, new in itertools.pairwise(found[100:]))


def test_at_a_fine_tuning_rate_the_default_moves_as_adamw_does():
    start = torch.randn(30, 30, generator=torch.Generator().manual_seed(0)) / 30
    moved = []
    for build in (AutoAdam, torch.optim.AdamW):
        optimizer = build([start.clone()], lr=5e-5, weight_decay=0.1)
        for step, lr in enumerate([0, 2.5e-5, *linear_decay(48, peak=5e-5)]):
            optimizer.param_groups[0]["lr"] = lr
            run(optimizer, [step])
        moved.append(run(optimizer, []))
    assert error(*moved, [start]) < 1e-3


@pytest.mark.parametrize(
    ("schedule", "adams_best_rate"), [("constant", 0.005), ("warm-up and decay", 0.02)]
)
def test_the_default_keeps_up_with_tuned_adam_from_a_saddle(schedule, adams_best_rate):
    def score(build):
        return tasks.train("factorisation", lambda model: build(model.parameters()), schedule)

    assert score(AutoAdam) < 1.03 * score(partial(torch.optim.Adam, lr=adams_best_rate))


def test_a_released_run_keeps_its_rate_when_resumed_with_the_present_defaults():
    saved = torch.load(ROOT / "tests/checkpoints/format_1/auto_adam.pt", weights_only=True)
    optimizer = AutoAdam(saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    resume(optimizer)
    for weight, grad in zip(saved["weights"], saved["grads"][0], strict=True):
        weight.grad = grad
    optimizer.step()
    for state in optimizer.state.values():
        a = 1 - float(state["gamma0"])
        expected = 0.02 * float(state["scale"]) * a / (a + (1 - a) / 19)
        assert float(state["rate"]) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="cannot change signal"):
        override(optimizer, signal="auto")


class Tied(nn.Module):
    def __init__(self, functional=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight, self.functional = self.embed.weight, functional

    def forward(self, ids):
        hidden = self.embed(ids).tanh()
        return hidden @ self.embed.weight.T if self.functional else self.head(hidden)


def twice(layer):
    return nn.Sequential(layer, nn.Tanh(), layer)


LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), (4,)),
    "linear on sequences": (lambda: nn.Linear(4, 3), (2, 5, 4)),
    "linear changed in place": (lambda: nn.Sequential(nn.Linear(4, 3), nn.ReLU(True)), (5, 4)),
    "linear used twice": (lambda: twice(nn.Linear(4, 4)), (4,)),
    "conv1d": (lambda: nn.Conv1d(2, 3, 4, padding="same", padding_mode="reflect"), (2, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 3), (1, 2), (1, 2), groups=2), (4, 8, 9)),
    "conv3d": (lambda: nn.Conv3d(2, 2, 2, groups=2), (2, 3, 4, 3)),
    "embedding": (lambda: nn.Embedding(7, 3, padding_idx=1), None),
    "layer norm": (lambda: nn.LayerNorm((2, 4)), (3, 2, 4)),
    "transformers' RMSNorm": (lambda: LlamaRMSNorm(4), (3, 4)),
    "transformers' Conv1D": (lambda: Conv1D(3, 4), (5, 4)),
    "tied": (Tied, None),
}
if hasattr(nn, "RMSNorm"):
    LAYERS["RMSNorm"] = (lambda: nn.RMSNorm(4), (3, 4))


def loss(model, x):
    return (model(x) + 0.3).sin().mean()


def variances(optimizer):
    """Step, and return each element's variance of the mean gradient, as the rule sees it."""
    optimizer.step()
    found = []
    for weight, state in optimizer.state.items():
        n, squares = state["examples"], state["example_squares"] * state["example_gain"] ** 2
        found.append((n * squares - weight.grad**2) / (n - 1) if n else None)
    return found


def looped(model, x):
    model = copy.deepcopy(model)
    each = [torch.autograd.grad(loss(model, row[None]), model.parameters()) for row in x]
    return [torch.stack(grads).var(0) / len(x) for grads in zip(*each, strict=True)]


def setup(kind):
    torch.manual_seed(0)
    build, shape = LAYERS[kind]
    x = torch.randn(6, *shape, dtype=torch.float64) if shape else torch.randint(7, (6, 5))
    model = build().double()
    return model, x, AutoAdam.published(model, fused=False)


@pytest.mark.parametrize("kind", LAYERS)
def test_the_statistic_equals_a_per_example_loop(kind, monkeypatch):
    monkeypatch.setattr(layers, "CHUNK", 60)
    model, x, optimizer = setup(kind)
    tolerance = 1e-5 if "transformers' RMS" in kind else 1e-10  # it normalises in float32
    for _ in range(2):
        expected = looped(model, x)
        optimizer.zero_grad()
        loss(model, x).backward()
        torch.testing.assert_close(
            variances(optimizer), expected, rtol=tolerance, atol=tolerance / 1e3
        )


def test_accumulation_scaling_clipping_and_evaluation_keep_it_right():
    model, x, optimizer = setup("linear on sequences")
    (loss(model, x) * float("inf")).backward()  # an overflow, whose step a scaler skips
    model.zero_grad(set_to_none=False)
    expected = looped(model, x)
    for part in (x[:2], x[2:]):
        (1024 * loss(model, part) * len(part) / len(x)).backward()
        loss(model, x)  # evaluation, with and without autograd
        with torch.no_grad():
            loss(model, x[:1])
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    factor = 1024 * 0.01 / (norm + 1e-6)
    torch.testing.assert_close(
        variances(optimizer), [v * factor**2 for v in expected], atol=0, rtol=1e-8
    )


def test_tensors_without_an_exact_statistic_use_steps_and_are_named_once(caplog):
    gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    for model, inexact in [
        (gpt2, "transformer.wpe.weight"),
        (Tied(functional=True), "embed.weight"),
    ]:
        caplog.clear()
        optimizer = AutoAdam.published(model)
        for _ in range(2):
            optimizer.zero_grad()
            output = model(torch.randint(7, (3, 5)))
            getattr(output, "logits", output).square().mean().backward()
            optimizer.step()
        counts = {name: int(optimizer.state[w]["examples"]) for name, w in model.named_parameters()}
        assert counts == dict.fromkeys(counts, 3) | {inexact: 0}
        ours = [x.message for x in caplog.records if x.name == "optim_registry"]
        assert [x.split(": ")[-1] for x in ours] == [inexact]


@pytest.mark.parametrize("how", ["two sizes", "two backwards", "past the model's forward"])
def test_passes_that_blur_the_examples_fall_back_and_say_so(how, caplog):
    model, x, optimizer = setup("linear used twice")
    if how == "two sizes":
        (loss(model, x) + loss(model, x[:4])).backward()
    elif how == "two backwards":
        value = loss(model, x)
        value.backward(retain_graph=True)
        value.backward()
    else:
        loss(model[0], x).backward()
    assert variances(optimizer) == [None, None] and "0.weight, 0.bias" in caplog.text


def test_subclassed_embeddings_fall_back_and_thawed_weights_join():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = BartModel(BartConfig(vocab_size=9, d_model=16, **sizes)).requires_grad_(False)
    optimizer = AutoAdam.published(model)
    model.requires_grad_(True)
    model(torch.randint(3, 9, (3, 5))).last_hidden_state.sin().mean().backward()
    optimizer.step()
    weights = model.encoder.embed_positions.weight, model.encoder.layers[0].fc1.weight
    assert [int(optimizer.state[weight]["examples"]) for weight in weights] == [0, 3]


def test_hooks_go_away_with_the_optimizer():
    model, x, optimizer = setup("linear")
    loss(model, x).backward()
    optimizer.step()
    assert model._forward_hooks and model.weight._backward_hooks
    del optimizer
    gc.collect()
    assert not (model._forward_hooks or model._forward_pre_hooks or model.weight._backward_hooks)


def test_per_example_variance_needs_the_model():
    with pytest.raises(RuntimeError, match="needs the model"):
        run(AutoAdam(nn.Linear(2, 2).parameters(), variance="examples"), range(1))


def test_a_published_run_resumes_to_the_bit():
    def train(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            loss(model, x.roll(step, 1) + 1).backward()
            optimizer.step()

    model, x, optimizer = setup("linear used twice")
    train(model, optimizer, range(3))
    other = copy.deepcopy(model)
    resumed = create("auto_adam", other, fused=False)  # the checkpoint brings the options
    resumed.load_state_dict(optimizer.state_dict())
    for pair in ((model, optimizer), (other, resumed)):
        train(*pair, range(3, 6))
    assert same(model.state_dict(), other.state_dict())
