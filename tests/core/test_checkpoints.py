"""Checkpoints of other libraries, and of every released format."""

import copy
import json
import pkgutil
from unittest import mock

import adamp
import pytest
import torch
from transformers.optimization import Adafactor, AdafactorSchedule

import optim_registry
from optim_registry import hosts, registry
from optim_registry.checkpoints import record
from optim_registry.testing.case import Case, error, run, same
from processes import ROOT
from settings import OPTIONS

FOREIGN = [
    ("adagrad", torch.optim.Adagrad, {"lr_decay": 0.1}),
    ("adagrad_clip", torch.optim.Adagrad, {"weight_decay": 0.1}),
    ("adafactor", Adafactor, {}),
    ("adafactor", Adafactor, {"lr": 0.02, "relative_step": False, "beta1": 0.5}),
    ("adamp", adamp.AdamP, {"lr": 0.02, "nesterov": True}),
    ("sgdp", adamp.SGDP, {"lr": 0.02, "momentum": 0.9}),
    ("adamw", torch.optim.AdamW, {}),
    ("adamw", torch.optim.AdamW, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.6)}),
    ("adamw", torch.optim.AdamW, {"weight_decay": 0.5}),
    ("adamw", torch.optim.Adam, {"weight_decay": 0}),
]


@pytest.mark.parametrize(("name", "original", "options"), FOREIGN)
@pytest.mark.parametrize("to_ours", [True, False])
def test_state_crosses_to_and_from_the_original(name, original, options, to_ours):
    case = Case(name, {}, "numba")
    build_source = original if to_ours else case.build
    source = build_source(case.weights([(4, 3, 3, 3), (5,)]), **options)
    start = copy.deepcopy(run(source, range(5)))
    target = (
        case.build(copy.deepcopy(start)) if to_ours else original(copy.deepcopy(start), **options)
    )
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert error(run(target, range(5, 15)), run(source, range(5, 15)), start) < 1e-3


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "original", "same_rule", "other_rules"),
    [
        ("stable_adamw", "optimi.StableAdamW", {"betas": (0.5, 0.6)}, [{"decouple_lr": True}]),
        ("stable_adamw", "pytorch_optimizer.StableAdamW", {}, [{"weight_decouple": False}]),
        (
            "lion",
            "pytorch_optimizer.Lion",
            {"betas": (0.53, 0.61)},
            [{"weight_decouple": False}, {"fixed_decay": True}, {"cautious": True}],
        ),
        ("adamw", "torch.optim.Adam", {"decoupled_weight_decay": True}, [{}]),
    ],
)
def test_an_originals_state_is_taken_only_with_the_same_rule(
    name, original, same_rule, other_rules
):
    case = Case(name, {}, "numba")

    def trained(options):
        theirs = pkgutil.resolve_name(original)(case.weights(), 0.01, weight_decay=0.3, **options)
        return theirs, copy.deepcopy(run(theirs, range(5)))

    theirs, start = trained(same_rule)
    ours = case.build(copy.deepcopy(start))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert error(run(ours, range(5, 15)), run(theirs, range(5, 15)), start) < 1e-3
    for options in other_rules:
        with pytest.raises(ValueError, match="cannot continue"):
            ours.load_state_dict(trained(options)[0].state_dict())


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "original"), [("adamw", "torch.optim.AdamW"), ("lion", "pytorch_optimizer.Lion")]
)
def test_a_class_that_was_registered_under_a_name_that_is_now_ours_is_continued(name, original):
    case = Case(name, {}, "numba")
    with mock.patch.dict(registry._classes, {name: pkgutil.resolve_name(original)}):
        theirs = optim_registry.create(name, case.weights(), lr=0.01, weight_decay=0.3)
    start = copy.deepcopy(run(theirs, range(5)))
    assert record.read(theirs.state_dict()["param_groups"][0]).optimizer == name
    ours = case.build(copy.deepcopy(start))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert error(run(ours, range(5, 15)), run(theirs, range(5, 15)), start) < 1e-3


@pytest.mark.newest
def test_optimis_state_keeps_the_peak_of_a_one_cycle_schedule():
    import optimi

    case = Case("stable_adamw", {}, "numba")
    theirs, ours = optimi.StableAdamW(case.weights(), 0.01), case.build(case.weights())
    torch.optim.lr_scheduler.OneCycleLR(theirs, 0.1, total_steps=9, cycle_momentum=False)
    run(theirs, range(1))
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["max_lr"] == 0.1


@pytest.mark.parametrize("name", OPTIONS)
def test_every_other_optimizers_state_is_refused(name):
    case = Case(name, {}, "numba")
    for other in OPTIONS.keys() - {name}:
        source = optim_registry.create(other, case.weights())
        with pytest.raises(ValueError, match=f"state of {other}, which {name} .* afresh"):
            case.build(case.weights()).load_state_dict(source.state_dict())


@pytest.mark.parametrize("switch", ["correct_bias", "bias_correction"])
def test_adams_moments_are_continued_only_with_the_same_bias_correction(switch):
    case = Case("adamw", {}, "torch")
    theirs = torch.optim.AdamW(case.weights())
    run(theirs, range(1))

    def saved(is_on):
        group = {"params": [0, 1], "lr": 0.1, "betas": (0.5, 0.6), "eps": 1e-6, "weight_decay": 0}
        return theirs.state_dict() | {"param_groups": [group | {switch: is_on}]}

    case.build(case.weights()).load_state_dict(saved(True))
    for name, is_on in [("adamw", False), ("stable_adamw", True)]:  # its moments are unbiased
        with pytest.raises(ValueError, match="cannot continue"):
            optim_registry.create(name, case.weights()).load_state_dict(saved(is_on))


def test_transformers_logging_schedule_neither_spoils_a_checkpoint_nor_stalls_ours():
    case = Case("adafactor", {}, "numba")
    theirs = Adafactor(case.weights())
    schedule = AdafactorSchedule(theirs)
    start = copy.deepcopy(run(theirs, range(2)))
    schedule.step()
    ours = case.build(copy.deepcopy(start))
    ours.load_state_dict(theirs.state_dict())
    assert error(run(ours, range(2, 5)), run(theirs, range(2, 5)), start) < 1e-3
    stalled = case.build(case.weights())
    AdafactorSchedule(stalled)
    with pytest.raises(ValueError, match="AdafactorSchedule"):
        run(stalled, range(1))


def addresses(state_dict):
    states = state_dict["state"].values()
    return [x.data_ptr() for state in states for x in state.values() if torch.is_tensor(x)]


def test_state_from_a_file_is_adopted_by_one_optimizer_only():
    case = Case("adamp", {}, "numba")
    live, bare, first, second, mirror = (case.build(case.weights()) for _ in range(5))
    run(live, range(1))
    saved = copy.deepcopy(live.state_dict())
    bare.load_state_dict(saved)
    with hosts.loading_from_file():
        first.load_state_dict(saved)
        second.load_state_dict(saved)
        mirror.load_state_dict(live.state_dict())
    assert addresses(first.state_dict()) == addresses(saved)
    held = [a for x in (live, bare, first, second, mirror) for a in addresses(x.state_dict())]
    assert len(set(held)) == len(held)


def test_tensors_that_share_memory_in_a_file_are_copied_apart():
    case = Case("adamp", {}, "numba")
    source, target = case.build(case.weights()), case.build(case.weights())
    run(source, range(1))
    saved = copy.deepcopy(source.state_dict())
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg_sq"]
    with hosts.loading_from_file():
        target.load_state_dict(saved)
    held = addresses(target.state_dict())
    assert len(set(held)) == len(held) and same(target.state_dict(), saved)


FIXTURES = sorted((ROOT / "tests/checkpoints").glob("format_*/*.pt"))


def test_the_present_format_has_a_fixture_for_each_optimizer():
    assert {
        x.stem for x in FIXTURES if x.parent.name == f"format_{record.FORMAT}"
    } >= OPTIONS.keys()


@pytest.mark.parametrize("path", FIXTURES, ids=lambda x: f"{x.parent.name}-{x.stem}")
def test_released_checkpoints_open_whole(path):
    saved = torch.load(path, weights_only=True)
    weights = copy.deepcopy(saved["weights"])
    optimizer = optim_registry.create(path.stem, weights)
    optimizer.load_state_dict(saved["optimizer"])
    assert same(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    assert json.loads(optimizer.param_groups[0][record.KEY])["optimizer"] == path.stem
    for grads in saved["grads"]:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        optimizer.step()
    assert error(weights, saved["later_weights"], saved["weights"]) < 1e-4


@pytest.mark.parametrize(("name", "original", "options"), FOREIGN)
def test_the_originals_checkpoint_may_hold_keys_of_the_users_own(name, original, options):
    case, own = Case(name, {}, "numba"), {"wd_mult": 0.5, "layer_id": 3, "moe": True}
    theirs = original([{"params": case.weights(), **own}], **options)
    start = copy.deepcopy(run(theirs, range(2)))
    ours = case.build(copy.deepcopy(start))
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0].items() >= own.items()
    assert error(run(ours, range(2, 5)), run(theirs, range(2, 5)), start) < 1e-3


@pytest.mark.newest
@pytest.mark.parametrize("own", [{}, {"wd_mult": 0.5}])
def test_other_libraries_optimizers_are_refused_with_or_without_keys_of_the_users_own(own):
    import pytorch_optimizer as peer

    optim, weights = torch.optim, Case("", {}, "numba").weights
    others = [optim.AdamW, optim.Adamax, optim.RAdam, optim.SGD, optim.RMSprop, optim.Adafactor]
    others += [peer.Lamb, peer.AdaBelief, peer.Lion, peer.Yogi, peer.MADGRAD]
    continued_by = {optim.AdamW: "adamw", peer.Lion: "lion"}
    ours = {name: optim_registry.create(name, weights()) for name in OPTIONS}
    for other in others:
        theirs = other([{"params": weights(), **own}])
        run(theirs, range(1))
        for name in ours.keys() - {continued_by.get(other)}:
            with pytest.raises(ValueError, match="cannot continue"):
                ours[name].load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("saver", ["adafactor", "adafactor_fused"])
@pytest.mark.parametrize("loader", ["adafactor", "adafactor_fused"])
def test_either_name_of_adafactor_goes_on_with_the_saved_options(saver, loader):
    first = optim_registry.create(saver, Case("", {}, "numba").weights())
    second = optim_registry.create(loader, copy.deepcopy(run(first, range(2))))
    second.load_state_dict(first.state_dict())
    optim_registry.resume(second)
    assert isinstance(second, optim_registry.Adafactor)
    assert second.param_groups[0]["relative_step"] == (saver == "adafactor")
    assert same(run(second, [2]), run(first, [2]))
