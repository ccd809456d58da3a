"""The callback that fits an optimizer of the registry's into a run, before its first step."""

from __future__ import annotations

import logging
import math
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

import optim_registry
from optim_registry import hosts

from . import arguments, authors, early, fields, records, resuming
from .names import our_name

logger = logging.getLogger("optim_registry")


class ResumeCallback(TrainerCallback):
    """Does nothing unless the optimizer is one of the registry's.

    Load hooks would be too early: the scheduler is restored after the optimizer, and its saved
    rates would win after one step.
    """

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        early.note_handed_over(kwargs["optimizer"])
        if name := our_name(args.optim):
            hosts.check_deepspeed(name, arguments.deepspeed_config(args))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = hosts.unwrap(kwargs["optimizer"])
        request = hosts.request_of(optimizer)
        if request is None:
            groups = getattr(optimizer, "param_groups", None)
            if groups and (known := hosts.record.read(groups[0])):
                authors.check_other_optimizer(optimizer, known.optimizer)
            return
        hosts.guard_wrapper(kwargs["optimizer"], optimizer)
        if state.global_step:
            resuming.resume(args, state.global_step, optimizer, kwargs["lr_scheduler"])
            _apply_eval_steps(args, state)
        _note_decaying_groups(request, optimizer, kwargs["model"])
        records.begin(args, optimizer, kwargs["lr_scheduler"])
        is_a_rule = isinstance(optimizer, optim_registry.Optimizer)
        if is_a_rule and (optimizer.needs_model or optimizer.has_roles()):
            optimizer.observe(kwargs["model"])
        hosts.join_backward(
            kwargs["optimizer"], args.gradient_accumulation_steps, args.max_grad_norm
        )
        _warn_of_idle_clips(optimizer, args.max_grad_norm)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:
            records.show_options(args, hosts.unwrap(kwargs["optimizer"]), kwargs["lr_scheduler"])

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        records.show_options(args, hosts.unwrap(kwargs["optimizer"]), kwargs["lr_scheduler"])


def _apply_eval_steps(args: Any, state: Any) -> None:
    """They drive a schedule with a metric, but the Trainer would go on with the saved ones."""
    if args.lr_scheduler_type in fields.SCHEDULES_WITH_A_METRIC and args.eval_steps:
        is_ratio = args.eval_steps < 1
        state.eval_steps = (
            math.ceil(state.max_steps * args.eval_steps) if is_ratio else args.eval_steps
        )


def _note_decaying_groups(request: hosts.Request, optimizer: Any, model: Any) -> None:
    """Tell `override` which groups a new weight decay is for.

    With `weight_decay=0`, the Trainer gives every group a decay of its own of 0, which makes
    each look exempt. For the groups that it would decay, that 0 is really the whole run's.
    """
    if any(own.get("weight_decay") != 0 for own in request.own):
        return
    no_trainer: Any = None  # callbacks are given none, and this method does not use it
    names = set(Trainer.get_decay_parameter_names(no_trainer, model))
    decaying = {weight for name, weight in model.named_parameters() if name in names}
    for own, group in zip(request.own, optimizer.param_groups, strict=False):
        if group["params"] and decaying.issuperset(group["params"]):
            request.shared["weight_decay"] = own.pop("weight_decay")


def _warn_of_idle_clips(optimizer: Any, max_grad_norm: float | None) -> None:
    groups = [group for group in optimizer.param_groups if group["params"]]
    for name, option in hosts.options_of(type(optimizer)).items():
        if not option.clips_gradient:
            continue
        tightest = min((group[name] or 0 for group in groups), default=0)
        if 0 < (max_grad_norm or 0) <= tightest:
            logger.warning(
                f"{name}={tightest} is idle: max_grad_norm={max_grad_norm} already keeps every "
                f"gradient under it. Lower {name}, or set max_grad_norm=0."
            )
