"""Which optimizer saved a parameter group, and the error for the state of another."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from .. import registry
from ..options.declaration import RUN_OPTIONS
from ..options.keys import BOOKKEEPING
from . import record


def author(group: Mapping[str, Any]) -> str:
    """The optimizer that saved a group: its record's name, or a guess from its options."""
    if (known := record.read(group)) is not None:
        return known.optimizer
    keys = group.keys() - BOOKKEEPING - RUN_OPTIONS
    classes = [x for x in vars(torch.optim).values() if isinstance(x, type)]
    classes += map(registry.get, registry.names())

    def distance(cls: type) -> tuple[int, int]:
        options = inspect.signature(cls).parameters.keys() - BOOKKEEPING - RUN_OPTIONS
        return len(keys - options), len(options - keys)

    best = min(classes, key=distance)
    unexplained_keys, _ = distance(best)
    likeness = "unknown here" if unexplained_keys else f"like {best.__name__}"
    return f"an optimizer {likeness} (with options {', '.join(sorted(map(str, keys)))})"


class OtherOptimizerError(ValueError):
    """A checkpoint is another optimizer's. A host may have better advice than ours."""


def mismatch(saved_by: str, wanted: str) -> OtherOptimizerError:
    """The error for another optimizer's state."""
    return OtherOptimizerError(
        f"the checkpoint holds the state of {saved_by}, which {wanted} cannot continue. To start "
        "afresh from the saved weights, pass --reset-optimizer in fairseq; elsewhere load only "
        "the model (in the Trainer, with from_pretrained and no resume_from_checkpoint)."
    )
