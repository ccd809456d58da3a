"""Optimizers and models that are pickled whole, now and by release 0.1.0."""

import io
import pickle
import typing

import pytest
import torch

import optim_registry
from processes import PYTHON, ROOT, run
from settings import CHANGED, OPTIONS

RELEASED = ROOT / "tests/checkpoints/pickled_0.1.0"


def our_names_in(pickled):
    """The names from this package that loading a pickle looks up."""
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Reader(io.BytesIO(pickled)).load()
    return {name for name in names if name.startswith("optim_registry")}


def step(model, optimizer, inputs):
    optimizer.zero_grad()
    model(inputs).sin().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("name", CHANGED)
def test_a_pickled_optimizer_names_only_its_public_class(name):
    model = torch.nn.Linear(3, 2)
    optimizer = optim_registry.create(name, model, fused=False, **OPTIONS[name])
    step(model, optimizer, torch.ones(4, 3))
    cls = type(optimizer)
    assert our_names_in(pickle.dumps(optimizer)) == {f"optim_registry.{cls.__name__}"}
    assert typing.get_type_hints(cls).keys() >= cls.options.keys()


def test_a_pickled_models_hooks_keep_the_released_name():
    model = torch.nn.Linear(3, 2)
    optimizer = optim_registry.AutoAdam.published(model, fused=False)
    step(model, optimizer, torch.ones(4, 3))
    assert our_names_in(pickle.dumps(model)) == {"optim_registry.per_example.collector._Hook"}


@pytest.mark.parametrize(
    "name", ["adafactor", "adagrad", "adagrad_clip", "adamp", "auto_adam", "sgdp"]
)
def test_a_released_optimizer_goes_on_and_remembers_what_was_passed(name):
    saved = torch.load(RELEASED / f"{name}.pt", weights_only=False)
    model, optimizer = saved["model"], saved["optimizer"]
    assert type(optimizer) is optim_registry.get(name) and optimizer.fused is False
    step(model, optimizer, saved["inputs"])
    torch.testing.assert_close(list(model.parameters()), saved["later_weights"])
    assert optimizer.request.shared == {"lr": 0.1}
    assert optimizer.request.own == [{}, {"lr": 0.01}]
    assert our_names_in(pickle.dumps(optimizer)) == {f"optim_registry.{type(optimizer).__name__}"}


@pytest.mark.hosts
def test_released_pickles_open_before_the_package_is_imported():
    script = f"""
import os, sys, torch, torch._dynamo
for file in ("adamp.pt", "hooks.pt"):
    if os.fork():  # each file gets a process without the package, and torch is imported once
        assert os.wait()[1] == 0
        continue
    assert "optim_registry" not in sys.modules
    saved = torch.load(os.path.join({str(RELEASED)!r}, file), weights_only=False)
    outputs = saved["model"](saved["inputs"])
    torch.testing.assert_close(outputs, saved.get("outputs", outputs))
    print("imported:", "optim_registry" in sys.modules, flush=True)
    os._exit(0)
"""
    assert run(PYTHON, "-c", script).count("imported: True") == 2


def test_the_hosts_defaults_survive_pickling_under_public_names():
    cls = optim_registry.get("adafactor_fused")
    assert our_names_in(pickle.dumps(cls)) == {"optim_registry.Adafactor.WithHostDefaults"}
    assert pickle.loads(pickle.dumps(cls, protocol=2)) is cls
    pickled = pickle.dumps(cls(torch.nn.Linear(3, 2).parameters()))
    assert our_names_in(pickled) == {"optim_registry.Adafactor"}
    optimizer = pickle.loads(pickled)
    optimizer.add_param_group({"params": [torch.zeros(3)]})
    assert [group["relative_step"] for group in optimizer.param_groups] == [False, False]
