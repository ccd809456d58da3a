"""fairseq's `composite` optimizer, with ours in its groups."""

import math

import pytest
import torch
from fairseq.optim.composite import FairseqCompositeOptimizer
from fairseq.tasks.language_modeling import LanguageModelingTask
from omegaconf import open_dict

from fairseq_runs import changes
from optim_registry.testing.case import same

SHARED = "${optimization.lr}"


@pytest.fixture(autouse=True)
def two_groups(monkeypatch):
    def build_model(task, *args, build=LanguageModelingTask.build_model):
        model = build(task, *args)
        model.decoder.embed_tokens.weight.param_group = "words"
        return model

    monkeypatch.setattr(LanguageModelingTask, "build_model", build_model)
    for name in ("optimizers", "lr_schedulers"):  # fairseq shares these between all composites
        monkeypatch.setattr(FairseqCompositeOptimizer, name, {})


def group(name, lr, scheduler=None, **options):
    return {
        "optimizer": {"_name": name, "lr": lr, **options},  # the main branch reads this rate
        "lr_scheduler": scheduler or {"_name": "fixed"},
        "lr": lr,
        "lr_float": None,
    }


def with_groups(**groups):
    def configure(cfg):
        with open_dict(cfg):
            cfg.optimizer.groups = groups

    return configure


def rates(job):
    return {k: x["param_groups"][0]["lr"] for k, x in job.saved["last_optimizer_state"].items()}


def test_overrides_go_by_group(new):
    composite = with_groups(
        default=group("adam", [0.01]), words=group("adagrad_clip", [0.01], adagrad_clip=0.1)
    )
    job = new("--optimizer composite --lr-scheduler pass_through").train("", 2, composite)
    overrides = {"words": {"adagrad_clip": 0.3, "lr": 0.5}, "default": {"eps": 0.1}}
    saved = job.train(f'--optimizer-overrides "{overrides}"', 4, composite).saved[
        "last_optimizer_state"
    ]
    assert saved["words"]["param_groups"][0].items() >= {"grad_clip": 0.3, "lr": 0.5}.items()
    assert saved["default"]["param_groups"][0].items() >= {"eps": 0.1, "lr": 0.01}.items()
    assert saved["words"]["state"][0]["step"] == 4


def test_each_group_saves_its_state_in_its_own_dtype(new):
    composite = with_groups(
        default=group("adamw", [0.01], state_dtype="bfloat16"), words=group("adam", [0.01])
    )
    job = new("--optimizer composite --lr-scheduler pass_through --decoder-ffn-embed-dim 256")
    saved = job.train("--fp16 --fp16-init-scale 4", 1, composite).saved["last_optimizer_state"]
    assert torch.bfloat16 in {x["exp_avg"].dtype for x in saved["default"]["state"].values()}
    assert (saved["words"]["state"][0]["exp_avg"].dtype, saved["loss_scale"]) == (torch.float32, 4)


def test_a_composite_of_fairseqs_own_optimizers_is_untouched(new):
    composite = with_groups(default=group("adam", SHARED), words=group("nag", SHARED))
    job = new("--optimizer composite --lr-scheduler pass_through")
    job.train("--lr 0.01", 1, composite).train("", 2, composite)
    assert rates(job) == {"default": 0.25, "words": 0.25}
    assert "optim_registry_passed" not in job.saved["cfg"]


def test_each_groups_schedule_is_kept_unless_it_is_passed(new, caplog):
    def recipe(shared, warm_up, words):
        decay = {"_name": "inverse_sqrt", **warm_up}
        groups = {"default": group("sgdp", SHARED), "words": group("adamp", words, decay)}
        return {"optimizer": {"_name": "composite", "groups": groups}, "optimization": shared}

    first = recipe({"lr": [0.02, 0.01]}, {"warmup_updates": 2}, [0.03])
    first["lr_scheduler"] = {"_name": "pass_through"}
    job = new().train_in_hydra(first, 7, "checkpoint.save_interval_updates=3")
    unbroken = job.weights
    assert same(
        job.rewind(3).train_in_hydra({"optimizer": {"_name": "composite"}}, 7).weights, unbroken
    )
    assert changes(caplog) == []

    job.rewind(3).train_in_hydra(recipe({}, {}, [0.25]), 7)
    assert rates(job) == pytest.approx({"default": 0.01, "words": 0.25 * math.sqrt(2 / 7)})
    assert changes(caplog) == ["adamp: lr 0.03 -> 0.25"]


def test_under_one_scheduler_the_groups_share_its_rate(new, caplog):
    composite = with_groups(default=group("sgdp", SHARED), words=group("adamp", SHARED))
    job = new("--optimizer composite")
    job.train("--lr 0.02 --lr-scheduler inverse_sqrt --warmup-updates 2", 2, composite)
    assert list(rates(job.train("", 4)).values()) == pytest.approx([0.02 * math.sqrt(2 / 4)] * 2)
    job.train("--lr 0.25", 8, composite)
    assert list(rates(job).values()) == pytest.approx([0.25 * math.sqrt(2 / 8)] * 2)
    assert changes(caplog) == ["lr 0.02 -> 0.25"]
    with pytest.raises(ValueError, match="would undo a new lr for group 'words'"):
        job.train("""--optimizer-overrides "{'words': {'lr': 0.1}}" """, 9, composite)
