"""Untuned AutoAdam against Adam at five constant rates, Prodigy and Schedule-Free."""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree

from optim_registry import AutoAdam

from .tasks import CLASSIFIERS, FINE_TUNING, TASKS, train
from .timing import RESULTS, machine, publish, table

RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
FINE_TUNING_RATES = (1e-5, 2.5e-5, 5e-5, 1e-4, 2e-4)
TRAINER_RATE = 5e-5
TUNING_FREE = ("AutoAdam", "Prodigy", "Schedule-Free")


def contenders(task: str) -> dict[str, Any]:
    rates = FINE_TUNING_RATES if task in FINE_TUNING else RATES
    usual = TRAINER_RATE if task in FINE_TUNING else 3e-4
    return {f"Adam {lr:g}": partial(torch.optim.Adam, lr=lr, fused=True) for lr in rates} | {
        "AutoAdam": partial(AutoAdam, lr=TRAINER_RATE) if task in FINE_TUNING else AutoAdam,
        "Prodigy": Prodigy,
        "Schedule-Free": AdamWScheduleFree,
        **({} if task in FINE_TUNING else {f"AutoAdam {usual:g}": partial(AutoAdam, lr=usual)}),
    }


def run(name: str, build: Any, seed: int) -> float:
    """The validation score after one run on one thread."""
    torch.set_num_threads(1)
    return train(name, lambda model: build(model.parameters()), seed=seed)


def summary(scores: dict[str, dict[str, list[float]]]) -> str:
    """Means over the seeds, and each gap to the best Adam, in points of accuracy or % of loss."""
    rows, usual = [], []
    for task, runs in scores.items():
        means = {label: statistics.fmean(values) for label, values in runs.items()}
        adams = {label: x for label, x in means.items() if label.startswith("Adam") and x == x}  # noqa: PLR0124
        best = (max if task in CLASSIFIERS else min)(adams, key=adams.__getitem__)

        def cell(label: str, task: str = task, means: Any = means, best: str = best) -> str:
            if task in CLASSIFIERS:
                return f"{means[label]:.2f} ({means[best] - means[label]:+.2f} points)"
            return f"{means[label]:.4g} ({means[label] / means[best] - 1:+.1%})"

        rows.append([task, f"{means[best]:.4g} at {best.split()[1]}", *map(cell, TUNING_FREE)])
        rate = f"{TRAINER_RATE if task in FINE_TUNING else 3e-4:g}"
        ours = means.get(f"AutoAdam {rate}", means["AutoAdam"])
        usual.append([task, rate, f"{means[f'Adam {rate}']:.4g}", f"{ours:.4g}"])
    first = table(["Task", "Best Adam", *TUNING_FREE], rows)
    return f"{first}\n\n{table(['Task', 'Usual rate', 'Adam', 'AutoAdam'], usual)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=RESULTS / "quality.json")
    args = parser.parse_args()

    scores: dict[str, dict[str, list[float]]] = {}
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(args.workers, spawn) as pool:
        jobs = {
            (task, label): [pool.submit(run, task, build, seed) for seed in range(args.seeds)]
            for task in args.tasks
            for label, build in contenders(task).items()
        }
        for (task, label), runs in jobs.items():
            scores.setdefault(task, {})[label] = [job.result() for job in runs]
            print(task, label, *(f"{x:.4g}" for x in scores[task][label]), flush=True)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps({"machine": machine(), "scores": scores}, indent=1))
    publish(args.out.stem, summary(scores), folder=args.out.parent)


if __name__ == "__main__":
    main()
