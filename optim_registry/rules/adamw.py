"""AdamW (Loshchilov and Hutter, 2019) and StableAdamW (Wortsman et al., 2023)."""

from __future__ import annotations

from typing import Any

from ..optimizer import Optimizer
from ..options.option import option
from ..registry import register
from ..sweeps import Tensors, Value, maximum, sqrt, tensor_sum
from .moments import denominator, first_moment, second_moment

_LR = option(default=1e-3, range="[0, inf)", help="Learning rate.")
_BETAS_HELP = "Decay of the first and second moments."
_EPS_HELP = "Added to the denominator."
#: The switches of transformers' former AdamW, and of DeepSpeed's and apex's FusedAdam.
_BIAS_CORRECTION_KEYS = ("correct_bias", "bias_correction")
_OPTIMI_KEYS = ("decouple_lr", "kahan_sum", "triton", "gradient_release", "setup")


def adamw_step(
    x: Tensors,
    g: Value,
    lr: Value,
    betas: tuple[Value, Value],
    eps: Value,
    weight_decay: Value,
    amsgrad: bool = False,
) -> None:
    """One step of AdamW along `g`."""
    b1, b2 = betas
    m, v = first_moment(x, g, b1), second_moment(x, g, b2, amsgrad)
    if weight_decay:
        x.weight *= 1 - lr * weight_decay
    x.weight -= lr / (1 - b1**x.step) * (m / denominator(x, v, eps, 1 - b2**x.step))


@register("adamw")
class AdamW(Optimizer):
    """Adam with decoupled weight decay, with the arguments and state of `torch.optim.AdamW`.

        m, v <- running means of g and of g^2
        w <- (1 - lr * weight_decay) * w - lr * m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps)

    From Loshchilov and Hutter (2019), https://arxiv.org/abs/1711.05101.
    """

    name_in_fairseq = "adam"

    lr: float = _LR
    betas: tuple[float, float] = option(
        default=(0.9, 0.999), range="[0, 1)", flag="adam_betas", help=_BETAS_HELP
    )
    eps: float = option(default=1e-8, range="[0, inf)", flag="adam_eps", help=_EPS_HELP)
    weight_decay: float = option(default=0.01, range="[0, inf)", help="Decoupled weight decay.")
    amsgrad: bool = option(default=False, help="Use the running maximum of the second moment.")
    maximize: bool = option(default=False, kw_only=True, help="Ascend the gradient.")

    @staticmethod
    def rule(x: Tensors, o: Any) -> None:
        g = -x.grad if o.maximize else x.grad
        adamw_step(x, g, o.lr, o.betas, o.eps, o.weight_decay, o.amsgrad)

    @classmethod
    def from_foreign(cls, group: dict[str, Any]) -> None:
        # torch's Adam is this rule if its decay is decoupled, or 0. Its RAdam has no `amsgrad`.
        no_decay = isinstance(group.get("weight_decay"), int | float) and not group["weight_decay"]
        if "amsgrad" in group and (group.get("decoupled_weight_decay") is True or no_decay):
            group.pop("decoupled_weight_decay", None)
        for key in _BIAS_CORRECTION_KEYS:  # with it off, the group stays foreign
            if group.get(key) is True:
                del group[key]


@register("stable_adamw", aliases=["stable_adamw_fused"])
class StableAdamW(Optimizer):
    """AdamW that lowers a tensor's rate while its second moment lags behind its gradient.

        m, v <- running means of g and of g^2, with decays that leave them unbiased
        rate = lr / max(1, sqrt(mean(g^2 / max(v, eps^2))))
        w <- (1 - rate * weight_decay) * w - rate * m / (sqrt(v) + eps)

    From Wortsman et al. (2023), https://arxiv.org/abs/2304.13013, with the arguments and state of
    the `optimi` package.
    """

    unused_foreign_state = ("eps_sq", "kahan_comp", "mean_square")

    lr: float = _LR
    betas: tuple[float, float] = option(
        default=(0.9, 0.99), host_default=(0.9, 0.999), range="[0, 1)", help=_BETAS_HELP
    )
    weight_decay: float = option(default=0.01, range="[0, inf)", help="Decoupled weight decay.")
    eps: float = option(default=1e-6, host_default=1e-8, range="[0, inf)", help=_EPS_HELP)

    @staticmethod
    def rule(x: Tensors, o: Any) -> None:
        g = x.grad
        b1, b2 = (b * (1 - b ** (x.step - 1)) / (1 - b**x.step) for b in o.betas)
        m, v = first_moment(x, g, b1), second_moment(x, g, b2)
        lag = sqrt(tensor_sum(g**2 / maximum(v, maximum(o.eps, x.tiny) ** 2)) / x.size)
        rate = o.lr / maximum(lag, 1)
        if o.weight_decay:
            x.weight *= 1 - rate * o.weight_decay
        x.weight -= rate * (m / denominator(x, v, o.eps))

    @classmethod
    def from_foreign(cls, group: dict[str, Any]) -> None:
        # optimi's. With `decouple_lr`, its decay has another meaning, and the group stays foreign.
        if group.keys() >= {"beta1", "beta2"} and group.get("decouple_lr") is False:
            group["betas"] = group.pop("beta1"), group.pop("beta2")
            for key in _OPTIMI_KEYS:
                group.pop(key, None)
            if "min_lr" not in group:  # with that, `max_lr` is OneCycleLR's peak
                group.pop("max_lr", None)
        if "kahan_sum" in group and group.get("weight_decouple") is True:  # pytorch_optimizer's
            del group["kahan_sum"], group["weight_decouple"]
