"""AutoAdam's options, and its link to the hooks that gather per-example statistics."""

from __future__ import annotations

from typing import Any, Literal

import torch

from ...optimizer import Optimizer
from ...options.option import option
from ...registry import register
from ...sweeps import Tensors
from .collector import Collector
from .rule import step


@register("auto_adam")
class AutoAdam(Optimizer):
    """Adam that tunes each tensor's rate, and optionally its momentum, from its gradient's noise.

        c <- a running mean of (variance of g) / <g, g>, with <x, y> = sum(x * y / H)
        w <- w - lr * alpha * m / H, where H is Adam's denominator and alpha grows with 1 - c

    From Lancewicki and Kopru (2019), https://arxiv.org/abs/1908.07607, after the authors' code,
    eBay/AutoOpt. `AutoAdam.published(model)` is their rule. The defaults depart from it so that
    they need no tuning and no hooks, with or without a schedule: see docs/auto_adam.md.
    """

    lr: float = option(
        default=0.02, range="[0, inf)", help="The ceiling of the rate. To fine-tune, pass AdamW's."
    )
    betas: tuple[float, float] = option(
        default=(0.9, 0.999), range="[0, 1)", help="Decay of the first and second moments."
    )
    eps: float = option(default=1e-8, range="[0, inf)", help="Added to the denominator.")
    weight_decay: float = option(default=0.0, range="[0, inf)", help="Weight decay.")
    ewma: float = option(default=0.98, range="[0, 1]", help="Decay of the noise estimate.")
    gamma0: float = option(
        default=0.999, range="[0, 1)", help="The share of noise that is assumed at the start."
    )
    amsgrad: bool = option(default=False, help="Use the running maximum of the second moment.")
    variance: Literal["steps", "examples"] = option(
        default="steps",
        kw_only=True,
        help="Estimate the variance from successive gradients, or from a batch's examples.",
    )
    tune_momentum: bool = option(
        default=False, kw_only=True, help="Solve for the momentum too, in place of betas[0]."
    )
    signal: Literal["auto", "momentum", "gradient"] = option(
        default="auto",
        kw_only=True,
        help="How the share of signal sets the rate. With auto, it anneals only where no schedule "
        "does. The others multiply lr by the momentum's or the gradient's share, and by the scale.",
    )
    scale_parameter: bool = option(
        default=True,
        kw_only=True,
        help="Scale the rate by the weights' RMS over 0.01: up to 16 times with auto, else 8.",
    )
    decoupled_decay: bool = option(
        default=True, kw_only=True, help="Decay weights directly, not through the gradient."
    )
    skip_zero_grad: bool = option(
        default=False, kw_only=True, help="Skip a tensor whose gradient is all zeros."
    )

    _collector = None  # until `observe` is called

    @staticmethod
    def rule(x: Tensors, o: Any) -> None:
        step(x, o)

    @classmethod
    def published(cls, model: torch.nn.Module, **options: Any) -> AutoAdam:
        """The authors' rule, for an unmodified model and a loss that is a mean over examples."""
        betas = cls.options["betas"]
        b1, _ = betas.parse(options.get("betas", betas.default))
        published = {
            "lr": 1 / (1 - b1),
            "eps": 1e-3,
            "ewma": 0.99999,
            "variance": "examples",
            "tune_momentum": True,
            "signal": "gradient",
            "scale_parameter": False,
            "decoupled_decay": False,
            "skip_zero_grad": True,
        }
        optimizer = cls(model.parameters(), **published | options)
        optimizer.observe(model)
        return optimizer

    def auto_params(self) -> dict[torch.Tensor, dict[str, float]]:
        """The rate and momentum of each weight's last step. This reads from the device."""
        return {
            weight: {"lr": float(state["rate"]), "momentum": float(state["momentum"])}
            for group in self.param_groups
            for weight in group["params"]
            if "rate" in (state := self.state.get(weight, {}))
        }

    def _by_examples(self) -> list[torch.Tensor]:
        groups = [group for group in self.param_groups if group["variance"] != "steps"]
        return [weight for group in groups for weight in group["params"]]

    def observe(self, model: torch.nn.Module) -> None:
        self._collector = Collector(model)
        self.after_change()

    def after_change(self) -> None:
        if self._collector is not None:
            self._collector.watch(self._by_examples())

    @property
    def needs_model(self) -> bool:
        return bool(self._by_examples()) and self._collector is None

    @property
    def needs_all_gradients(self) -> bool:
        is_overridden = type(self).before_update is not AutoAdam.before_update
        return is_overridden or bool(self._by_examples())

    def before_update(self) -> None:
        if self.needs_model:
            raise RuntimeError(
                'variance="examples" needs the model: call optimizer.observe(model) before the '
                "forward pass, or build the optimizer with create() or AutoAdam.published()"
            )
        if self._collector is not None:
            self.after_change()  # groups may have been edited by hand
            self._collector.deliver(self.state)
