"""The real Trainer's peak resident memory and step time, on the CPU, with each optimizer.

    python -m benchmarks.memory              # the table
    python -m benchmarks.memory --large 3B   # one large model, with ours alone

Each contestant trains in a process of its own. Memory is read from Linux's /proc.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from .report import memory_tables
from .timing import publish

ROOT = Path(__file__).parent.parent
#: `make` installs the 8-bit peers here, off the path, or transformers would import them in tests.
PEERS = ROOT / ".venv/peers"
BATCH, LENGTH = 2, 64
#: These compile kernels and create the state, and are not timed.
FIRST_STEPS = 2
HEAD_SIZE = 128


class Llama(NamedTuple):
    """A model's shape, and the steps to take with it."""

    layers: int
    hidden: int
    intermediate: int
    steps: int


MODELS = {
    "200M": Llama(layers=11, hidden=1024, intermediate=2816, steps=6),
    "3B": Llama(layers=26, hidden=3072, intermediate=8192, steps=5),
    "7B": Llama(layers=34, hidden=4096, intermediate=11008, steps=5),
}


class Contestant(NamedTuple):
    """The Trainer's `optim` and `optim_args`, and the package that a peer needs."""

    rule: str
    label: str
    dtype: str
    optim: str
    optim_args: str | None = None
    package: str | None = None
    is_stock: bool = False


def ours(rule: str, dtype: str, **options: Any) -> Contestant:
    optim = "adafactor_fused" if rule == "adafactor" else rule
    text = ", ".join(f"{key}={value}" for key, value in options.items())
    return Contestant(rule, f"{optim} {text}".strip(), dtype, optim, text or None)


def stock(rule: str, dtype: str, optim: str) -> Contestant:
    return Contestant(rule, f"stock {optim}", dtype, optim, is_stock=True)


def peer(package: str, optim: str) -> Contestant:
    return Contestant("adamw", f"{package} {optim}", "bfloat16", optim, package=package)


TABLE = [
    stock("adamw", "float32", "adamw_torch_fused"),
    ours("adamw", "float32"),
    ours("adamw", "float32", in_backward=True),
    stock("adamw", "bfloat16", "adamw_torch_fused"),
    peer("torchao", "adamw_torch_8bit"),
    peer("bitsandbytes", "adamw_bnb_8bit"),
    ours("adamw", "bfloat16"),
    ours("adamw", "bfloat16", state_dtype="bfloat16", in_backward=True),
    ours("adamw", "bfloat16", state_dtype="int8"),
    ours("adamw", "bfloat16", state_dtype="int8", in_backward=True),
    stock("adafactor", "float32", "adafactor"),
    ours("adafactor", "float32"),
    ours("adafactor", "float32", in_backward=True),
    stock("adafactor", "bfloat16", "adafactor"),
    ours("adafactor", "bfloat16"),
    ours("adafactor", "bfloat16", in_backward=True),
]
LARGE = {
    "3B": ours("adamw", "bfloat16", state_dtype="int8", in_backward=True),
    "7B": ours("adafactor", "bfloat16", in_backward=True),
}


def resident_bytes(field: str) -> int:
    """This process's resident memory: "VmRSS" at present, or "VmHWM" at its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    (kibibytes,) = (line.split()[1] for line in lines if line.startswith(f"{field}:"))
    return int(kibibytes) * 2**10


def build(shape: Llama, dtype: str) -> Any:
    """A Llama that is never wider than `dtype`. Its matrices repeat one run of random numbers."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.hidden // HEAD_SIZE,
        use_cache=False,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(getattr(torch, dtype))
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # its buffers were lost
    prime = 1_000_003  # so that no two rows of a matrix are alike
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.fill_(1)
                continue
            run = (config.initializer_range * torch.randn(prime)).to(weight.dtype)
            for piece in weight.view(-1).split(prime):
                piece.copy_(run[: len(piece)])
    return model


def train(contestant: Contestant, shape: Llama) -> dict[str, Any]:
    """Train in this process, which must have done nothing else."""
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    stamps: dict[str, list[float]] = {"update": [], "updated": [], "end": []}

    class Clock(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            stamps["update"].append(time.perf_counter())

        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            stamps["updated"].append(time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            stamps["end"].append(time.perf_counter())

    torch.manual_seed(0)
    before = resident_bytes("VmRSS")
    model = build(shape, contestant.dtype)
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            optim=contestant.optim,
            optim_args=contestant.optim_args,
            max_grad_norm=0,
            max_steps=shape.steps,
            per_device_train_batch_size=BATCH,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        rows = [{"input_ids": x, "labels": x} for x in tokens] * shape.steps
        trainer = Trainer(model, args, train_dataset=rows, callbacks=[Clock])
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if not all(map(math.isfinite, losses)) or losses[-1] >= losses[0]:
        raise RuntimeError(f"the model did not learn its one batch: the losses are {losses}")
    steps = [end - start for start, end in itertools.pairwise(stamps["end"][FIRST_STEPS - 1 :])]
    updates = [end - start for start, end in zip(stamps["update"], stamps["updated"], strict=True)]
    return {
        "weights": model.num_parameters(),
        "before": before,
        "peak": resident_bytes("VmHWM"),
        "ms": 1e3 * statistics.median(steps),
        "update_ms": 1e3 * statistics.median(updates[FIRST_STEPS:]),
    }


def measure(contestant: Contestant, model: str) -> dict[str, Any]:
    """One row of the table, from a new process. A contestant that fails gets its error."""
    # bitsandbytes would otherwise look for kernels on the Hub when it is imported.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    if contestant.package:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PEERS), env.get("PYTHONPATH")]))
    command = [sys.executable, "-m", __spec__.name, "--train", model, json.dumps(contestant)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        last_lines = done.stderr.strip().splitlines()[-1:]
        result = {"error": " ".join([f"exit status {done.returncode}.", *last_lines])}
    else:
        result = json.loads(done.stdout.splitlines()[-1])
    print(contestant.dtype, contestant.label, result, flush=True)
    return contestant._asdict() | result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--large", choices=LARGE, help="train this model; 7B needs 17 GiB")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        model, fields = args.train
        print(json.dumps(train(Contestant(*json.loads(fields)), MODELS[model])))
        return

    setting = f"A Llama in the Trainer, {BATCH} x {LENGTH} tokens a step, with max_grad_norm=0."
    if args.large:
        name, rows = f"memory_{args.large}_cpu", [measure(LARGE[args.large], args.large)]
    else:
        name, rows = "memory_cpu", [measure(contestant, "200M") for contestant in TABLE]
        peers = importlib.metadata.distributions(path=[str(PEERS)])
        setting += "".join(sorted(f" {x.name} is {x.version}." for x in peers))
    publish(name, setting, memory_tables(rows))
    if any("error" in row for row in rows):
        sys.exit("some contestants failed")


if __name__ == "__main__":
    main()
