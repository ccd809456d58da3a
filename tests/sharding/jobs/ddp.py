"""Replicas, whose gradients are averaged."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import optim_registry
from optim_registry.testing.case import same
from settings import OPTIONS
from sharding.training import build, check, loss, my_share, network, train, whole


def replicas_stay_equal(folder):
    share = my_share()
    for (name, options), dtype in itertools.product(
        OPTIONS.items(), [torch.float32, torch.bfloat16]
    ):
        model = nn.parallel.DistributedDataParallel(
            network().to(dtype), gradient_as_bucket_view=True
        )
        torch.manual_seed(share[0])
        mine, both = whole(train(model, build(name, model, options), range(50), *share)), [0, 0]
        dist.all_gather_object(both, mine)
        assert same(*both) and not same(mine, whole(network().to(dtype))), name


def per_example_variance(folder):
    results = []
    for distributed, share in [(True, my_share()), (False, (0, 1))]:
        model = network()
        optimizer = optim_registry.AutoAdam.published(model, ewma=0.5, lr=0.1)
        wrapped = nn.parallel.DistributedDataParallel(model) if distributed else model
        with mock.patch.object(dist, "is_initialized", return_value=distributed):
            for step in range(4):
                optimizer.zero_grad()
                loss(wrapped, step, *share).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
        assert all(state["examples"] == 8 for state in optimizer.state.values())
        results.append(whole(model))
    check("per-example variance under DDP", *results)


def in_backward_refuses_gradients_that_are_averaged_later(folder):
    cpu = torch.device("cpu")
    for wrap in (
        nn.parallel.DistributedDataParallel,
        lambda model: FullyShardedDataParallel(model, device_id=cpu),
    ):
        model = wrap(network())
        optimizer = build("adamw", model, {}, in_backward=True)
        with pytest.raises(RuntimeError, match="Use FSDP2"):
            loss(model, 0, *my_share()).backward()
        assert not optimizer.state


def a_sharded_load_into_the_optimizer_itself_is_whole(folder):
    path = f"{folder}/replicas"
    model = nn.parallel.DistributedDataParallel(network())
    first = build("adamw", model, {})
    train(model, first, range(2), *my_share())
    dcp.save({"optimizer": first}, checkpoint_id=path)
    wrapped = nn.parallel.DistributedDataParallel(network())
    under_ddp, expecting = build("adamw", wrapped, {}), build("adamw", network(), {})
    expecting.expect_checkpoint(path)
    for optimizer in (under_ddp, expecting):
        dcp.load({"optimizer": optimizer}, checkpoint_id=path)
        assert same(optimizer.state_dict()["state"], first.state_dict()["state"])
