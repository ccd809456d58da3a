"""Accelerate and the Trainer on several ranks: `python host_jobs.py SCENARIO[,...] FOLDER`."""

import argparse
import os
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from jobs import alone, check, loss, network, whole
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import optim_registry_accelerate
from optim_registry.sweeps.runtime.state import wide
from optim_registry.testing.case import same
from settings import HOST_NAMES, OPTIONS
from sharding.scenarios import serve
from trainer_runs import CountGradients


def force_fsdp2(accelerator, kind):
    """On a CPU, Accelerate would fall back to DDP."""
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=kind, cpu_ram_efficient_loading=False
    )
    accelerator.state.distributed_type, accelerator.state.fsdp_plugin = DistributedType.FSDP, plugin
    PartialState().distributed_type = DistributedType.FSDP
    del os.environ["ACCELERATE_USE_FSDP"]


def loop(folder, resume):
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        for name, options in OPTIONS.items():
            AcceleratorState._reset_state(True)
            accelerator = Accelerator(cpu=True)
            force_fsdp2(accelerator, kind)
            rate = {"lr": 0.05} if resume else {"lr": 0.02, "weight_decay": 0.01}
            model, optimizer = optim_registry_accelerate.prepare(
                accelerator, name, network(), **options | rate
            )
            assert hasattr(model[0].weight, "device_mesh") and not optimizer.state
            if resume:
                optim_registry_accelerate.resume(accelerator, folder / kind / name, optimizer)
            for step in range(3, 6) if resume else range(3):
                optimizer.zero_grad()
                accelerator.backward(
                    loss(model, step, accelerator.process_index, accelerator.num_processes)
                )
                optimizer.step()
            if resume:
                check(f"{name} {kind}", whole(model), alone(name, options, new_rate_at=3))
            else:
                accelerator.save_state(folder / kind / name)


def save(folder):
    loop(folder, resume=False)


def resume(folder):
    loop(folder, resume=True)


class Sharded(Trainer):
    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        force_fsdp2(self.accelerator, "SHARDED_STATE_DICT")
        self.is_fsdp_enabled = True


def check_trainer(kind, folder):
    rows = torch.randint(32, (64, 8), generator=torch.Generator().manual_seed(0)).tolist()
    for name, options in OPTIONS.items():
        results, out = [], folder / kind.__name__ / name
        for checkpoint in (None, str(out / "checkpoint-2")):
            torch.manual_seed(0)
            model = GPT2LMHeadModel(
                GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
            )
            start = [w.clone() for w in whole(model)]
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
                use_cpu=True,
                report_to="none",
                disable_tqdm=True,
            )
            job = kind(model, args, train_dataset=[{"input_ids": x, "labels": x} for x in rows])
            job.train(checkpoint)
            assert hasattr(job.optimizer.param_groups[0]["params"][0], "device_mesh") == (
                kind is Sharded
            )
            assert job.accelerator.num_processes == 2
            results.append(whole(model))
            job.accelerator.wait_for_everyone()
        assert same(*results) and not same(results[0], start), (kind, name)
        print(f"{kind.__name__} {name} resumes to the bit")


def in_backward_in_the_trainer(folder):
    rows = torch.randint(32, (64, 8), generator=torch.Generator().manual_seed(0)).tolist()

    def train(kind, in_backward):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(
            GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        )
        args = TrainingArguments(
            str(folder / "in_backward"),
            optim="adafactor_fused",
            optim_args=f"in_backward={in_backward}",
            max_grad_norm=0,
            gradient_accumulation_steps=2,
            max_steps=3,
            save_strategy="no",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        job = kind(model, args, train_dataset=[{"input_ids": x, "labels": x} for x in rows])
        kept = []
        job.add_callback(CountGradients(kept))
        job.train()
        return whole(model), kept[-1]

    (expected, all_gradients), (found, some) = train(Sharded, False), train(Sharded, True)
    assert same(found, expected) and some < all_gradients
    AcceleratorState._reset_state(True)
    with pytest.raises(RuntimeError, match=r"DDP.*Use FSDP2"):
        train(Trainer, True)


def trainer_under_ddp(folder):
    check_trainer(Trainer, folder)


def trainer_under_fsdp2(folder):
    check_trainer(Sharded, folder)


def fairseqs_bmuf_averages_the_state(folder):
    from fairseq.optim import OPTIMIZER_REGISTRY

    rank = torch.distributed.get_rank()
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.full((3,), 10.0 + 20 * rank)
    adapter = OPTIMIZER_REGISTRY["adamw"](argparse.Namespace(lr=[0.1]), [weight])
    adapter.step()
    adapter.average_params()
    state = adapter.optimizer.state[weight]
    assert (state["step"], state["exp_avg"].tolist()) == (1, pytest.approx([2, 2, 2]))

    weight = torch.nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.full((64, 64), 10.0 + 20 * rank)
    adapter = OPTIMIZER_REGISTRY["adamw"](
        argparse.Namespace(lr=[0.1], state_dtype="int8"), [weight]
    )
    adapter.step()
    adapter.average_params()
    state = adapter.optimizer.state[weight]
    assert "exp_avg" not in state and ((wide(state, "exp_avg") - 2).abs() <= 0.25).all()


def sharded_trainer_changes_its_storage(folder):
    rows = torch.randint(128, (64, 8), generator=torch.Generator().manual_seed(0)).tolist()
    out = folder / "storage"

    def train(run, checkpoint=None, **arguments):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=128, n_positions=8, n_embd=32, n_layer=1, n_head=1)
        quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
        args = TrainingArguments(
            str(out / run), optim="adamw", max_steps=4, save_steps=1, **quiet | arguments
        )
        data = [{"input_ids": x, "labels": x} for x in rows]
        job = Sharded(GPT2LMHeadModel(config), args, train_dataset=data)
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


def deepspeed(folder):
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}}
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):  # needs a compiler
        args = TrainingArguments(str(folder), optim="adamp", deepspeed=config, report_to="none")
        with pytest.raises(ValueError, match="would replace adamp"):
            Trainer(network(), args)
        AcceleratorState._reset_state()
        accelerator = Accelerator(deepspeed_plugin=args.deepspeed_plugin)
        with pytest.raises(ValueError, match="would replace adamp"):
            optim_registry_accelerate.prepare(accelerator, "adamp", network())
    print("the check of both hosts is done")


if __name__ == "__main__":
    serve(globals())
