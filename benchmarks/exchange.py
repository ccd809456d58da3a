"""The collectives of a step under FSDP2's sharding, counted on two CPU processes."""

from __future__ import annotations

import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import optim_registry

from . import models
from .rules import OPTIONS
from .timing import publish, table


def rank(number: int, folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=number, world_size=2)
    mesh, rows = init_device_mesh("cpu", (2,)), []
    weights = [distribute_tensor(torch.ones(x), mesh, [Shard(0)]) for x in models.MODELS["gpt2"]]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for name, options in OPTIONS.items():
        optimizer = optim_registry.create(name, weights, **options)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
            optimizer.step()
        sizes = [call.args[0].nbytes for call in counted.call_args_list]
        rows.append([name, len(sizes), f"{sum(sizes):,}"])
    if number == 0:
        publish("exchange", table(["GPT-2's shapes", "All-reduces", "Bytes reduced"], rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(rank, (scratch,), nprocs=2)
