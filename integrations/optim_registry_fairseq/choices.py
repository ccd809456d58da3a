"""The optimizers that a fairseq config chooses: one, or one for each group of a `composite`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fairseq.optim import OPTIMIZER_REGISTRY, FairseqOptimizer

from optim_registry import hosts

from .configs import field, put
from .flags import GROUP
from .optimizers import is_ours

COMPOSITE = "composite"


class Built(NamedTuple):
    """A fairseq optimizer that a trainer has built, and the scheduler that was built for it."""

    adapter: Any
    scheduler: Any


@dataclasses.dataclass(frozen=True)
class Sole:
    """The optimizer of all weights. A `cfg` is the whole config, of this run or of a checkpoint."""

    name: str

    def section(self, cfg: Any) -> Any:
        """The part of `cfg` that holds this choice's `optimizer` and `lr_scheduler`."""
        return cfg

    @staticmethod
    def rates(cfg: Any) -> Any:
        """The base rate of each epoch. The scheduler's count, because it has the last word."""
        return field(cfg, "lr_scheduler", "lr") or field(cfg, "optimization", "lr")

    def set_rates(self, cfg: Any, rates: Sequence[float]) -> None:
        """Write the base rates wherever fairseq has copied them."""
        _replace_rates([cfg.optimization, cfg.optimizer, cfg.lr_scheduler], rates)

    def share(self, of_run: Any) -> Any:
        """This optimizer's share of `--optimizer-overrides`, or of the saved state."""
        return of_run

    def built(self, trainer: Any) -> list[Built]:
        """All that `trainer` has built for this choice."""
        return [Built(unwrapped(trainer.optimizer), trainer.lr_scheduler)]


@dataclasses.dataclass(frozen=True)
class Part:
    """The optimizer of one group of a composite. Its methods mean the same as `Sole`'s."""

    name: str
    group: str

    def section(self, cfg: Any) -> Any:
        return field(cfg, "optimizer", "groups", self.group)

    def rate_holder(self, cfg: Any) -> Any:
        """The node whose `lr` counts. It moved in the fairseq that has `dynamic_groups`."""
        section = self.section(cfg)
        has_moved = field(cfg, "optimizer", "dynamic_groups") is not None
        if has_moved and field(section, "optimizer", "lr") is not None:
            return field(section, "optimizer")
        return section

    def rates(self, cfg: Any) -> Any:
        single = field(self.section(cfg), "lr_float")
        return field(self.rate_holder(cfg), "lr") if single is None else [single]

    def set_rates(self, cfg: Any, rates: Sequence[float]) -> None:
        section = self.section(cfg)
        put(section, "lr", list(rates))
        put(section.optimizer, "lr", list(rates))
        put(section, "lr_float", None if field(section, "lr_float") is None else rates[0])
        _replace_rates([field(section, "lr_scheduler")], rates)

    def share(self, of_run: Any) -> Any:
        return of_run.get(self.group, {})

    def built(self, trainer: Any) -> list[Built]:
        # `dynamic_groups` builds several optimizers from one group's config, and keys them by hash.
        composite = unwrapped(trainer.optimizer)
        return [
            Built(adapter, composite.lr_schedulers[key])
            for key, adapter in composite.optimizers.items()
            if field(adapter, "cfg", GROUP) == self.group
        ]


Choice = Sole | Part


def _replace_rates(nodes: Sequence[Any], rates: Sequence[float]) -> None:
    for node in nodes:
        if field(node, "lr") is not None:
            put(node, "lr", list(rates))


def chosen_by(cfg: Any) -> list[Choice]:
    """The optimizers that a config names."""
    config = field(cfg, "optimizer")
    groups = field(config, "groups")
    if not groups:
        return [Sole(field(config, "_name") or field(config, "optimizer"))]
    return [Part(field(x, "optimizer", "_name"), group) for group, x in groups.items()]


def has_ours(cfg: Any) -> bool:
    """Whether a config names any optimizer from the registry."""
    return any(is_ours(choice.name) for choice in chosen_by(cfg))


def check_names(cfg: Any) -> None:
    """Refuse a name that no optimizer has. fairseq's own error is a KeyError with only the name."""
    names = [field(cfg, "optimizer", "_name")]
    if names == [COMPOSITE]:  # a user's optimizer with groups may look their names up elsewhere
        names = [choice.name for choice in chosen_by(cfg)]
    for name in names:
        if name is not None and name not in OPTIMIZER_REGISTRY:
            raise hosts.UnknownOptimizerError(hosts.unknown_name(name, sorted(OPTIMIZER_REGISTRY)))


def check_continues(wanted: Sequence[Choice], saved: Sequence[Choice]) -> None:
    """Refuse a mix of ours and another optimizer. Under fp16, fairseq compares only its wrapper."""
    for choice in wanted:
        earlier = counterpart(choice, saved)
        if earlier is None:
            if is_ours(choice.name):
                layout = COMPOSITE if isinstance(choice, Sole) else "one optimizer for all groups"
                raise hosts.mismatch(layout, choice.name)
        elif is_ours(choice.name) or is_ours(earlier.name):
            new, old = OPTIMIZER_REGISTRY.get(choice.name), OPTIMIZER_REGISTRY.get(earlier.name)
            if new and old and new.__name__ != old.__name__:
                raise hosts.mismatch(earlier.name, choice.name)


def counterpart(choice: Choice, saved: Sequence[Choice]) -> Choice | None:
    """The saved optimizer of the same weights."""
    for other in saved:
        if isinstance(choice, Sole) and isinstance(other, Sole):
            return other
        if isinstance(choice, Part) and isinstance(other, Part) and choice.group == other.group:
            return other
    return None


def overrides_left_to_fairseq(
    chosen: Sequence[Choice], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """A composite's overrides for the groups that have one of fairseq's own optimizers."""
    names = {choice.group: choice.name for choice in chosen if isinstance(choice, Part)}
    if not names:
        return {}
    if stray := overrides.keys() - names.keys():
        raise ValueError(
            f"a composite's --optimizer-overrides go by group {list(names)}, not {stray}"
        )
    return {group: changes for group, changes in overrides.items() if not is_ours(names[group])}


def unwrapped(optimizer: Any) -> Any:
    """What lies under fairseq's wrappers for fp16, AMP and BMUF."""
    for name in ("fp32_optimizer", "wrapped_optimizer", "_optimizer"):
        if isinstance(inner := getattr(optimizer, name, None), FairseqOptimizer):
            return unwrapped(inner)
    return optimizer
