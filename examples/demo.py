"""Train with `adagrad_clip` by name in fairseq and the Trainer, then resume with new settings."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from corpus import sentences

TOOLS = Path(sys.executable).parent
changes: list[str] = []


def run(*command: object) -> list[dict]:
    """Run a command, show its progress, and return what it logged as JSON."""
    words = [word for x in command for word in (x.split() if isinstance(x, str) else [str(x)])]
    print("\n$", shlex.join([Path(words[0]).name, *words[1:]]), flush=True)
    records, lines = [], []
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        for line in job.stdout:
            lines.append(line)
            if ours := re.search(r"optim_registry(?: \||:) (.*)", line):
                print("  optim_registry:", ours[1], flush=True)
                if "->" in ours[1]:
                    changes.append(ours[1])
            elif progress := re.search(r"""\{("epoch.*"loss"|'loss').*\}""", line):
                records.append(json.loads(progress[0].replace("'", '"')))
                print("  loss", records[-1]["loss"], flush=True)
    if job.returncode:
        sys.exit("".join(lines[-40:]))
    return records


def fairseq(work: Path) -> list[dict]:
    lines = [" ".join(words) + "\n" for words in sentences(3000)]
    train_text, valid_text, data = work / "train.txt", work / "valid.txt", work / "data"
    train_text.write_text("".join(lines[50:]))
    valid_text.write_text("".join(lines[:50]))
    texts = "--trainpref", train_text, "--validpref", valid_text
    run(TOOLS / "fairseq-preprocess", "--only-source", *texts, "--destdir", data)
    train = [
        *(TOOLS / "fairseq-train", data, "--save-dir", work / "fairseq"),
        "--task language_modeling --arch transformer_lm --decoder-layers 2 --decoder-embed-dim 64",
        "--decoder-input-dim 64 --decoder-output-dim 64 --decoder-ffn-embed-dim 128",
        "--tokens-per-sample 32 --max-tokens 512 --num-workers 0",
        "--log-format json --log-interval 25 --no-epoch-checkpoints --optimizer adagrad_clip",
    ]
    first = run(*train, "--adagrad-clip 0.1 --lr 0.1 --max-update 150")
    return first + run(*train, "--adagrad-clip 0.2 --lr 0.05 --max-update 200")


def trainer(work: Path) -> list[dict]:
    train = [
        *(Path(sys.executable), Path(__file__).with_name("trainer_lm.py"), "--output_dir", work),
        "--logging_steps 25 --save_steps 150 --lr_scheduler_type constant --disable_tqdm true",
        "--report_to none --optim adagrad_clip",
    ]
    first = run(*train, "--optim_args grad_clip=0.1 --learning_rate 0.05 --max_steps 150")
    resume = "--resume_from_checkpoint", work / "checkpoint-150"
    return first + run(
        *train, *resume, "--optim_args grad_clip=0.2 --learning_rate 0.02 --max_steps 200"
    )


summary, fell = [], True
with tempfile.TemporaryDirectory() as folder:
    for host in (fairseq, trainer):
        changes.clear()
        losses = [float(record["loss"]) for record in host(Path(folder))]
        fell = fell and losses[-1] < losses[0]
        summary += [f"{host.__name__}: loss {losses[0]:.2f} -> {losses[-1]:.2f}"]
        summary += [f"    on resume, {change}" for change in changes]
print("\nSummary", *summary, sep="\n  ")
sys.exit(0 if fell else "a loss did not fall")
