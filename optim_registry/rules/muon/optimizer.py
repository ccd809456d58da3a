"""Muon (Jordan et al., 2024) for a whole model."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

import torch

from ...optimizer import Optimizer
from ...options import roles
from ...options.option import option
from ...registry import register
from ...sweeps import Tensors, map_matrices, matrix_sum, maximum, sqrt, tensor_sum
from ..adamw import adamw_step
from ..moments import blend
from . import split
from .newton_schulz import orthogonalised, quickest_dtype

logger = logging.getLogger("optim_registry")


def _takes_muon(role: str, ndim: int, use_muon: bool | None) -> bool:
    if use_muon is not None:
        return use_muon and ndim > 1
    if role == roles.UNKNOWN:
        return ndim == 2
    return role != split.OTHER and ndim > 1


def _float32(device: torch.device, rows: int, columns: int) -> torch.dtype:
    return torch.float32


def _muon_step(x: Tensors, o: Any) -> None:
    is_stack = x.role == split.STACK
    x.as_matrices("last_two" if is_stack else "channels")
    u = x.store("momentum_buffer", blend(x.state("momentum_buffer"), x.grad, o.momentum))
    if o.nesterov:
        u = blend(u, x.grad, o.momentum)
    norm = sqrt(matrix_sum(u**2) if is_stack else tensor_sum(u**2))
    u *= 1 / maximum(norm, maximum(o.eps, x.tiny))
    dtype = quickest_dtype if o.ns_dtype == "auto" else _float32
    u = map_matrices(orthogonalised, u, o.ns_steps, *o.ns_coefficients, choose_dtype=dtype)

    if o.adjust_lr_fn == "match_rms_adamw":
        adjustment = 0.2 * sqrt(maximum(x.rows, x.columns))
    else:
        adjustment = sqrt(maximum(x.rows / x.columns, 1))
    if o.weight_decay:
        x.weight *= 1 - o.lr * o.weight_decay
    x.weight -= o.lr * adjustment * u


@register("muon")
class Muon(Optimizer):
    """Orthogonalised momentum for a model's hidden matrices, and AdamW for its other weights.

        B <- momentum * B + (1 - momentum) * g
        U = momentum * B + (1 - momentum) * g, with its singular values pushed towards 1
        w <- (1 - lr * weight_decay) * w - lr * 0.2 * sqrt(max(rows, columns)) * U

    From Jordan et al. (2024), https://kellerjordan.github.io/posts/muon/, with the arguments and
    state of `torch.optim.Muon`. The default `adjust_lr_fn` is not torch's but that of Liu et al.
    (2025), https://arxiv.org/abs/2502.16982, with which AdamW's rate and decay carry over.
    """

    original_counts_steps = False

    lr: float = option(default=1e-3, range="[0, inf)", help="Learning rate.")
    weight_decay: float = option(default=0.1, range="[0, inf)", help="Decoupled weight decay.")
    momentum: float = option(default=0.95, range="[0, 1)", help="Decay of the momentum.")
    nesterov: bool = option(default=True, help="Use Nesterov momentum.")
    ns_coefficients: tuple[float, float, float] = option(
        default=(3.4445, -4.775, 2.0315), help="a, b and c of the Newton-Schulz iteration."
    )
    eps: float = option(default=1e-7, range="[0, inf)", help="The least norm to divide by.")
    ns_steps: int = option(default=5, range="[0, 100)", help="Newton-Schulz iterations.")
    adjust_lr_fn: Literal["match_rms_adamw", "original"] | None = option(
        default="match_rms_adamw",
        help="How a matrix's shape scales its rate. None means 'original', as in torch.",
    )
    ns_dtype: Literal["auto", "float32"] = option(
        default="auto",
        kw_only=True,
        help='Of the products of matrices. "auto" takes bfloat16 where that is quicker.',
    )
    use_muon: bool | None = option(
        default=None,
        kw_only=True,
        help="True: orthogonalise all but vectors. False: AdamW for all. None: go by the model.",
    )
    adam_betas: tuple[float, float] = option(
        default=(0.9, 0.999),
        range="[0, 1)",
        kw_only=True,
        flag="adam_betas",
        help="The betas of the weights that take AdamW.",
    )
    adam_eps: float = option(
        default=1e-8, range="[0, inf)", kw_only=True, flag="adam_eps", help="Their eps."
    )

    _has_logged_split = False

    @staticmethod
    def rule(x: Tensors, o: Any) -> None:
        if _takes_muon(x.role, x.ndim, o.use_muon):
            _muon_step(x, o)
        else:
            adamw_step(x, x.grad, o.lr, o.adam_betas, o.adam_eps, o.weight_decay)

    @staticmethod
    def roles_in(model: torch.nn.Module) -> Mapping[torch.Tensor, str]:
        return split.roles_in(model)

    @property
    def needs_all_gradients(self) -> bool:
        return type(self).before_update is not Muon.before_update  # ours only logs

    def before_update(self) -> None:
        if not self._has_logged_split:
            self._has_logged_split = True
            self._log_split()

    def _log_split(self) -> None:
        tensors, elements, is_guessed = Counter[bool](), Counter[bool](), False
        for group, checked in zip(self.param_groups, self._refresh(), strict=True):
            use_muon = checked.options["use_muon"]
            for weight, role in zip(group["params"], roles.of(group), strict=True):
                if weight.grad is None and not weight.requires_grad:
                    continue
                if not torch.nn.parameter.is_lazy(weight):
                    takes_muon = _takes_muon(role, weight.ndim, use_muon)
                    tensors[takes_muon] += 1
                    elements[takes_muon] += weight.numel()
                    is_guessed |= role == roles.UNKNOWN and use_muon is None and weight.ndim > 1
        message = (
            f"muon orthogonalises {tensors[True]} tensors ({elements[True]:,} weights), and "
            f"{tensors[False]} ({elements[False]:,} weights) take AdamW"
        )
        if is_guessed:
            logger.warning(
                "%s. It was given parameters and no model, so it takes every matrix, embeddings "
                'too. Use create("muon", model), or set use_muon for each group.',
                message,
            )
        else:
            logger.info("%s", message)
