"""Adam's moments (Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980), for every rule with them.

`store` stands in for `x.store` in a rule that does not always keep the new value.
"""

from __future__ import annotations

from collections.abc import Callable

from ..sweeps import Tensors, Value, maximum, sqrt

Store = Callable[[str, Value], Value]


def blend(old: Value, new: Value, beta: Value | float) -> Value:
    """One step of a running mean with the decay `beta`."""
    return beta * old + (1 - beta) * new


def first_moment(x: Tensors, g: Value, beta: Value | float, store: Store | None = None) -> Value:
    """Update the running mean of `g`, and return it."""
    return (store or x.store)("exp_avg", blend(x.state("exp_avg"), g, beta))


def second_moment(
    x: Tensors, g: Value, beta: Value, amsgrad: bool = False, store: Store | None = None
) -> Value:
    """Update the running mean of `g` squared. Returns it or, with `amsgrad`, its maximum so far."""
    store = store or x.store
    v = store("exp_avg_sq", blend(x.state("exp_avg_sq", square=True), g**2, beta))
    if amsgrad:
        return store("max_exp_avg_sq", maximum(v, x.state("max_exp_avg_sq", square=True)))
    return v


def denominator(x: Tensors, v: Value, eps: Value, correction: Value | float = 1.0) -> Value:
    """sqrt(v / correction) + eps, which is never 0."""
    return sqrt(v) * correction**-0.5 + maximum(eps, x.tiny)
