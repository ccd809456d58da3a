"""Which keys a parameter group takes."""

import pytest
import torch

import optim_registry
from optim_registry.testing.case import Case, run
from settings import OPTIONS

weights = Case("", {}, "numba").weights

REAL_KEYS = """
    lr_scale lr_mult lr_multiplier lr_ratio lr_factor lr_g d_lr base_lr peak_lr end_lr last_lr
    scheduled_lr wd_mult wd_scale weight_decay_scale weight_decay_multiplier no_weight_decay
    initial_weight_decay initial_momentum decay_mult decay_ratio no_decay decay eps_scale
    is_expert is_expert_parallel is_decoupled_lr is_last_layer use_muon moe layer_id layer_decay
    local_rank lora_rank rank r ep rl ema alpha scale step k d group_name update_proj_gap
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", OPTIONS)
def test_real_keys_are_kept_at_construction_later_and_on_load(name):
    keys = [key for key in REAL_KEYS if key not in optim_registry.get(name).options]
    own = dict.fromkeys([*keys, 0, ("a", "b")], 0.5)
    a, b, c = weights([(3,)] * 3)
    optimizer = optim_registry.create(name, [{"params": [a], **own}, {"params": [b]}])
    optimizer.param_groups[1].update(own)
    optimizer.add_param_group({"params": [c], **own})
    run(optimizer, range(1))
    loaded = optim_registry.create(name, [{"params": [x]} for x in (a, b, c)])
    loaded.load_state_dict(optimizer.state_dict())
    assert all(group.items() >= own.items() for group in loaded.param_groups)


@pytest.mark.parametrize(
    ("name", "key", "meant"),
    [
        *[("adamp", key, "lr") for key in ("lrr", "LR", "lr_", "learning_rate", "learningRate")],
        *[("adamp", key, "betas") for key in ("beta1", "beta_2", "beta", "bettas")],
        *[("sgdp", key, "weight_decay") for key in ("wd", "weight_decy", "weight-decay")],
        ("adagrad", "wieght_decy", "weight_decay"),
        ("adagrad", "esp", "eps"),
        ("adagrad_clip", "gradclip", "grad_clip"),
        ("adafactor", "betas", "beta1"),
        ("adafactor", "eps2", "eps"),
        ("sgdp", "momentun", "momentum"),
        ("auto_adam", "ams_grad", "amsgrad"),
    ],
)
def test_a_near_miss_is_refused_at_construction_and_at_the_first_step(name, key, meant):
    with pytest.raises(ValueError, match=f"{key}'. Did you mean '{meant}'"):
        optim_registry.create(name, [{"params": weights(), key: 0.5}])
    optimizer = optim_registry.create(name, weights())
    optimizer.param_groups[0][key] = 0.5
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        run(optimizer, range(1))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("adamp", {"amsgrad": True}),
        ("adamp", {"momentum": torch.tensor(0.9)}),
        ("sgdp", {"betas": [0.9, 0.99]}),
        ("adagrad", {"grad_clip": 0.1}),
        ("adafactor", {"maximize": True}),
    ],
)
def test_another_optimizers_option_is_refused_unless_it_is_off_or_set_later(name, setting):
    with pytest.raises(ValueError, match="would do nothing"):
        optim_registry.create(name, [{"params": weights(), **setting}])
    optimizer = optim_registry.create(name, [{"params": weights(), **dict.fromkeys(setting, 0)}])
    optimizer.param_groups[0].update(setting)
    run(optimizer, range(1))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0].keys() >= setting.keys()
