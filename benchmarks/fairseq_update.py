"""All that `fairseq-train` does between one backward pass and the next forward pass."""

from __future__ import annotations

import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from examples.corpus import sentences

from .timing import publish, table

UPDATES, FIRST_UPDATES = 14, 3
#: The flags of fairseq's own optimizer, and of ours.
PAIRS = [
    ("adam", "adamw"),
    ("adagrad_with_grad_clip --adagrad-clip 0.03", "adagrad_clip --adagrad-clip 0.03"),
]


def train_and_time(arguments: list[str]) -> None:
    """Be `fairseq-train`, and print the median of the gaps in ms."""
    import fairseq
    from fairseq.tasks import FairseqTask
    from fairseq_cli import train

    runpy.run_path(f"{fairseq.__path__[0]}/examples/adaptive_span/adagrad_with_grad_clip.py")
    starts, ends, forward_and_backward = [], [], FairseqTask.train_step

    def train_step(*args: Any, **kwargs: Any) -> Any:
        starts.append(time.perf_counter())
        result = forward_and_backward(*args, **kwargs)
        ends.append(time.perf_counter())
        return result

    FairseqTask.train_step = train_step
    sys.argv[1:] = arguments
    train.cli_main()
    gaps = [start - end for start, end in zip(starts[1:], ends, strict=False)]
    print(1e3 * statistics.median(gaps[FIRST_UPDATES:]))


def gap(data: str, optimizer: str) -> float:
    flags = f"""--task language_modeling --arch transformer_lm_gpt --optimizer {optimizer} --lr 1e-4
        --clip-norm 0.1 --tokens-per-sample 64 --batch-size 2 --max-update {UPDATES} --no-save
        --disable-validation --num-workers 0 --distributed-world-size 1 --cpu"""
    command = [sys.executable, "-m", __spec__.name, data, "--save-dir", data, *flags.split()]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(output.splitlines()[-1])


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as data:
        text = Path(data, "text")
        text.write_text("\n".join(map(" ".join, sentences(3000))))
        prepare = ["--only-source", "--trainpref", text, "--validpref", text, "--destdir", data]
        tool = Path(sys.executable).with_name("fairseq-preprocess")
        subprocess.run([tool, *prepare], check=True, capture_output=True)
        for pair in PAIRS:
            theirs, ours = (gap(data, optimizer) for optimizer in pair)
            names = [optimizer.split()[0] for optimizer in pair]
            rows.append(
                [names[0], f"{theirs:.0f}", names[1], f"{ours:.0f}", f"{theirs / ours:.2f}"]
            )
    method = f"`transformer_lm_gpt` in float32 on the CPU, with `--clip-norm`. {__doc__}"
    publish("fairseq_update", method, table(["fairseq's", "ms", "Ours", "ms", "Speed-up"], rows))


if __name__ == "__main__":
    if sys.argv[1:]:
        train_and_time(sys.argv[1:])
    else:
        main()
