"""Each host's clip is folded into the step, unless the user's code could see the gradients."""

import pytest
import torch
from accelerate import Accelerator
from fairseq.optim import FairseqOptimizer
from fairseq.tasks.language_modeling import LanguageModelingTask
from transformers import Trainer, TrainerCallback, TrainingArguments

import optim_registry
import optim_registry_accelerate
from optim_registry.testing.case import error
from trainer_runs import weights, weights_at

RECIPE = {"optim": "adamw", "adam_epsilon": 0.1, "learning_rate": 0.1, "logging_steps": 1}


@pytest.fixture
def folded(monkeypatch):
    """The norm of each clip that one of our optimizers takes during a test."""
    norms, stock = [], optim_registry.Optimizer.grad_norm

    def grad_norm(self):
        norms.append(stock(self))
        return norms[-1]

    monkeypatch.setattr(optim_registry.Optimizer, "grad_norm", grad_norm)
    return norms


def norm_of(model):
    return float(torch.stack([x.grad.norm() for x in model.parameters()]).norm())


def logged_norms(trainer):
    return [x["grad_norm"] for x in trainer.state.log_history if "grad_norm" in x]


# Without a clip, only transformers 5 takes a norm.
@pytest.mark.parametrize("max_grad_norm", [0.05, pytest.param(0, marks=pytest.mark.newest)])
def test_the_trainer_folds_its_clip_and_logs_the_same_norms(max_grad_norm, train, folded):
    stock = train(**RECIPE | {"optim": "adamw_torch"}, max_grad_norm=max_grad_norm)
    ours = train(**RECIPE, max_grad_norm=max_grad_norm)
    assert len(folded) == 6
    assert logged_norms(ours) == pytest.approx(logged_norms(stock), rel=1e-4)
    assert error(weights(ours), weights(stock), weights_at(stock, 2)) < 1e-3


@pytest.mark.parametrize(
    "watcher", ["callback", "hook", pytest.param("subclass", marks=pytest.mark.newest)]
)
def test_code_that_watches_the_trainers_gradients_sees_them_clipped(watcher, train, folded):
    seen = []

    class Watching(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            seen.append(norm_of(model))

    class Hooking(TrainerCallback):
        def on_train_begin(self, *args, model, optimizer, **kwargs):
            optimizer.optimizer.register_step_pre_hook(lambda *_: seen.append(norm_of(model)))

    class Subclass(Trainer):
        def _clip_grad_norm(self, model):
            norm = super()._clip_grad_norm(model)
            seen.append(norm_of(model))
            return norm

    how = {
        "callback": {"extra": {"callbacks": [Watching]}},
        "hook": {"extra": {"callbacks": [Hooking]}},
        "subclass": {"kinds": (Subclass, TrainingArguments)},
    }
    train(**RECIPE, max_grad_norm=0.05, **how[watcher])
    assert seen == pytest.approx([0.05] * 6, rel=1e-3) and not folded


def test_a_subclass_that_asks_the_accelerator_for_a_clip_sees_it_at_once(train):
    seen = []

    class Clipping(Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            self.accelerator.clip_grad_norm_(model.parameters(), 0.05)
            seen.append(norm_of(model))
            return loss

    trainer = train(**RECIPE, kinds=(Clipping, TrainingArguments), max_steps=2)
    assert seen == pytest.approx([0.05] * 2, rel=1e-3)
    assert "clip_grad_norm_" not in vars(trainer.accelerator)


@pytest.mark.parametrize("owns_all", [True, False])
def test_accelerates_clip_is_folded_if_the_optimizer_has_all_the_weights(owns_all, folded):
    results = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 2)
        start = [x.clone() for x in model.parameters()]
        params = None if owns_all else [model.weight]
        model, optimizer = optim_registry_accelerate.prepare(
            accelerator, "adamw", model, params, lr=0.1, eps=0.1
        )
        accelerator.backward(model(torch.randn(8, 4)).square().sum())
        if is_ours:
            norm = optim_registry_accelerate.clip_grad_norm(accelerator, model, optimizer, 0.1)
        else:
            assert norm == pytest.approx(
                float(accelerator.clip_grad_norm_(model.parameters(), 0.1))
            )
        optimizer.step()
        results.append(list(model.parameters()))
    assert error(*results, start) < 1e-5 and len(folded) == owns_all


@pytest.mark.parametrize(
    "mode", ["", "--fp16 --fp16-no-flatten-grads --fp16-init-scale 4", "--amp", "--update-freq 2"]
)
def test_fairseq_folds_its_scaling_unless_the_task_has_its_own_step(mode, new, folded, monkeypatch):
    flags = f"--optimizer adagrad_clip --adagrad-clip 0.05 --lr 0.05 --clip-norm 0.3 {mode}"
    flags += " --adagrad-eps 0.01"
    start = new(flags).train("--lr 0", 1).weights
    folded.clear()
    ours = new(flags).train("", 3)
    norms, seen, stock = list(map(float, folded)), [], FairseqOptimizer.clip_grad_norm

    def clip_grad_norm(*args):
        seen.append(stock(*args))
        return seen[-1]

    monkeypatch.setattr(FairseqOptimizer, "clip_grad_norm", clip_grad_norm)
    monkeypatch.setattr(LanguageModelingTask, "optimizer_step", lambda _, x, **kwargs: x.step())
    eager = new(flags).train("", 3)
    assert len(folded) == 3 and norms == pytest.approx(list(map(float, seen)), rel=1e-3)
    assert error(ours.weights, eager.weights, start) < (0.02 if "16" in mode else 1e-4)
