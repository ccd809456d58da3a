"""Time and scratch at ten times the tensors and ten times the weights; saving and loading."""

from __future__ import annotations

import copy
import io
import math
from typing import Any

import torch

import optim_registry

from . import models
from .rules import OPTIONS
from .step import scratch_bytes
from .timing import DEVICE, interleaved, publish, table


def _weights(shapes: models.Shapes) -> list[torch.Tensor]:
    weights = [0.02 * torch.randn(shape, device=DEVICE) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights


def growth() -> str:
    sizes = {
        "500 of 128x128": [(128, 128)] * 500,
        "5,000 of 128x128": [(128, 128)] * 5000,
        "500 of 1280x128": [(1280, 128)] * 500,
    }
    if DEVICE == "cuda":
        sizes["one of 65544x32768"] = [(65544, 32768)]
    rows = [[name] for name in OPTIONS]
    for shapes in sizes.values():
        weights = _weights(shapes)
        for row in rows:
            optimizer = optim_registry.create(row[0], weights, fused=True, **OPTIONS[row[0]])
            optimizer.step()
            ms = interleaved({"": optimizer.step}, 9)[""]["ms"]
            share = scratch_bytes(optimizer) / (4 * sum(map(math.prod, shapes)))
            row.append(f"{ms:.3g} ({share:.2%})")
    return table(["ms (scratch)", *sizes], rows)


def changing_gradients() -> str:
    """LayerDrop and mixtures of experts leave other weights without a gradient on each step."""
    weights = _weights(models.MODELS["t5_small"])
    grads, turn = [weight.grad for weight in weights], iter(range(10**6))

    def drop() -> None:
        dropped = 3 + next(turn) % 70
        for i, weight in enumerate(weights):
            weight.grad = None if i == dropped else grads[i]

    optimizer = optim_registry.create("adafactor", weights)
    optimizer.step()
    steady, changing = (interleaved({"": optimizer.step}, 9, x)[""]["ms"] for x in (list, drop))
    return (
        f"Adafactor on T5-small's shapes takes {steady:.3g} ms, and {changing:.3g} ms if another "
        "weight lacks a gradient on each step."
    )


def _round_trip(optimizer: Any) -> dict[str, dict[str, float]]:
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())

    def load() -> None:
        optimizer.load_state_dict(saved)

    def resume() -> None:
        optim_registry.resume(optimizer, weight_decay=optimizer.defaults["weight_decay"] + 0.01)

    file = io.BytesIO()
    torch.save(saved, file)
    actions = {
        "save": lambda: (file.seek(0), torch.save(optimizer.state_dict(), file)),
        "read": lambda: (file.seek(0), torch.load(file, weights_only=True)),
        "load_state_dict": load,
        "resume": resume,
    }
    return interleaved(actions, 3)


def checkpoints() -> str:
    weights = _weights(models.MODELS["t5_small"])
    rows = []
    for name in [*OPTIONS, "AdamW"]:
        if name == "AdamW":
            optimizer = torch.optim.AdamW(weights, fused=True)
        else:
            optimizer = optim_registry.create(name, weights, **OPTIONS[name])
        times = _round_trip(optimizer)
        rows.append([name, *(f"{x['ms']:.1f}" for x in times.values())])
    return table(["T5-small, in memory, ms", *times], rows)


if __name__ == "__main__":
    optim_registry.optimizer.logger.disabled = True
    publish(f"scaling_{DEVICE}", growth(), changing_gradients(), checkpoints())
