"""Narrow state: its size, AdamW's step beside the 8-bit peers, and each rule's drift."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

import optim_registry

from . import models
from .memory import PEERS
from .rules import ADAMW, OPTIONS
from .timing import DEVICE, interleaved, publish, table

STORAGES = "float32", "bfloat16", "int8"
MODELS = "gpt2", "t5_small", "resnet50", "whisper_base"
ROUNDS, DRIFT_STEPS = 7, 4000


def eight_bit_peers() -> dict[str, Any]:
    sys.path.append(str(PEERS))
    import bitsandbytes
    import pytorch_optimizer
    import torchao.optim

    return {
        "bitsandbytes": bitsandbytes.optim.AdamW8bit,
        "torchao": torchao.optim.AdamW8bit,
        "pytorch_optimizer": pytorch_optimizer.FlashAdamW,
    }


def step_times(model: str, dtype: torch.dtype, peers: dict[str, Any]) -> list[str]:
    weights = models.weights(model, dtype, DEVICE)
    for weight in weights:
        weight.grad = 0.01 * torch.randn_like(weight)
    builders = {x: functools.partial(optim_registry.AdamW, state_dtype=x) for x in STORAGES}
    builders[ADAMW] = functools.partial(torch.optim.AdamW, fused=True)
    optimizers = {label: build(weights) for label, build in (builders | peers).items()}
    for optimizer in optimizers.values():
        optimizer.step()
    times = interleaved({label: x.step for label, x in optimizers.items()}, ROUNDS)
    ms = {label: x["ms"] for label, x in times.items()}
    state = [x for entry in optimizers["int8"].state.values() for x in entry.values()]
    state_bytes = sum(x.nbytes for x in state if torch.is_tensor(x))
    fastest = min(peers, key=ms.__getitem__, default=None)
    return [
        f"{model} {str(dtype).removeprefix('torch.')}",
        *(f"{ms[label]:.3g}" for label in builders),
        f"{ms['int8'] / ms[ADAMW]:.2f}",
        f"{ms[fastest] / ms['int8']:.0f}x {fastest}" if fastest else "",
        f"{state_bytes / models.size(model):.3f}",
    ]


def drift(name: str, signal: float) -> list[str]:
    """The distance from a float32 run, over the distance moved, for each narrow storage."""
    torch.manual_seed(0)
    shape = 32, 768
    scales, mean = (1.5 * torch.randn(shape)).exp(), signal * torch.randn(shape)
    options = OPTIONS.get(name, {}) | ({"beta1": 0.9} if name == "adafactor" else {})
    weights = [torch.zeros(shape) for _ in STORAGES]
    groups = [{"params": [w], "state_dtype": x} for w, x in zip(weights, STORAGES, strict=True)]
    optimizer = optim_registry.create(name, groups, **options)
    for _ in range(DRIFT_STEPS):
        gradient = scales * (mean + torch.randn(shape))
        for weight in weights:
            weight.grad = gradient
        optimizer.step()
    exact, *narrow = weights
    return [f"{(weight - exact).norm() / exact.norm():.3f}" for weight in narrow]


def main() -> None:
    peers = eight_bit_peers()
    # The peers take seconds a step, and torchao compiles for each shape, so they get one model.
    times = [
        step_times(model, dtype, peers if (model, dtype) == ("gpt2", torch.float32) else {})
        for model in MODELS
        for dtype in (torch.float32, torch.bfloat16)
    ]
    header = ["Weights", *(f"{x} state, ms" for x in STORAGES), f"torch's {ADAMW}, ms"]
    header += [
        "int8 over torch's",
        "int8's speed-up over the fastest 8-bit peer",
        "int8, bytes a weight",
    ]
    drifts = [[name, *drift(name, 0.3), *drift(name, 0.0)] for name in optim_registry.names()]
    publish(
        f"storage_{DEVICE}",
        f"A step of `adamw`: medians of {ROUNDS}, taken in turns. Peers: {', '.join(peers)}.",
        table(header, times),
        f"The distance from a float32 run, over the distance moved, after {DRIFT_STEPS:,} steps. "
        "Each element's gradients have a log-normal scale (sigma 1.5), and a mean of about 0.3 "
        "times their noise. In the last two columns they are pure noise, and move weights less. "
        "Adafactor has `beta1=0.9`.",
        table(["Optimizer", "bfloat16", "int8", "bfloat16, noise", "int8, noise"], drifts),
    )


if __name__ == "__main__":
    main()
