"""Change the storage of a live optimizer's state, one weight at a time to spare memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..options import roles
from ..options.declaration import Declared
from ..options.groups import Settings, weights_of
from ..sweeps.runtime import entries, shards, state
from . import expecting, summary, unstepped
from .saving import without_spent_rate


def _convert(optimizer: Declared, settings: Settings, weight: torch.Tensor, role: str) -> None:
    entry = optimizer.state.get(weight)
    if not entry or torch.nn.parameter.is_lazy(weight):
        return
    program = optimizer.program(settings.structure, weight, role)
    # The next step makes what is missing, or refuses what is wrong.
    if not entries.missing(program, entry) and not entries.problem(program, weight, entry):
        state.replace(entry, unstepped.completed(optimizer, program, settings, weight, entry))


def store_as_asked(optimizer: Declared, group: Mapping[str, Any]) -> None:
    """Give the state of a group's weights the storage that it asks for."""
    settings = Settings(type(optimizer), without_spent_rate(group))
    for weight, role in zip(group["params"], roles.of(group), strict=True):
        _convert(optimizer, settings, weight, role)


def widened_entries(optimizer: torch.optim.Optimizer) -> Iterator[dict[str, Any]]:
    """Each weight's entry, with float32 state until the next is asked for. Changes are kept."""
    for group in optimizer.param_groups:
        if not isinstance(optimizer, Declared):
            yield from (optimizer.state.get(weight, {}) for weight in group["params"])
            continue
        asked = Settings(type(optimizer), without_spent_rate(group))
        wide = Settings(type(optimizer), asked.values | {"state_dtype": "float32"})
        for weight, role in zip(group["params"], roles.of(group), strict=True):
            _convert(optimizer, wide, weight, role)
            yield optimizer.state.get(weight, {})
            _convert(optimizer, asked, weight, role)


def _saved_for_shards(optimizer: Declared, checkpoint: Path) -> summary.SavedOptimizer | None:
    if not any(map(shards.is_sharded, weights_of(optimizer))):
        return None
    paths = [checkpoint, *checkpoint.glob("optimizer_[1-9]*")]  # Accelerate numbers its optimizers
    try:
        found = [saved for path in paths for saved in summary.optimizers_in(path)]
        return expecting.choose(optimizer, found)
    except ValueError:  # the host's own load succeeds without this, or says what is wrong
        return None


@contextlib.contextmanager
def expecting_if_sharded(optimizer: torch.optim.Optimizer, checkpoint: Path) -> Iterator[None]:
    """`Optimizer.expect_checkpoint`, around a host's load into sharded weights.

    A `resume` after the load switches to the storage and the options that this run passed.
    """
    frozen: list[torch.Tensor] = []
    if isinstance(optimizer, Declared) and (saved := _saved_for_shards(optimizer, checkpoint)):
        expecting.expect(optimizer, saved)
        frozen = expecting.frozen_with_state(optimizer, saved)
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


def check_for_another_library(saved_groups: Iterable[Mapping[str, Any]]) -> None:
    """Raise if another library's optimizer is about to load state that only ours can read."""
    if any(group.get("state_dtype") == "int8" for group in saved_groups):
        raise ValueError(
            "the checkpoint's state is in 8 bits, which only optim_registry reads. To convert it, "
            "resume with the optimizer that saved it and state_dtype=float32, and save again."
        )
