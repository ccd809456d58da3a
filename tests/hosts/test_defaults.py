"""A name has the same defaults on every route."""

import pytest
import torch
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

import optim_registry
import optim_registry_accelerate
from optim_registry import hosts, registry
from optim_registry_transformers import arguments, trainer
from settings import HOST_NAMES


@pytest.mark.parametrize("name", HOST_NAMES.values())
def test_get_create_accelerate_and_the_trainer_agree(name, tmp_path):
    model = torch.nn.Linear(2, 2)
    args = TrainingArguments(str(tmp_path), optim=name, learning_rate=0.5, use_cpu=True)
    cls, options = Trainer.get_optimizer_cls_and_kwargs(args)
    expected = cls(model.parameters(), **options).defaults
    assert expected.items() >= hosts.defaults(name).items()
    assert optim_registry.get(name)(model.parameters(), lr=0.5).defaults == expected
    assert optim_registry.create(name, model, lr=0.5).defaults == expected
    _, prepared = optim_registry_accelerate.prepare(Accelerator(cpu=True), name, model, lr=0.5)
    assert prepared.defaults == expected


@pytest.mark.parametrize(
    ("aliases", "betas"),
    [([], {"plugin": 0.5}), (["plugin_fused"], {"plugin": 0.25, "plugin_fused": 0.5})],
)
def test_so_do_a_plugins_names(aliases, betas, monkeypatch, tmp_path):
    for table in ("_classes", "_aliases"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    monkeypatch.setattr(registry, "_listeners", [])

    @optim_registry.register("plugin", aliases)
    class Plugin(optim_registry.SGDP):
        beta: float = optim_registry.option(default=0.25, host_default=0.5, help="Unused.")

    weights, args = [torch.zeros(2)], TrainingArguments(str(tmp_path), use_cpu=True)
    assert Plugin(weights).defaults["beta"] == 0.25
    for name, beta in betas.items():
        in_trainer = trainer._constructor(name)(weights, **arguments.options_for(name, args))
        created = optim_registry.create(name, weights)
        assert isinstance(created, Plugin)
        assert created.defaults["beta"] == in_trainer.defaults["beta"] == beta
