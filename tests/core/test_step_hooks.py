"""A step leaves out torch's wrapper, unless a hook or a profiler needs it."""

import pytest
import torch
from torch.optim import optimizer as torchs

import optim_registry


def stepped_optimizer():
    weight = torch.zeros(3)
    weight.grad = torch.ones(3)
    optimizer = optim_registry.Lion([weight], fused=False)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: torchs.register_optimizer_step_pre_hook(hook),
        lambda _, hook: torchs.register_optimizer_step_post_hook(hook),
    ],
)
def test_a_hook_runs_once_a_step_while_it_is_registered(register):
    optimizer, calls = stepped_optimizer(), []
    with register(optimizer, lambda called, *_: calls.append(called)):
        assert optimizer.step(closure=lambda: 7) == 7
    optimizer.step()
    assert calls == [optimizer]


@pytest.mark.newest
def test_a_compiled_step_runs_a_hook_that_was_added_later():
    optimizer, calls = stepped_optimizer(), []
    step = torch.compile(optimizer.step, backend="eager")
    step()
    optimizer.register_step_post_hook(lambda *_: calls.append("called"))
    step()
    assert calls == ["called"]


def test_a_profiler_sees_the_step():
    optimizer = stepped_optimizer()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#Lion.step" in [event.name for event in profile.events()]
