"""Time each optimizer's `step()` beside its peers, and against the memory-bandwidth floor."""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import optim_registry

from . import models, peers, report
from .rules import ADAMW, OPTIONS, PASSES, UNCLIPPED
from .timing import DEVICE, RESULTS, interleaved, machine, publish, replace_file

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces every start and stop

#: A model with fewer weights stays in the cache, so it has no floor, and its steps are very short.
_TINY = 1e6


def probes() -> dict[str, tuple[int, Callable[[], object]]]:
    """The bytes and the action of two streams, each far larger than any cache."""
    a, b = torch.ones(2, 2**28 if DEVICE == "cuda" else 2**26, device=DEVICE)
    return {"add": (3 * a.nbytes, lambda: a.add_(b)), "read": (a.nbytes, a.sum)}


def _allocated_by(action: Callable[[], object]) -> int:
    if DEVICE == "cuda":  # the profiler would leave its hooks in every later launch
        before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
        action()
        return torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def scratch_bytes(optimizer: Any) -> int:
    """What a step holds beyond weights, gradients and state: kept scratch, and all it allocates."""
    kept = sum(batch.scratch.nbytes for batch in optimizer._stepper.plan.batches)
    return kept + _allocated_by(optimizer.step)


class Bench:
    """One model's weights in one dtype, on which one rule after another is timed."""

    def __init__(self, model: str, weights: list[torch.nn.Parameter]) -> None:
        self._model, self._weights = model, weights
        self._dtype = str(weights[0].dtype).removeprefix("torch.")
        self._count = sum(weight.numel() for weight in weights)
        self._grads = [0.01 * torch.randn_like(weight) for weight in self._weights]
        self._streams = probes() if self._count >= _TINY else {}

    def _reallocate(self) -> None:
        for weight, grad in zip(self._weights, self._grads, strict=True):
            weight.grad = grad.clone()

    def _warmed_up(self, optimizer: Any) -> Any:
        for _ in range(2):
            self._reallocate()
            optimizer.step()
        return optimizer

    def measure(self, name: str, rounds: int) -> report.Row:
        """The row of one optimizer."""
        ours = optim_registry.create(name, self._weights, fused=True, **OPTIONS[name])
        steps, failed = {"ours": self._warmed_up(ours).step}, []
        others = peers.PEERS[name] | {ADAMW: peers.YARDSTICKS[ADAMW]}
        if name == "adagrad_clip":
            others[UNCLIPPED] = peers.YARDSTICKS[UNCLIPPED]
        for label, build in others.items():
            try:
                steps[label] = self._warmed_up(build(self._weights)).step
            except Exception as error:  # some refuse a device or a layout, each in its own way
                print(f"{label} does not run: {error!r}", flush=True)
                failed.append(label)
        steps |= {label: action for label, (_, action) in self._streams.items()}
        times = interleaved(steps, 50 * rounds if self._count < _TINY else rounds, self._reallocate)
        bandwidths = {x: size / times.pop(x)["ms"] for x, (size, _) in self._streams.items()}
        timed_peers = times.keys() & peers.PEERS[name]
        narrow, wide = PASSES[name]
        return {
            "model": self._model,
            "dtype": self._dtype,
            "optimizer": name,
            "weights": self._count,
            "bytes": self._count * (narrow * self._weights[0].element_size() + wide * 4),
            "scratch": scratch_bytes(ours) / (4 * self._count),
            "bytes_per_ms": bandwidths,
            "times": times,
            "failed": failed,
            "peer": min(timed_peers, key=lambda x: times[x]["ms"], default=None),
        }


def _best_bandwidth(rows: Sequence[report.Row]) -> float:
    seen = [x for row in rows for x in row["bytes_per_ms"].values()]
    # A step of one pass over large weights is a stream too, and may beat the probes.
    seen += [
        row["bytes"] / row["times"]["ours"]["ms"]
        for row in rows
        if row["optimizer"] == "adagrad" and row["weights"] >= 5e7
    ]
    return max(seen, default=0)


def run(
    model_names: Sequence[str], dtypes: Sequence[str], names: Sequence[str], rounds: int
) -> Iterator[dict[str, Any]]:
    """The results so far, after each row. A row that raises goes under "errors"."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows: list[report.Row] = []
    errors: list[str] = []
    results = {"machine": machine(), "missing": peers.MISSING, "errors": errors, "rows": rows}
    for model, dtype in itertools.product(model_names, dtypes):
        bench = Bench(model, models.weights(model, getattr(torch, dtype), DEVICE))
        for name in names:
            try:
                rows.append(bench.measure(name, rounds))
                print(report.line(rows[-1]), flush=True)
            except Exception as error:
                traceback.print_exc()
                errors.append(f"{model} {dtype} {name}: {error!r}")
            gc.collect()  # the state of a billion weights must go before more is made
            yield results | {"bytes_per_ms": _best_bandwidth(rows)}
        del bench


def main() -> int:
    known = [name for name in models.MODELS if DEVICE == "cuda" or models.size(name) < 5e8]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=known, choices=models.MODELS)
    parser.add_argument("--optimizers", nargs="+", default=list(PASSES), choices=PASSES)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=15 if DEVICE == "cuda" else 7)
    parser.add_argument("--out", type=Path, default=RESULTS / f"step_{DEVICE}.json")
    args = parser.parse_args()

    *_, results = run(args.models, args.dtypes, args.optimizers, args.rounds)
    replace_file(args.out, json.dumps(results))
    publish(args.out.stem, report.tables(results), folder=args.out.parent)
    return 1 if results["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
