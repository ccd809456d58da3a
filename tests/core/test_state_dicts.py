"""What we save, we load; and what does not fit is refused with a ValueError."""

import copy
import io
import random
import runpy
from pathlib import Path

import adamp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.optim.lr_scheduler import OneCycleLR

import optim_registry
from optim_registry.testing.case import Case, error, run, same, set_grads, snapshot
from settings import OPTIONS

each_optimizer = pytest.mark.parametrize(
    "case", [Case(*item, "numba") for item in OPTIONS.items()], ids=lambda x: x.name
)


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def two_layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))


@each_optimizer
def test_the_last_checkpoint_of_a_linear_one_cycle_loads_and_takes_new_options(case):
    optimizer = case.build(case.weights())
    scheduler = OneCycleLR(optimizer, 0.01, 10, anneal_strategy="linear", cycle_momentum=False)
    for step in range(10):
        run(optimizer, [step])
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0
    weights, saved = snapshot(optimizer)
    resumed = case.build(weights)
    resumed.load_state_dict(through_a_file(saved))
    assert same(resumed.state_dict(), saved)
    optim_registry.override(resumed, lr=0.01, weight_decay=0.1)
    assert not same(run(resumed, [10]), snapshot(optimizer)[0])


@pytest.mark.newest
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flatten", [False, True])
@each_optimizer
def test_a_weight_without_a_gradient_survives_torchs_distributed_checkpoint(
    case, flatten, tmp_path
):
    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flatten)
    model = two_layers()
    unbroken = case.build(model)
    set_grads(list(model[0].parameters()), 0)
    unbroken.step()
    unbroken.zero_grad()
    dcp.save(
        dcp_state.get_optimizer_state_dict(model, unbroken, options=options), checkpoint_id=tmp_path
    )

    other = copy.deepcopy(model)
    resumed = case.build(other)
    saved = dcp_state.get_optimizer_state_dict(other, resumed, options=options)
    dcp.load(saved, checkpoint_id=tmp_path)
    dcp_state.set_optimizer_state_dict(other, resumed, saved, options=options)
    assert same(run(resumed, range(1, 3)), run(unbroken, range(1, 3)))


@pytest.mark.newest  # torch 2.3 asks by a step at the real rate, which no optimizer can tell apart
@each_optimizer
def test_asking_through_torchs_distributed_checkpoint_changes_no_update(case):
    model = two_layers()
    asked = case.build(model)
    assert len(dcp_state.get_optimizer_state_dict(model, asked)["state"]) == 4
    assert same(run(asked, range(3)), run(case.build(two_layers()), range(3)))


@pytest.mark.newest
def test_state_that_was_only_asked_for_does_not_pin_the_options():
    model = two_layers()
    asked = optim_registry.Adagrad(model.parameters())
    dcp_state.get_optimizer_state_dict(model, asked)
    optim_registry.override(asked, initial_accumulator_value=2.0)
    fresh = optim_registry.Adagrad(two_layers().parameters(), initial_accumulator_value=2.0)
    assert same(run(asked, range(2)), run(fresh, range(2)))


@pytest.mark.hosts
def test_fairseqs_example_continues_a_weight_that_has_had_no_gradient(monkeypatch):
    import fairseq

    # Other tests register this example's name, and fairseq takes a name only once.
    monkeypatch.setattr(fairseq.optim, "register_optimizer", lambda name: lambda cls: cls)
    folder = Path(fairseq.__file__).parent / "examples/adaptive_span"
    example = runpy.run_path(str(folder / "adagrad_with_grad_clip.py"))
    case = Case("adagrad_clip", {"grad_clip": 0.1}, "numba")
    ours = case.build(weights := case.weights())
    set_grads(weights[:1], 0)
    ours.step()
    start, saved = snapshot(ours)
    theirs = example["AdagradWithGradClip"](copy.deepcopy(start), grad_clip=0.1)
    theirs.load_state_dict(saved)
    assert error(run(theirs, range(1, 3)), run(ours, range(1, 3)), start) < 1e-5


@each_optimizer
def test_a_state_without_a_step_count_is_refused_unless_the_original_keeps_none(case):
    optimizer = case.build(case.weights())
    run(optimizer, range(2))
    _, saved = snapshot(optimizer)
    del saved["state"][1]["step"]
    if case.name == "sgdp":
        theirs = adamp.SGDP(case.weights(), lr=0.1)
        run(theirs, range(1))
        assert "step" not in theirs.state_dict()["state"][1]
    if case.name in ("sgdp", "muon"):
        optimizer.load_state_dict(saved)
        assert [state["step"] for state in optimizer.state.values()] == [2, 0]
    else:
        with pytest.raises(ValueError, match="no step count"):
            optimizer.load_state_dict(saved)


@pytest.mark.newest
class TestNames:
    case = Case("adamp", {}, "numba")

    def saved(self, *groups):
        weights = dict(zip("abc", self.case.weights([(4, 4)] * 3), strict=True))
        optimizer = self.case.build([{"params": [(x, weights[x]) for x in g]} for g in groups])
        run(optimizer, range(2))
        return optimizer, weights

    def build(self, *groups):
        def named(names):
            return list(zip(names, self.case.weights([(4, 4)] * len(names)), strict=True))

        return self.case.build([{"params": named(names)} for names in groups])

    @pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
    def test_another_order_is_matched_by_name(self, prefix):
        (first, weights), names = self.saved("abc"), [prefix + x for x in "cab"]
        second = self.build(names)
        second.load_state_dict(first.state_dict())
        (group,) = second.param_groups
        assert group["param_names"] == names
        assert same(
            [second.state[x] for x in group["params"]], [first.state[weights[x]] for x in "cab"]
        )

    def test_renamed_weights_go_by_their_places(self):
        (first, _), second = self.saved("abc"), self.build("axy")
        second.load_state_dict(first.state_dict())
        assert same(second.state_dict()["state"], first.state_dict()["state"])

    @pytest.mark.parametrize("groups", [("ac", "b"), ("bx", "c")])
    def test_a_weight_that_has_moved_otherwise_is_refused(self, groups):
        with pytest.raises(ValueError, match="where the optimizer has"):
            self.build(*groups).load_state_dict(self.saved("ab", "c")[0].state_dict())


JUNK = [
    None,
    -1,
    2.5,
    float("nan"),
    10**400,
    True,
    "text",
    b"bytes",
    [],
    [[0]],
    (),
    {},
    {0: {}},
    {1},
]
JUNK += [
    torch.ones(3),
    torch.ones(()) * 1j,
    torch.ones(5, device="meta"),
    torch.ones((), device="meta"),
]


def places_in(nest):
    """Every (container, key) of a nest of dicts and lists."""
    keys = nest if isinstance(nest, dict) else range(len(nest)) if isinstance(nest, list) else ()
    return [place for key in keys for place in [(nest, key), *places_in(nest[key])]]


@pytest.mark.parametrize("foreign", [False, True])
@each_optimizer
def test_any_damage_is_a_value_error_that_changes_nothing_or_else_is_harmless(case, foreign):
    optimizer, rng, refusals = case.build(case.weights()), random.Random(case.name), 0
    run(optimizer, range(1))
    good = snapshot(optimizer)[1]
    good["param_groups"][0] |= {"initial_lr": 0.1, "param_names": ["a", "b"]}
    if foreign:
        del good["param_groups"][0]["optim_registry"]
    before = snapshot(optimizer)[1]
    for _ in range(150):
        box = [copy.deepcopy(good)]
        container, key = rng.choice(places_in(box))
        container[key] = copy.deepcopy(rng.choice(JUNK))
        if isinstance(container, dict) and rng.random() < 0.2:
            container[rng.choice([None, 7, (1, 2)])] = container.pop(key)
        try:
            optimizer.load_state_dict(box[0])
        except ValueError:
            refusals += 1
            assert same(optimizer.state_dict(), before)
        else:
            run(optimizer, [1])
            optimizer = case.build(case.weights())
            optimizer.load_state_dict(good)
            before = snapshot(optimizer)[1]
    assert refusals > 75
