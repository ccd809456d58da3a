"""fairseq's schedulers take their rates from the config, and overwrite the optimizer's."""

from __future__ import annotations

import logging
import math
from typing import Any

logger = logging.getLogger("optim_registry")


def check(cfg: Any) -> None:
    """Refuse an `optimizer.lr` that the scheduler would overwrite."""
    scheduled, own = getattr(cfg.lr_scheduler, "lr", None), cfg.optimizer.lr
    if isinstance(own, int | float) or (scheduled is not None and list(own) != list(scheduled)):
        raise ValueError(
            f"optimizer.lr is {own}, but the scheduler's lr is {scheduled}: "
            "set optimization.lr, which both follow"
        )


def restore(cfg: Any, saved: Any, given: bool) -> None:
    """If `--lr` was omitted, have the scheduler built with the saved rates, one per epoch."""
    present = getattr(cfg.lr_scheduler, "lr", None)
    if present is None or not isinstance(saved, list):
        return
    if not given:
        cfg.lr_scheduler.lr = saved
    elif list(present)[1:] != saved[1:]:
        logger.warning("the rates by epoch: %s -> %s", saved, present)


def foreign_base(scheduler: Any, configured: float, present: float) -> float:
    """The rate before the schedule, in a checkpoint of one of fairseq's own optimizers.

    Under a plateau schedule those ignore `--lr` on resume, so their config may hold a rate that
    they never used. Then no number of reductions leads from it to the present rate.
    """
    plateau = getattr(scheduler, "lr_scheduler", None)
    if plateau is None or not (scheduler.warmup_end and configured and present):
        return configured
    reductions = math.log(present / configured, plateau.factor)
    return configured if abs(reductions - max(round(reductions), 0)) < 1e-6 else present


def reschedule(scheduler: Any, optimizer: Any, rate: float) -> None:
    """Build the scheduler anew, in place, as if `--lr rate` had been given."""
    config = getattr(scheduler, "cfg", None) or scheduler.args
    first, *later = getattr(config, "lr", None) or [rate]
    if first != rate:
        config.lr = [rate, *(x * rate / first if first else x for x in later)]
        position, present = scheduler.state_dict(), optimizer.get_lr()
        scheduler.__init__(config, scheduler.optimizer)
        scheduler.load_state_dict(position)
        optimizer.set_lr(present)
