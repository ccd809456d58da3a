"""Make a run's config, and so its log and its next checkpoint, show the values that run."""

from __future__ import annotations

import argparse
import logging
from typing import Any

from optim_registry import hosts

from . import flags, rates, schedulers
from .choices import Sole
from .configs import field, put
from .recipe import Recipe

logger = logging.getLogger("optim_registry")


def record(recipe: Recipe, trainer: Any) -> None:
    """Write the options and the rates that the optimizers now have into the config."""
    cfg = recipe.cfg
    for choice in recipe.ours:
        built = choice.built(trainer)
        if not built:  # `dynamic_groups` allows a group without weights
            continue
        group = built[0].adapter.param_groups[0]
        for name, option in hosts.fairseq_fields(choice.name).items():
            if option.name in group:
                put(recipe.options(choice), name, field(group, option.name))
        if recipe.shares_one_rate:
            for adapter, _ in built:
                adapter.note_base_rate(Sole.rates(cfg)[0])
        else:
            choice.set_rates(cfg, rates.in_use(choice.rates(cfg), built))
    _update_flat_arguments(recipe)
    # fairseq printed the config before it was complete.
    logger.info(
        "running with optimizer %s, lr_scheduler %s and clip_norm %s",
        cfg.optimizer,
        _scheduler_settings(cfg),
        cfg.optimization.clip_norm,
    )


def _scheduler_settings(cfg: Any) -> dict[str, Any]:
    name = schedulers.name_in(cfg)
    settings = {x: field(cfg, "lr_scheduler", x) for x in schedulers.defaults(name)}
    return {"lr_scheduler": name, "lr": Sole.rates(cfg), **settings}


def _update_flat_arguments(recipe: Recipe) -> None:
    """A model, task or criterion in the style from before Hydra keeps a copy of all flags."""
    cfg = recipe.cfg
    ran = {**_scheduler_settings(cfg), "clip_norm": cfg.optimization.clip_norm}
    if not recipe.parts:
        ran |= flags.as_written(recipe.whole.name, cfg.optimizer)
    for section in ("model", "task", "criterion", "lr_scheduler"):
        if isinstance(copy := field(cfg, section), argparse.Namespace):
            vars(copy).update({name: x for name, x in ran.items() if name in copy})
