"""Save our optimizers' state in its own dtype. fairseq widens all 16-bit tensors to float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from fairseq import utils

from optim_registry import hosts

from .choices import has_ours
from .saved import STATE_KEY


def _on_cpu(state: Any, widened: Callable[[Any], Any]) -> Any:
    """One optimizer's state dict, or a composite's dict of those, ready to be saved."""
    if not isinstance(state, dict):  # such as the loss scale
        return widened(state)
    if "param_groups" not in state:
        return {group: _on_cpu(part, widened) for group, part in state.items()}
    if any(hosts.record.KEY in group for group in state["param_groups"]):
        return utils.apply_to_sample(torch.Tensor.cpu, state)
    return widened(state)


def install() -> None:
    """Patch `move_to_cpu`, through which the trainer passes each checkpoint."""
    stock = utils.move_to_cpu

    @functools.wraps(stock)
    def move_to_cpu(sample: Any) -> Any:
        is_checkpoint = isinstance(sample, dict) and STATE_KEY in sample
        if not is_checkpoint or not has_ours(sample.get("cfg")):
            return stock(sample)
        return stock(sample | {STATE_KEY: None}) | {STATE_KEY: _on_cpu(sample[STATE_KEY], stock)}

    utils.move_to_cpu = move_to_cpu
