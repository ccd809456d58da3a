"""State in bfloat16 and in 8 bits. The contract has the tests that every rule must pass."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optim_registry
from optim_registry import Optimizer, option, override, resume
from optim_registry.sweeps import maximum, sqrt
from optim_registry.sweeps.backends.plain import pack
from optim_registry.sweeps.compiler import codes
from optim_registry.sweeps.runtime import recoding
from optim_registry.sweeps.runtime.state import wide
from optim_registry.testing.case import DRIFT, Case, available_backends, error, run, same, snapshot
from optim_registry.testing.storage import NARROW, SHAPES, state_bytes
from settings import OPTIONS

each_storage = pytest.mark.parametrize("state_dtype", NARROW)
ADAMW = Case("adamw", {}, "numba")


def follow(name, shape, gradients, state_dtype, **options):
    """The optimizer, and its one weight, after these gradients."""
    weight = torch.zeros(shape)
    optimizer = optim_registry.create(name, [weight], state_dtype=state_dtype, **options)
    for weight.grad in gradients:
        optimizer.step()
    return optimizer, weight


def noisy(scales, steps, signal=0.3):
    generator = torch.Generator().manual_seed(0)
    mean = signal * torch.randn(scales.shape, generator=generator)
    for _ in range(steps):
        yield scales * (mean + torch.randn(scales.shape, generator=generator))


def drift(name, gradients, state_dtype, **options):
    """Each element's distance from a float32 run, and how far that run has moved it."""
    gradients = list(gradients)
    ours, exact = (
        follow(name, gradients[0].shape, gradients, x, **options)[1]
        for x in (state_dtype, "float32")
    )
    return ours - exact, exact


def round_trip(values, code):
    exponents = recoding.exponents_for(recoding.largest(values, 1))
    return recoding.decoded(recoding.encoded(values, exponents, code), exponents)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(-(2.0**126), 2.0**126, width=32), min_size=1, max_size=8),
    st.sampled_from([codes.SIGNED, codes.DIVISOR, codes.SQUARE]),
)
def test_a_code_is_near_its_value_and_stays_when_coded_again(numbers, code):
    values = torch.tensor([numbers])
    values = values if code.dtype.is_signed else values.abs()
    values[values.abs() < 2.0**-50] = 0
    found, share = round_trip(values, code), values.abs() / values.abs().max()
    fine, coarse = (2.0**-12, 2.0**-34) if code.dtype.is_signed else (2.0**-25, 2.0**-71)
    gap = (found - values).abs() / values.abs()
    assert (gap[share >= fine] <= 1 / 16).all() and (gap[share >= coarse] <= 1 / 2).all()
    assert (found * values >= 0).all() and (found[values == 0] == 0).all()
    if code.keeps_nonzero:
        assert (found[values != 0] != 0).all()
    assert torch.equal(round_trip(found, code), found)


@pytest.mark.parametrize("name", OPTIONS)
def test_every_rule_stays_near_float32_for_4000_steps(name):
    torch.manual_seed(0)
    gradients = list(noisy((1.5 * torch.randn(64, 64)).exp(), 4000))
    _, exact = follow(name, (64, 64), gradients, "float32", **OPTIONS[name])
    for state_dtype in NARROW:
        _, ours = follow(name, (64, 64), gradients, state_dtype, **OPTIONS[name])
        assert 0 < (ours - exact).norm() <= DRIFT[state_dtype] * exact.norm()


@each_storage
def test_a_slow_average_and_a_growing_sum_do_not_stall(state_dtype):
    ones = torch.ones(64, 64)
    gradients = [30 * ones] + [ones] * 3000  # each later term is a thousandth of the sum
    optimizer, weight = follow("adagrad", ones.shape, gradients, state_dtype)
    assert wide(optimizer.state[weight], "sum").float().mean() == pytest.approx(3900, rel=0.02)

    gradients = [100 * ones] + [0 * ones] * 3000
    optimizer, weight = follow("adamw", ones.shape, gradients, state_dtype, betas=(0.9, 0.9999))
    average = wide(optimizer.state[weight], "exp_avg_sq").float().mean()
    assert average == pytest.approx(0.9999**3000, rel=0.02)


@each_storage
def test_rows_of_tiny_and_of_huge_gradients_are_all_followed(state_dtype):
    scales = torch.logspace(-15, 15, 16)[:, None].expand(16, 512)
    gap, moved = drift("adamw", noisy(scales, 200), state_dtype, eps=0)
    assert (gap.norm(dim=1) <= DRIFT[state_dtype] * moved.norm(dim=1)).all()


@pytest.mark.parametrize("shape", [(64, 64), (4096,)])
def test_tiny_gradients_beside_huge_ones_take_no_huge_steps(shape):
    scales = torch.logspace(-14, 4, 64).repeat(64).view(shape)
    gradients = [*noisy(scales, 100), *[0 * scales] * 20]
    gap, moved = drift("adamw", gradients, "int8", eps=0)
    assert (moved + gap).abs().max() < 2 * len(gradients) * 1e-3
    fine, coarse = scales > 10, scales > 1e-5
    assert gap[fine].norm() < DRIFT["int8"] * moved[fine].norm()
    assert gap[coarse].norm() < 0.5 * moved[coarse].norm()  # one code for each power of two


@each_storage
def test_a_rarely_touched_row_moves_as_in_float32(state_dtype):
    gradients = list(noisy(torch.ones(8, 512), 1500))
    for step, gradient in enumerate(gradients):
        gradient[0] *= 1e-4 if step % 500 == 0 else 0
        gradient[1] = 0
    gap, moved = drift("adamw", gradients, state_dtype)
    assert gap[0].norm() <= DRIFT[state_dtype] * moved[0].norm()
    assert not gap[1].any()


@pytest.mark.parametrize("backend", available_backends())
def test_the_back_ends_agree_and_a_nan_spoils_only_its_own_weight(backend):
    shapes = [(70, 67), (4100,)]
    results = []
    for case in (Case("adamw", {"state_dtype": "int8"}, x) for x in ("numba", backend)):
        with case.active():
            weights = case.weights(shapes, torch.bfloat16)
            optimizer = case.build(weights, lr=0.05)
            run(optimizer, [0])
            for weight in weights:
                weight.grad.view(-1)[0] = math.nan
            optimizer.step()
            results.append([x.flatten()[1:] for x in run(optimizer, [2])])
    start = [x.flatten()[1:] for x in case.weights(shapes, torch.bfloat16)]
    assert error(*results, start) < 2e-3


@each_storage
def test_any_shape_and_memory_order_steps(state_dtype):
    shapes = [(4096, 1), (1, 4096), (2000, 3), (4099,), (32, 16, 3, 3), (3, 40, 50), (7,), (0, 5)]
    weights = [x.detach() for x in ADAMW.weights(shapes)]
    weights[4] = weights[4].contiguous(memory_format=torch.channels_last)
    weights[5] = weights[5].mT.contiguous().mT
    exact = run(ADAMW.build(ADAMW.weights(shapes)), range(5))
    run(ADAMW.build(weights, state_dtype=state_dtype), range(5))
    for ours, theirs, start in zip(weights[:-1], exact, ADAMW.weights(shapes), strict=False):
        assert error([ours], [theirs], [start]) < DRIFT[state_dtype]


@pytest.mark.parametrize("name", ["adamw", "adamp", "adafactor"])
def test_plain_torch_takes_a_large_weight_in_bands(name, monkeypatch):
    case, shapes = Case(name, OPTIONS[name], "torch"), [(70, 67), (4100,), (3, 40, 50)]
    whole = run(case.build(case.weights(shapes), state_dtype="int8"), range(3))
    monkeypatch.setattr(pack, "_BAND", 1000)
    optimizer = case.build(case.weights(shapes), state_dtype="int8")
    assert error(run(optimizer, range(3)), whole, case.weights(shapes)) < 2e-3
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 8 * 40 * 50


def test_a_checkpoint_does_not_depend_on_the_memory_order():
    (weight,) = ADAMW.weights([(32, 16, 3, 3)])
    turned = weight.detach().contiguous(memory_format=torch.channels_last)
    source, target = (ADAMW.build([x], state_dtype="int8") for x in (turned, weight))
    run(source, range(2))
    target.load_state_dict(source.state_dict())
    assert same(target.state_dict()["state"], source.state_dict()["state"])


@pytest.mark.parametrize("columns", [4, 16])
def test_sparse_gradients_leave_other_rows_as_they_are(columns):
    table = torch.nn.Embedding(1024, columns, sparse=True)
    optimizer = optim_registry.create("adagrad", table, state_dtype="int8")
    sums = []
    for row, size in ((3, 1.0), (5, 16.0)):
        optimizer.zero_grad()
        (size * table(torch.tensor([row])).sum()).backward()
        optimizer.step()
        sums.append(wide(optimizer.state[table.weight], "sum"))
    assert (sums[1][3] == 1).all() and (sums[1][5] == 256).all()
    assert sums[1].count_nonzero() == 2 * columns


@pytest.mark.parametrize(("state_dtype", "most"), [("bfloat16", 4.0), ("int8", 2.13)])
@pytest.mark.parametrize("shape", [(768, 64), (512, 16), (9000, 2), (64, 64, 3, 3), (5000,)])
def test_adamw_takes_this_many_bytes_a_weight(state_dtype, most, shape):
    optimizer, weight = follow("adamw", shape, [torch.ones(shape)], state_dtype)
    assert state_bytes(optimizer) <= most * weight.numel()
    assert len(pickle.dumps(optimizer.state_dict())) < state_bytes(optimizer) + 4000


@each_storage
def test_small_and_float64_weights_keep_wide_state(state_dtype):
    weights = [*ADAMW.weights([(63, 65)]), *ADAMW.weights(SHAPES, torch.float64)]
    optimizer = ADAMW.build(weights, state_dtype=state_dtype)
    for weight in run(optimizer, [0]):
        assert optimizer.state[weight]["exp_avg_sq"].dtype == weight.dtype


class Plugin(Optimizer):
    lr: float = option(default=0.1, help="Learning rate.")

    @staticmethod
    def rule(x, o):
        g = x.grad
        mean = x.store("mean", 0.9 * x.state("mean") + g)
        power = x.store("power", 0.9 * x.state("power", initial=0.1) + 0.1 * g * g)
        peak = x.store("peak", maximum(0.9 * x.state("peak"), abs(g)))
        declared = x.store("declared", x.state("declared", square=True) + g * g)
        total = x.store("total", x.state("total", exact=True) + g)
        start = x.state("start", initial=x.weight)
        step = mean / sqrt(power + 1e-8) + sqrt(9 + mean) / (peak + 1) + declared + total
        x.weight = start - o.lr * step


def test_a_plugins_states_each_get_the_code_that_suits_them():
    optimizer = Plugin(ADAMW.weights(SHAPES), state_dtype="int8", fused=False)
    (weight,) = run(optimizer, range(2), scale=0.1)
    dtypes = {key: x.dtype for key, x in optimizer.state[weight].items() if torch.is_tensor(x)}
    assert {key: x for key, x in dtypes.items() if not key.endswith("_exponents")} == {
        "mean_codes": torch.int8,
        "power_codes": torch.uint8,
        "peak_codes": torch.int8,
        "declared_codes": torch.uint8,
        "total": torch.float32,
        "start": torch.float32,
    }
    exact = run(Plugin(ADAMW.weights(SHAPES), fused=False), range(2), scale=0.1)
    assert error([weight], exact, ADAMW.weights(SHAPES)) < 0.05


@each_storage
def test_an_unstepped_state_dict_loads_as_no_state(state_dtype):
    options = {"state_dtype": state_dtype, "initial_accumulator_value": 0.1}
    optimizer = optim_registry.create("adagrad", ADAMW.weights(SHAPES), **options)
    saved = optimizer.state_dict()
    assert wide(saved["state"][0], "sum").float().mean() == pytest.approx(0.1, rel=1 / 16)
    optimizer.load_state_dict(saved)
    assert not optimizer.state


def test_groups_may_differ_and_a_write_to_a_group_counts():
    first, second = ADAMW.weights(SHAPES * 2)
    optimizer = ADAMW.build([{"params": [first], "state_dtype": " INT8 "}, {"params": [second]}])
    run(optimizer, range(2))
    assert "exp_avg" not in optimizer.state[first] and "exp_avg" in optimizer.state[second]
    for group, state_dtype in zip(optimizer.param_groups, (torch.bfloat16, "int8"), strict=True):
        group["state_dtype"] = state_dtype
    saved = optimizer.state_dict()["state"]
    assert saved[0]["exp_avg"].dtype == torch.bfloat16 and saved[1]["exp_avg_codes"].any()
    exact = run(ADAMW.build(ADAMW.weights(SHAPES * 2)), range(4))
    assert error(run(optimizer, range(2, 4)), exact, ADAMW.weights(SHAPES * 2)) < 0.05
    assert optimizer.state[first].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert "exp_avg" not in optimizer.state[second]


@pytest.mark.parametrize("passed", [{}, {"state_dtype": "float32"}])
def test_a_resume_keeps_the_storage_unless_another_is_passed(passed):
    earlier = ADAMW.build(ADAMW.weights(SHAPES), state_dtype="int8")
    (weight,) = copy.deepcopy(run(earlier, range(2)))
    later = ADAMW.build([weight], **passed)
    later.load_state_dict(earlier.state_dict())
    resume(later)
    assert ("exp_avg" in later.state[weight]) == bool(passed)
    (entry,) = earlier.state.values()
    assert torch.equal(wide(later.state[weight], "exp_avg_sq"), wide(entry, "exp_avg_sq"))


def test_torchs_run_goes_on_in_8_bits_and_comes_back():
    unbroken, stock = (torch.optim.AdamW(ADAMW.weights(SHAPES)) for _ in range(2))
    ours = ADAMW.build(run(stock, range(5)), state_dtype="int8")
    ours.load_state_dict(stock.state_dict())
    assert state_bytes(ours) < 0.26 * state_bytes(stock)
    run(ours, range(5, 10))
    override(ours, state_dtype="float32")
    stock.load_state_dict(ours.state_dict())
    assert error(run(stock, range(10, 15)), run(unbroken, range(15)), ADAMW.weights(SHAPES)) < 0.03


def optimis_stable_adamw(weights):
    import optimi

    return optimi.StableAdamW(weights, lr=1e-3, triton=False)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("adamw", torch.optim.AdamW),
        ("adagrad", torch.optim.Adagrad),
        pytest.param("stable_adamw", optimis_stable_adamw, marks=pytest.mark.newest),
    ],
)
def test_another_library_fails_on_8_bit_state(name, other):
    ours = optim_registry.create(name, ADAMW.weights(SHAPES), state_dtype="int8")
    theirs = other(run(ours, range(2)))
    with pytest.raises((AttributeError, KeyError, TypeError)):
        theirs.load_state_dict(ours.state_dict())
        run(theirs, [2])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x.update(exp_avg_codes=x["exp_avg_codes"].float()), "has been cast"),
        (lambda x: x.update(exp_avg_codes=x["exp_avg_codes"][1:]), "has shape"),
        (lambda x: x.update(exp_avg_exponents=x["exp_avg_exponents"][1:]), "has shape"),
        (lambda x: x.pop("exp_avg_exponents"), "needs two tensors"),
        (lambda x: x.pop("exp_avg_codes"), "codes are missing"),
    ],
)
def test_damaged_codes_are_refused_and_change_nothing(damage, message):
    optimizer = ADAMW.build(ADAMW.weights(SHAPES), state_dtype="int8")
    run(optimizer, range(2))
    before, (_, saved) = snapshot(optimizer), snapshot(optimizer)
    damage(saved["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert same(snapshot(optimizer), before)


@pytest.mark.newest
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_a_new_optimizer_reads_distributed_checkpoints_with_and_without_the_option(
    state_dtype, flatten, tmp_path
):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as api

    model, how = torch.nn.Linear(64, 64), api.StateDictOptions(flatten_optimizer_state_dict=flatten)
    earlier = ADAMW.build(model, state_dtype=state_dtype or "float32")
    run(earlier, range(2))
    model.zero_grad()
    assert ("state_dtype" in earlier.state_dict()["param_groups"][0]) == bool(state_dtype)
    dcp.save(api.get_optimizer_state_dict(model, earlier, options=how), checkpoint_id=tmp_path)

    later = ADAMW.build(model)
    saved = api.get_optimizer_state_dict(model, later, options=how)
    dcp.load(saved, checkpoint_id=tmp_path)
    api.set_optimizer_state_dict(model, later, saved, options=how)
    assert same(later.state[model.weight], earlier.state[model.weight])
    assert later.param_groups[0]["state_dtype"] == (state_dtype or "float32")


@pytest.mark.newest
@pytest.mark.parametrize("kind", [torch.optim.AdamW, optim_registry.AdamW])
def test_a_full_state_dict_goes_on_with_what_this_run_passed(kind):
    from torch.distributed.checkpoint import state_dict as api

    model, how = torch.nn.Linear(64, 64), api.StateDictOptions(full_state_dict=True)
    earlier = kind(model.parameters(), lr=0.5)
    run(earlier, range(2))
    model.zero_grad()
    saved = api.get_optimizer_state_dict(model, earlier, options=how)
    later = ADAMW.build(model, lr=0.25)
    if kind is torch.optim.AdamW:  # torch wants no option that the new optimizer lacks
        for key in saved["param_groups"][0].keys() - later.param_groups[0].keys():
            del saved["param_groups"][0][key]
    api.set_optimizer_state_dict(model, later, saved, options=how)
    resume(later)
    assert later.param_groups[0]["lr"] == 0.25 and later.state[model.weight]["step"] == 2


@pytest.mark.newest
def test_8_bit_state_can_be_flattened():
    from torch.distributed.checkpoint import state_dict as api

    model, how = torch.nn.Linear(64, 64), api.StateDictOptions(flatten_optimizer_state_dict=True)
    earlier, later = (ADAMW.build(model, state_dtype="int8") for _ in range(2))
    run(earlier, range(2))
    model.zero_grad()
    saved = api.get_optimizer_state_dict(model, earlier, options=how)
    api.set_optimizer_state_dict(model, later, saved, options=how)
    assert same(later.state[model.weight], earlier.state[model.weight])
