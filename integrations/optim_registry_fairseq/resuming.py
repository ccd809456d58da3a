"""Complete a run's recipe when fairseq's trainer builds its optimizer or loads a checkpoint.

fairseq's fp16 and AMP wrappers do not all pass a load on to the adapter, and a new rate must
reach the scheduler. So the patches are of `Trainer`, which sees them all.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from fairseq.optim import FairseqBMUF
from fairseq.trainer import Trainer
from omegaconf import open_dict

from optim_registry import hosts

from . import flags, flat_state, rates, schedulers
from .choices import (
    Built,
    Choice,
    Part,
    check_continues,
    check_names,
    chosen_by,
    counterpart,
    has_ours,
    overrides_left_to_fairseq,
)
from .configs import PASSED, field
from .optimizers import is_ours
from .recipe import Recipe
from .records import record
from .saved import Saved
from .settings import adopt_groups

logger = logging.getLogger("optim_registry")


def _recipe_of(trainer: Any) -> Recipe:
    """Made once, because what was passed shows only before anything is filled in."""
    if "_optim_registry_recipe" not in vars(trainer):
        trainer._optim_registry_recipe = Recipe(trainer.cfg)
    recipe: Recipe = trainer._optim_registry_recipe
    return recipe


def _build_optimizer(trainer: Any, original: Any) -> None:
    cfg = trainer.cfg
    check_names(cfg)
    if not has_ours(cfg):
        if field(cfg, PASSED) is not None:  # noted for a composite before its groups were known
            with open_dict(cfg):
                del cfg[PASSED]
        original(trainer)
        return
    recipe = _recipe_of(trainer)
    recipe.mark_optimizers()
    if recipe.parts:
        flat_state.keep_apart(cfg, "a composite sorts the weights into groups")
    if cfg.distributed_training.zero_sharding == "os":
        flat_state.keep_apart(cfg, "ZeRO shards by whole tensors")
    for choice in recipe.ours:
        passed = flags.passed_options(choice.name, recipe.options(choice))
        flat_state.suit_options(cfg, choice.name, passed)
    original(trainer)
    schedulers.save_whole_state(trainer.lr_scheduler)
    for choice in recipe.ours:
        for built in choice.built(trainer):
            schedulers.save_whole_state(built.scheduler)
            built.adapter.note_trainer(trainer)


def _load_checkpoint(
    trainer: Any,
    original: Any,
    filename: str,
    reset_optimizer: bool = False,
    reset_lr_scheduler: bool = False,
    optimizer_overrides: Any = None,
    reset_meters: bool = False,
) -> Any:
    def load(
        overrides: Any = optimizer_overrides, reset_schedule: bool = reset_lr_scheduler
    ) -> Any:
        with hosts.loading_from_file():
            return original(
                trainer, filename, reset_optimizer, reset_schedule, overrides, reset_meters
            )

    cfg = trainer.cfg
    saved = None if reset_optimizer else _read(filename, must_read=has_ours(cfg))
    if saved is not None and saved.state is not None:
        adopt_groups(cfg, saved.cfg)
        check_continues(chosen_by(cfg), chosen_by(saved.cfg))
    if not has_ours(cfg):
        if saved is None or not has_ours(saved.cfg):
            return load()
        hosts.check_for_another_library(field(saved.state, "param_groups") or ())
        with _fitting_flat_state(trainer):  # one of fairseq's own takes our state back
            return load()

    recipe, overrides = _recipe_of(trainer), optimizer_overrides or {}
    if not isinstance(overrides, Mapping):
        raise ValueError(f"--optimizer-overrides must be a dict, but got {overrides!r}")
    if saved is None or saved.state is None:
        if saved is not None and saved.exists:
            logger.warning("%s has no optimizer state: the optimizer starts afresh", filename)
        if overrides:
            logger.warning("--optimizer-overrides is not applied: no optimizer state is restored")
        extra_state = load()
    else:
        resume = _Resume(trainer, recipe, saved, overrides, reset_lr_scheduler)
        with _fitting_flat_state(trainer):
            extra_state = load(resume.left_to_fairseq, resume.resets_schedule)
        resume.finish(extra_state)
    record(recipe, trainer)
    return extra_state


def _read(filename: str, must_read: bool) -> Saved | None:
    try:
        return Saved(filename)
    except ValueError:
        if must_read:
            raise
        return None  # with none of our optimizers, the file is fairseq's business


@contextlib.contextmanager
def _fitting_flat_state(trainer: Any) -> Iterator[None]:
    """Within this, the optimizer that fairseq builds to load into takes state of either layout."""
    build = trainer._build_optimizer

    def build_and_wrap() -> None:
        build()
        optimizer = trainer.optimizer

        def load_state_dict(state: Any, overrides: Any = None) -> None:
            del optimizer.load_state_dict
            optimizer.load_state_dict(flat_state.fitted(state, optimizer), overrides)

        optimizer.load_state_dict = load_state_dict

    # Only plain --fp16 flattens, and fairseq resumes its checkpoints in no other mode.
    common = trainer.cfg.common
    may_be_flat = common.fp16 and not common.memory_efficient_fp16 and not trainer.is_fsdp
    if not may_be_flat or isinstance(chosen_by(trainer.cfg)[0], Part):
        yield
        return
    trainer._build_optimizer = build_and_wrap
    try:
        yield
    finally:
        del trainer._build_optimizer


class _Resume:
    """One resume of our optimizers. Making it completes the config; `finish` follows the load.

    All that can be refused without the state is refused before anything is loaded.
    """

    def __init__(
        self,
        trainer: Any,
        recipe: Recipe,
        saved: Saved,
        overrides: Mapping[str, Any],
        reset_lr_scheduler: bool,
    ) -> None:
        self._trainer, self._recipe, self._saved = trainer, recipe, saved
        self.left_to_fairseq = overrides_left_to_fairseq(recipe.chosen, overrides)
        self._changes = {x: flags.by_option(x.name, x.share(overrides)) for x in recipe.ours}
        recipe.keep_omitted(saved.cfg)
        for choice in recipe.ours:
            self._check_rate(choice)
        if not recipe.parts:
            self._choose_layout(recipe.ours[0], saved.state)
        self._was_reset = reset_lr_scheduler
        # One scheduler cannot read another's state.
        self.resets_schedule = reset_lr_scheduler or any(
            map(self._has_new_scheduler, [recipe.whole, *recipe.chosen])
        )

    def _has_new_scheduler(self, choice: Choice) -> bool:
        old = schedulers.name_in(choice.section(self._saved.cfg))
        return old not in (None, schedulers.name_in(choice.section(self._recipe.cfg)))

    def _check_rate(self, choice: Choice) -> None:
        recipe, is_overridden = self._recipe, "lr" in self._changes[choice]
        if isinstance(choice, Part) and recipe.shares_one_rate:
            if is_overridden:
                raise ValueError(rates.shared_rate_refusal(choice.group))
            choice = recipe.whole
        passed, saved = recipe.passed_rates(choice), choice.rates(self._saved.cfg)
        if is_overridden or (passed is not None and passed != saved):
            rates.check_can_change(choice.section(recipe.cfg))

    def _choose_layout(self, choice: Choice, state: Any) -> None:
        cfg, group = self._recipe.cfg, state["param_groups"][0]
        passed = flags.passed_options(choice.name, self._recipe.options(choice))
        # A passed option loses to the saved one if that was an override, so either may run.
        for options in (group, group | passed):
            flat_state.suit_options(cfg, choice.name, options | self._changes[choice])
        if group.get("state_dtype") == "int8":
            flat_state.keep_apart(cfg, "the saved state has a scale for each row")
        if flat_state.is_flattening(cfg) and not flat_state.can_join(state):
            flat_state.keep_apart(cfg, "the saved weights differ in their steps")

    def finish(self, extra_state: Any) -> None:
        """Apply what this run passed to the loaded optimizers."""
        trainer = self._trainer
        for choice in self._recipe.ours:
            for built in choice.built(trainer):
                self._apply(choice, built)
        trainer.lr_step_update()
        if not self.resets_schedule:
            schedulers.finish_epoch(trainer, extra_state)
        if isinstance(trainer.optimizer, FairseqBMUF):
            # BMUF loads this snapshot again when its own warm-up ends.
            trainer.optimizer.initial_state = trainer.optimizer.state_dict()

    def _apply(self, choice: Choice, built: Built) -> None:
        adapter, scheduler = built
        changes = dict(self._changes[choice])
        if self._recipe.shares_one_rate:
            _apply_to(adapter, None, changes)
            return
        scale = rates.scale_of(choice.rates(self._recipe.cfg), adapter)
        if "lr" in changes and scale != 1:
            changes["lr"] = scale * hosts.parse_for(type(adapter.optimizer), changes)["lr"]
        self._note_foreign_rate(choice, built, scale)
        _apply_to(adapter, scheduler, changes)

        # A plateau schedule never sets the rate after its warm-up, but only lowers what it finds.
        warm_up = field(choice.section(self._saved.cfg), "lr_scheduler", "warmup_updates") or 0
        if self._was_reset or self._has_new_scheduler(choice) or self._saved.updates < warm_up:
            adapter.set_lr(hosts.schedule_for(scheduler).base_rate(adapter.param_groups[0]))

    def _note_foreign_rate(self, choice: Choice, built: Built, scale: float) -> None:
        """fairseq's own optimizers keep their base rate in the config, not in their group."""
        configured = choice.rates(self._saved.cfg)
        earlier = counterpart(choice, chosen_by(self._saved.cfg))
        if earlier is None or is_ours(earlier.name) or not configured:
            return
        rate = configured[0] * scale
        if not self._has_new_scheduler(choice):
            rate = rates.foreign_base(built.scheduler, rate, built.adapter.get_lr())
        built.adapter.note_base_rate(rate, forget_asked=True)


def _apply_to(adapter: Any, scheduler: Any, changes: Mapping[str, Any]) -> None:
    hosts.apply(adapter.optimizer, scheduler, adapter.request, changes)
    adapter.check_supported()


def install() -> None:
    """Patch `Trainer._build_optimizer` and `Trainer.load_checkpoint`."""
    Trainer._build_optimizer = functools.partialmethod(_build_optimizer, Trainer._build_optimizer)
    Trainer.load_checkpoint = functools.partialmethod(_load_checkpoint, Trainer.load_checkpoint)
