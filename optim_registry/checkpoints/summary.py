"""What a fairseq, Trainer, Accelerate or plain PyTorch checkpoint says about its optimizer."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..options import roles
from ..options.declaration import ADDED_OPTIONS, OPTION_OF_EVERY_RULE
from . import files, nests, record
from .authors import author
from .unpickling import Inert, LimitError

#: The most optimizers in one checkpoint. Some programs have one for each weight.
MAX_OPTIMIZERS = 10_000

_FILES = ("optimizer.pt", "optimizer.bin", "optimizer_0", "checkpoint_last.pt")
_STATE_DICT_KEYS = "state", "param_groups"
_LISTS_OF_WEIGHTS = "params", "param_names", roles.KEY


class SavedOptimizer(NamedTuple):
    """An optimizer's state dict, read without running code. Its larger tensors have no data."""

    groups: list[dict[Any, Any]]
    state: dict[Any, Any]
    is_sharded: bool


def last_numbered(parent: Path, prefix: str) -> Path | None:
    """Of the paths in `parent` that are named `prefix` and a number, the one with the highest."""
    by_suffix = {x.name.removeprefix(prefix): x for x in parent.glob(f"{prefix}*")}
    numbers = [suffix for suffix in by_suffix if suffix.isdecimal()]
    return by_suffix[max(numbers, key=int)] if numbers else None


def _locate(path: Path) -> Path:
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not path.is_dir() or (path / ".metadata").exists():
        return path
    for name in _FILES:
        if (path / name).exists():
            return path / name
    # The Trainer's output folder holds one checkpoint for each step that it saved.
    latest = last_numbered(path, "checkpoint-")
    if latest is None:
        raise ValueError(f"{path} has no optimizer state: none of {', '.join(_FILES)} is there")
    return _locate(latest)


def describe(path: Path) -> list[dict[str, Any]]:
    """One entry for each optimizer in a checkpoint file or folder. Raises ValueError if none."""
    path, found = _read(path)
    report = nests.Report()
    with _naming(path):
        return [{"file": str(path)} | _summary(x, report) for x in found]


def optimizers_in(path: Path) -> list[SavedOptimizer]:
    """Each optimizer in a checkpoint file or folder. Raises ValueError if there is none."""
    path, found = _read(path)
    with _naming(path):
        return [SavedOptimizer(_groups(x.value), _state(x.value), path.is_dir()) for x in found]


def _read(path: Path) -> tuple[Path, list[nests.Found]]:
    """The file or folder that holds the optimizers' state dicts, and those."""
    try:
        path = _locate(path)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    saved = _skim_sharded(path) if path.is_dir() else files.skim(path)
    with _naming(path):
        found = _state_dicts(saved)
    if not found:
        raise ValueError(f"{path} has no optimizer state")
    return path, found


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Put the path into the message of an error."""
    try:
        yield
    except LimitError as error:
        raise ValueError(f"{path} is refused: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _skim_sharded(folder: Path) -> Any:
    saved = files.skim_sharded(folder)
    if list(saved) == ["optimizer"]:  # Accelerate wraps a state dict so, but only when it shards
        return saved["optimizer"]
    return saved


def _state_dicts(saved: Any) -> list[nests.Found]:
    """The state dicts, and the optimizers that were pickled whole, which have the same keys."""
    nests.check(saved)
    found = nests.dicts_with(_STATE_DICT_KEYS, saved)
    if len(found) > MAX_OPTIMIZERS:
        raise LimitError(f"it has more than {MAX_OPTIMIZERS:,} optimizers")
    # The first check did not look into objects.
    nests.check([(x.route, x.value["state"], x.value["param_groups"]) for x in found])
    return found


def _summary(found: nests.Found, report: nests.Report) -> dict[str, Any]:
    groups, states = _groups(found.value), list(_state(found.value).values())
    options = [
        report.copy({key: x for key, x in group.items() if key not in _LISTS_OF_WEIGHTS})
        for group in groups
    ]
    for own in options:
        if OPTION_OF_EVERY_RULE in own:
            own.update(ADDED_OPTIONS | own)
    known, by_dtype = record.read(options[0]), _bytes_by_dtype(states)
    return {
        "where": "".join(f"[{report.copy(key)!r}]" for key in found.route),
        "optimizer": author(options[0]),
        "format": known.format if known else None,
        "step": report.copy(_last_step(states)),
        "state_bytes": sum(by_dtype.values()),
        "state_bytes_by_dtype": by_dtype,
        "groups": [
            {"weights": len(group["params"]), "base_lr": record.base_rate(own)}
            | {key: value for key, value in own.items() if key != record.KEY}
            for group, own in zip(groups, options, strict=True)
        ],
    }


def _bytes_by_dtype(states: list[dict[Any, Any]]) -> dict[str, int]:
    """The largest share comes first."""
    counts = Counter[str]()
    for value in (x for state in states for x in state.values()):
        if torch.is_tensor(value):
            counts[str(value.dtype).removeprefix("torch.")] += value.nbytes
    return dict(counts.most_common())


def _damaged(problem: str) -> ValueError:
    return ValueError(f"the optimizer state is damaged: {problem}")


def _groups(saved: dict[Any, Any]) -> list[dict[Any, Any]]:
    groups = saved["param_groups"]
    if isinstance(groups, dict):  # as a sharded checkpoint keeps a list
        groups = [groups.get(position) for position in range(len(groups))]
    if not isinstance(groups, list | tuple) or not groups:
        raise _damaged("it has no list of groups")
    for group in groups:
        if not isinstance(group, dict) or not isinstance(group.get("params"), list | tuple | dict):
            raise _damaged("a group has no list of weights")
    return list(groups)


def _state(saved: dict[Any, Any]) -> dict[Any, dict[Any, Any]]:
    """The state of each weight. Some optimizers keep counters of their own beside those."""
    if not isinstance(saved["state"], dict):
        raise _damaged("its state is not a dict")
    return {key: x for key, x in saved["state"].items() if isinstance(x, dict)}


def _last_step(states: list[dict[Any, Any]]) -> int | None:
    counts = []
    for state in states:
        step = state.get("step")
        if isinstance(step, torch.Tensor):
            step = None if step.is_meta else step.item()
        if step is None or isinstance(step, Inert):  # such as a number of numpy's
            continue
        if not (isinstance(step, int) or (isinstance(step, float) and math.isfinite(step))):
            raise _damaged("a step count is not a finite number")
        counts.append(int(step))
    return max(counts, default=None)
