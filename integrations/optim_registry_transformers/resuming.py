"""A resume, in its three stages: fill in the saved recipe, load, and apply what was passed."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

import optim_registry
from optim_registry import hosts

from . import arguments, authors, early, names, origins, recipe, saved, schedules
from .names import our_name
from .request import request_for

logger = logging.getLogger("optim_registry")


@dataclasses.dataclass
class _Resume:
    """What the later stages need from the earlier ones. The Trainer passes nothing between them."""

    recipe: recipe.Recipe
    scheduler_is_new: bool = False


_current: contextvars.ContextVar[_Resume | None] = contextvars.ContextVar("resume", default=None)


@contextlib.contextmanager
def with_saved_recipe(trainer: Any, checkpoint: Any) -> Iterator[None]:
    """Around `train()`: fill the omitted arguments, so that it builds all as the saved run did."""
    args, folder = trainer.args, _folder(trainer.args, checkpoint)
    if folder is None or not _runs_ours(trainer, folder):
        yield
        return
    name = our_name(args.optim) if builds_by_name(trainer) else None
    run = saved.read(folder)
    if name and run.is_ours and run.author and run.author != hosts.canonical(name):
        raise authors.mismatch(run.author, name, names.in_trainer(run.author))
    decided = recipe.decide(args, run, name, builds_its_own=early.builds_its_own(trainer))
    is_early = early.has_early_optimizer(trainer)
    _fill(trainer, decided)
    if is_early:
        early.follow_arguments(trainer)
    token = _current.set(_Resume(decided))
    try:
        yield
    except hosts.OtherOptimizerError:
        if run.author is None:
            raise
        # The core's advice is for every host, and cannot name the `optim` to pass.
        optim = names.in_trainer(run.author) if run.is_ours else run.arguments.get("optim")
        wanted = name or type(hosts.unwrap(trainer.optimizer)).__name__
        raise authors.mismatch(run.author, wanted, optim) from None
    finally:
        _current.reset(token)


def _folder(args: Any, checkpoint: Any) -> Path | None:
    """None if there is no such checkpoint, which the Trainer reports itself."""
    if checkpoint is True and Path(args.output_dir).is_dir():
        checkpoint = get_last_checkpoint(args.output_dir)
    if not checkpoint or checkpoint is True or not Path(checkpoint).is_dir():
        return None
    return Path(checkpoint)


def builds_by_name(trainer: Any) -> bool:
    """Whether the Trainer has yet to build its optimizer, and will choose it by `optim`."""
    return trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None


def _runs_ours(trainer: Any, folder: Path) -> bool:
    if trainer.optimizer is not None:
        return hosts.request_of(hosts.unwrap(trainer.optimizer)) is not None
    if trainer.optimizer_cls_and_kwargs is not None:
        cls = trainer.optimizer_cls_and_kwargs[0]
        return isinstance(cls, type) and issubclass(cls, optim_registry.Optimizer)
    if our_name(trainer.args.optim):
        return True
    # A subclass may build one of ours without naming it. If so, the checkpoint is ours, though
    # its arguments name none of ours either.
    if not early.builds_its_own(trainer):
        return False
    if saved.optimizer_summary(folder).get("format") is None:
        return False
    return bool(saved.read(folder).arguments.get("optim") == trainer.args.optim)


def _fill(trainer: Any, decided: recipe.Recipe) -> None:
    args, given = trainer.args, decided.given
    if decided.kept.get("eval_strategy", "no") != "no" and trainer.eval_dataset is None:
        raise ValueError(
            "the checkpoint's schedule follows a metric, so the Trainer needs an eval_dataset. "
            "To leave that schedule, pass lr_scheduler_type."
        )
    old_clip = args.max_grad_norm
    vars(args).update({field: getattr(given, field) for field in origins.present(args)})
    origins.inherit(args, given)
    origins.fill(args, decided.kept)
    # DeepSpeed clips by its own config, into which the arguments' constructor copied the field.
    config = arguments.deepspeed_config(args)
    if "gradient_clipping" in config and config["gradient_clipping"] == old_clip:
        config["gradient_clipping"] = args.max_grad_norm


@contextlib.contextmanager
def loading(trainer: Any, folder: Path) -> Iterator[None]:
    """Around the Trainer's loading of the optimizer and the scheduler."""
    optimizer = hosts.unwrap(trainer.optimizer)
    if hosts.request_of(optimizer) is None and not trainer.is_deepspeed_enabled:
        summary = saved.optimizer_summary(folder)
        if summary.get("format") is not None:
            authors.check_other_optimizer(optimizer, summary["optimizer"])
            hosts.check_for_another_library(summary["groups"])
            _keep_own_keys_on_load(optimizer)
    if isinstance(optimizer, optim_registry.Optimizer) and optimizer.has_roles():
        optimizer.observe(trainer.model)  # a sharded load reads only the state that is described
    with (
        hosts.expecting_if_sharded(optimizer, folder),
        hosts.loading_from_file(),
        _loading_schedule(trainer),
    ):
        yield


@contextlib.contextmanager
def _loading_schedule(trainer: Any) -> Iterator[None]:
    """Keep the saved state from a scheduler that it does not fit."""
    current, scheduler = _current.get(), trainer.lr_scheduler
    if current is None or not schedules.is_stock(scheduler):
        yield
        return

    trainer.lr_scheduler = receiver = schedules.Receiver()
    try:
        yield
    finally:
        trainer.lr_scheduler = scheduler
    if receiver.state is None:
        return
    if schedules.fits(scheduler, receiver.state):
        saved_settings = current.recipe.saved.arguments.get("lr_scheduler_kwargs") or {}
        settings = [*saved_settings, *(trainer.args.lr_scheduler_kwargs or {})]
        schedules.load(scheduler, receiver.state, settings)
    else:
        current.scheduler_is_new = True


def _keep_own_keys_on_load(optimizer: Any) -> None:
    """Our groups have no `fused`, and torch would replace the optimizer's own with None."""

    def add_missing(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        groups = [optimizer.defaults | group for group in state_dict["param_groups"]]
        return state_dict | {"param_groups": groups}

    optimizer.register_load_state_dict_pre_hook(add_missing)


def resume(args: Any, step: int, optimizer: Any, scheduler: Any) -> None:
    """Apply what the user passed to an optimizer of the registry's, and log what changes."""
    current = _current.get()
    if current is None:  # a subclass has replaced `train()`, so nothing was filled in
        current = _Resume(recipe.Recipe(origins.as_given(args), saved.SavedRun(), {}, [], False))
    decided, groups = current.recipe, optimizer.param_groups

    if optimizer.state or current.scheduler_is_new or getattr(scheduler, "last_epoch", 0) > 0:
        _restore_base_rates(args, decided.saved, optimizer)
        schedule = hosts.schedule_for(scheduler)
        old_base, old_rate = schedule.base_rate(groups[0]), groups[0]["lr"]
        if current.scheduler_is_new:
            schedules.take_over(scheduler, groups, step)
        hosts.apply(optimizer, scheduler, request_for(args, decided, optimizer), {})
        rate = groups[0]["lr"]
        is_explained = decided.schedule_changed or schedule.base_rate(groups[0]) != old_base
        if rate != old_rate and not is_explained:
            logger.warning("the schedule changed: lr at step %d %r -> %r", step, old_rate, rate)
    else:
        logger.warning(
            "the checkpoint has no optimizer state: the optimizer and the schedule start afresh"
        )
    for message in decided.messages:
        logger.warning("%s", message)


def _restore_base_rates(args: Any, run: saved.SavedRun, optimizer: Any) -> None:
    """Under a metric, the Trainer's own optimizers save a base rate only in their arguments."""
    rate, request = run.arguments.get("learning_rate"), hosts.request_of(optimizer)
    if not rate or not args.learning_rate or request is None:
        return
    for number, (old, group) in enumerate(zip(run.groups, optimizer.param_groups, strict=False)):
        if old["lr"] is None:
            multiple = request.for_group(number).get("lr", args.learning_rate) / args.learning_rate
            group["initial_lr"] = rate * multiple
