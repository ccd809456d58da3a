"""Take the clip and the schedulers' settings from a checkpoint, unless this run passed them.

`cfg` is this run's config, which is completed in place. `saved` is the checkpoint's.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from fairseq.dataclass.configs import CheckpointConfig, OptimizationConfig
from fairseq.optim.lr_scheduler import LR_SCHEDULER_REGISTRY
from omegaconf import MISSING

from . import schedulers
from .choices import COMPOSITE, Part, Sole, chosen_by, has_ours
from .configs import PASSED, field, is_noted, put, was_passed
from .optimizers import is_ours

logger = logging.getLogger("optim_registry")

_MAXIMIZE = "maximize_best_checkpoint_metric"


def keep_clip_and_scheduler(cfg: Any, saved: Any) -> None:
    """Keep the settings that belong to the whole run, and log those that change."""
    _keep(cfg, saved, "optimization", "clip_norm", OptimizationConfig.clip_norm)
    _keep_scheduler(cfg, saved)
    if schedulers.name_in(cfg) == schedulers.name_in(saved) == schedulers.PLATEAU:
        _keep_plateau_metric(cfg, saved)


def _keep(cfg: Any, saved: Any, section: str, name: str, default: Any) -> None:
    old = field(saved, section, name)
    if was_passed(cfg, section, name, default):
        log_change(name, old, field(cfg, section, name))
    elif old is not None:
        put(field(cfg, section), name, old)


def _keep_plateau_metric(cfg: Any, saved: Any) -> None:
    """The best value so far means nothing under another metric."""
    checkpoint, scheduler = cfg.checkpoint, cfg.lr_scheduler
    is_copy = field(scheduler, _MAXIMIZE) == field(checkpoint, _MAXIMIZE)
    for name in ("best_checkpoint_metric", _MAXIMIZE):
        _keep(cfg, saved, "checkpoint", name, getattr(CheckpointConfig, name))
    if is_copy:
        put(scheduler, _MAXIMIZE, field(checkpoint, _MAXIMIZE))


def _keep_scheduler(cfg: Any, saved: Any) -> None:
    old = schedulers.name_in(saved)
    if old is None:
        return
    new = schedulers.name_in(cfg)
    if new != old and was_passed(cfg, "lr_scheduler", "_name", schedulers.DEFAULT):
        _log_new_scheduler(saved, cfg)
        return
    if new != old:
        _switch_scheduler(cfg, old)
    for name, default in schedulers.defaults(old).items():
        if source := schedulers.source_of(default):
            _keep_derived(cfg, saved, name, source)
        else:
            _keep(cfg, saved, "lr_scheduler", name, default)


def _keep_derived(cfg: Any, saved: Any, name: str, source: list[str]) -> None:
    """A setting that follows another, such as the run's length, goes on following that."""
    old, followed = field(saved, "lr_scheduler", name), field(cfg, *source)
    has_own_flag = name != source[-1]  # a typed --max-update does not name its copy
    if old != field(saved, *source) or (has_own_flag and is_noted(saved, "lr_scheduler", name)):
        _keep(cfg, saved, "lr_scheduler", name, followed)
        # So that the next resume knows too, if the two values are equal by chance.
        put(cfg, PASSED, sorted({*(field(cfg, PASSED) or ()), name}))
    elif has_own_flag and was_passed(cfg, "lr_scheduler", name, followed):
        log_change(name, old, field(cfg, "lr_scheduler", name))


def _switch_scheduler(cfg: Any, name: str) -> None:
    """Replace the default scheduler. The settings that were passed go to the new one."""
    if name not in LR_SCHEDULER_REGISTRY:
        raise ValueError(
            f"the checkpoint's scheduler {name!r} is unknown: pass the --user-dir that "
            "registers it, or another --lr-scheduler"
        )
    settings = schedulers.defaults(name)
    for key, default in settings.items():
        if source := schedulers.source_of(default):
            settings[key] = field(cfg, *source)
    present = schedulers.defaults(schedulers.DEFAULT)
    for key in {*present, *(field(cfg, "lr_scheduler") or ())} - {"_name", "lr"}:
        if was_passed(cfg, "lr_scheduler", key, present.get(key)):
            if key not in settings:
                raise ValueError(f"the checkpoint's scheduler {name!r} has no setting {key!r}")
            settings[key] = field(cfg, "lr_scheduler", key)
    if schedulers.takes_rates(name):
        settings["lr"] = Sole.rates(cfg)
    put(cfg, "lr_scheduler", {"_name": name, **settings})


def keep_group(cfg: Any, saved: Any, part: Part) -> None:
    """A group's config holds only what was written, so whatever is in it was passed."""
    old, new = part.section(saved), part.section(cfg)
    where = f" (group {part.group})"
    if field(new, "lr_scheduler") is None:
        put(new, "lr_scheduler", {})
    if schedulers.name_in(new) in (None, schedulers.name_in(old)):
        defaults = schedulers.defaults(schedulers.name_in(old) or schedulers.DEFAULT)
        for name in defaults.keys() & new.lr_scheduler.keys():
            before = field(old, "lr_scheduler").get(name, defaults[name])
            log_change(name, before, field(new, "lr_scheduler", name), where)
        _add_missing(new.lr_scheduler, field(old, "lr_scheduler"))
    else:
        _log_new_scheduler(old, new, where)
    if not is_ours(part.name) and part.name == field(old, "optimizer", "_name"):
        _add_missing(new.optimizer, field(old, "optimizer"))


def adopt_groups(cfg: Any, saved: Any) -> None:
    """If a composite was named without groups, and the saved one had ours, list those groups."""
    if chosen_by(cfg) != [Sole(COMPOSITE)] or not has_ours(saved):
        return
    parts = [choice for choice in chosen_by(saved) if isinstance(choice, Part)]
    put(cfg.optimizer, "groups", {x.group: {"optimizer": {"_name": x.name}} for x in parts})
    if field(saved, "optimizer", "dynamic_groups") and "dynamic_groups" in cfg.optimizer:
        cfg.optimizer.dynamic_groups = True


def _add_missing(config: Any, saved: Mapping[str, Any] | None) -> None:
    for name, value in (saved or {}).items():
        if name not in config:
            put(config, name, value)


def log_change(name: str, old: Any, new: Any, where: str = "") -> None:
    """Log `old -> new`, if they differ."""
    if old != new:
        logger.warning("%s %r -> %r%s", name, old, new, where)


def _log_new_scheduler(old: Any, new: Any, where: str = "") -> None:
    """Another scheduler starts from its own defaults: a name may mean something else to it."""
    log_change("lr_scheduler", schedulers.name_in(old), schedulers.name_in(new), where)
    for name, default in schedulers.defaults(schedulers.name_in(new)).items():
        before, value = field(old, "lr_scheduler", name), field(new, "lr_scheduler", name)
        if before not in (None, MISSING) and not schedulers.source_of(default):
            log_change(name, before, default if value is None else value, where)
