"""Muon, whose products need whole matrices."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from optim_registry.rules.muon import newton_schulz
from optim_registry.testing.case import Case, error, run
from sharding.training import gathered, line_mesh


def each_rank_orthogonalises_its_share(folder):
    """Shards are uneven, and no shape's count divides by the ranks."""
    shapes = [(70, 85)] * 7 + [(85, 70)] + [(71, 84)] + [(69, 86)] * 5
    case, mesh = Case("muon", {"lr": 0.02}, "numba"), line_mesh()
    alone = case.build(case.weights(shapes))
    sharded = [
        nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(number % 7 // 6)]))
        for number, weight in enumerate(case.weights(shapes))
    ]
    optimizer, taken = case.build(sharded), []
    for step in range(3):
        for ours, theirs in zip(sharded, run(alone, [step]), strict=True):
            ours.grad = distribute_tensor(theirs.grad, mesh, ours.placements)
        with mock.patch.object(newton_schulz, "_iterate", wraps=newton_schulz._iterate) as spy:
            optimizer.step()
        taken.append(sum(call.args[0].shape[:-2].numel() for call in spy.call_args_list))
    distance = error(gathered(sharded), run(alone, []), case.weights(shapes))
    assert distance < case.drift

    counts = [torch.zeros(3, dtype=torch.int64) for _ in range(dist.get_world_size())]
    dist.all_gather(counts, torch.tensor(taken))
    counts = torch.stack(counts)
    assert (counts.sum(0) == len(shapes)).all() and counts.max() - counts.min() <= 1
    print(f"distance {distance:.1e}; matrices of each rank: {counts[:, 0].tolist()}")
