"""`in_backward=True` in the real Trainer, Accelerate and fairseq."""

import copy

import pytest
import torch
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

import optim_registry_accelerate
from optim_registry.testing.case import noise, same
from trainer_runs import ROWS, CountGradients, ours, resumes, weights

ON = {"optim_args": "in_backward=True", "max_grad_norm": 0}
OFF = {"max_grad_norm": 0}


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_trainer_accumulates_and_checkpoints_to_the_bit(train, caplog, reentrant):
    # An epoch of 8 batches ends with a step of only two.
    shared = {"optim": "adamw", "learning_rate": 0.01, "gradient_accumulation_steps": 3}
    shared |= {"gradient_checkpointing": True, "logging_steps": 1, "save_strategy": "no"}
    shared |= {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}, "max_steps": 4}
    expected, left = train(dtype=torch.bfloat16, **shared, **OFF), []
    found = train(dtype=torch.bfloat16, extra={"callbacks": [CountGradients(left)]}, **shared, **ON)
    assert same(weights(found), weights(expected))
    assert max(left[1:]) < len(weights(found)) / 2
    assert not any("grad_norm" in entry for entry in found.state.log_history)
    assert ["keeps the gradients" in line for line in ours(caplog)] == [True]

    tokens = torch.as_tensor(ROWS[0]["input_ids"])[None]
    found.model(tokens, labels=tokens).loss.backward()  # after training, this updates nothing
    assert same(weights(found), weights(expected))


@resumes
def test_a_resume_in_the_trainer_may_turn_it_on_or_off(train):
    whole = train(optim="adafactor_fused", **ON)
    for options, frees in ((ON, True), ({}, False)):
        left = []
        extra = {"callbacks": [CountGradients(left)]}
        resumed = train((whole, 2), optim="adafactor_fused", extra=extra, **options)
        assert same(weights(resumed), weights(whole))
        assert (left[-1] < len(weights(whole))) == frees


class Scaled(Trainer):
    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        self.accelerator.scaler = torch.amp.GradScaler("cpu")  # Accelerate's own needs a GPU


def test_the_trainer_refuses_its_default_clip_and_a_scaler(train, stepped_rates):
    with pytest.raises(RuntimeError, match=r"max_grad_norm=0 \(adagrad_clip"):
        train(optim="adamw", optim_args="in_backward=True")
    with pytest.raises(RuntimeError, match="GradScaler"):
        train(kinds=(Scaled, TrainingArguments), optim="adamw", **ON)
    assert not stepped_rates


def test_accelerate_accumulates_to_the_bit_and_refuses_its_clip(caplog):
    start, results = torch.nn.Sequential(*(torch.nn.Linear(5, 5) for _ in range(8))), []
    for in_backward in (False, True):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = optim_registry_accelerate.prepare(
            accelerator, "adamp", copy.deepcopy(start), in_backward=in_backward
        )
        for step in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(noise((4, 5), step).float()).square().mean())
                is_freed = model[4].weight.grad is None
                assert is_freed == (in_backward and step in (3, 5))
                optimizer.step()
                optimizer.zero_grad()
        results.append(model.state_dict())
    assert same(*results) and not same(results[0], start.state_dict())
    assert "keeps the gradients" in caplog.text

    with optimizer.accumulating():
        accelerator.backward(model(torch.ones(5)).sum())
    accelerator.backward(model(torch.ones(5)).sum())
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="max_grad_norm=0"):
        optimizer.step()


def test_fairseq_refuses_it(new, stepped_rates):
    with pytest.raises(ValueError, match="in_backward cannot work in fairseq"):
        new().train("--optimizer adamw --in-backward", 1)
    assert not stepped_rates
