"""Note which keys Hydra's overrides and YAML files named, which the composed config hides."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from fairseq import utils
from fairseq.dataclass import initialize
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from . import flags, schedulers
from .choices import COMPOSITE, Part, chosen_by, has_ours
from .configs import PASSED, field, put
from .optimizers import is_ours

#: A key that we add to a run's config: the composite's groups whose rate is `optimization.lr`.
FOLLOWERS = "optim_registry_followers"

#: The sections whose defaults cannot be told from passed values.
_SECTIONS = "optimization", "optimizer", "lr_scheduler", "checkpoint"
#: Sources that hold only defaults: the dataclasses, and fairseq's own folder of configs.
_DEFAULTS = re.compile(r"^structured://|fairseq[./]config/?$")


def follows_shared_rate(cfg: Any, part: Part) -> bool:
    """Whether a composite's group has no rate of its own, or `${optimization.lr}`."""
    holder = part.rate_holder(cfg)
    if part.rates(cfg) is None or part.group in (field(cfg, FOLLOWERS) or ()):
        return True
    if field(part.section(cfg), "lr_float") is not None:
        return False
    as_written: Any = OmegaConf.to_container(holder, resolve=False)
    return schedulers.source_of(as_written["lr"]) == ["optimization", "lr"]


def _leaves(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(f"{prefix}.{name}" if prefix else str(name), inner)
    else:
        yield prefix, value


def _in_files(job: Any) -> Iterator[tuple[str, Any]]:
    """Each key of the YAML files that Hydra composed for this job, with its value."""
    search_path = ConfigSearchPathImpl()
    for source in job.runtime.config_sources:
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    loader = ConfigLoaderImpl(search_path)
    composed = loader.compute_defaults_list(
        job.job.config_name, list(job.overrides.task), RunMode.RUN
    )
    for entry in composed.defaults:
        file: Any = loader.repository.load_config(str(entry.config_path))
        if file is None or _DEFAULTS.search(file.path):
            continue
        yield from _leaves(entry.package or "", OmegaConf.to_container(file.config, resolve=False))
        for choice in file.defaults_list or ():
            if getattr(choice, "group", None):
                yield choice.group.lstrip("/"), choice.value


def _passed_keys() -> list[str]:
    job = HydraConfig.get()
    written: dict[str, Any] = {}
    if hasattr(ConfigLoaderImpl, "compute_defaults_list"):  # from Hydra 1.1 on
        written.update(_in_files(job))
    for override in OverridesParser.create().parse_overrides(list(job.overrides.task)):
        if override.is_delete():
            written.pop(override.key_or_group, None)
        else:
            written.update(_leaves(override.key_or_group, override.value()))

    passed = []
    for key, value in written.items():
        # `lr: ${optimization.lr}` passes a rate only if something passes that one.
        source = ".".join(schedulers.source_of(value))
        is_given = value != "???" and (not source.startswith(_SECTIONS) or source in written)
        if is_given and key.partition(".")[0] in _SECTIONS:
            passed.append(key)
    return passed


def _check_fields(cfg: Any) -> None:
    if has_ours(cfg):
        # A user's optimizer may take the name, but fairseq imports it only after its own check.
        utils.import_user_module(cfg.common)
    for choice in chosen_by(cfg):
        if is_ours(choice.name):
            flags.check_fields(choice.name, choice.section(cfg).optimizer)


def _note_passed(cfg: Any) -> None:
    is_bare_composite = field(cfg, "optimizer", "_name") == COMPOSITE and not field(
        cfg, "optimizer", "groups"
    )
    if PASSED in cfg or not HydraConfig.initialized() or not (has_ours(cfg) or is_bare_composite):
        return
    put(cfg, PASSED, _passed_keys())
    parts = [choice for choice in chosen_by(cfg) if isinstance(choice, Part)]
    if parts:
        put(cfg, FOLLOWERS, [part.group for part in parts if follows_shared_rate(cfg, part)])


def install() -> None:
    """Patch `add_defaults`, the first thing that `fairseq-hydra-train` does with its config."""
    stock = initialize.add_defaults

    @functools.wraps(stock)
    def add_defaults(cfg: Any) -> None:
        if isinstance(cfg, DictConfig):
            _check_fields(cfg)
            _note_passed(cfg)
        stock(cfg)

    initialize.add_defaults = add_defaults
