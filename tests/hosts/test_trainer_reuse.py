"""Arguments that one run has filled in, used for another."""

import dataclasses

import pytest
from transformers import Trainer, TrainerCallback

import optim_registry
from trainer_runs import ROWS, groups, rates, resumes, saved_arguments


def fresh_run(model, args, creates_first=False):
    trainer = Trainer(model, args, train_dataset=ROWS)
    if creates_first:
        trainer.create_optimizer()
    trainer.train()
    return trainer


@pytest.mark.parametrize("creates_first", [False, True])
@pytest.mark.parametrize("optim", ["adamw", "adamw_torch"])
def test_one_optimizers_defaults_do_not_reach_the_next(optim, creates_first, train):
    first = train(optim="lion")
    second = fresh_run(first.model, dataclasses.replace(first.args, optim=optim), creates_first)
    assert first.args.adam_beta2 == 0.99
    assert groups(second)[0]["betas"] == (0.9, 0.999)


def test_one_optimizers_defaults_leave_the_arguments_as_soon_as_optim_changes(train):
    args = train(optim="lion").args
    assert dataclasses.replace(args, optim="adamw_torch").adam_beta2 == 0.999
    args.optim = "adamw"
    assert args.to_dict()["adam_beta2"] == 0.999


@pytest.mark.parametrize("keeps_the_trainer", [False, True])
def test_options_that_leave_optim_args_are_gone(keeps_the_trainer, train):
    trainer = train(optim="adamw", adam_epsilon=1e-3, optim_args="betas=(0.5, 0.6), eps=0.1")
    trainer.args.optim_args = None
    if keeps_the_trainer:
        trainer.train()
    else:
        trainer = fresh_run(trainer.model, trainer.args)
    assert groups(trainer)[0].items() >= {"betas": (0.9, 0.999), "eps": 1e-3}.items()


def test_an_override_outlasts_an_edit_of_other_options_on_the_same_trainer(train):
    class NewBetas(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            optim_registry.override(optimizer, betas=(0.5, 0.6))

    trainer = train(optim="adamp", extra={"callbacks": [NewBetas()]})
    trainer.remove_callback(NewBetas)
    trainer.args.optim_args = "delta=2"
    trainer.train()
    assert groups(trainer)[0].items() >= {"betas": (0.5, 0.6), "delta": 2}.items()


class Override(TrainerCallback):
    def on_step_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        if state.global_step == 3:
            optim_registry.override(optimizer, lr_scheduler, lr=1e-4, delta=2)


def test_an_override_does_not_reach_the_next_run(train):
    extra = {"callbacks": [Override()]}
    first = train(optim="adamp", learning_rate=0.02, logging_steps=1, extra=extra)
    assert first.args.learning_rate == 1e-4
    second = fresh_run(first.model, first.args)
    assert (rates(second)[0], groups(second)[0]["delta"]) == (0.02, 0.1)


def test_an_edit_of_the_mapping_that_shows_an_override_is_kept(train):
    first = train(optim="adamp", optim_args={"eps": 0.1}, extra={"callbacks": [Override()]})
    first.args.optim_args["nesterov"] = True
    assert groups(fresh_run(first.model, first.args))[0]["nesterov"]


@resumes
def test_a_saved_recipe_serves_a_fresh_run_but_its_options_no_other_optimizer(train):
    first = train(optim="adamp", learning_rate=0.02, adam_beta2=0.5, optim_args="nesterov=True")
    resumed = train((first, 2), optim="adamp", extra={"callbacks": [Override()]})
    again = groups(fresh_run(first.model, saved_arguments(resumed, 6)))[0]
    assert again.items() >= {"initial_lr": 0.02, "betas": (0.9, 0.5), "nesterov": True}.items()
    assert again["delta"] == 0.1
    other = groups(fresh_run(first.model, dataclasses.replace(resumed.args, optim="lion")))[0]
    assert other.items() >= {"initial_lr": 0.02, "betas": (0.9, 0.99)}.items()
