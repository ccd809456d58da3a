"""Change the storage of a live optimizer's state, one weight at a time to spare memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ..options.declaration import Declared
from ..options.groups import Settings
from ..sweeps.runtime import entries, state
from . import unstepped
from .saving import without_spent_rate


def store_as_asked(
    optimizer: Declared, group: Mapping[str, Any], weights: Iterable[torch.Tensor]
) -> None:
    """Give the state of these weights the storage that `group` asks for."""
    settings = Settings(type(optimizer), without_spent_rate(group))
    for weight in weights:
        entry = optimizer.state.get(weight)
        if not entry or torch.nn.parameter.is_lazy(weight):
            continue
        program = optimizer.program(settings.structure, weight)
        # The next step makes what is missing, or refuses what is wrong.
        if not entries.missing(program, entry) and not entries.problem(program, weight, entry):
            state.replace(entry, unstepped.completed(type(optimizer), settings, weight, entry))


def widened_entries(optimizer: torch.optim.Optimizer) -> Iterator[dict[str, Any]]:
    """Each weight's entry, with float32 state until the next is asked for. Changes are kept."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            entry = optimizer.state.get(weight, {})
            if not isinstance(optimizer, Declared) or group["state_dtype"] == "float32":
                yield entry
                continue
            store_as_asked(optimizer, group | {"state_dtype": "float32"}, [weight])
            yield entry
            store_as_asked(optimizer, group, [weight])
