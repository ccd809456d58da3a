"""Every fast setting of the other implementations of each rule."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import adamp
import pytorch_optimizer
import torch
import transformers.optimization

from .rules import OPTIONS

Builder = Callable[[list[torch.nn.Parameter]], Any]


class ClippedAdagradLoop(torch.optim.Optimizer):
    """The clip as it is run today: a tensor at a time, with its norm read on the host."""

    def __init__(self, params: Any, lr: float = 1e-2, grad_clip: float = 0.1) -> None:
        super().__init__(params, {"lr": lr, "grad_clip": grad_clip})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                state, grad = self.state[weight], weight.grad
                if not state:
                    state["sum"] = torch.zeros_like(weight)
                shrink = min(1.0, group["grad_clip"] / (grad.norm().item() + 1e-10))
                state["sum"].addcmul_(grad, grad)
                weight.addcdiv_(grad, state["sum"].sqrt().add_(1e-10), value=-group["lr"] * shrink)


_their_adafactor = partial(pytorch_optimizer.AdaFactor, betas=(None, 0.999))
PEERS: dict[str, dict[str, Builder]] = {
    "adagrad_clip": {"per-tensor loop": ClippedAdagradLoop},
    "adagrad": {
        "torch fused": partial(torch.optim.Adagrad, fused=True),
        "torch foreach": partial(torch.optim.Adagrad, foreach=True),
    },
    "adafactor": {
        "transformers": transformers.optimization.Adafactor,
        "torch loop": partial(torch.optim.Adafactor, foreach=False),
        "torch foreach": partial(torch.optim.Adafactor, foreach=True),
        "pytorch_optimizer loop": partial(_their_adafactor, foreach=False),
        "pytorch_optimizer foreach": partial(_their_adafactor, foreach=True),
    },
    "adamp": {
        "adamp": partial(adamp.AdamP, **OPTIONS["adamp"]),
        "pytorch_optimizer": partial(pytorch_optimizer.AdamP, **OPTIONS["adamp"]),
    },
    "sgdp": {
        "adamp": partial(adamp.SGDP, **OPTIONS["sgdp"]),
        "pytorch_optimizer": partial(pytorch_optimizer.SGDP, **OPTIONS["sgdp"]),
    },
    "auto_adam": {},  # the authors' code runs only on models edited for it
}
#: Other rules, timed beside ours for scale.
ADAMW, UNCLIPPED = "fused AdamW", "fused Adagrad"
YARDSTICKS: dict[str, Builder] = {
    ADAMW: partial(torch.optim.AdamW, fused=True),
    UNCLIPPED: partial(torch.optim.Adagrad, fused=True),
}
