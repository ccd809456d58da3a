"""Short runs of the real Trainer, in this process, and what they leave behind."""

import itertools
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from examples.corpus import characters

ROWS = [{"input_ids": row, "labels": row} for row in characters(16)[:64]]
SIZES = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 32}
QUIET = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
# transformers itself refuses to load optimizer state on a torch before 2.6.
resumes = pytest.mark.newest
#: The field that takes a warm-up as a share of the run.
WARM_UP_RATIO = "warmup_ratio" if transformers.__version__.startswith("4.") else "warmup_steps"


def trainer_in(tmp_path):
    """A function that trains to step 6, saving every 2, afresh or from (a trainer, its step)."""
    folders = (tmp_path / str(i) for i in itertools.count())

    def train(
        resume=None, dtype=torch.float32, kinds=(Trainer, TrainingArguments), extra=(), **options
    ):
        torch.manual_seed(0)
        config = LlamaConfig(
            num_hidden_layers=1, num_attention_heads=2, attention_dropout=0.1, **SIZES
        )
        trainer_class, arguments_class = kinds
        args = arguments_class(
            str(next(folders)), **QUIET | {"max_steps": 6, "save_steps": 2} | options
        )
        model = LlamaForCausalLM(config).to(dtype)
        trainer = trainer_class(
            model, args, train_dataset=ROWS, eval_dataset=ROWS[:4], **dict(extra)
        )
        if resume is None:
            trainer.train()
        else:
            earlier, step = resume
            trainer.train(f"{earlier.args.output_dir}/checkpoint-{step}")
        return trainer

    return train


class CountGradients(TrainerCallback):
    """Appends to a list how many gradients are left for each `step()`."""

    def __init__(self, counts):
        self.counts = counts

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.counts.append(sum(weight.grad is not None for weight in model.parameters()))


def weights(trainer):
    return list(trainer.model.parameters())


def weights_at(trainer, step):
    saved = load_file(f"{trainer.args.output_dir}/checkpoint-{step}/model.safetensors")
    return [saved[name] for name, _ in trainer.model.named_parameters()]


def groups(trainer):
    return trainer.optimizer.param_groups


def ours(caplog):
    return [
        x.message
        for x in caplog.records
        if x.name == "optim_registry" and x.levelno >= logging.WARNING
    ]


def rates(trainer):
    """The rate of each step, for a run with `logging_steps=1`."""
    return [x["learning_rate"] for x in trainer.state.log_history if "loss" in x]


def saved_arguments(trainer, step):
    path = f"{trainer.args.output_dir}/checkpoint-{step}/training_args.bin"
    return torch.load(path, weights_only=False)  # our own file
