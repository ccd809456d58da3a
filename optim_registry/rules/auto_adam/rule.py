"""AutoAdam's step, in parts: Adam's denominator, the noise, the momentum and the scale.

The paper is https://arxiv.org/abs/1908.07607. Its gamma has two entries: the share of the
gradient that is noise, and the share of the gradient's estimate that is carried over from the
last step. They are the states "gamma0" and "gamma1".
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from ...sweeps import Tensors, Value, maximum, minimum, sqrt, tensor_sum, where
from ..moments import denominator, first_moment, second_moment

_MOST_NOISE = 0.999
# Successive gradients that oppose each other give a share of up to 2. Cutting that off at 1
# would make pure noise look like signal on average.
_MOST_NOISE_BETWEEN_STEPS = 2
_LEAST_DETERMINANT = 1e-6
_LEAST_RMS = 0.01
_MOST_SCALE = 8


def step(x: Tensors, o: Any) -> None:
    """One step for one tensor."""
    b1, b2 = o.betas
    g = x.grad
    if o.weight_decay and not o.decoupled_decay:
        g += o.weight_decay * x.weight
    state = _State(x, o.skip_zero_grad)

    # A skipped step does not count, so the bias corrections 1 - beta^t are state too.
    is_first_step = state.scalar("second_mass") <= 0
    first_mass = state.average("first_mass", 1, decay=b1)
    second_mass = state.average("second_mass", 1, decay=b2)

    metric = _adam_metric(x, o, state, g)
    noise = _measure_noise(x, o, state, g, metric, is_first_step)
    if o.tune_momentum:
        signal, beta, bias_correction = _tuned_momentum(x, o, state, g, metric, noise)
    else:
        signal, beta, bias_correction = _fixed_momentum(x, o, state, noise, first_mass)
    m = first_moment(x, g, beta, state.store)

    rate = o.lr * signal
    decay = 1 - o.weight_decay * rate if o.decoupled_decay else 1.0
    if o.scale_parameter:
        rate *= state.scalar("scale", initial=1.0)
    state.store("rate", rate, per="tensor")  # these two are only for `auto_params`
    state.store("momentum", beta, per="tensor")
    moved = decay * x.weight - rate * bias_correction * sqrt(second_mass) * (m * metric.inverse)
    x.weight = state.unless_skipped(moved, x.weight)
    if o.scale_parameter:
        _measure_scale(x, state, moved, is_first_step)


class _State:
    """A tensor's state. With `skip_zero_grad`, a gradient of all zeros leaves it as it was."""

    def __init__(self, x: Tensors, skip_zero_grad: bool) -> None:
        self._x = x
        self._has_gradient = tensor_sum(abs(x.grad)) > 0 if skip_zero_grad else None

    def unless_skipped(self, new: Any, old: Value) -> Any:
        return new if self._has_gradient is None else where(self._has_gradient, new, old)

    def scalar(self, key: str, initial: Any = 0.0) -> Value:
        """A state with one number for the whole tensor, as it was before this step."""
        return self._x.state(key, "tensor", initial)

    def store(
        self, key: str, new: Any, per: Literal["element", "tensor"] = "element", initial: Any = 0.0
    ) -> Value:
        return self._x.store(key, self.unless_skipped(new, self._x.state(key, per, initial)))

    def average(self, key: str, sample: Any, decay: Value) -> Value:
        """Move a scalar's running mean towards `sample`."""
        old = self.scalar(key)
        return self.store(key, old + (1 - decay) * (sample - old), "tensor")

    def average_share(self, key: str, sample: Value, decay: Value, initial: Any) -> Value:
        """The same for a share, whose mean stays under 1."""
        old = self.scalar(key, initial)
        new = minimum(old + (1 - decay) * (sample - old), _MOST_NOISE)
        return self.store(key, new, "tensor", initial)


class _Metric(NamedTuple):
    """`inverse` is 1 / H, for Adam's denominator H, but for a bias correction that cancels."""

    inverse: Value

    def dot(self, a: Value, b: Value) -> Value:
        return tensor_sum(a * (b * self.inverse))


def _adam_metric(x: Tensors, o: Any, state: _State, g: Value) -> _Metric:
    _, b2 = o.betas
    v = second_moment(x, g, b2, o.amsgrad, state.store)
    return _Metric(1 / denominator(x, v, o.eps))


class _Noise(NamedTuple):
    """This step's estimate of the noise.

    Attributes:
        ratio: The gradient's variance over <g, g>.
        is_usable: Whether that ratio means anything.
        share: The ratio within its limits, or all noise where it is not usable.
    """

    ratio: Value
    is_usable: Value
    share: Value


def _measure_noise(
    x: Tensors, o: Any, state: _State, g: Value, metric: _Metric, is_first_step: Value
) -> _Noise:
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

    most = _MOST_NOISE
    if o.variance == "steps" and not o.tune_momentum:
        most = _MOST_NOISE_BETWEEN_STEPS
    gg = metric.dot(g, g)
    ratio, is_usable = variance / gg, (is_known > 0) & (gg > 0)
    return _Noise(ratio, is_usable, share=where(is_usable, minimum(ratio, most), _MOST_NOISE))


class _Momentum(NamedTuple):
    """`signal` is the share of the rate's ceiling to use, and `beta` the first moment's decay."""

    signal: Value
    beta: Value
    bias_correction: Value | float


def _fixed_momentum(
    x: Tensors, o: Any, state: _State, noise: _Noise, first_mass: Value
) -> _Momentum:
    b1, _ = o.betas
    signal = 1 - state.average_share("gamma0", noise.share, o.ewma, initial=o.gamma0)
    if o.signal == "momentum":  # averaging leaves (1 - b1) / (1 + b1) of the variance
        signal /= signal + (1 - signal) * ((1 - b1) / (1 + b1))
    return _Momentum(signal, b1, bias_correction=1 / maximum(first_mass, x.tiny))


def _tuned_momentum(
    x: Tensors, o: Any, state: _State, g: Value, metric: _Metric, noise: _Noise
) -> _Momentum:
    estimate = x.state("grad_estimate")
    d, gg = g - estimate, metric.dot(g, g)
    noise_now, carried_now = _solve_shares(metric.dot(g, d) / gg, metric.dot(d, d) / gg, noise)
    noise_share = state.average_share("gamma0", noise_now, o.ewma, initial=o.gamma0)
    carried_share = state.average_share("gamma1", carried_now, o.ewma, initial=0.0)
    state.store("grad_estimate", (1 - noise_share - carried_share) * g + carried_share * estimate)
    signal = 1 - noise_share
    return _Momentum(signal, beta=carried_share / signal, bias_correction=1.0)


def _solve_shares(gd: Value, dd: Value, noise: _Noise) -> tuple[Value, Value]:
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
        & (noise_share <= _MOST_NOISE)
        & (carried_share >= 0)
        & (carried_share < 1 - noise_share)
    )
    return where(is_valid, noise_share, noise.share), where(is_valid, carried_share, 0)


def _measure_scale(x: Tensors, state: _State, weight: Value, is_first_step: Value) -> None:
    """From the weight after its first, tiny step. Measuring it before would cost a pass."""
    rms = sqrt(tensor_sum(weight**2) / x.size)
    scale = minimum(maximum(rms / _LEAST_RMS, 1), _MOST_SCALE)
    kept = state.scalar("scale", initial=1.0)
    state.store("scale", where(is_first_step, scale, kept), "tensor", initial=1.0)
