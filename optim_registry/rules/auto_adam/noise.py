"""How much of a tensor's gradient is noise."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...sweeps import Tensors, Value, maximum, minimum, tensor_sum, where
from .state import State

MOST_NOISE = 0.999
# Successive gradients that oppose each other give a share of up to 2. Cutting that off at 1
# would make pure noise look like signal on average.
_MOST_NOISE_BETWEEN_STEPS = 2


class Metric(NamedTuple):
    """`inverse` is 1 / H, for Adam's denominator H, but for a bias correction that cancels."""

    inverse: Value

    def dot(self, a: Value, b: Value) -> Value:
        return tensor_sum(a * (b * self.inverse))


class Noise(NamedTuple):
    """This step's estimate of the noise.

    Attributes:
        ratio: The gradient's variance over <g, g>.
        is_usable: Whether that ratio means anything.
        share: The ratio within its limits, or all noise where it is not usable.
    """

    ratio: Value
    is_usable: Value
    share: Value


def measure_noise(
    x: Tensors, o: Any, state: State, g: Value, metric: Metric, is_first_step: Value
) -> Noise:
    change = x.grad - x.state("previous_grad")
    state.store("previous_grad", x.grad)
    variance = metric.dot(change, change) / 2
    is_known = where(is_first_step, 0, 1)
    if o.variance == "examples":  # the collector has put these three states in
        examples, gain = state.scalar("examples"), state.scalar("example_gain")
        squares = tensor_sum(x.state("example_squares", exact=True) * metric.inverse) * gain * gain
        spread = maximum(examples * squares - metric.dot(x.grad, x.grad), 0)
        variance = where(examples > 1, spread / maximum(examples - 1, 1), variance)
        is_known = where(examples > 1, 1, is_known)

    most = MOST_NOISE
    if o.variance == "steps" and not o.tune_momentum:
        most = _MOST_NOISE_BETWEEN_STEPS
    gg = metric.dot(g, g)
    ratio, is_usable = variance / gg, (is_known > 0) & (gg > 0)
    return Noise(ratio, is_usable, share=where(is_usable, minimum(ratio, most), MOST_NOISE))
