"""The small model that the ranks train, and the run of one process that they must equal."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import optim_registry
from optim_registry.testing.case import error, noise
from settings import OPTIONS

#: Every optimizer, and more settings that change what is summed.
VARIANTS = [
    *OPTIONS.items(),
    ("adafactor", {"factor_by": "channels"}),
    ("muon", {"use_muon": True}),
    ("auto_adam", {"tune_momentum": True, "ewma": 0.5}),
]


def my_share():
    """Which part of each batch this rank trains on, and of how many."""
    return dist.get_rank(), dist.get_world_size()


def line_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def square_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def network():
    """Shards of this are uneven, and on the last rank some are empty."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 1, 1), nn.Flatten()
    return nn.Sequential(*convolutions, nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 7))


def gathered(tensors):
    """A whole copy of each tensor. Every rank must ask."""
    return [x.full_tensor() if isinstance(x, DTensor) else x.detach().clone() for x in tensors]


def whole(model):
    return gathered(model.parameters())


def loss(model, step, part=0, parts=1):
    x = noise((8, 3, 6, 6), step).chunk(parts)[part].to(next(model.parameters()).dtype)
    return (model(x).float() - x.flatten(1)[:, :7]).square().mean()


def train(model, optimizer, steps, *share):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, *share).backward()
        optimizer.step()
    return model


def build(name, params, options, **extra):
    return optim_registry.create(
        name, params, **{"lr": 0.02, "weight_decay": 0.01} | options | extra
    )


def alone(name, options, steps=6, new_rate_at=None):
    model = network()
    optimizer = build(name, model, options)
    for step in range(steps):
        if step == new_rate_at:
            optimizer.param_groups[0]["lr"] = 0.05
        train(model, optimizer, [step])
    return whole(model)


def check(label, ours, theirs, start=None):
    distance = error(ours, theirs, start or whole(network()))
    print(f"{label}: {distance:.1e}")
    assert distance < 1e-4, label
