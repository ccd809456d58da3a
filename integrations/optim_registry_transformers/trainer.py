"""The patches of `Trainer`. None changes how one of the Trainer's own optimizers trains."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import trainer

import optim_registry
from optim_registry import hosts

from . import arguments, clipping, early, origins, rerunning, resuming
from .callback import ResumeCallback
from .names import our_name

logger = logging.getLogger("optim_registry")


def _constructor(name: str) -> type:
    cls = optim_registry.get(hosts.canonical(name))
    if issubclass(cls, optim_registry.Optimizer):
        return cls

    # The Trainer wants a class, but only `create` makes another library's optimizer resumable.
    def build(_: type, params: Any, **options: Any) -> torch.optim.Optimizer:
        return optim_registry.create(name, params, **options)

    return type(cls.__name__, (torch.optim.Optimizer,), {"__new__": build})


def _with_our_names(stock: Any) -> Any:
    @functools.wraps(stock)
    def get_optimizer_cls_and_kwargs(args: Any, *rest: Any, **kwargs: Any) -> Any:
        if name := our_name(args.optim):
            arguments.warn_of_unused_fields(name, args)
            return _constructor(name), arguments.options_for(name, args)
        if complaint := arguments.complaint_of_our_options(args):
            logger.warning("%s", complaint)  # the caller may read those options itself
        return stock(args, *rest, **kwargs)

    return staticmethod(get_optimizer_cls_and_kwargs)


def _from_the_users_arguments(stock: Any) -> Any:
    @functools.wraps(stock)
    def create_optimizer(self: Any, *rest: Any, **kwargs: Any) -> Any:
        if self.optimizer is not None:
            return stock(self, *rest, **kwargs)
        origins.hide(self.args)  # the user may call this before `train()`
        is_stock = self.get_optimizer_cls_and_kwargs is trainer.Trainer.get_optimizer_cls_and_kwargs
        builds_stock = is_stock and resuming.builds_by_name(self) and not our_name(self.args.optim)
        if builds_stock and (complaint := arguments.complaint_of_our_options(self.args)):
            raise ValueError(complaint)
        created = stock(self, *rest, **kwargs)
        early.note_created(self.optimizer)
        return created

    return create_optimizer


def _with_our_loading(stock: Any) -> Any:
    @functools.wraps(stock)
    def load_optimizer_and_scheduler(self: Any, checkpoint: Any) -> None:
        if checkpoint is None:
            stock(self, checkpoint)
            return
        with resuming.loading(self, Path(checkpoint)):
            stock(self, checkpoint)

    return load_optimizer_and_scheduler


def _with_the_arguments(stock: Any) -> Any:
    @functools.wraps(stock)
    def save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        stock(self, output_dir)
        # The Trainer saves its arguments with a whole model, and so not with FSDP's shards.
        is_ours = hosts.request_of(hosts.unwrap(self.optimizer)) is not None
        if is_ours and self.is_fsdp_enabled and self.args.should_save:
            torch.save(self.args, Path(output_dir, trainer.TRAINING_ARGS_NAME))

    return save_optimizer_and_scheduler


def _with_the_saved_recipe(stock: Any) -> Any:
    @functools.wraps(stock)
    def train(self: Any, resume_from_checkpoint: Any = None, *rest: Any, **kwargs: Any) -> Any:
        with (
            rerunning.with_present_arguments(self, resumes=bool(resume_from_checkpoint)),
            resuming.with_saved_recipe(self, resume_from_checkpoint),
            clipping.with_clip_of_version_4(self),
        ):
            try:
                return stock(self, resume_from_checkpoint, *rest, **kwargs)
            finally:
                hosts.leave_backward(self.optimizer)

    return train


def install() -> None:
    """Build optimizers by name, and keep the saved recipe on resume."""
    host: Any = trainer.Trainer
    host.train = _with_the_saved_recipe(host.train)
    host.get_optimizer_cls_and_kwargs = _with_our_names(host.get_optimizer_cls_and_kwargs)
    host.create_optimizer = _from_the_users_arguments(host.create_optimizer)
    host._load_optimizer_and_scheduler = _with_our_loading(host._load_optimizer_and_scheduler)
    host._save_optimizer_and_scheduler = _with_the_arguments(host._save_optimizer_and_scheduler)
    clipping.install()
    trainer.DEFAULT_CALLBACKS.append(ResumeCallback)  # type: ignore[arg-type]
