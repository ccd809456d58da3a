"""What a checkpoint says about the run that saved it. No tensor is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fairseq.file_io import PathManager

from optim_registry import hosts

from .configs import field

#: Where a checkpoint has the optimizer's state dict.
STATE_KEY = "last_optimizer_state"
_SECTIONS = "optimizer", "lr_scheduler", "optimization", "checkpoint"


class Saved:
    """A checkpoint file, which may not exist. Raises ValueError if it is damaged.

    Attributes:
        cfg: Its config. A file from before Hydra has flat arguments, which stand for each section.
        state: The optimizer's state dict, or None.
    """

    def __init__(self, filename: str) -> None:
        self.exists = PathManager.isfile(filename)
        content = hosts.skim(PathManager.get_local_path(filename)) if self.exists else {}
        self.cfg: Any = field(content, "cfg") or dict.fromkeys(_SECTIONS, field(content, "args"))
        self.state: Mapping[str, Any] | None = field(content, STATE_KEY)
        history = field(content, "optimizer_history") or [{}]
        self.updates: int = history[-1].get("num_updates", 0)
