"""The headline: a whole update, which is a global clip and a step, beside what users would pick."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import optim_registry

from . import models, peers
from .rules import OPTIONS
from .timing import DEVICE, RESULTS, interleaved, machine, publish, table

MODEL, ROUNDS, MAX_NORM = "gpt2", 9, 1.0


class Case(NamedTuple):
    """One of our optimizers, and the rule whose peers it competes with."""

    name: str
    state_dtype: str = "float32"
    peers_of: str | None = None

    @property
    def label(self) -> str:
        return (
            self.name if self.state_dtype == "float32" else f"{self.name}, {self.state_dtype} state"
        )


CASES = [
    *(Case("adamw", state_dtype) for state_dtype in ("float32", "bfloat16", "int8")),
    *map(Case, ("stable_adamw", "lion", "adagrad", "adagrad_clip", "adafactor", "adamp", "sgdp")),
    Case("auto_adam", peers_of="adamw"),
]


class Row(NamedTuple):
    label: str
    ms: float
    step_ms: float  # without the clip
    state_bytes: float  # for each weight
    peer: str
    peer_ms: float
    peer_state_bytes: float


def _state_bytes(optimizer: Any) -> float:
    state = [x for entry in optimizer.state.values() for x in entry.values() if torch.is_tensor(x)]
    return sum(x.nbytes for x in state) / models.size(MODEL)


def measure(case: Case, weights: list[torch.nn.Parameter], reallocate: Callable[[], None]) -> Row:
    options = OPTIONS[case.name] | {"state_dtype": case.state_dtype, "fused": True}
    ours, unclipped = (optim_registry.create(case.name, weights, **options) for _ in range(2))
    others = {
        label: build(weights) for label, build in peers.PEERS[case.peers_of or case.name].items()
    }

    def folded() -> None:
        ours.clip_grad_norm(MAX_NORM)
        ours.step()

    def clip_then_step(optimizer: Any) -> None:
        torch.nn.utils.clip_grad_norm_(weights, MAX_NORM)
        optimizer.step()

    updates = {"ours": folded, "unclipped": unclipped.step}
    updates |= {label: functools.partial(clip_then_step, x) for label, x in others.items()}
    interleaved(updates, 2, reallocate)
    ms = {label: x["ms"] for label, x in interleaved(updates, ROUNDS, reallocate).items()}
    peer = min(others, key=ms.__getitem__)
    label = f"AdamW, {peer}" if case.peers_of else peer
    own = case.label, ms["ours"], ms["unclipped"], _state_bytes(ours)
    return Row(*own, label, ms[peer], _state_bytes(others[peer]))


def chart(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, (time, memory) = pyplot.subplots(
        1, 2, figsize=(10, 4.5), sharey=True, width_ratios=(2, 1), layout="constrained"
    )
    for axes, title, fields, form in (
        (time, "Clip and step, ms", ("ms", "peer_ms"), "%.0f"),
        (memory, "State, bytes a weight", ("state_bytes", "peer_state_bytes"), "%.1f"),
    ):
        for field, shift, color in zip(fields, (-0.2, 0.2), ("tab:blue", "silver"), strict=True):
            places = [number + shift for number in range(len(rows))]
            bars = axes.barh(places, [getattr(row, field) for row in rows], 0.4, color=color)
            axes.bar_label(bars, fmt=form, fontsize=8, padding=2)
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    time.set_yticks(range(len(rows)), [row.label for row in rows])
    time.invert_yaxis()
    time.legend(["Ours", "The fastest other implementation"], frameon=False, loc="upper right")
    figure.suptitle("GPT-2 in float32: {device}, {threads} threads".format(**machine()))
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    warnings.simplefilter("ignore")
    weights = models.weights(MODEL, torch.float32, DEVICE)
    grads = [0.01 * torch.randn_like(weight) for weight in weights]

    def reallocate() -> None:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad.clone()

    rows = [measure(case, weights, reallocate) for case in CASES]
    header = ["Ours", "Clip and step, ms", "Over the step alone", "State, bytes a weight"]
    header += ["Fastest other", "Its ms", "Its bytes", "Speed-up"]
    cells = [
        [
            *(x.label, f"{x.ms:.3g}", f"{x.ms / x.step_ms:.2f}", f"{x.state_bytes:.2f}"),
            *(x.peer, f"{x.peer_ms:.3g}", f"{x.peer_state_bytes:.2f}", f"{x.peer_ms / x.ms:.2f}"),
        ]
        for x in rows
    ]
    method = f"GPT-2's weights in float32. Medians of {ROUNDS}, taken in turns."
    publish(f"update_{DEVICE}", method, table(header, cells))
    chart(rows, RESULTS / f"update_{DEVICE}.svg")


if __name__ == "__main__":
    main()
