"""Loads through torch.distributed.checkpoint, which reads only what the optimizer describes."""

import contextlib
import copy

import adamp
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import format_utils
from torch.distributed.checkpoint import state_dict as api

import optim_registry
from optim_registry import hosts
from optim_registry.testing.case import error, run, same, set_grads, snapshot
from processes import ROOT

pytestmark = [
    pytest.mark.newest,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def network():
    """Its first matrix is large enough for narrow state."""
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(64, 64, bias=False), torch.nn.Linear(64, 3, bias=False)
    )


def create(name, model, **options):
    return optim_registry.create(name, model, fused=False, **options)


def save(model, optimizer, folder):
    model.zero_grad()
    dcp.save({"optimizer": api.get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)


def load(model, optimizer, folder):
    saved = {"optimizer": api.get_optimizer_state_dict(model, optimizer)}
    dcp.load(saved, checkpoint_id=folder)
    api.set_optimizer_state_dict(model, optimizer, saved["optimizer"])


def continued(model, name, folder, **options):
    model = copy.deepcopy(model)
    model.zero_grad()
    optimizer = create(name, model, **options)
    optimizer.expect_checkpoint(folder)
    load(model, optimizer, folder)
    return optimizer


@pytest.mark.parametrize("saved_as", ["float32", "bfloat16", "int8"])
def test_another_storage_is_loaded_exactly_or_raises_and_never_raises_if_expected(
    saved_as, tmp_path
):
    first = create("adamw", model := network(), state_dtype=saved_as)
    run(first, range(2))
    save(model, first, tmp_path)
    for built_as in {"float32", "bfloat16", "int8"} - {saved_as}:
        second = create("adamw", model, state_dtype=built_as)
        with contextlib.suppress(dcp.CheckpointException, ValueError):
            load(model, second, tmp_path)
            assert same(second.state_dict(), first.state_dict())
        second = continued(model, "adamw", tmp_path, state_dtype=built_as)
        assert same(second.state_dict(), first.state_dict())
        optim_registry.resume(second)
        assert second.param_groups[0]["state_dtype"] == built_as


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", {"amsgrad": True}),
        ("adafactor", {"beta1": 0.5}),
        ("auto_adam", {"tune_momentum": True, "signal": "gradient"}),
        ("muon", {"use_muon": True}),
    ],
)
def test_options_that_shape_the_state_need_not_be_passed_again(name, options, tmp_path):
    first = create(name, model := network(), **options)
    first.param_groups[0] |= {"mine": [torch.arange(3.0)], "lr": np.float64(0.01)}
    run(first, range(2))
    save(model, first, tmp_path)
    second = continued(model, name, tmp_path)
    assert same(second.param_groups[0]["mine"], [torch.arange(3.0)])
    assert same(run(second, [2]), run(first, [2]))


@pytest.mark.parametrize("name", ["adafactor", "adagrad_clip", "auto_adam"])
def test_a_checkpoint_of_the_first_release_opens_whole(name, tmp_path):
    old = torch.load(ROOT / f"tests/checkpoints/format_1/{name}.pt", weights_only=True)
    model, saved = torch.nn.ParameterList(old["weights"]), old["optimizer"]
    (group,) = saved["param_groups"]
    by_name = {
        "state": {str(key): entry for key, entry in saved["state"].items()},
        "param_groups": [group | {"params": list(map(str, group["params"]))}],
    }
    dcp.save({"optimizer": by_name}, checkpoint_id=tmp_path)
    optimizer = continued(model, name, tmp_path)
    optim_registry.resume(optimizer)
    assert same(optimizer.state_dict()["state"], saved["state"])
    assert optimizer.param_groups[0].items() >= {
        (key, x) for key, x in group.items() if key not in ("params", "optim_registry")
    }


@pytest.mark.parametrize(
    ("name", "original"),
    [("adamw", "AdamW"), ("adagrad", "Adagrad"), ("muon", "Muon"), ("sgdp", adamp.SGDP)],
)
def test_an_original_is_continued_even_if_a_weight_has_had_no_gradient(name, original, tmp_path):
    model = network()
    build = getattr(torch.optim, original) if isinstance(original, str) else original
    theirs = build(model.parameters(), lr=0.02, weight_decay=0.2)
    for step in range(2):
        set_grads([model[0].weight], step)
        theirs.step()
    save(model, theirs, tmp_path)
    ours, start = continued(model, name, tmp_path), copy.deepcopy(list(model.parameters()))
    found, expected = run(ours, range(2, 4)), run(theirs, range(2, 4))
    assert error(found[:1], expected[:1], start[:1]) < (0.03 if name == "muon" else 1e-4)
    assert ours.state[found[1]]["step"] == 2


@pytest.mark.parametrize("name", ["adamw", "stable_adamw"])
def test_another_rule_is_refused_before_anything_changes(name, tmp_path):
    theirs = torch.optim.Adam((model := network()).parameters(), weight_decay=0.1)
    run(theirs, range(1))
    save(model, theirs, tmp_path)
    ours = create(name, network())
    run(ours, range(1))
    before = snapshot(ours)
    with pytest.raises(ValueError, match="cannot continue"):
        ours.expect_checkpoint(tmp_path)
    assert same(snapshot(ours), before)


def test_a_run_that_expected_a_checkpoint_and_loaded_none_saves_its_own(tmp_path):
    theirs = torch.optim.AdamW((model := network()).parameters())
    save(model, theirs, tmp_path)
    ours, unaware = create("adamw", network()), create("adamw", network())
    ours.expect_checkpoint(tmp_path)
    run(ours, range(1))
    run(unaware, range(1))
    assert same(ours.state_dict(), unaware.state_dict())


@pytest.mark.parametrize("route", ["at once", "expected", "as one file"])
@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_a_state_dict_whose_keys_are_positions_is_loaded_whole(route, state_dtype, tmp_path):
    first, second = (create("adamw", network(), state_dtype=state_dtype) for _ in range(2))
    run(first, range(2))
    dcp.save({"optimizer": first}, checkpoint_id=tmp_path)
    if route == "expected":
        second.expect_checkpoint(tmp_path)
    if route == "as one file":
        format_utils.dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
        second.load_state_dict(torch.load(tmp_path / "whole.pt", weights_only=True)["optimizer"])
    else:
        dcp.load({"optimizer": second}, checkpoint_id=tmp_path)
    assert same(second.state_dict(), first.state_dict())


def test_torchs_adamw_is_continued_from_a_state_dict_whose_keys_are_positions(tmp_path):
    theirs, ours = torch.optim.AdamW(network().parameters()), create("adamw", network())
    run(theirs, range(2))
    dcp.save({"optimizer": theirs}, checkpoint_id=tmp_path)
    ours.expect_checkpoint(tmp_path)
    dcp.load({"optimizer": ours}, checkpoint_id=tmp_path)
    for found, expected in zip(ours.state.values(), theirs.state.values(), strict=True):
        assert found["step"] == 2 and torch.equal(found["exp_avg"], expected["exp_avg"])


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_host_continues_torchs_adamw_under_fsdp2_with_what_this_run_passed(one_rank, tmp_path):
    from torch.distributed.fsdp import fully_shard

    def trained(model, optimizer):
        model(torch.ones(2, 64)).square().mean().backward()
        optimizer.step()
        model.zero_grad()
        return [x.full_tensor().detach().clone() for x in model.parameters()]

    first, second = (fully_shard(network(), mesh=one_rank) for _ in range(2))
    theirs = torch.optim.AdamW(first.parameters(), lr=0.02, betas=(0.5, 0.6))
    start = trained(first, theirs)
    save(first, theirs, tmp_path / "optimizer_0")
    second.load_state_dict(first.state_dict())
    ours = create("adamw", second, lr=0.01)
    with hosts.expecting_if_sharded(ours, tmp_path):
        load(second, ours, tmp_path / "optimizer_0")
    optim_registry.resume(ours)
    theirs.param_groups[0]["lr"] = 0.01
    assert error(trained(second, ours), trained(first, theirs), start) < 1e-4


def test_a_host_keeps_the_state_of_a_weight_that_is_frozen_for_the_time_being(one_rank, tmp_path):
    from torch.distributed.fsdp import fully_shard

    first, second = (fully_shard(network(), mesh=one_rank) for _ in range(2))
    saving, loading = create("adamw", first), create("adamw", second)
    first(torch.ones(2, 64)).square().mean().backward()
    saving.step()
    save(first, saving, tmp_path / "optimizer_0")
    frozen = second[0].weight.requires_grad_(False)
    with hosts.expecting_if_sharded(loading, tmp_path):
        load(second, loading, tmp_path / "optimizer_0")
    assert not frozen.requires_grad and loading.state[frozen]["step"] == 1
    expected = saving.state[first[0].weight]["exp_avg"]
    assert torch.equal(loading.state[frozen]["exp_avg"].to_local(), expected.to_local())
