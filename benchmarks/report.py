"""The tables of the step benchmark and of the memory benchmark."""

from __future__ import annotations

import statistics
from typing import Any

from .models import HELD_OUT, MODELS
from .rules import ADAMW, UNCLIPPED
from .timing import table

Row = dict[str, Any]
#: These have a fused peer, so they are left out of the mean speed-up over unfused ones.
FUSED_IN_TORCH = ("adagrad", "adamw")


def _ms(row: Row, label: str) -> float:
    return float(row["times"][label]["ms"])


def _bandwidth(row: Row) -> float:
    """The better probe's, or 0 for a model that stays in the cache."""
    return float(max(row["bytes_per_ms"].values(), default=0))


def speedup(row: Row) -> float:
    return _ms(row, row["peer"]) / _ms(row, "ours")


def over_floor(row: Row, bytes_per_ms: float) -> float:
    """Our time, over the time that the rule's bytes take at this bandwidth."""
    return _ms(row, "ours") * bytes_per_ms / row["bytes"]


def line(row: Row) -> str:
    times = ", ".join(f"{label} {x['ms']:.3g}" for label, x in row["times"].items())
    return f"{row['model']} {row['dtype']} {row['optimizer']}: {times} (ms)"


def tables(results: dict[str, Any]) -> str:
    """One line for each case, and the geometric mean."""
    cells = []
    for row in results["rows"]:
        ours, peer = row["times"]["ours"], row["peer"]
        bandwidth = _bandwidth(row)
        cells.append(
            [
                row["model"],
                row["dtype"],
                row["optimizer"],
                f"{ours['ms']:.3g} ({ours['low']:.3g}-{ours['high']:.3g})",
                f"{_ms(row, peer):.3g} {peer}" if peer else "none runs",
                f"{speedup(row):.2f}" if peer else "",
                f"{ours['ms'] / _ms(row, ADAMW):.2f}" if ADAMW in row["times"] else "",
                f"{over_floor(row, bandwidth):.2f}" if bandwidth else "",
                f"{row['scratch']:.1%}",
            ]
        )
    header = ["Weights", "dtype", "Optimizer", "Ours, ms (quartiles)", "Fastest peer, ms"]
    header += ["Speed-up", "Over AdamW", "Over floor", "Scratch"]
    lines = [table(header, cells), ""]
    for label in ("add", "read"):
        if seen := [x["bytes_per_ms"][label] / 1e6 for x in results["rows"] if x["bytes_per_ms"]]:
            lines.append(
                f"- The {label} probe ranged from {min(seen):.0f} to {max(seen):.0f} GB/s."
            )
    rated = [x for x in results["rows"] if x["peer"] and x["optimizer"] not in FUSED_IN_TORCH]
    tuned = MODELS.keys() - HELD_OUT.keys() - {"tiny_mlp"}
    for label, chosen in (("main", tuned), ("held-out", HELD_OUT)):
        if own := [x for x in rated if x["model"] in chosen]:
            ratios = list(map(speedup, own))
            at_floor = [speedup(x) * over_floor(x, _bandwidth(x)) for x in own]
            lines.append(
                f"- Speed-up on the {label} models, without {' and '.join(FUSED_IN_TORCH)}: "
                f"geometric mean {statistics.geometric_mean(ratios):.1f}, least {min(ratios):.1f}. "
                f"Steps at their floor would give {statistics.geometric_mean(at_floor):.1f}."
            )
    lines += [
        f"- adagrad_clip on gpt2 in {x['dtype']}: {_ms(x, 'ours') / _ms(x, UNCLIPPED):.2f} "
        "times the time of torch's fused, unclipped Adagrad."
        for x in results["rows"]
        if x["model"] == "gpt2" and UNCLIPPED in x["times"]
    ]
    if missing := results.get("missing"):
        lines.append(f"- Not timed, because they do not import: {', '.join(missing)}.")
    lines += [f"- Failed: {error}" for error in results.get("errors", [])]
    return "\n".join(lines)


def memory_tables(rows: list[Row]) -> str:
    """One line for each contestant, beside the stock optimizer with its rule and dtype."""
    measured = [row for row in rows if "error" not in row]
    stock_ms = {(row["rule"], row["dtype"]): row["ms"] for row in measured if row["is_stock"]}
    cells = []
    for row in measured:
        stock = stock_ms.get((row["rule"], row["dtype"]))
        cells.append(
            [
                f"{row['weights'] / 1e6:,.0f}M {row['dtype']}",
                row["label"],
                f"{row['peak'] / 2**30:.2f}",
                f"{(row['peak'] - row['before']) / row['weights']:.1f}",
                f"{row['ms']:.0f}",
                f"{row['update_ms']:.0f}",
                f"{stock / row['ms']:.2f}" if stock else "",
            ]
        )
    header = ["Weights", "Optimizer", "Peak, GiB", "Bytes a weight", "Whole step, ms"]
    header += ["In step(), ms", "Speed-up over stock"]
    lines = [
        table(header, cells),
        "",
        "- The peak is the whole process's resident memory.",
        "- Bytes a weight count all that it gained after importing the Trainer: weights, gradients "
        "and state, but also activations, compilers and what the allocator keeps.",
        "- A whole step includes the norm for the Trainer's log, except with in_backward.",
    ]
    lines += [f"- Failed: {x['label']} in {x['dtype']}: {x['error']}" for x in rows if "error" in x]
    return "\n".join(lines)
