"""The Trainer, under DDP, FSDP2 and DeepSpeed."""

from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import optim_registry_accelerate
from optim_registry.testing.case import same
from settings import HOST_NAMES, OPTIONS
from sharding.jobs.accelerate import force_fsdp2
from sharding.training import network, whole
from trainer_runs import CountGradients

QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}


class Sharded(Trainer):
    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        force_fsdp2(self.accelerator, "SHARDED_STATE_DICT")
        self.is_fsdp_enabled = True


def tiny_gpt2(words=32, width=8):
    """The same model and the same examples on every call."""
    rows = torch.randint(words, (64, 8), generator=torch.Generator().manual_seed(0)).tolist()
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=words, n_positions=8, n_embd=width, n_layer=1, n_head=1)
    return GPT2LMHeadModel(config), [{"input_ids": x, "labels": x} for x in rows]


def check_trainer(kind, folder):
    for name, options in OPTIONS.items():
        results, out = [], folder / kind.__name__ / name
        for checkpoint in (None, str(out / "checkpoint-2")):
            model, data = tiny_gpt2()
            start = whole(model)
            recipe = {
                "optim_args": ",".join(f"{key}={x}" for key, x in options.items()),
                "learning_rate": 0.01,
                "lr_scheduler_type": "cosine",
                "max_grad_norm": 0.5,
            }
            args = TrainingArguments(
                str(out),
                optim=HOST_NAMES[name],
                **({} if checkpoint else recipe),
                max_steps=4,
                save_steps=2,
                **QUIET,
            )
            job = kind(model, args, train_dataset=data)
            job.train(checkpoint)
            assert hasattr(job.optimizer.param_groups[0]["params"][0], "device_mesh") == (
                kind is Sharded
            )
            assert job.accelerator.num_processes == 2
            results.append(whole(model))
            job.accelerator.wait_for_everyone()
        assert same(*results) and not same(results[0], start), (kind, name)
        print(f"{kind.__name__} {name} resumes to the bit")


def resumes_under_ddp(folder):
    check_trainer(Trainer, folder)


def resumes_under_fsdp2(folder):
    check_trainer(Sharded, folder)


def in_backward_is_exact_under_fsdp2_and_refused_under_ddp(folder):
    def train(kind, in_backward):
        model, data = tiny_gpt2()
        args = TrainingArguments(
            str(folder / "in_backward"),
            optim="adafactor_fused",
            optim_args=f"in_backward={in_backward}",
            max_grad_norm=0,
            gradient_accumulation_steps=2,
            max_steps=3,
            save_strategy="no",
            **QUIET,
        )
        job = kind(model, args, train_dataset=data)
        kept = []
        job.add_callback(CountGradients(kept))
        job.train()
        return whole(model), kept[-1]

    (expected, all_gradients), (found, some) = train(Sharded, False), train(Sharded, True)
    assert same(found, expected) and some < all_gradients
    AcceleratorState._reset_state(True)
    with pytest.raises(RuntimeError, match=r"DDP.*Use FSDP2"):
        train(Trainer, True)


def changes_its_storage_under_fsdp2(folder):
    out = folder / "storage"

    def train(run, checkpoint=None, **arguments):
        model, data = tiny_gpt2(words=128, width=32)
        args = TrainingArguments(
            str(out / run), optim="adamw", max_steps=4, save_steps=1, **QUIET, **arguments
        )
        job = Sharded(model, args, train_dataset=data)
        job.train(checkpoint and str(out / checkpoint))
        job.accelerator.wait_for_everyone()
        return whole(job.model), job.optimizer.state[job.model.lm_head.weight]

    exact, _ = train("wide")
    weights, state = train("narrow", "wide/checkpoint-1", optim_args="state_dtype=int8")
    assert "exp_avg_codes" in state and state["step"] == 4
    assert same(train("kept", "narrow/checkpoint-2")[0], weights)
    weights, state = train("back", "narrow/checkpoint-2", optim_args="state_dtype=float32")
    assert state["exp_avg"].dtype == torch.float32
    assert 0 < max((a - b).abs().max() for a, b in zip(weights, exact, strict=True)) < 1e-5


def a_deepspeed_config_with_its_own_optimizer_is_refused(folder):
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}}
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):  # needs a compiler
        args = TrainingArguments(str(folder), optim="adamp", deepspeed=config, report_to="none")
        with pytest.raises(ValueError, match="would replace adamp"):
            Trainer(network(), args)
        AcceleratorState._reset_state()
        accelerator = Accelerator(deepspeed_plugin=args.deepspeed_plugin)
        with pytest.raises(ValueError, match="would replace adamp"):
            optim_registry_accelerate.prepare(accelerator, "adamp", network())
