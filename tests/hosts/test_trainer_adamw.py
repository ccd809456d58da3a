"""Our Adams take over a run of the Trainer's own, and `adamw` hands it back."""

import pytest
from transformers import TrainingArguments

from optim_registry.testing.case import error, same
from trainer_runs import SIZES, groups, ours, rates, resumes, weights, weights_at

pytestmark = resumes
RECIPE = {
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "adam_beta2": 0.9,
    "lr_scheduler_type": "cosine",
    "max_grad_norm": 0.5,
    "logging_steps": 1,
}


@pytest.mark.parametrize(
    ("stock", "name"),
    [
        ("adamw_torch", "adamw"),
        ("adamw_torch_fused", "adamw"),
        ("stable_adamw", "stable_adamw_fused"),
    ],
)
def test_only_the_name_changes(stock, name, train):
    theirs = train(optim=stock, **RECIPE)
    start = weights_at(theirs, 2)
    assert error(weights(train(optim=name, **RECIPE)), weights(theirs), start) < 1e-3
    assert error(weights(train((theirs, 2), optim=name)), weights(theirs), start) < 1e-3


@pytest.mark.parametrize("stock", ["adamw_torch", "adamw_torch_fused"])
def test_adamw_goes_on_at_a_new_rate_and_hands_the_run_back(stock, train, caplog):
    first = train(optim=stock, **RECIPE)
    second = train((first, 2), optim="adamw", learning_rate=0.02, logging_steps=1)
    assert rates(second)[2:] == pytest.approx([2 * rate for rate in rates(first)[2:]])
    assert any("0.01 -> 0.02" in message for message in ours(caplog))

    third = train((second, 4), optim=stock, **RECIPE)
    assert type(third.optimizer.optimizer).__module__ == "torch.optim.adamw"
    assert rates(third) == rates(second)
    assert bool(groups(third)[0]["fused"]) == stock.endswith("fused")
    assert [x["weight_decay"] for x in groups(third)] == [0.1, 0]
    assert error(weights(third), weights(second), weights_at(second, 4)) < 1e-3


def test_a_stock_run_goes_on_in_8_bits_and_comes_back(train, monkeypatch):
    monkeypatch.setitem(SIZES, "vocab_size", 256)  # large enough for narrow state
    stock = train(optim="adamw_torch", **RECIPE)
    small = train((stock, 2), optim="adamw", optim_args="state_dtype=int8")
    assert "exp_avg_codes" in small.optimizer.state[small.model.lm_head.weight]
    assert 0 < error(weights(small), weights(stock), weights_at(stock, 2)) < 0.05
    assert same(weights(train((small, 4), optim="adamw")), weights(small))
    with pytest.raises(ValueError, match="state_dtype=float32"):
        train((small, 4), optim="adamw_torch", **RECIPE)
    wide = train((small, 4), optim="adamw", optim_args="state_dtype=float32")
    back = train((wide, 6), optim="adamw_torch", max_steps=7, **RECIPE)
    assert back.optimizer.state[back.model.lm_head.weight]["step"] == 7


def test_the_nearest_name_is_said_to_be_another_algorithm(tmp_path):
    with pytest.raises(ValueError, match=r"Did you mean 'adam.'\? It may be a different algorithm"):
        TrainingArguments(str(tmp_path), optim="adam")
