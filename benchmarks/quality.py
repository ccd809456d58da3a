"""Untuned AutoAdam against tuned Adam, Prodigy and Schedule-Free, with and without a schedule."""

from __future__ import annotations

import argparse
import json
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree

from optim_registry import AutoAdam

from .tasks import CLASSIFIERS, FINE_TUNING, SCHEDULES, TASKS, train
from .timing import RESULTS, machine, publish, replace_file, table

CONSTANT, DECAY, WARM_UP_AND_DECAY = SCHEDULES
FIRST_RATE = 0.005  # where the search for Adam's best starts
TRAINER_RATE = 5e-5
#: The tasks that had no part in choosing AutoAdam's constants.
HELD_OUT = {"short_convnet", "cnn", "autoencoder", "lstm", "denoiser", "text_convnet", "clicks"}
HELD_OUT |= {"distilgpt2"}
TOO_SLOW_TO_TUNE = {"distilgpt2"}


class Contender(NamedTuple):
    label: str
    build: Callable[..., torch.optim.Optimizer]  # from the weights


OURS = Contender("AutoAdam", AutoAdam)
PLAIN = Contender("Plain rate", partial(AutoAdam, lr=0.0025, signal="momentum"))
PRODIGY = Contender("Prodigy", Prodigy)
SCHEDULE_FREE = Contender("Schedule-Free", AdamWScheduleFree)


def adam(rate: float) -> Contender:
    return Contender(f"Adam {rate:g}", partial(torch.optim.Adam, lr=rate, fused=True))


def adamw(rate: float) -> Contender:
    """With no weight decay, as the Trainer's default has it."""
    build = partial(torch.optim.AdamW, lr=rate, weight_decay=0, fused=True)
    return Contender(f"AdamW {rate:g}", build)


class Scores:
    """Validation scores by task, schedule, contender and seed. Each run is made once, and saved."""

    def __init__(self, path: Path, resume: bool) -> None:
        self._path = path
        self._scores: dict[str, Any] = json.loads(path.read_text())["scores"] if resume else {}

    def forget(self, prefix: str) -> None:
        """Drop the runs of the contenders whose labels start so."""
        for task in self._scores.values():
            for schedule, runs in task.items():
                task[schedule] = {x: runs[x] for x in runs if not x.startswith(prefix)}

    def mean(self, task: str, schedule: str, contender: Contender, seeds: int) -> float:
        label, build = contender
        runs = self._scores.setdefault(task, {}).setdefault(schedule, {}).setdefault(label, [])
        for seed in range(len(runs), seeds):
            runs.append(train(task, lambda model: build(model.parameters()), schedule, seed))
            print(f"{task}, {schedule}, {label}, seed {seed}: {runs[-1]:.4g}", flush=True)
            saved = {"machine": machine(), "scores": self._scores}
            replace_file(self._path, json.dumps(saved, indent=1) + "\n")
        return statistics.fmean(runs[:seeds])

    def best_rate(self, task: str, schedule: str, at_rate: Callable[[float], Contender]) -> float:
        """Halve or double the rate until neither helps, on the first seed."""

        def badness(rate: float) -> float:
            score = self.mean(task, schedule, at_rate(rate), seeds=1)
            if math.isnan(score):
                return math.inf
            return -score if task in CLASSIFIERS else score

        rate = FIRST_RATE
        while (better := min(rate, rate / 2, rate * 2, key=badness)) != rate:
            rate = better
        return rate


def gap(task: str, score: float, target: float) -> str:
    """How much worse `score` is than `target`: in points of accuracy, or in % of the loss."""
    if task in CLASSIFIERS:
        return f"{target - score:+.1f} points"
    return f"{score / target - 1:+.1%}"


def describe(task: str) -> list[object]:
    return [task, TASKS[task]().steps, "yes" if task in HELD_OUT else "no"]


def from_scratch(
    scores: Scores,
    tasks: list[str],
    adams_schedule: str,
    columns: dict[str, tuple[Contender, str, int]],
    seeds: int,
) -> str:
    """A table of gaps to the best Adam. Each column is a contender, its schedule and its seeds."""
    rows = []
    for task in tasks:
        rate = scores.best_rate(task, adams_schedule, adam)
        target = partial(scores.mean, task, adams_schedule, adam(rate))
        gaps = [
            gap(task, scores.mean(task, schedule, contender, count), target(count))
            for contender, schedule, count in columns.values()
        ]
        rows.append([*describe(task), f"{target(seeds):.4g} at {rate:g}", *gaps])
    return table(["Task", "Steps", "Held out", "Best Adam", *columns], rows)


def fine_tuning(scores: Scores, tasks: list[str], seeds: int) -> str:
    """A table of gaps to AdamW at the same rate: the Trainer's default, and AdamW's best."""
    rows = []
    for task in tasks:
        settings = [(DECAY, TRAINER_RATE)]
        if task not in TOO_SLOW_TO_TUNE:
            settings.append((CONSTANT, TRAINER_RATE))
            settings += [(x, scores.best_rate(task, x, adamw)) for x in (DECAY, CONSTANT)]
        for schedule, rate in settings:
            ours = Contender(f"{OURS.label} {rate:g}", partial(OURS.build, lr=rate))
            target, score = (scores.mean(task, schedule, x, seeds) for x in (adamw(rate), ours))
            found = [f"{target:.4g}", gap(task, score, target)]
            rows.append([*describe(task), schedule, f"{rate:g}", *found])
    return table(["Task", "Steps", "Held out", "Schedule", "Rate", "AdamW", "AutoAdam"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1, help="for the other untuned rules")
    parser.add_argument("--out", type=Path, default=RESULTS / "quality.json")
    parser.add_argument("--resume", action="store_true", help="keep the runs that --out holds")
    parser.add_argument("--again", metavar="LABEL", help="with --resume, repeat these runs")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # they slow down the runs at too high a rate

    scores = Scores(args.out, args.resume)
    if args.again:
        scores.forget(args.again)
    seeds, peer_seeds = args.seeds, args.peer_seeds
    scheduled = {
        "AutoAdam": (OURS, WARM_UP_AND_DECAY, seeds),
        "AutoAdam, no warm-up": (OURS, DECAY, seeds),
        PLAIN.label: (PLAIN, WARM_UP_AND_DECAY, peer_seeds),
        PRODIGY.label: (PRODIGY, WARM_UP_AND_DECAY, peer_seeds),
        SCHEDULE_FREE.label: (SCHEDULE_FREE, CONSTANT, peer_seeds),
    }
    constant = {"AutoAdam": (OURS, CONSTANT, seeds)}
    constant |= {x.label: (x, CONSTANT, peer_seeds) for x in (PLAIN, PRODIGY, SCHEDULE_FREE)}
    untrained = [task for task in args.tasks if task not in FINE_TUNING]
    publish(
        args.out.stem,
        f"Means over seeds: {seeds} for Adam and AutoAdam, {peer_seeds} for the others. Each gap is"
        " to Adam on the same seeds, and a positive gap is worse. See docs/auto_adam.md.",
        "## With warm-up and linear decay",
        from_scratch(scores, untrained, WARM_UP_AND_DECAY, scheduled, seeds),
        "## At a constant rate",
        from_scratch(scores, untrained, CONSTANT, constant, seeds),
        "## Fine-tuning at AdamW's rate",
        fine_tuning(scores, [task for task in args.tasks if task in FINE_TUNING], seeds),
        folder=args.out.parent,
    )


if __name__ == "__main__":
    main()
