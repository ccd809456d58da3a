import copy

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import optim_registry
from optim_registry import hosts, override, resume
from optim_registry.checkpoints import record
from optim_registry.resuming.committing import commit
from optim_registry.resuming.deciding import decide
from optim_registry.testing.case import Case, run, same, snapshot
from settings import CHANGED, OPTIONS

ADAMP = Case("adamp", {}, "numba")
SCHEDULES = {
    "lambda": lambda x, _: schedulers.LambdaLR(x, lambda step: step / 10),
    "step": lambda x, _: schedulers.StepLR(x, 2, 0.5),
    "multiplicative": lambda x, _: schedulers.MultiplicativeLR(x, lambda _: 0.9),
    "cosine": lambda x, _: schedulers.CosineAnnealingLR(x, 12, eta_min=0.01),
    "restarts": lambda x, _: schedulers.CosineAnnealingWarmRestarts(x, 4, eta_min=0.01),
    "plateau": lambda x, _: schedulers.ReduceLROnPlateau(x, patience=1),
    "one cycle": lambda x, lr: schedulers.OneCycleLR(x, lr, total_steps=20),
    "cyclic": lambda x, lr: schedulers.CyclicLR(x, lr, 3 * lr, step_size_up=4),
    "sequential": lambda x, _: schedulers.SequentialLR(
        x, [schedulers.LinearLR(x, 0.1, total_iters=7), schedulers.ExponentialLR(x, 0.5)], [7]
    ),
    "chained": lambda x, _: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(x, 0.5, 7), schedulers.ExponentialLR(x, 0.9)]
    ),
}


def rates(optimizer, scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if isinstance(scheduler, schedulers.ReduceLROnPlateau):
            scheduler.step(metrics=1.0)
        else:
            scheduler.step()
    return seen


def scheduled(schedule, lr):
    optimizer = ADAMP.build(ADAMP.weights(), lr=lr)
    return optimizer, SCHEDULES[schedule](optimizer, lr)


def restored(case, optimizer, **options):
    weights, saved = snapshot(optimizer)
    other = optim_registry.create(case.name, weights, **options)
    other.load_state_dict(saved)
    return other


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("how", ["override", "argument"])
def test_a_new_rate_holds_at_the_schedules_position(schedule, how):
    pair = scheduled(schedule, 0.1)
    rates(*pair, 5)
    if how == "override":
        override(*pair, lr=0.4)
    else:
        saved, pair = [copy.deepcopy(x.state_dict()) for x in pair], scheduled(schedule, 0.4)
        for target, state in zip(pair, saved, strict=True):
            target.load_state_dict(state)
        resume(*pair)
    assert rates(*pair, 6) == pytest.approx(rates(*scheduled(schedule, 0.4), 11)[5:])


@pytest.mark.parametrize("schedule", [x for x in SCHEDULES if x != "plateau"])  # it saves no base
@pytest.mark.parametrize("as_tensor", [False, True])
def test_only_the_class_changes_from_torchs_adamw(schedule, as_tensor, caplog):
    def build(cls, lr):  # the cycles ignore the optimizer's rate, and its first beta
        optimizer = cls(ADAMP.weights(), lr=lr, betas=(0.8, 0.9))
        return optimizer, SCHEDULES[schedule](optimizer, 0.25)

    theirs = build(torch.optim.AdamW, torch.tensor(0.1) if as_tensor else 0.1)
    rates(*theirs, 5)
    ours = build(optim_registry.AdamW, 0.1)
    for target, source in zip(ours, theirs, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    resume(*ours)
    assert not caplog.records
    for _ in range(6):
        assert float(*rates(*ours, 1)) == pytest.approx(float(*rates(*theirs, 1)))


@pytest.mark.newest  # older schedulers put a new tensor into the group
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("how", ["override", "argument"])
def test_a_tensor_that_groups_share_follows_the_schedule_and_a_new_rate(schedule, how):
    def build(number):
        rate = torch.tensor(number, dtype=torch.float64)
        groups = [{"params": [x]} for x in ADAMP.weights()]
        if schedule == "plateau":  # torch itself would lower the tensor once for each group
            del groups[1]
        optimizer = ADAMP.build(groups, lr=rate)
        return rate, (optimizer, SCHEDULES[schedule](optimizer, number))

    rate, pair = build(0.1)
    rates(*pair, 5)
    if how == "override":
        override(*pair, lr=0.4)
    else:
        saved = [copy.deepcopy(x.state_dict()) for x in pair]
        rate, pair = build(0.4)
        for target, state in zip(pair, saved, strict=True):
            target.load_state_dict(state)
        resume(*pair)
    for expected in rates(*scheduled(schedule, 0.4), 11)[5:]:
        assert all(group["lr"] is rate for group in pair[0].param_groups)
        assert rate.item() == pytest.approx(expected)
        rates(*pair, 1)


def test_a_forgotten_scheduler_is_refused():
    optimizer, _ = scheduled("lambda", 0.1)
    with pytest.raises(ValueError, match="scheduler"):
        override(optimizer, lr=0.2)


def test_groups_keep_their_ratios_and_their_exemption():
    a, b = ADAMP.weights()
    groups = [{"params": [a], "lr": 0.01}, {"params": [b], "weight_decay": 0}]
    optimizer = ADAMP.build(groups, lr=0.1, weight_decay=0.3)
    for decay in (0.5, 0.0, 0.2):
        override(optimizer, lr=0.5, weight_decay=decay)
        assert [x["lr"] for x in optimizer.param_groups] == pytest.approx([0.05, 0.5])
        assert [x["weight_decay"] for x in optimizer.param_groups] == [decay, 0]


@pytest.mark.parametrize("name", CHANGED)
def test_passed_wins_and_omitted_is_kept(name, caplog):
    case = Case(name, OPTIONS[name], "numba")
    reference = case.build(case.weights(), lr=0.01, stochastic_rounding=False)
    run(reference, range(2))
    resumed = restored(case, reference, **CHANGED[name])
    assert same(snapshot(resumed), snapshot(reference))  # a bare load: the checkpoint wins
    resume(resumed)
    reference.param_groups[0].update(CHANGED[name])
    assert same(run(resumed, range(2, 4)), run(reference, range(2, 4)))
    ((key, value),) = CHANGED[name].items()
    messages = [message for message in caplog.messages if "orthogonalises" not in message]
    assert messages == [f"{name}: {key} {OPTIONS[name][key]} -> {value}"]


def test_an_override_outlives_a_resume_with_the_old_arguments(caplog):
    optimizer = ADAMP.build(ADAMP.weights(), lr=0.1, delta=0.2)
    override(optimizer, lr=0.05, delta=0.3)
    again = restored(ADAMP, optimizer, lr=0.1, delta=0.2)
    resume(again)
    assert (again.param_groups[0]["lr"], again.param_groups[0]["delta"]) == (0.05, 0.3)
    assert "delta keeps its saved 0.3" in caplog.text
    last = restored(ADAMP, again, lr=0.1, delta=0.4)
    resume(last, lr="2e-2")
    assert (last.param_groups[0]["lr"], last.param_groups[0]["delta"]) == (0.02, 0.4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("adafactor", {"factor_by": "channels"}, "cannot change factor_by"),
        ("adafactor", {"weight_decay": 0.1, "beta1": 0.9}, "cannot change beta1"),
        ("adafactor", {"warmup_init": True, "relative_step": False}, "warmup_init"),
        ("adagrad", {"initial_accumulator_value": 1}, "cannot change initial_accumulator_value"),
        ("auto_adam", {"amsgrad": True}, "cannot change amsgrad"),
        ("adamp", {"beta": 0.5}, "Did you mean 'betas'"),
        ("adamp", {"eps": -1}, "eps must be"),
    ],
)
def test_an_impossible_change_is_refused_whole(name, change, message):
    case = Case(name, {}, "numba")
    optimizer = case.build(case.weights([(4, 2, 3, 3)]))
    run(optimizer, range(1))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        override(optimizer, lr=0.5, **change)
    assert same(snapshot(optimizer), before)


def test_dropping_momentum_frees_it():
    case = Case("adafactor", {"beta1": 0.9}, "numba")
    optimizer = case.build(case.weights())
    run(optimizer, range(1))
    override(optimizer, beta1=None)
    assert not any("exp_avg" in state for state in restored(case, optimizer).state.values())


def test_override_serves_any_optimizer():
    optimizer = torch.optim.SGD(ADAMP.weights(), lr=0.1, momentum=0.5)
    override(optimizer, schedulers.ConstantLR(optimizer, 0.5), lr=0.4, momentum="0.9")
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.2, 0.9)


def test_a_repeated_override_changes_nothing_more():
    def build():
        a, b = ADAMP.weights()
        return ADAMP.build([{"params": [a], "lr": 0.01}, {"params": [b]}], lr=0.1)

    first, second = build(), build()
    resume(first, lr=0.05)
    second.load_state_dict(first.state_dict())
    resume(second, lr=0.05)
    assert [x["lr"] for x in second.param_groups] == pytest.approx([0.005, 0.05])
    with pytest.raises(ValueError, match="ratios"):
        override(second, lr=0)


def test_without_its_old_scheduler_a_new_rate_is_the_rate():
    optimizer, _ = scheduled("lambda", 0.1)  # which has set the rate to 0
    resumed = restored(ADAMP, optimizer, lr=0.01)
    resume(resumed)
    assert resumed.param_groups[0]["lr"] == 0.01


def test_an_override_also_wins_over_a_later_resume():
    resumed = restored(ADAMP, ADAMP.build(ADAMP.weights(), lr=0.1), lr=0.2)
    override(resumed, lr=0.05)
    resume(resumed)
    assert resumed.param_groups[0]["lr"] == 0.05


def test_a_schedulers_own_limits_hold():
    with pytest.raises(ValueError, match="position"):
        override(*scheduled("step", 0.1), lr=0)
    with pytest.raises(ValueError, match="cycle_momentum"):
        override(*scheduled("one cycle", 0.1), betas=(0.5, 0.9))
    optimizer = ADAMP.build(ADAMP.weights(), lr=0.1)
    plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, min_lr=0.01)
    rates(optimizer, plateau, 4)
    override(optimizer, plateau, lr=0.02)
    assert optimizer.param_groups[0]["lr"] == 0.01


def test_an_overridden_original_and_its_labels_still_cross_over():
    theirs = torch.optim.Adagrad([{"params": ADAMP.weights(), "layer": 3}])
    ours = optim_registry.Adagrad(ADAMP.weights())
    ours.param_groups[0]["layer"] = 3
    for source, target, rate in ((theirs, ours, 0.5), (ours, theirs, 0.25)):
        override(source, lr=rate)
        target.load_state_dict(source.state_dict())
        assert target.param_groups[0]["lr"] == rate
    override(theirs, lr=0.1)  # its group now holds our record
    assert theirs.param_groups[0]["lr"] == 0.1
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0].items() >= {"lr": 0.1, "layer": 3}.items()
    assert record.base_rate(ours.param_groups[0]) == 0.1


def test_deciding_changes_nothing_until_it_is_committed(caplog):
    case = Case("adafactor", {"beta1": 0.9}, "numba")
    optimizer = case.build(case.weights(), lr=0.1)
    scheduler = schedulers.StepLR(optimizer, 1, 0.5)
    run(optimizer, range(1))
    scheduler.step()

    def everything():
        return snapshot(optimizer), copy.deepcopy([optimizer.defaults, scheduler.state_dict()])

    before = everything()
    decision = decide(optimizer, scheduler, hosts.Request(), {"lr": 0.4, "beta1": None})
    assert [group.changes for group in decision.groups] == [{"lr": 0.4, "beta1": None}]
    assert same(everything(), before) and not caplog.messages
    commit(decision)
    assert scheduler.get_last_lr() == [0.2]
    assert not any("exp_avg" in state for state in optimizer.state.values())


def test_a_new_family_of_schedulers_is_one_class():
    class Halving:
        def __init__(self, optimizer):
            self.group = optimizer.param_groups[0]
            self.start, self.steps = self.group["lr"], 0

        def step(self):
            self.steps += 1
            self.group["lr"] = self.start / 2**self.steps

    class HalvingSchedule(hosts.Schedule):
        handles = (f"{Halving.__module__}.{Halving.__qualname__}",)

        def move_own_rates(self, move, group):
            self.scheduler.start = move.new

    optimizer = ADAMP.build(ADAMP.weights(), lr=0.1)
    scheduler = Halving(optimizer)
    rates(optimizer, scheduler, 1)
    override(optimizer, scheduler, lr=0.8)
    assert rates(optimizer, scheduler, 3) == pytest.approx([0.4, 0.2, 0.1])


def test_a_scheduler_of_no_known_family_moves_by_its_base_rates():
    class Harmonic(schedulers.LRScheduler):
        def get_lr(self):
            return [rate / (self.last_epoch + 1) for rate in self.base_lrs]

    optimizer = ADAMP.build(ADAMP.weights(), lr=0.1)
    scheduler = Harmonic(optimizer)
    rates(optimizer, scheduler, 1)
    override(optimizer, scheduler, lr=0.6)
    assert rates(optimizer, scheduler, 2) == pytest.approx([0.3, 0.2])


def test_if_all_groups_were_built_without_decay_a_new_one_spares_biases():
    layer = torch.nn.Linear(2, 2)
    optimizer = ADAMP.build([{"params": [x], "weight_decay": 0} for x in layer.parameters()])
    override(optimizer, weight_decay=0.1)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]
