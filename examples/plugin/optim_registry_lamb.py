"""LAMB (You et al., 2020, "Large Batch Optimization for Deep Learning")."""

from typing import Any

from optim_registry import Optimizer, option, register
from optim_registry.sweeps import Tensors, maximum, sqrt, tensor_sum, where


# fairseq has a `lamb` of its own, which needs apex. A host keeps its names, so add another.
@register("lamb", aliases=["lamb_fused"])
class Lamb(Optimizer):
    """Adam whose step in each tensor is as long as that tensor's weights, times the rate.

    u = m_hat / (sqrt(v_hat) + eps) + weight_decay * w
    w <- w - lr * u * ||w|| / ||u||
    """

    lr: float = option(default=1e-3, range="[0, inf)", help="Learning rate.")
    betas: tuple[float, float] = option(
        default=(0.9, 0.999), range="[0, 1)", help="Decay of the first and second moments."
    )
    eps: float = option(default=1e-6, range="[0, inf)", help="Added to the denominator.")
    weight_decay: float = option(default=0.0, range="[0, inf)", help="Decoupled weight decay.")

    @staticmethod
    def rule(x: Tensors, o: Any) -> None:
        b1, b2 = o.betas
        m = x.store("exp_avg", b1 * x.state("exp_avg") + (1 - b1) * x.grad)
        v = x.store("exp_avg_sq", b2 * x.state("exp_avg_sq") + (1 - b2) * x.grad**2)
        denominator = sqrt(v / (1 - b2**x.step)) + maximum(o.eps, x.tiny)
        u = m / (1 - b1**x.step) / denominator + o.weight_decay * x.weight

        weight_norm, update_norm = sqrt(tensor_sum(x.weight**2)), sqrt(tensor_sum(u**2))
        trust = where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1)
        x.weight -= o.lr * trust * u
