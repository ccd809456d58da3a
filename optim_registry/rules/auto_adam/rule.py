"""AutoAdam's step: Adam's direction, at a rate that the gradient's noise sets.

The paper is https://arxiv.org/abs/1908.07607.
"""

from __future__ import annotations

from typing import Any

from ...sweeps import Tensors, sqrt
from ..moments import denominator, first_moment, second_moment
from .momentum import fixed_momentum, tuned_momentum
from .noise import Metric, measure_noise
from .rate import auto_rate, measure_scale, plain_rate
from .state import State


def step(x: Tensors, o: Any) -> None:
    """One step for one tensor."""
    b1, b2 = o.betas
    g = x.grad
    if o.weight_decay and not o.decoupled_decay:
        g += o.weight_decay * x.weight
    state = State(x, o.skip_zero_grad)

    # A skipped step does not count, so the bias corrections 1 - beta^t are state too.
    is_first_step = state.scalar("second_mass") <= 0
    first_mass = state.average("first_mass", 1, decay=b1)
    second_mass = state.average("second_mass", 1, decay=b2)

    v = second_moment(x, g, b2, o.amsgrad, state.store)
    metric = Metric(1 / denominator(x, v, o.eps))
    noise = measure_noise(x, o, state, g, metric, is_first_step)
    if o.tune_momentum:
        signal, beta, bias_correction = tuned_momentum(x, o, state, g, metric, noise)
    else:
        signal, beta, bias_correction = fixed_momentum(x, o, state, noise, first_mass)
    m = first_moment(x, g, beta, state.store)

    rate = auto_rate(x, o, state, signal) if o.signal == "auto" else plain_rate(o, state, signal)
    decay = 1 - o.weight_decay * rate.of_decay if o.decoupled_decay else 1.0
    step_size = rate.of_step * bias_correction * sqrt(second_mass)
    moved = decay * x.weight - step_size * (m * metric.inverse)
    x.weight = state.unless_skipped(moved, x.weight)
    if o.scale_parameter:
        measure_scale(x, o, state, moved, is_first_step)

    state.store("rate", rate.of_step, per="tensor")  # these two are only for `auto_params`
    state.store("momentum", beta, per="tensor")
