"""One fairseq optimizer for each name in the registry."""

from __future__ import annotations

import argparse
import functools
import logging
from typing import Any, ClassVar

import fairseq.optim
import torch
from fairseq.dataclass.configs import OptimizationConfig
from fairseq.optim import OPTIMIZER_DATACLASS_REGISTRY, OPTIMIZER_REGISTRY, FairseqOptimizer
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

import optim_registry
from optim_registry import hosts

from . import flags
from .configs import field

logger = logging.getLogger("optim_registry")


class Adapter(FairseqOptimizer):  # type: ignore[misc]
    """fairseq's interface to the optimizer `name`."""

    name: ClassVar[str]
    #: Whether a trainer has vouched that no code of the user's runs between the clip and the step.
    is_unwatched = False

    def __init__(self, cfg: Any, params: Any) -> None:
        super().__init__(cfg)
        passed = flags.passed_options(self.name, cfg)
        # Only a trainer can tell. Without one, the rate in the config is the one asked for.
        if field(cfg, flags.LR_GIVEN) is not False:
            passed["lr"] = float(cfg.lr[0])
        self.request = hosts.Request(own=[passed])  # one group
        try:
            optimizer: Any = optim_registry.create(self.name, params, **self.optimizer_config)
        except hosts.FlatShardsError:
            raise fully_sharded_refusal(self.name) from None
        self._optimizer = optimizer
        for option in self.optimizer_config.keys() - passed.keys():
            self._forget_asked(option)
        # A class that was only registered is in the registry, but lacks what our rules can do.
        self._is_a_rule = isinstance(optimizer, optim_registry.Optimizer)
        if self._is_a_rule:
            # Ours keep their state's dtype when they load, so fairseq need not put it back.
            optimizer.disable_mem_eff_fp16_loading_hack = True
            self.check_supported()

    def _forget_asked(self, option: str) -> None:
        """The constructor was given a value that nobody passed. Passing it later must be news."""
        (group,) = self.param_groups
        if request := hosts.request_of(self.optimizer):
            request.shared.pop(option, None)
        if known := hosts.record.read(group):
            for arguments in (known.asked, known.shared or {}):
                arguments.pop(option, None)
            known.write(group)

    def note_base_rate(self, rate: float, forget_asked: bool = False) -> None:
        """Record a base rate that was set in fairseq's config, and not through this optimizer."""
        (group,) = self.param_groups
        if known := hosts.record.read(group):
            known.rate = rate
            if forget_asked:
                known.asked = {}
            known.write(group)

    def _assign_roles(self, trainer: Any) -> None:
        """Tell a rule that goes by the model what each weight does there."""
        optimizer = self.optimizer
        if not isinstance(optimizer, optim_registry.Optimizer) or not optimizer.has_roles():
            return
        roles = {**optimizer.roles_in(trainer.criterion), **optimizer.roles_in(trainer.get_model())}
        wrapper = trainer.optimizer
        if isinstance(wrapper, fairseq.optim.FairseqBMUF):
            wrapper = wrapper._optimizer
        if isinstance(wrapper, fairseq.optim.FP16Optimizer):  # it steps copies of the weights
            pairs = zip(wrapper.fp16_params, wrapper.fp32_params, strict=True)
            roles = {copy: roles[weight] for weight, copy in pairs if weight in roles}
        optimizer.assign_roles(roles)

    def check_supported(self) -> None:
        """Raise if the options ask for something that fairseq cannot supply."""
        if getattr(self.optimizer, "needs_model", False):
            raise ValueError(
                f"these {self.name} options need per-example gradients, which fairseq cannot "
                "supply: its attention bypasses module hooks, and its layouts are mixed"
            )
        if hosts.steps_in_backward(self.optimizer):
            raise ValueError(
                "in_backward cannot work in fairseq, which rescales, clips and checks all "
                "gradients after backward: leave the flag out"
            )

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        flags.add_flags(cls.name, parser)

    @property
    def optimizer_config(self) -> dict[str, Any]:
        defaults = flags.changed_defaults(self.name)
        return {"lr": self.cfg.lr[0]} | defaults | self.request.for_group(0)

    def _defers_scaling(self) -> bool:
        return self.is_unwatched and hosts.may_defer_scaling(self.optimizer)

    def multiply_grads(self, c: Any) -> None:
        if self._defers_scaling():
            self.optimizer.scale_grads(c)
        else:
            super().multiply_grads(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Any = None) -> Any:
        if not self._defers_scaling():
            return super().clip_grad_norm(max_norm, aggregate_norm_fn)
        if max_norm > 0:
            return self.optimizer.clip_grad_norm(max_norm)
        return self.optimizer.grad_norm()

    def note_trainer(self, trainer: Any) -> None:
        """Fold the scaling of gradients into the step, if this trainer's run cannot tell."""
        is_stock = type(trainer) is Trainer and not trainer.is_fsdp and not trainer.tpu
        own_step = type(trainer.task).optimizer_step is not FairseqTask.optimizer_step
        has_experts = any(hasattr(weight, "expert") for weight in self.params)  # not in the norm
        self.is_unwatched = is_stock and not own_step and not has_experts
        self._assign_roles(trainer)

    def average_params(self) -> None:
        """BMUF's `--average-sync`: replace each process's state with the mean of all."""
        for entry in hosts.widened_entries(self.optimizer):
            for _, value in sorted(entry.items()):
                if torch.is_tensor(value) and value.is_floating_point() and value.ndim:
                    torch.distributed.all_reduce(value.div_(torch.distributed.get_world_size()))

    @property
    def supports_flat_params(self) -> bool:
        return self._is_a_rule and getattr(self.optimizer, "elementwise", False)

    @property
    def supports_memory_efficient_fp16(self) -> bool:
        return self._is_a_rule


def is_ours(name: object) -> bool:
    """Whether fairseq's optimizer of this name comes from the registry."""
    return issubclass(OPTIMIZER_REGISTRY.get(name, object), Adapter)


def fully_sharded_refusal(name: str) -> RuntimeError:
    """The error for a rule that needs whole tensors, under fairseq's FSDP."""
    return RuntimeError(
        f"{name} needs whole weight tensors, for its sums or for 8-bit state, but --ddp-backend "
        "fully_sharded hands it flat shards. Use --zero-sharding os, which shards the optimizer's "
        "state by whole tensors."
    )


def default_rate(name: str) -> float:
    """The rate without `--lr`: the optimizer's own, unless fairseq has one of that name."""
    if is_ours(name) and is_ours(hosts.canonical(name)):
        own = field(hosts.options_of(optim_registry.get(name)), "lr", "default")
        if isinstance(own, int | float):
            return float(own)
    return float(OptimizationConfig().lr[0])


def _add(name: str, cls: type) -> None:
    if name not in OPTIMIZER_REGISTRY:
        # fairseq compares class names on resume: a drop-in for its own optimizer takes its name.
        twin = OPTIMIZER_REGISTRY.get(flags.twin_of(name) or hosts.canonical(name))
        class_name = twin.__name__ if twin else f"Fairseq{cls.__name__}"
        adapter: Any = type(f"Adapter_{name}", (Adapter,), {"name": name, "__module__": __name__})
        fairseq.optim.register_optimizer(name, dataclass=flags.config_class(name))(adapter)
        adapter.__name__ = class_name


def _register(stock: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """fairseq's decorator, which lets a user's optimizer take a name from one of ours."""

    def decorate(cls: type) -> Any:
        if is_ours(name):
            logger.warning("--optimizer %s is now %s, not optim_registry's", name, cls)
            del OPTIMIZER_REGISTRY[name], OPTIMIZER_DATACLASS_REGISTRY[name]
        return stock(name, *args, **kwargs)(cls)

    return decorate


def install() -> None:
    """Register every name that fairseq does not already own."""
    hosts.subscribe(_add)
    stock = fairseq.optim.register_optimizer
    fairseq.optim.register_optimizer = functools.partial(_register, stock)
