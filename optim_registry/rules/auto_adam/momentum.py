"""From this step's noise to the share of signal and the momentum's decay.

The paper's gamma has two entries: the share of the gradient that is noise, and the share of the
gradient's estimate that is carried over from the last step. They are the states "gamma0" and
"gamma1".
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...sweeps import Tensors, Value, maximum, minimum, where
from .noise import MOST_NOISE, Metric, Noise
from .state import State

_LEAST_DETERMINANT = 1e-6


class Momentum(NamedTuple):
    """`signal` is the share that sets the rate, and `beta` the first moment's decay."""

    signal: Value
    beta: Value
    bias_correction: Value | float


def fixed_momentum(x: Tensors, o: Any, state: State, noise: Noise, first_mass: Value) -> Momentum:
    b1, _ = o.betas
    signal = 1 - _average_share(state, "gamma0", noise.share, o.ewma, initial=o.gamma0)
    if o.signal != "gradient":  # averaging leaves (1 - b1) / (1 + b1) of the variance
        signal /= signal + (1 - signal) * ((1 - b1) / (1 + b1))
    return Momentum(signal, b1, bias_correction=1 / maximum(first_mass, x.tiny))


def tuned_momentum(
    x: Tensors, o: Any, state: State, g: Value, metric: Metric, noise: Noise
) -> Momentum:
    estimate = x.state("grad_estimate")
    d, gg = g - estimate, metric.dot(g, g)
    noise_now, carried_now = _solve_shares(metric.dot(g, d) / gg, metric.dot(d, d) / gg, noise)
    noise_share = _average_share(state, "gamma0", noise_now, o.ewma, initial=o.gamma0)
    carried_share = _average_share(state, "gamma1", carried_now, o.ewma, initial=0.0)
    state.store("grad_estimate", (1 - noise_share - carried_share) * g + carried_share * estimate)
    signal = 1 - noise_share
    return Momentum(signal, beta=carried_share / signal, bias_correction=1.0)


def _solve_shares(gd: Value, dd: Value, noise: Noise) -> tuple[Value, Value]:
    """Solve [[1, gd], [gd, dd]] (noise share, carried share) = (noise ratio, noise ratio).

    Where that gives no valid pair of shares, nothing is carried over.
    """
    determinant = dd - gd * gd
    noise_share = noise.ratio * (dd - gd) / determinant
    carried_share = noise.ratio * (1 - gd) / determinant
    is_valid = (
        noise.is_usable
        & (determinant > _LEAST_DETERMINANT * dd)
        & (noise_share >= 0)
        & (noise_share <= MOST_NOISE)
        & (carried_share >= 0)
        & (carried_share < 1 - noise_share)
    )
    return where(is_valid, noise_share, noise.share), where(is_valid, carried_share, 0)


def _average_share(state: State, key: str, sample: Value, decay: Value, initial: Any) -> Value:
    """Move a share's running mean towards `sample`, and keep it under 1."""
    old = state.scalar(key, initial)
    new = minimum(old + (1 - decay) * (sample - old), MOST_NOISE)
    return state.store(key, new, "tensor", initial)
