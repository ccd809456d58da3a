"""fairseq's averaging of models."""

import argparse

import pytest
import torch
from fairseq.optim import OPTIMIZER_REGISTRY

from optim_registry.sweeps.runtime.state import wide


def bmuf_averages_the_state(folder):
    rank = torch.distributed.get_rank()
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.full((3,), 10.0 + 20 * rank)
    adapter = OPTIMIZER_REGISTRY["adamw"](argparse.Namespace(lr=[0.1]), [weight])
    adapter.step()
    adapter.average_params()
    state = adapter.optimizer.state[weight]
    assert (state["step"], state["exp_avg"].tolist()) == (1, pytest.approx([2, 2, 2]))

    weight = torch.nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.full((64, 64), 10.0 + 20 * rank)
    adapter = OPTIMIZER_REGISTRY["adamw"](
        argparse.Namespace(lr=[0.1], state_dtype="int8"), [weight]
    )
    adapter.step()
    adapter.average_params()
    state = adapter.optimizer.state[weight]
    assert "exp_avg" not in state and ((wide(state, "exp_avg") - 2).abs() <= 0.25).all()
