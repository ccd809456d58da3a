"""State in bfloat16 and in 8 bits."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import optim_registry
from optim_registry.sweeps.runtime.state import wide
from optim_registry.testing.case import DRIFT, Case, error, noise, run, same, set_grads
from optim_registry.testing.storage import NARROW
from sharding.training import gathered, line_mesh

SAVED = list(itertools.product(["adamw", "muon"], NARROW))


def whole_state(optimizer):
    """Each weight's state, whole. Every rank must ask."""
    entries = [optimizer.state[weight] for weight in optimizer.param_groups[0]["params"]]
    return [
        {k: gathered([x])[0] for k, x in entry.items() if torch.is_tensor(x)} for entry in entries
    ]


def network():
    """Large enough for narrow state: uneven shards, a long vector, and a matrix of one row."""
    torch.manual_seed(0)
    layers = nn.Linear(67, 67), nn.Tanh(), nn.Linear(67, 4099), nn.Tanh(), nn.Linear(4099, 1)
    return nn.Sequential(*layers)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        inputs = noise((8, 67), step).float()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
    return model


def in_every_placement(folder):
    """Conversion gives the bits that one process gets, and replicas agree."""
    mesh, shapes = line_mesh(), [(67, 67), (1, 4099), (4099, 1)]
    for backend, split in itertools.product(["numba", "torch"], [Shard(0), Shard(1), Replicate()]):
        case = Case("adamw", {}, backend)
        plain = case.weights(shapes)
        sharded = [
            nn.Parameter(distribute_tensor(w.detach().clone(), mesh, [split])) for w in plain
        ]
        optimizers = case.build(sharded), case.build(plain)
        for step, state_dtype in enumerate(["int8", "int8", "bfloat16", "int8", "float32"]):
            set_grads(plain, step)
            for ours, theirs in zip(sharded, plain, strict=True):
                ours.grad = distribute_tensor(theirs.grad, mesh, [split])
            for optimizer in optimizers:
                optimizer.step()
                optim_registry.override(optimizer, state_dtype=state_dtype)
            if step == 0 or split == Replicate():
                assert same(*map(whole_state, optimizers)), (backend, split, step)
        assert error(gathered(sharded), plain, case.weights(shapes)) < DRIFT["int8"]
        exact = run(case.build(case.weights(shapes)), range(5))
        assert error(gathered(sharded), exact, case.weights(shapes)) < DRIFT["int8"]


def fsdp1_takes_bfloat16_state_and_refuses_int8(folder):
    exact = network()
    train(exact, optim_registry.create("adamw", exact), range(3))
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(RuntimeError, match="state_dtype=bfloat16"):
        optim_registry.create("adamw", model, state_dtype="int8")
    optimizer = optim_registry.create("adamw", model, state_dtype="bfloat16")
    saved = FullyShardedDataParallel.optim_state_dict(train(model, optimizer, range(3)), optimizer)
    assert {entry["exp_avg"].dtype for entry in saved["state"].values()} == {torch.bfloat16}
    with FullyShardedDataParallel.summon_full_params(model):
        ours, theirs, start = (gathered(x.parameters()) for x in (model, exact, network()))
    assert error(ours, theirs, start) < DRIFT["bfloat16"]


def save(folder):
    for name, state_dtype in SAVED:
        model = fully_shard(network(), mesh=line_mesh())
        optimizer = optim_registry.create(name, model, state_dtype=state_dtype)
        state = get_state_dict(train(model, optimizer, range(3)), optimizer)
        path = folder / f"{name}_{state_dtype}"
        dcp.save(dict(zip(("model", "optimizer"), state, strict=True)), checkpoint_id=path)
        expected = whole_state(optimizer), gathered(model.parameters())
        later = gathered(train(model, optimizer, range(3, 6)).parameters())
        if dist.get_rank() == 0:
            torch.save((*expected, later), path / "expected.pt")


def load(folder):
    """Every bit of the state arrives. One rank alone loads into plain tensors."""
    ranks = dist.get_world_size()
    for name, state_dtype in SAVED:
        model = fully_shard(network(), mesh=line_mesh()) if ranks > 1 else network()
        optimizer = optim_registry.create(name, model, state_dtype=state_dtype)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        path = folder / f"{name}_{state_dtype}"
        dcp.load(state, checkpoint_id=path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        entries, start, later = torch.load(path / "expected.pt")
        assert same(whole_state(optimizer), entries)
        assert same(
            gathered([wide(optimizer.state[model[4].weight], "exp_avg")])[0],
            wide(entries[4], "exp_avg"),
        )
        ours = gathered(train(model, optimizer, range(3, 6)).parameters())
        assert error(ours, later, start) < DRIFT["int8"]
        print(f"{name} in {state_dtype} loaded on {ranks}")
