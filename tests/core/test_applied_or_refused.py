"""A change holds on all later steps, or it is refused before anything changes."""

import copy
import gc
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

import optim_registry
import timm_schedulers
from optim_registry import override, registry, resume
from optim_registry.testing.case import Case, run, same, snapshot
from processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
ADAMP = Case("adamp", {}, "numba")


def rates(optimizer, scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return seen


def load(pair, source):
    for target, old in zip(pair, source, strict=True):
        target.load_state_dict(copy.deepcopy(old.state_dict()))
    return pair


def one_cycle(name="adamp", options=(), **cycle):
    optimizer = optim_registry.create(name, ADAMP.weights(), **dict(options))
    return optimizer, schedulers.OneCycleLR(optimizer, total_steps=20, **cycle)


@pytest.mark.parametrize(
    ("new", "line"),
    [
        ({"max_lr": 0.4}, "lr 0.1 -> 0.4"),
        ({"max_lr": 0.1, "div_factor": 10}, "initial_lr 0.004 -> 0.01"),
        ({"max_lr": 0.4, "max_momentum": 0.9}, "max_momentum 0.95 -> 0.9"),
    ],
)
def test_one_cycle_with_new_arguments_is_applied_and_logged(new, line, caplog):
    first, fresh = one_cycle(max_lr=0.1), one_cycle(**new)
    rates(*first, 3), rates(*fresh, 3)
    resumed = load(one_cycle(**new), first)
    resume(*resumed)
    assert f"adamp: {line}" in caplog.messages
    assert resumed[0].param_groups[0]["betas"] == pytest.approx(fresh[0].param_groups[0]["betas"])
    assert rates(*resumed, 12) == pytest.approx(rates(*fresh, 12))


def test_an_override_outlasts_one_cycles_old_arguments():
    first, fresh = one_cycle(max_lr=0.1), one_cycle(max_lr=0.4)
    override(*first, lr=0.4)
    resumed = load(one_cycle(max_lr=0.1), first)
    resume(*resumed)
    assert rates(*resumed, 12) == pytest.approx(rates(*fresh, 12))


def test_a_new_second_beta_leaves_the_first_to_the_cycle():
    first = one_cycle(max_lr=0.1)
    rates(*first, 3)
    resumed = load(one_cycle(options={"betas": (0.9, 0.5)}, max_lr=0.1), first)
    resume(*resumed)
    assert resumed[0].param_groups[0]["betas"] == (first[0].param_groups[0]["betas"][0], 0.5)


def test_a_plateau_at_its_floor_remembers_its_reductions_through_a_checkpoint():
    def build():
        optimizer = ADAMP.build(ADAMP.weights(), lr=0.01)
        return optimizer, schedulers.ReduceLROnPlateau(optimizer, patience=0, min_lr=1e-4)

    first = build()
    for _ in range(5):
        first[1].step(1.0)
    override(*first, lr=0.001)
    optimizer, scheduler = load(build(), first)
    for base, rate in [(0.01, 1e-4), (0.001, 1e-4), (0.1, 1e-3)]:
        override(optimizer, scheduler, lr=base)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


class CopiesTheRate(schedulers.LRScheduler):
    """Follows `base_lrs` in its warm-up, and then a copy that its constructor made."""

    def __init__(self, optimizer):
        self.peak = optimizer.param_groups[0]["lr"]
        super().__init__(optimizer)

    def get_lr(self):
        return [
            self.base_lrs[0] * (self.last_epoch + 1) / 5000 if self.last_epoch < 5000 else self.peak
        ]


class WithAFloor(schedulers.StepLR):
    def get_lr(self):
        return [1e-3 + (rate - 1e-3) * math.exp(-self.last_epoch / 1e4) for rate in self.base_lrs]


class HandMade:
    def __init__(self, optimizer):
        self.optimizer = optimizer


IMMOVABLE = {
    "chained cosine": lambda x: schedulers.ChainedScheduler(
        [schedulers.LinearLR(x, 0.1), schedulers.CosineAnnealingLR(x, 9, eta_min=1e-3)]
    ),
    "swa": lambda x: SWALR(x, swa_lr=0.05),
    "a copied rate": CopiesTheRate,
    "an overridden method": lambda x: WithAFloor(x, 1),
    "no torch scheduler": HandMade,
}


@pytest.mark.parametrize("name", IMMOVABLE)
def test_a_scheduler_that_cannot_be_moved_refuses_a_rate_but_not_the_rest(name):
    optimizer = ADAMP.build(ADAMP.weights(), lr=0.1)
    scheduler = IMMOVABLE[name](optimizer)
    before = snapshot(optimizer), repr(vars(scheduler))
    with pytest.raises(ValueError, match="cannot change lr"):
        override(optimizer, scheduler, lr=0.4, delta=0.5)
    assert same((snapshot(optimizer), repr(vars(scheduler))), before)
    override(optimizer, scheduler, delta=0.5)
    assert optimizer.param_groups[0]["delta"] == 0.5


@pytest.mark.parametrize(
    "attach",
    [
        lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5),
        lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1.0),
        schedulers.ReduceLROnPlateau,
    ],
)
def test_a_group_that_came_after_the_scheduler_takes_a_new_rate_too(attach):
    optimizer = ADAMP.build(ADAMP.weights(), lr=0.1)
    scheduler = attach(optimizer)
    optimizer.add_param_group({"params": ADAMP.weights(), "lr": 0.05})
    override(optimizer, scheduler, lr=0.4)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.4, 0.2])


def test_a_plateau_after_a_warm_up_keeps_its_reductions():
    optimizer = ADAMP.build(ADAMP.weights(), lr=0.1)
    warm_up = schedulers.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 2))
    plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    rates(optimizer, warm_up, 2)
    for _ in range(3):
        plateau.step(1.0)
    resume(optimizer, warm_up)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.025)
    override(optimizer, warm_up, lr=0.4)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1)


def test_another_optimizers_scheduler_is_refused():
    optimizer, other = (ADAMP.build(ADAMP.weights(), lr=0.1) for _ in range(2))
    scheduler = schedulers.LambdaLR(other, lambda step: 1.0)
    with pytest.raises(ValueError, match="drives another optimizer"):
        override(optimizer, scheduler, lr=0.4)
    assert optimizer.param_groups[0]["lr"] == scheduler.base_lrs[0] == 0.1


@pytest.mark.newest
class TestTimm:
    def build(self, **options):
        optimizer = ADAMP.build([{"params": ADAMP.weights(), "lr_scale": 0.5}], **options)
        settings = {"lr_min": 1e-3, "warmup_t": 3, "warmup_lr_init": 1e-4}
        return optimizer, timm_schedulers.load().CosineLRScheduler(optimizer, 20, **settings)

    def rates(self, optimizer, scheduler, epochs):
        return [scheduler.step(epoch) or optimizer.param_groups[0]["lr"] for epoch in epochs]

    @pytest.mark.parametrize(("passed", "base"), [({}, 0.1), ({"lr": 0.4}, 0.4)])
    def test_a_resume_needs_no_state_of_the_scheduler(self, passed, base):
        first, resumed = self.build(lr=0.1), self.build(**passed)
        first[1].step(6)
        resumed[0].load_state_dict(first[0].state_dict())
        resume(*resumed)
        expected = self.rates(*self.build(lr=base), range(6, 12))
        present = resumed[0].param_groups[0]["lr"]
        assert [present, *self.rates(*resumed, range(7, 12))] == pytest.approx(expected)

    def test_a_scheduler_that_was_not_passed_is_noticed(self):
        optimizer, scheduler = self.build(lr=0.1)
        with pytest.raises(ValueError, match="pass it too"):
            override(optimizer, lr=0.4)
        del scheduler
        override(optimizer, lr=0.4)
        assert optimizer.param_groups[0]["lr"] == 0.4

    def test_a_scheduler_is_noticed_though_the_collector_is_frozen(self, request):
        optimizer, _scheduler = self.build(lr=0.1)
        request.addfinalizer(gc.unfreeze)
        gc.freeze()
        with pytest.raises(ValueError, match="pass it too"):
            override(optimizer, lr=0.4)
        assert id(optimizer) not in map(id, gc.get_objects())

    def test_a_time_between_epochs_is_refused(self):
        pair = self.build(lr=0.1)
        pair[1].step(6.5)
        with pytest.raises(ValueError, match=r"step\(0\)"):
            override(*pair, lr=0.4)

    @pytest.mark.parametrize("at", [2, 8])
    def test_its_plateau_moves_in_the_warm_up_and_after(self, at):
        def follow(lr, new=None):
            optimizer, seen = ADAMP.build(ADAMP.weights(), lr=lr), []
            settings = {"decay_rate": 0.5, "patience_t": 0, "warmup_t": 4, "warmup_lr_init": 1e-4}
            scheduler = timm_schedulers.load().PlateauLRScheduler(optimizer, **settings)
            for epoch in range(12):
                scheduler.step(epoch, 1.0)
                if epoch == at and new:
                    override(optimizer, scheduler, lr=new)
                seen.append(optimizer.param_groups[0]["lr"])
            return seen[at:]

        assert follow(0.1, new=0.4) == pytest.approx(follow(0.4))


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_resume_reaches_through_zero_redundancy(one_rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    first = ZeroRedundancyOptimizer(ADAMP.weights(), optim_registry.AdamP, lr=0.1, delta=0.5)
    reference = ADAMP.build(ADAMP.weights(), lr=0.1, delta=0.5)
    weights = copy.deepcopy(run(first, range(2)))
    first.consolidate_state_dict()
    second = ZeroRedundancyOptimizer(weights, optim_registry.AdamP, lr=0.4)
    second.load_state_dict(first.state_dict())
    resume(second, eps=1e-3)
    run(reference, range(2))
    reference.param_groups[0].update(lr=0.4, eps=1e-3)
    assert same(run(second, range(2, 4)), run(reference, range(2, 4)))


def test_a_group_added_to_zero_redundancy_gets_the_overridden_options(one_rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    zero = ZeroRedundancyOptimizer(ADAMP.weights(), optim_registry.AdamP, lr=0.1, delta=0.5)
    override(zero, lr=0.4, delta=0.2)
    zero.add_param_group({"params": ADAMP.weights()})
    run(zero, range(1))
    assert [(x["lr"], x["delta"]) for x in zero.optim.param_groups] == [(0.4, 0.2)] * 2


class Lookahead(torch.optim.Optimizer):
    def __init__(self, base_optimizer):
        self._base, self.param_groups = base_optimizer, base_optimizer.param_groups


class KeepsCopies(Lookahead):
    def __init__(self, base_optimizer):
        self._base, self.param_groups = base_optimizer, list(map(dict, base_optimizer.param_groups))


class Hides(torch.optim.Optimizer):
    def __init__(self, base_optimizer):
        self.step, self.defaults = base_optimizer.step, base_optimizer.defaults
        self.param_groups = base_optimizer.param_groups


def test_a_wrapper_is_seen_through_or_refused():
    optimizer = ADAMP.build(ADAMP.weights(), lr=0.4)
    optimizer.load_state_dict(ADAMP.build(ADAMP.weights(), lr=0.1).state_dict())
    for wrapper in (KeepsCopies(optimizer), Hides(optimizer), [optimizer]):
        with pytest.raises(ValueError, match="pass the optimizer that it wraps"):
            resume(wrapper)
    assert optimizer.param_groups[0]["lr"] == 0.1
    resume(Lookahead(optimizer))
    assert optimizer.param_groups[0]["lr"] == 0.4


def test_a_group_added_after_resuming_a_released_checkpoint_gets_the_saved_options():
    saved = torch.load(ROOT / "tests/checkpoints/format_1/adamp.pt", weights_only=True)
    optimizer = optim_registry.create("adamp", saved["weights"], eps=1e-3)
    optimizer.load_state_dict(saved["optimizer"])
    resume(optimizer)
    optimizer.add_param_group({"params": [torch.zeros(2)]})
    assert optimizer.param_groups[1].items() >= {"lr": 0.02, "delta": 1.5, "eps": 1e-3}.items()


@pytest.mark.parametrize(("passed", "expected"), [(0.05, 0.2), (0.03, 0.03)])
def test_a_group_added_to_a_registered_class_resumes_like_any_other(passed, expected):
    def build(rate):
        optimizer = optim_registry.create("lion", ADAMP.weights(), lr=0.1)
        optimizer.add_param_group({"params": ADAMP.weights(), "lr": rate})
        return optimizer

    # A registration cannot be undone, so torch's class borrows one of our names.
    with mock.patch.dict(registry._classes, lion=torch.optim.RAdam):
        first, second = build(0.05), build(passed)
        override(first, lr=0.4)
        second.load_state_dict(first.state_dict())
        resume(second)
    assert [group["lr"] for group in second.param_groups] == pytest.approx([0.4, expected])
