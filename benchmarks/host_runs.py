"""One training run in one host, which takes each step only when `benchmarks.hosts` tells it to.

python -m benchmarks.host_runs HOST FOLDER OPTIMIZER OPTIONS
"""

from __future__ import annotations

import json
import runpy
import sys
import time
from typing import Any

import torch

from .timing import DEVICE

BATCH, LENGTH = (8, 128) if DEVICE == "cuda" else (2, 64)
#: Starts each line that holds the times of a step.
REPORT = "step: "
_ENDLESS = 1000  # steps


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return 1e3 * time.perf_counter()


class Clock:
    """An update lasts from the end of a backward pass until the next call of any module."""

    def __init__(self) -> None:
        self._step_start = self._update_start = _now()
        backward = torch.Tensor.backward

        def timed_backward(*args: Any, **kwargs: Any) -> None:
            backward(*args, **kwargs)
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._end_turn)
            self._update_start = _now()

        torch.Tensor.backward = timed_backward

    def _end_turn(self, *_: Any) -> None:
        end = _now()
        self._hook.remove()
        print(REPORT + json.dumps([end - self._update_start, end - self._step_start]), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._step_start = _now()


def trainer(folder: str, optimizer: str, options: str) -> None:
    import transformers

    args = transformers.TrainingArguments(
        folder,
        optim=optimizer,
        optim_args=options or None,
        max_grad_norm=0 if "in_backward" in options else 1,
        max_steps=_ENDLESS,
        per_device_train_batch_size=BATCH,
        bf16=DEVICE == "cuda",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(1000, (_ENDLESS, LENGTH))]
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    transformers.Trainer(model, args, train_dataset=rows).train()


def fairseq(folder: str, optimizer: str, options: str) -> None:
    import fairseq
    from fairseq_cli import train

    runpy.run_path(f"{fairseq.__path__[0]}/examples/adaptive_span/adagrad_with_grad_clip.py")
    flags = f"""--task language_modeling --arch transformer_lm_gpt --optimizer {optimizer} {options}
        --lr 1e-4 --clip-norm 0.1 --tokens-per-sample {LENGTH} --batch-size {BATCH} --no-save
        --max-update {_ENDLESS} --disable-validation --num-workers 0 --distributed-world-size 1"""
    sys.argv[1:] = [folder, "--save-dir", folder, *flags.split()]
    train.cli_main()


def accelerate(folder: str, optimizer: str, peer: str) -> None:
    """Ours, through our helpers, unless a `peer` of that rule is named."""
    import transformers
    from accelerate import Accelerator

    import optim_registry_accelerate as helpers

    from .peers import PEERS
    from .rules import OPTIONS

    accelerator = Accelerator()
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0))
    if peer:
        model, wrapper = accelerator.prepare(model, PEERS[optimizer][peer]([*model.parameters()]))
    else:
        model, wrapper = helpers.prepare(accelerator, optimizer, model, **OPTIONS[optimizer])
    for ids in torch.randint(1000, (_ENDLESS, BATCH, LENGTH), device=DEVICE):
        accelerator.backward(model(ids, labels=ids).loss)
        if peer:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        else:
            helpers.clip_grad_norm(accelerator, model, wrapper, 1.0)
        wrapper.step()
        wrapper.zero_grad()


HOSTS = {"Trainer": trainer, "fairseq": fairseq, "Accelerate": accelerate}

if __name__ == "__main__":
    host, *arguments = sys.argv[1:]
    Clock()
    HOSTS[host](*arguments)
