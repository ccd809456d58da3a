"""One weight of an awkward shape, in float32: our speed-up over the fastest unfused peer."""

from __future__ import annotations

import math
import warnings

import torch

from . import models, peers, report
from .step import Bench
from .timing import DEVICE, publish, table

ROUNDS = 5
SHAPES = [
    (4_000_000, 1),
    (1_300_000, 3),
    (500_000, 8),
    (260_000, 15),
    (250_000, 16),
    (235_000, 17),
    (100_000, 40),
    (1, 4_000_000),
    (9, 400_000),
    (17, 235_000),
    (2048, 2048, 1),
    (1024, 1024, 3),
    (100_000, 20, 2),
    (130_000, 1, 31),
    (2048, 2048, 1, 1),
    (640, 640, 3, 3),
    (400, 400, 5, 5),
    (80_000, 1, 7, 7),
    (180, 180, 11, 11),
    (384, 384, 3, 3, 3),
    (14_000, 17, 17),
]
CHANNELS_LAST = [(640, 640, 3, 3), (400, 400, 5, 5), (180, 180, 11, 11), (5000, 3, 16, 16)]
NAMES = [name for name, known in peers.PEERS.items() if known and name not in report.FUSED_IN_TORCH]


def _cell(row: report.Row) -> str:
    speedup = f"{report.speedup(row):.1f}" if row["peer"] else "no peer runs"
    return f"{speedup} ({row['scratch']:.0%})"


def main() -> None:
    warnings.simplefilter("ignore")
    lines, least = [], math.inf
    cases = [(shape, False) for shape in SHAPES] + [(shape, True) for shape in CHANNELS_LAST]
    for shape, channels_last in cases:
        label = " x ".join(map(str, shape)) + (", channels_last" if channels_last else "")
        bench = Bench(label, models.random_weights([shape], torch.float32, DEVICE, channels_last))
        rows = [bench.measure(name, ROUNDS) for name in NAMES]
        least = min(least, *(report.speedup(row) for row in rows if row["peer"]))
        lines.append([label, *map(_cell, rows)])
        print(*lines[-1], flush=True)
    notes = f"Scratch, as a share of the weight, is in brackets. The least speed-up is {least:.1f}."
    publish(f"shapes_{DEVICE}", __doc__, table(["Shape", *NAMES], lines), notes)


if __name__ == "__main__":
    main()
