"""Muon: its arithmetic, its split of a model, and the stage of the language that it needs."""

import copy
import logging

import pytest
import torch
from torch import nn

import optim_registry
from optim_registry import Muon, Optimizer, option, override, resume
from optim_registry.rules.muon import newton_schulz
from optim_registry.sweeps import map_matrices, tensor_sum
from optim_registry.sweeps.backends import halved
from optim_registry.testing.case import Case, error, run, same, set_grads, snapshot

MUON = Case("muon", {}, "numba")
with_torchs = pytest.mark.newest  # its Muon came with 2.9


def exactly(gradient):
    """The first step's direction in float64, by the singular values, which the iteration maps."""
    left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def first_direction(kind, gradient):
    weight = torch.zeros_like(gradient)
    weight.grad = gradient.clone()
    kind([weight], lr=1.0, adjust_lr_fn="match_rms_adamw").step()
    return -weight.double() / (0.2 * max(gradient.shape) ** 0.5)


def with_spectrum(shape, decades):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    return left * (values * torch.logspace(0, -decades, len(values))) @ right


@with_torchs
@pytest.mark.parametrize("decades", [0, 2, 4])
@pytest.mark.parametrize("shape", [(16, 512), (512, 16), (96, 96), (80, 320), (800, 520)])
def test_the_error_is_at_most_twice_torchs(shape, decades, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_is_quick_in_bfloat16", lambda device: True)
    if min(shape) > 500 and not torch.cpu._is_avx512_bf16_supported():  # it would take minutes
        monkeypatch.setattr(newton_schulz, "_BLOCK", 32)
        shape = 200, 130
    gradient = with_spectrum(shape, decades)
    ours, torchs = (first_direction(kind, gradient) for kind in (Muon, torch.optim.Muon))
    exact = exactly(gradient)
    assert (ours - exact).norm() <= 2 * (torchs - exact).norm()


@pytest.mark.parametrize("shape", [(70, 70), (70, 200), (200, 70)])
def test_blocks_and_runs_change_nothing_in_float32(shape, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_BLOCK", 32)
    gradient = with_spectrum(shape, 1)
    ours = first_direction(lambda *x, **y: Muon(*x, **y, ns_dtype="float32"), gradient)
    assert (ours - exactly(gradient)).norm() < 1e-4 * ours.norm()


@with_torchs
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "ns_steps": 3, "momentum": 0.5}])
def test_it_continues_torchs_run(options):
    shapes = [(24, 40), (40, 8)]
    theirs = torch.optim.Muon(MUON.weights(shapes), lr=0.02, **options)
    start = copy.deepcopy(run(theirs, range(3)))
    ours = MUON.build(copy.deepcopy(start))
    ours.load_state_dict(theirs.state_dict())
    resume(ours)
    assert error(run(ours, range(3, 13)), run(theirs, range(3, 13)), start) < 0.02


@pytest.mark.parametrize("shape", [(8, 40), (128, 128), (96, 300)])
@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30])
def test_zero_and_rank_one_gradients_take_bounded_steps(shape, size):
    torch.manual_seed(0)
    gradient = size * torch.outer(torch.randn(shape[0]), torch.randn(shape[1]))
    assert torch.linalg.matrix_norm(first_direction(Muon, gradient), 2) < (1.5 if size else 1e-30)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 8, 12))
        self.up_bias = nn.Parameter(torch.randn(3, 12))


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.randn(5, 8))
        self.stem = nn.Conv2d(3, 8, 3)
        self.depthwise = nn.Conv2d(8, 8, 3, groups=8, bias=False)
        self.kernel = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 6, 3, bias=False))
        self.words = nn.Embedding(20, 8)
        self.tied = nn.Linear(8, 20, bias=False)
        self.tied.weight = self.words.weight
        self.attention = nn.MultiheadAttention(8, 2, bias=False)
        self.norm = nn.LayerNorm((5, 8), bias=False)
        self.experts = Experts()
        self.last = nn.Linear(8, 4)


def orthogonalised(optimizer, model):
    run(optimizer, [0])
    return {name for name, x in model.named_parameters() if "momentum_buffer" in optimizer.state[x]}


HIDDEN = {
    "kernel.parametrizations.weight.original1",
    "attention.in_proj_weight",
    "attention.out_proj.weight",
    "experts.up",
}


def test_hidden_matrices_are_orthogonalised_and_the_split_is_logged_once(caplog):
    model = Everything()
    with caplog.at_level(logging.INFO, "optim_registry"):
        optimizer = optim_registry.create("muon", model, fused=False)
        assert orthogonalised(optimizer, model) == HIDDEN
        run(optimizer, [1])
    (record,) = [x for x in caplog.records if "orthogonalises" in x.message]
    assert "4 tensors (688 weights)" in record.message and record.levelno == logging.INFO


def test_each_weight_takes_the_step_that_it_would_take_alone():
    model = Everything()
    start = copy.deepcopy(model)
    run(optim_registry.create("muon", model), [0])
    for (name, weight), old in zip(model.named_parameters(), start.parameters(), strict=True):
        if name in HIDDEN:
            gradients = weight.grad if name == "experts.up" else weight.grad.flatten(1)[None]
            rate = 1e-3 * 0.2 * max(gradients.shape[1:]) ** 0.5
            step = rate * torch.stack(list(map(exactly, gradients))).view_as(old)
            assert error([weight], [(1 - 1e-4) * old - step], [old]) < 1e-3, name
        else:
            old.grad = weight.grad
            optim_registry.AdamW([old], weight_decay=0.1).step()
            assert torch.equal(weight, old), name


@pytest.mark.hosts
def test_the_heads_and_embeddings_of_transformers_take_adamw():
    import transformers as hf

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    gpt2 = hf.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    for model, inside in [
        (hf.GPT2LMHeadModel(gpt2), ".h."),
        (hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=False)), ".layers."),
        (hf.LlamaForSequenceClassification(hf.LlamaConfig(**sizes)), ".layers."),
        (hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=2)), ".layers."),
    ]:
        hidden = {name for name, x in model.named_parameters() if inside in name and x.ndim > 1}
        assert orthogonalised(optim_registry.create("muon", model, fused=False), model) == hidden


def test_a_recurrent_layer_at_the_end_is_no_head():
    model = nn.ModuleList([nn.Embedding(9, 4), nn.LSTM(4, 4, bias=False)])
    optimizer = optim_registry.create("muon", model, fused=False)
    assert orthogonalised(optimizer, model) == {"1.weight_ih_l0", "1.weight_hh_l0"}


def test_bare_parameters_are_split_by_rank_and_the_log_says_so(caplog):
    model = Everything()
    matrices = {name for name, x in model.named_parameters() if x.ndim == 2}
    assert orthogonalised(Muon(model.parameters(), fused=False), model) == matrices
    assert "no model" in caplog.text


def test_a_group_overrides_the_split_and_a_later_group_follows_the_model():
    model = Everything()
    groups = [
        {"params": [*model.last.parameters()], "use_muon": True},
        {"params": [model.attention.in_proj_weight], "use_muon": False},
    ]
    optimizer = Muon(groups, fused=False)
    optimizer.observe(model)
    optimizer.add_param_group({"params": [model.words.weight, model.experts.up]})
    assert orthogonalised(optimizer, model) == {"last.weight", "experts.up"}
    with pytest.raises(ValueError, match="cannot change use_muon"):
        override(optimizer, use_muon=True)
    optimizer.param_groups[2]["params"].append(model.stem.weight)
    with pytest.raises(ValueError, match="add_param_group"):
        optimizer.step()


@pytest.mark.parametrize("saved_with_model", [True, False])
def test_a_resume_keeps_the_saved_split(saved_with_model):
    def build(model, with_model):
        return optim_registry.create("muon", model if with_model else model.parameters())

    model = Everything()
    unbroken = build(model, saved_with_model)
    run(unbroken, range(2))
    resumed = build(copy.deepcopy(model), not saved_with_model)
    resumed.load_state_dict(unbroken.state_dict())
    resume(resumed)
    assert same(run(resumed, [2]), run(unbroken, [2]))


@pytest.mark.newest
def test_the_split_follows_the_names_of_reordered_weights():
    model = Everything()
    first = Muon(model.named_parameters(), fused=False)
    first.observe(model)
    second = Muon(reversed(list(model.named_parameters())), fused=False)
    second.load_state_dict(first.state_dict())
    assert orthogonalised(second, model) == HIDDEN


def test_chunks_of_any_size_and_resting_weights_give_the_same_steps(monkeypatch):
    results, shapes = [], [(8, 12)] * 5 + [(12, 8)]
    for most in (200, 10**6):
        monkeypatch.setattr(halved, "_MOST_ON_ONE_CPU", most)
        weights = MUON.weights(shapes)
        optimizer = MUON.build([{"params": weights[:2], "momentum": 0.5}, {"params": weights[2:]}])
        optimizer.param_groups[0]["ns_coefficients"] = 1.5, -0.5, 0.0
        for step in range(3):
            set_grads(weights, step)
            weights[step].grad = None
            optimizer.step()
        results.append(weights)
    assert error(*results, MUON.weights(shapes)) < 1e-5


def sorted_rows(matrices, factor):
    return factor * matrices.sort(dim=2).values


class Sorting(Optimizer):
    """A plugin's function, which would notice any other order of rows or columns."""

    lr: float = option(default=0.1, help="Learning rate.")

    @staticmethod
    def rule(x, o):
        x.as_matrices("channels")
        u = map_matrices(sorted_rows, x.grad + x.state("last"), 1 / x.step)
        x.weight -= o.lr * x.store("last", u) / (1 + tensor_sum(u**2))


@pytest.mark.parametrize("fused", [True, False])
def test_a_plugin_gets_whole_matrices_in_their_own_order(fused):
    (values,) = MUON.weights([(4, 3, 2, 2)])
    weight = values.detach().contiguous(memory_format=torch.channels_last)
    optimizer, expected, last = Sorting([weight], fused=fused), values.detach(), 0
    for step in (1, 2):
        run(optimizer, [step])
        last = ((weight.grad + last).flatten(1).sort().values / step).view_as(weight)
        expected = expected - 0.1 * last / (1 + last.square().sum())
    assert error([weight], [expected], [values]) < 1e-4


def test_a_function_that_returns_another_shape_is_refused_before_any_change():
    class Wrong(Optimizer):
        lr: float = option(default=0.1, help="Learning rate.")

        @staticmethod
        def rule(x, o):
            x.as_matrices("channels")
            x.weight -= map_matrices(torch.flatten, x.store("sum", x.state("sum") + x.grad))

    optimizer = Wrong(MUON.weights([(4, 5)]), fused=False)
    set_grads(run(optimizer, []), 0)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="must return"):
        optimizer.step()
    assert same(snapshot(optimizer), before)
