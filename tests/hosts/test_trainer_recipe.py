"""A resumed Trainer keeps the whole recipe, and its records show what ran."""

import os
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.training_args import OptimizerNames

import optim_registry
from optim_registry import registry
from optim_registry.testing.case import same
from optim_registry_transformers import names
from trainer_runs import (
    QUIET,
    ROWS,
    WARM_UP_RATIO,
    groups,
    ours,
    rates,
    resumes,
    saved_arguments,
    weights,
)

pytestmark = resumes

RECIPE = {
    "learning_rate": 0.02,
    "weight_decay": 0.1,
    "adam_beta1": 0.5,
    "adam_beta2": 0.75,
    "adam_epsilon": 1e-4,
    "optim_args": "Nesterov=true, delta=0.5",
    "lr_scheduler_type": "polynomial",
    "lr_scheduler_kwargs": {"lr_end": 1e-3},
    WARM_UP_RATIO: 0.5,
    "max_grad_norm": 0.1,
}


def recipe_in(args):
    return {field: getattr(args, field) for field in RECIPE}


def base_rates(trainer):
    return [group["initial_lr"] for group in groups(trainer)]


def arguments_file(trainer, step):
    return Path(trainer.args.output_dir, f"checkpoint-{step}", "training_args.bin")


def as_the_release_saved(trainer, step, **shown):
    """Release 0.1.0 kept no notes that we read, and left omitted fields at their defaults."""
    args = saved_arguments(trainer, step)
    attributes = {key: x for key, x in vars(args).items() if "optim_registry" not in key}
    args.__dict__ = attributes | shown
    torch.save(args, arguments_file(trainer, step))


@pytest.fixture
def unbroken(train):
    return train(optim="adamp", **RECIPE)


def test_a_chain_of_bare_resumes_keeps_and_shows_everything(unbroken, train, caplog):
    class Logger(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.seen = recipe_in(args)

    logger = Logger()
    last = train(
        (train((unbroken, 2), optim="adamp"), 4), optim="adamp", extra={"callbacks": [logger]}
    )
    assert same(weights(last), weights(unbroken)) and not ours(caplog)
    assert recipe_in(last.args) == recipe_in(saved_arguments(last, 6)) == logger.seen == RECIPE
    last.create_model_card()
    card = Path(last.args.output_dir, "README.md").read_text()
    assert "learning_rate: 0.02" in card and "betas=(0.5,0.75)" in card and "polynomial" in card


def test_what_is_passed_wins_and_is_logged_once(unbroken, train, caplog):
    changes = {"adam_beta1": 0.9, "max_grad_norm": 1.0, WARM_UP_RATIO: 0, "weight_decay": 0.0}
    resumed = train((unbroken, 4), optim="adamp", optim_args="delta=0.25", **changes)
    assert sorted(ours(caplog)) == [
        "adamp: betas (0.5, 0.75) -> (0.9, 0.75)",
        "adamp: delta 0.5 -> 0.25",
        "adamp: weight_decay 0.1 -> 0.0 (groups [0])",
        "max_grad_norm 0.1 -> 1.0",
        f"the schedule changed: {WARM_UP_RATIO} 0.5 -> 0",
    ]
    assert recipe_in(resumed.args) == RECIPE | changes | {"optim_args": "delta=0.25, nesterov=True"}


def test_a_passed_beta_wins_over_the_saved_optim_args(train):
    first = train(optim="adamp", optim_args="betas=(0.5, 0.75)")
    assert (first.args.adam_beta1, first.args.adam_beta2) == (0.5, 0.75)
    assert groups(train((first, 4), optim="adamp", adam_beta2=0.999))[0]["betas"] == (0.5, 0.999)


def test_the_last_checkpoint_and_one_named_in_the_arguments(unbroken, train):
    class Latest(Trainer):
        def train(self):
            self.args.output_dir = unbroken.args.output_dir
            return super().train(resume_from_checkpoint=True)

    class Named(Trainer):
        def train(self):
            return super().train(self.args.resume_from_checkpoint)

    path = arguments_file(unbroken, 4).parent
    named = train(kinds=(Named, TrainingArguments), optim="adamp", resume_from_checkpoint=str(path))
    latest = train(kinds=(Latest, TrainingArguments), optim="adamp", max_steps=7)
    assert recipe_in(named.args) == recipe_in(latest.args) == RECIPE


def test_an_override_is_recorded_and_kept(train):
    class Override(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, lr_scheduler, **_):
            if state.global_step == 1:
                optim_registry.override(optimizer, lr_scheduler, lr=0.01, weight_decay=0.3, delta=2)

    first = train(optim="adamp", **RECIPE, extra={"callbacks": [Override()]})
    resumed = train((train((first, 2), optim="adamp"), 4), optim="adamp")
    assert same(weights(resumed), weights(first))
    for args in (saved_arguments(first, 2), resumed.args):
        assert (args.learning_rate, args.weight_decay) == (0.01, 0.3)
        assert "delta=2.0" in args.optim_args


def test_the_same_trainer_takes_each_checkpoints_recipe(unbroken, train):
    other = train(optim="adamp", learning_rate=0.01)
    trainer = train((unbroken, 4), optim="adamp")
    trainer.train(arguments_file(other, 4).parent)
    assert same(weights(trainer), weights(other))
    assert recipe_in(trainer.args) == recipe_in(other.args)

    trainer.train(arguments_file(unbroken, 4).parent)
    trainer.args.lr_scheduler_kwargs["lr_end"] = 0.01
    trainer.train(arguments_file(unbroken, 4).parent)
    assert groups(trainer)[0]["lr"] == pytest.approx(0.01)


def test_a_further_call_without_a_checkpoint_runs_what_the_arguments_show(train):
    trainer = train(optim="adamp", learning_rate=0.02, optim_args="delta=0.5", logging_steps=1)
    trainer.args.learning_rate, trainer.args.weight_decay = 0.01, 0.2
    trainer.args.optim_args = None
    trainer.train()
    assert rates(trainer)[0] == 0.01
    assert [(x["weight_decay"], x["delta"]) for x in groups(trainer)] == [(0.2, 0.1), (0, 0.1)]
    assert {state["step"] for state in trainer.optimizer.state.values()} == {12}


def test_with_model_init_a_further_call_may_change_any_option(train):
    first = train(optim="adamw")
    trainer = Trainer(model_init=lambda: first.model, args=first.args, train_dataset=ROWS)
    trainer.train()
    trainer.args.optim_args = "amsgrad=True"
    trainer.train()
    assert groups(trainer)[0]["amsgrad"]


class CreatesEarly(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.create_optimizer()


def test_an_optimizer_that_was_created_before_the_resume_keeps_what_is_omitted(unbroken, train):
    kinds = CreatesEarly, TrainingArguments
    resumed = train((unbroken, 2), kinds=kinds, optim="adamp")
    assert same(weights(resumed), weights(unbroken))
    assert same(weights(train((resumed, 4), optim="adamp")), weights(unbroken))
    slower = train((unbroken, 2), kinds=kinds, optim="adamp", learning_rate=0.01)
    assert base_rates(slower) == [0.01, 0.01] and groups(slower)[0]["weight_decay"] == 0.1


def test_an_optimizer_that_was_handed_over_may_ask_for_the_trainers_defaults(train):
    def trainer_with(**options):
        optimizer = optim_registry.create("adamw", first.model, **options)
        return Trainer(first.model, args, train_dataset=ROWS, optimizers=(optimizer, None))

    first = train(optim="adamw")
    args = first.args
    trainer_with(lr=0.02, weight_decay=0.1).train()
    args = TrainingArguments(args.output_dir, optim="adamw", max_steps=4, **QUIET)
    resumed = trainer_with(lr=args.learning_rate, weight_decay=0.0)
    resumed.train(arguments_file(first, 2).parent)
    assert groups(resumed)[0].items() >= {"initial_lr": 5e-5, "weight_decay": 0.0}.items()


class TwoRates(Trainer):
    def create_optimizer(self, model=None):
        cls, options = self.get_optimizer_cls_and_kwargs(self.args)
        body = {"params": self.model.model.parameters(), "lr": 0.1 * self.args.learning_rate}
        head = {"params": self.model.lm_head.parameters()}
        self.optimizer = cls([body, head], momentum=0.5, **options)
        return self.optimizer


class TwoRatesOnce(TwoRates):
    """Keeps an optimizer that it already has, as the Trainer does."""

    def create_optimizer(self, model=None):
        return self.optimizer or super().create_optimizer(model)


def test_rates_that_a_subclass_derives_before_the_resume_are_kept(train):
    class Early(CreatesEarly, TwoRatesOnce):
        pass

    options = {"kinds": (Early, TrainingArguments), "optim": "sgdp"}
    first = train(learning_rate=0.02, **options)
    assert same(weights(train((first, 2), **options)), weights(first))


def test_an_optimizer_that_is_assigned_to_a_subclass_keeps_its_rates(train):
    class Assigns(TwoRatesOnce):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            parts = self.model.model, self.model.lm_head
            own = [{"params": part.parameters()} for part in parts]
            self.optimizer = optim_registry.create("sgdp", own, lr=0.003)

    first = train(kinds=(TwoRates, TrainingArguments), optim="sgdp", learning_rate=0.02)
    resumed = train((first, 2), kinds=(Assigns, TrainingArguments), optim="sgdp")
    assert base_rates(resumed) == [0.003, 0.003]


@pytest.mark.parametrize("by_the_release", [False, True])
def test_groups_keep_their_rates_or_their_ratio(by_the_release, train):
    common = {"kinds": (TwoRates, TrainingArguments), "optim": "sgdp"}
    first = train(**common, learning_rate=1e-3)
    if by_the_release:
        as_the_release_saved(first, 4, learning_rate=5e-5)
    kept = train((first, 4), **common)
    assert kept.args.optim_args is None
    assert same(weights(kept), weights(first)) and kept.args.learning_rate == 1e-3
    assert base_rates(train((first, 4), **common, learning_rate=5e-5)) == pytest.approx(
        [5e-6, 5e-5]
    )


def test_the_groups_outrank_arguments_that_never_ran(unbroken, train, caplog):
    defaults = recipe_in(TrainingArguments("unused", use_cpu=True))
    as_the_release_saved(unbroken, 2, **dict(list(defaults.items())[:6]))
    resumed = train((unbroken, 2), optim="adamp")
    assert same(weights(resumed), weights(unbroken)) and not ours(caplog)
    assert recipe_in(resumed.args) == RECIPE | {"optim_args": "delta=0.5, nesterov=True"}


def test_a_warm_up_ratio_of_version_4_is_kept(unbroken, train):
    as_the_release_saved(unbroken, 2, warmup_steps=0, warmup_ratio=0.5)
    assert same(weights(train((unbroken, 2), optim="adamp")), weights(unbroken))


def test_a_class_and_keywords_keep_the_schedule_too(train):
    def choice(**options):
        return {"optimizer_cls_and_kwargs": (optim_registry.get("sgdp"), options)}

    recipe = {"lr_scheduler_type": "cosine", "max_grad_norm": 0.1, "weight_decay": 0.1}
    first = train(extra=choice(lr=0.02), **recipe)
    assert same(weights(train((first, 2), extra=choice(lr=0.02))), weights(first))
    assert base_rates(train((first, 4), extra=choice(lr=5e-5))) == [5e-5, 5e-5]


def test_the_trainers_own_optimizer_gets_nothing_filled_in(train, caplog):
    first = train(optim="adamw_torch", lr_scheduler_type="cosine", max_grad_norm=0.1)
    args = train((first, 4), optim="adamw_torch").args
    assert (args.lr_scheduler_type, args.max_grad_norm) == ("linear", 1) and not ours(caplog)


def test_saved_arguments_that_are_odd_missing_or_damaged(unbroken, train, tmp_path, caplog):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    as_the_release_saved(unbroken, 4, max_grad_norm=MakesAFolder())
    assert train((unbroken, 4), optim="adamp").args.lr_scheduler_type == "polynomial"
    assert not (tmp_path / "made").exists() and "does not give max_grad_norm:" in caplog.text

    arguments_file(unbroken, 4).write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"training_args\.bin is truncated.*Remove it"):
        train((unbroken, 4), optim="adamp")

    arguments_file(unbroken, 4).unlink()
    assert train((unbroken, 4), optim="adamp").args.adam_beta2 == 0.75
    assert "does not give lr_scheduler_type" in caplog.text


@pytest.mark.parametrize(
    ("saved_by", "resumed_by"),
    [("adafactor_fused", {}), ("sgdp", {"optim": "adamp"}), ("adamw_torch", {"optim": "sgdp"})],
)
def test_another_optimizer_is_told_which_optim_to_pass(saved_by, resumed_by, train):
    first = train(optim=saved_by, max_steps=2)
    with pytest.raises(ValueError, match=f"pass optim='{saved_by}'") as refusal:
        train((first, 2), **resumed_by)
    assert "--" not in str(refusal.value) and "fairseq" not in str(refusal.value)


@pytest.fixture
def registered_adamw(monkeypatch):
    for table in ("_classes", "_aliases"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    monkeypatch.setattr(names, "_ours", set(names._ours))
    optim_registry.register("torchs")(torch.optim.AdamW)
    yield "torchs"
    del OptimizerNames._member_map_["TORCHS"], OptimizerNames._value2member_map_["torchs"]
    OptimizerNames._member_names_.remove("TORCHS")


def test_a_registered_class_and_the_trainers_own_continue_each_other(registered_adamw, train):
    recipe = {"learning_rate": 0.02, "weight_decay": 0.1, "adam_beta1": 0.5}
    first = train(optim=registered_adamw, **recipe)
    stock = train((first, 2), optim="adamw_torch", **recipe)
    assert same(weights(stock), weights(first))
    assert same(weights(train((first, 4), optim="adamw_torch_fused", **recipe)), weights(first))
    for earlier in (stock, train(optim="adamw_torch", **recipe)):
        assert same(weights(train((earlier, 4), optim=registered_adamw)), weights(first))
