"""Training in each host: the update, which is all between backward and the next forward pass.

Each optimizer trains in a process of its own, and the processes take one step each in turn.
"""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from examples.corpus import sentences
from optim_registry import AutoAdam

from . import host_runs, tasks
from .host_runs import BATCH, LENGTH, REPORT
from .timing import DEVICE, interleaved, publish, table

#: The first steps compile kernels and create the state, and are not timed.
FIRST_STEPS, STEPS = 3, 11


class Run(NamedTuple):
    """An optimizer's name in a host, and its options there. In Accelerate, a peer's label."""

    optimizer: str
    options: str = ""

    def __str__(self) -> str:
        return f"{self.optimizer} {self.options}".strip()


class Contest(NamedTuple):
    host: str
    theirs: Run
    ours: list[Run]


_CLIP = "--adagrad-clip 0.03"
CONTESTS = [
    Contest(
        "Trainer",
        Run("adamw_torch_fused"),
        [Run("adamw"), Run("adamw", "state_dtype=int8"), Run("adamw", "in_backward=True")],
    ),
    Contest("Trainer", Run("adafactor"), [Run("adafactor_fused")]),
    Contest("fairseq", Run("adam"), [Run("adamw"), Run("adamw", "--state-dtype int8")]),
    Contest("fairseq", Run("adagrad_with_grad_clip", _CLIP), [Run("adagrad_clip", _CLIP)]),
    Contest("fairseq", Run("adafactor"), [Run("adafactor_fused")]),
    Contest("Accelerate", Run("adamw", "torch fused"), [Run("adamw")]),
    Contest("Accelerate", Run("adamp", "adamp"), [Run("adamp")]),
]
METHOD = (
    f"{BATCH} x {LENGTH} tokens a step, and medians of {STEPS} steps. The Trainer trains GPT-2, "
    "fairseq `transformer_lm_gpt` and Accelerate T5-small. All clip the global norm, except with "
    "`in_backward`. Times are given as theirs / ours."
)


class Times(NamedTuple):
    """In ms."""

    update: float
    whole_step: float


def _next_step(process: subprocess.Popen[str]) -> Times:
    log = []
    for line in process.stdout:
        if line.startswith(REPORT):
            return Times(*json.loads(line.removeprefix(REPORT)))
        log.append(line)
    raise RuntimeError(f"{process.args} has ended:\n{''.join(log[-30:])}")


def in_turns(host: str, runs: list[Run], folder: str) -> list[Times]:
    """The median times of each run."""
    with contextlib.ExitStack() as stack:
        steps: dict[subprocess.Popen[str], list[Times]] = {}
        for run in runs:
            process = subprocess.Popen(
                [sys.executable, "-m", host_runs.__name__, host, folder, *run],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.callback(process.communicate)  # the end of its input ends it
            steps[process] = []
        for process, own in steps.items():
            own.append(_next_step(process))
        for _ in range(FIRST_STEPS + STEPS - 1):
            for process, own in steps.items():
                print(file=process.stdin, flush=True)
                own.append(_next_step(process))
    columns = (zip(*own[FIRST_STEPS:], strict=True) for own in steps.values())
    return [Times(*map(statistics.median, own)) for own in columns]


def binarise_text(folder: str) -> None:
    text = Path(folder, "text")
    text.write_text("\n".join(map(" ".join, sentences(3000))))
    flags = ["--only-source", "--trainpref", text, "--validpref", text, "--destdir", folder]
    tool = Path(sys.executable).with_name("fairseq-preprocess")
    subprocess.run([tool, *flags], check=True, capture_output=True)


def published() -> str:
    """AutoAdam's per-example mode on the MLP, at batch 64."""
    runs = {name: tasks.mlp() for name in ("Adam", "fused Adam", "published")}
    optimizers = {
        "Adam": torch.optim.Adam(runs["Adam"].model.parameters()),
        "fused Adam": torch.optim.Adam(runs["fused Adam"].model.parameters(), fused=True),
        "published": AutoAdam.published(runs["published"].model),
    }

    def step(name: str) -> None:
        optimizers[name].zero_grad()
        runs[name].loss().backward()
        optimizers[name].step()

    times = interleaved({name: lambda name=name: step(name) for name in runs}, 300)
    cells = ", ".join(f"{name} {x['ms']:.2f} ms" for name, x in times.items())
    return f"A whole step of the 784-256-128-10 MLP at batch 64, on the CPU: {cells}."


def _compared(their_ms: float, our_ms: float) -> list[str]:
    return [f"{their_ms:.0f} / {our_ms:.0f}", f"{their_ms / our_ms:.2f}"]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        binarise_text(folder)
        for host, theirs, ours in CONTESTS:
            their_times, *our_times = in_turns(host, [theirs, *ours], folder)
            for run, times in zip(ours, our_times, strict=True):
                update, whole_step = map(_compared, their_times, times)
                if "in_backward" in run.options:
                    update = ["within backward", ""]
                rows.append([host, theirs, run, *update, *whole_step])
                print(*rows[-1], flush=True)
    header = ["Host", "Theirs", "Ours", "Update, ms", "Speed-up", "Whole step, ms", "Speed-up"]
    publish(f"hosts_{DEVICE}", METHOD, table(header, rows), published())


if __name__ == "__main__":
    main()
