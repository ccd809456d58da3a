"""Fill what a run omitted into its config, before fairseq builds the optimizer and the scheduler.

The optimizer's options are not filled in: they come back with its state, and `hosts.apply` weighs
them against the passed ones. So does the base rate, which an override may have moved.
"""

from __future__ import annotations

import logging
from typing import Any

from fairseq.dataclass.configs import OptimizationConfig

from . import flags, rates, schedulers, settings
from .choices import Choice, Part, Sole, chosen_by
from .configs import field, is_noted, put
from .hydra_sources import follows_shared_rate
from .optimizers import default_rate, is_ours

logger = logging.getLogger("optim_registry")


class Recipe:
    """The config of a run with one of our optimizers, and what was passed in it.

    Attributes:
        whole: Stands for the run's own rate and scheduler, also if it has a composite.
        chosen: Each optimizer of the run.
        ours: Those from the registry.
        parts: Those of a composite's groups. Empty without a composite.
    """

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg
        self.whole = Sole(field(cfg, "optimizer", "_name"))
        self.chosen = chosen_by(cfg)
        self.ours = [choice for choice in self.chosen if is_ours(choice.name)]
        self.parts = [choice for choice in self.chosen if isinstance(choice, Part)]
        if not self.parts:
            rates.check(cfg)
        self._with_passed_rate = self._find_passed_rates()
        self._passed_options = {x: flags.as_written(x.name, self.options(x)) for x in self.ours}
        self._fill_default_rates()

    def options(self, choice: Choice) -> Any:
        """The config of one optimizer."""
        return choice.section(self.cfg).optimizer

    @property
    def shares_one_rate(self) -> bool:
        """Whether the run's scheduler sets the rate of all of a composite's groups."""
        return bool(self.parts) and schedulers.name_in(self.cfg) != schedulers.PASS_THROUGH

    def passed_rates(self, choice: Choice) -> Any:
        """The rates that this run passed for an optimizer, or None."""
        return choice.rates(self.cfg) if choice in self._with_passed_rate else None

    def _find_passed_rates(self) -> set[Choice]:
        cfg = self.cfg
        sections = "optimization", "optimizer", "lr_scheduler"
        is_named = any(is_noted(cfg, section, "lr") for section in sections)
        if is_named or self.whole.rates(cfg) != OptimizationConfig().lr:
            return {self.whole, *self.parts}
        return {part for part in self.parts if not follows_shared_rate(cfg, part)}

    def _fill_default_rates(self) -> None:
        cfg = self.cfg
        for part in self.parts:
            if part not in self._with_passed_rate:
                part.set_rates(cfg, [default_rate(part.name)])
            else:
                part.set_rates(cfg, part.rates(cfg) or self.whole.rates(cfg))
        defaults = {default_rate(choice.name) for choice in self.chosen}
        if self.whole not in self._with_passed_rate and len(defaults) == 1:
            self.whole.set_rates(cfg, list(defaults))

    def mark_optimizers(self) -> None:
        """Tell each of our optimizers what only the whole config knows. Call before building."""
        for choice in self.ours:
            is_given = choice in self._with_passed_rate and not self.shares_one_rate
            put(self.options(choice), flags.LR_GIVEN, is_given)
            if isinstance(choice, Part):
                put(self.options(choice), flags.GROUP, choice.group)

    def keep_omitted(self, saved: Any) -> None:
        """Take all that this run omitted from a checkpoint's config, and log what it changes."""
        for choice, options in self._passed_options.items():
            for name, value in options.items():  # an earlier load has written in what ran
                put(self.options(choice), name, value)
        settings.keep_clip_and_scheduler(self.cfg, saved)
        for part in self.parts:
            settings.keep_group(self.cfg, saved, part)
            self._keep_rates(saved, part)
        self._keep_rates(saved, self.whole)

    def _keep_rates(self, saved: Any, choice: Choice) -> None:
        old, new = choice.rates(saved), self.passed_rates(choice)
        if not isinstance(old, list):
            return
        where = f" (group {choice.group})" if isinstance(choice, Part) else ""
        if new is None:
            choice.set_rates(self.cfg, old)
        elif isinstance(choice, Part) and self.shares_one_rate:
            if new != old and new != self.passed_rates(self.whole):
                raise ValueError(rates.shared_rate_refusal(choice.group))
        elif new[1:] != old[1:]:
            logger.warning("the rates by epoch: %s -> %s%s", old, new, where)
        elif not is_ours(choice.name) and (isinstance(choice, Part) or self.shares_one_rate):
            settings.log_change("lr", old[0], new[0], where)  # `hosts.apply` logs those of ours
