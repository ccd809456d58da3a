"""A model under `fully_shard`."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import optim_registry
from optim_registry.testing.case import same
from settings import OPTIONS
from sharding.training import (
    VARIANTS,
    alone,
    build,
    check,
    line_mesh,
    loss,
    my_share,
    network,
    square_mesh,
    train,
    whole,
)


def check_fsdp2(mesh, share, before=lambda model: None, variants=VARIANTS, **policies):
    for name, options in variants:
        model = network()
        before(model)
        fully_shard(model, mesh=mesh, **policies)
        optimizer = build(name, model, options, fused=True)
        check(
            f"FSDP2 {name} {mesh}",
            whole(train(model, optimizer, range(6), *share)),
            alone(name, options),
        )


def on_a_line(folder):
    check_fsdp2(line_mesh(), my_share())


def with_cpu_offload(folder):
    check_fsdp2(line_mesh(), my_share(), offload_policy=CPUOffloadPolicy(pin_memory=False))


def hsdp(folder):
    check_fsdp2(square_mesh(), my_share())


def over_tensor_parallelism(folder):
    mesh, plan = square_mesh(), {"4": ColwiseParallel(), "6": RowwiseParallel()}
    share = mesh["data"].get_local_rank(), 2
    check_fsdp2(mesh["data"], share, lambda model: parallelize_module(model, mesh["tensor"], plan))


def the_example_plugin(folder):
    check_fsdp2(line_mesh(), my_share(), variants=[("lamb", {})])


def in_backward_is_exact(folder):
    """With a layer that runs twice, and a pass that only accumulates, with or without exchange."""
    mesh = line_mesh()

    def trained(name, dtype, in_backward):
        model = network()
        twice = nn.Linear(7, 7)
        model.extend([twice, nn.Tanh(), twice]).to(dtype)
        for part in (model[4], model[6], twice, model):
            fully_shard(part, mesh=mesh)
        optimizer = build(name, model, OPTIONS[name], in_backward=in_backward)
        for step in range(3):
            optimizer.zero_grad()
            model.set_requires_gradient_sync(step != 1)
            with optimizer.accumulating():
                loss(model, 9, *my_share()).backward()
            model.set_requires_gradient_sync(True)
            loss(model, step, *my_share()).backward()
            assert (model[4].weight.grad is None) == (in_backward and step > 0)
            optimizer.step()
        return model, optimizer

    for name, dtype in [("adafactor", torch.float32), ("adamw", torch.bfloat16)]:
        (theirs, _), (ours, optimizer) = (trained(name, dtype, x) for x in (False, True))
        assert same(whole(ours), whole(theirs)), name
    for foreach in (None, True):
        optimizer.zero_grad()
        loss(ours, 3, *my_share()).backward()
        nn.utils.clip_grad_norm_(ours.parameters(), 1.0, foreach=foreach)
        with pytest.raises(RuntimeError, match="max_grad_norm=0"):
            optimizer.step()


def collectives_do_not_grow_with_depth(folder):
    mesh = line_mesh()
    for name, options in OPTIONS.items():
        counts = []
        for depth in (10, 100):
            model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)))
            optimizer = build(name, fully_shard(model, mesh=mesh), options)
            for weight in model.parameters():
                weight.grad = torch.ones_like(weight)
            optimizer.step()
            with torch.profiler.profile() as profile:
                optimizer.step()
            calls = [event.name for event in profile.events() if event.name.startswith("gloo:")]
            assert name == "muon" or set(calls) <= {"gloo:all_reduce"}
            counts.append(len(calls))
        print(f"collectives of {name}: {counts}")
        assert counts[0] == counts[1] <= 4 and bool(counts[0]) != optimizer.elementwise


def a_folded_clip_takes_the_whole_norm(folder):
    """Uneven and empty shards, beside a weight that every rank holds whole."""
    mesh, share = line_mesh(), my_share()
    for name in ("adamw", "adagrad_clip", "muon"):
        sharded, plain = fully_shard(network(), mesh=mesh), network()
        extras = [nn.Parameter(torch.ones(3)) for _ in range(2)]
        ours, theirs = (
            build(name, [*model.parameters(), extra], OPTIONS[name])
            for model, extra in zip((sharded, plain), extras, strict=True)
        )
        for step in range(3):
            for optimizer in (ours, theirs):
                optimizer.zero_grad()
            (loss(sharded, step, *share) + extras[0].square().sum() / 9).backward()
            (loss(plain, step) + extras[1].square().sum() / 9).backward()
            expected = nn.utils.clip_grad_norm_(theirs.param_groups[0]["params"], 0.1)
            assert ours.clip_grad_norm(0.1) == pytest.approx(float(expected), rel=1e-5)
            ours.step()
            theirs.step()
        check(f"clipped {name}", whole(sharded), whole(plain))
    flat = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    with pytest.raises(RuntimeError, match=r"model\.clip_grad_norm_"):
        build("adamw", flat, {}).clip_grad_norm(1)


def state_is_described_only_once_sharded_and_asking_changes_nothing(folder):
    mesh, share = line_mesh(), my_share()
    for name, options in OPTIONS.items():
        model = network()
        assert not build(name, model, options).state_dict()["state"]
        optimizer = build(name, fully_shard(model, mesh=mesh), options)
        entries = optimizer.state_dict()["state"]
        assert len(entries) == len(whole(model)) and not optimizer.state
        for value in (x for entry in entries.values() for x in entry.values()):
            assert not getattr(value, "ndim", 0) or isinstance(value, DTensor)
        get_state_dict(model, optimizer)
        check(name, whole(train(model, optimizer, range(6), *share)), alone(name, options))


def save(folder):
    mesh, share = line_mesh(), my_share()
    for name, options in OPTIONS.items():
        model = fully_shard(network(), mesh=mesh)
        optimizer = build(name, model, options)
        state = get_state_dict(train(model, optimizer, range(3), *share), optimizer)
        dcp.save(dict(zip(("model", "optimizer"), state, strict=True)), checkpoint_id=folder / name)


def load(folder):
    """Go on from `save` at another rate. One rank alone loads into plain tensors."""
    mesh, share = line_mesh() if dist.get_world_size() > 1 else None, my_share()
    for name, options in OPTIONS.items():
        model = fully_shard(network(), mesh=mesh) if mesh else network()
        optimizer = build(name, model, options, lr=0.05)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / name)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        optim_registry.resume(optimizer)
        ours = whole(train(model, optimizer, range(3, 6), *share))
        check(f"{name} loaded on {share[1]}", ours, alone(name, options, new_rate_at=3))
