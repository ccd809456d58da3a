"""Muon's step and its error beside torch's, and Muon against AdamW in the Trainer."""

from __future__ import annotations

import argparse
import tempfile
import time
from typing import Any, NamedTuple

import torch

import optim_registry

from . import models, tasks
from .timing import DEVICE, interleaved, publish, table

_GPT2_LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
_LLAMA_LAYER = [*[(2048, 2048), (512, 2048)] * 2, (8192, 2048), (8192, 2048), (2048, 8192)]
SHAPES: dict[str, models.Shapes] = {
    "GPT-2, 2 layers": _GPT2_LAYER * 2,
    "Llama 1B, 1 layer": _LLAMA_LAYER,
    "LoRA, rank 16": models.MODELS["lora"],
    "LoRA, rank 64": [(64, 4096), (4096, 64)] * 16,
    "T5-small, 2 layers": [*[(512, 512)] * 4, (2048, 512), (512, 2048)] * 2,
    "8 of 768 x 768": [(768, 768)] * 8,
    "24 of 256 x 256": [(256, 256)] * 24,
    "24 of 100 x 300": [(100, 300)] * 24,
    "One of 384 x 384": [(384, 384)],
    "Tiny MLP": [(64, 32), (64, 64), (10, 64)],
}
RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_EVALUATE_EVERY = 25


def _builders() -> dict[str, Any]:
    return {"ours": optim_registry.Muon, "torch": torch.optim.Muon}


def speed(shapes: models.Shapes, rounds: int) -> list[str]:
    weights = models.random_weights(shapes, torch.float32, DEVICE)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    steps = {label: build(weights).step for label, build in _builders().items()}
    for step in steps.values():
        step()
    times = interleaved(steps, rounds)
    ours, theirs = (times[label]["ms"] for label in steps)
    return [f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / ours:.2f}"]


def errors(shape: tuple[int, int], decades: int) -> list[str]:
    """Of one step against float64, for singular values that fall by so many powers of ten."""
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    values *= torch.logspace(0, -decades, len(values))
    gradient, values = (left * values @ right).float(), values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    exact = -0.2 * max(shape) ** 0.5 * (left * values @ right)
    found = []
    for build in _builders().values():
        weight = torch.zeros(shape, device=DEVICE)
        weight.grad = gradient.to(DEVICE, copy=True)
        build([weight], lr=1.0, adjust_lr_fn="match_rms_adamw").step()
        found.append(float((weight.cpu() - exact).norm() / exact.norm()))
    return [f"{found[0]:.2g}", f"{found[1]:.2g}", f"{found[0] / found[1]:.2f}"]


class Point(NamedTuple):
    step: int
    seconds: float  # of training, without the evaluations
    loss: float


def train(optim: str, rate: float) -> list[Point]:
    """The validation loss over a run of the `transformer` task, under the Trainer's defaults."""
    import transformers

    torch.manual_seed(0)
    task, curve = tasks.transformer(), list[Point]()

    class OnTheTask(transformers.Trainer):
        def compute_loss(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            return task.loss()

    class Evaluate(transformers.TrainerCallback):
        seconds = started = 0.0

        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, *rest: Any, **kwargs: Any) -> None:
            self.seconds += time.perf_counter() - self.started
            if state.global_step % _EVALUATE_EVERY == 0:
                with torch.no_grad():
                    curve.append(Point(state.global_step, self.seconds, task.score()))

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
        args = transformers.TrainingArguments(
            folder,
            optim=optim,
            learning_rate=rate,
            warmup_steps=50,
            max_steps=task.steps,
            save_strategy="no",
            use_cpu=True,
            **quiet,
        )
        unused = [{"input_ids": [0]}] * 8 * task.steps  # the task draws its own batches
        OnTheTask(task.model, args, train_dataset=unused, callbacks=[Evaluate()]).train()
    return curve


def race() -> str:
    runs = {optim: {rate: train(optim, rate) for rate in RATES} for optim in ("adamw", "muon")}
    best = {optim: min(own, key=lambda rate: own[rate][-1].loss) for optim, own in runs.items()}
    target, rows = runs["adamw"][best["adamw"]][-1].loss, []
    for optim, rate in best.items():
        there = next((point for point in runs[optim][rate] if point.loss <= target), None)
        reached = [there.step, f"{there.seconds:.1f}"] if there else ["never", ""]
        rows.append([optim, *(f"{run[-1].loss:.3f}" for run in runs[optim].values()), *reached])
    header = ["Final loss at rate", *map(str, RATES), "Steps to AdamW's best", "Seconds to it"]
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["step", "training"])
    if parser.parse_args().part == "training":
        publish("muon_training", race())
        return
    times = [[label, *speed(shapes, 5)] for label, shapes in SHAPES.items()]
    cases = [(x, y) for x in ((768, 768), (768, 3072), (4096, 16), (100, 300)) for y in (0, 2, 4)]
    found = [
        [" x ".join(map(str, shape)), decades, *errors(shape, decades)] for shape, decades in cases
    ]
    publish(
        f"muon_{DEVICE}",
        table(["Matrices", "Ours, ms", "torch, ms", "Speed-up"], times),
        table(["Shape", "Decades of singular values", "Our error", "torch's", "Ratio"], found),
    )


if __name__ == "__main__":
    main()
