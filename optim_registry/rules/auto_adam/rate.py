"""From a tensor's share of signal to its rate. docs/auto_adam.md gives the reasons."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...sweeps import Tensors, Value, maximum, minimum, sqrt, tensor_sum, where
from .state import State

_UNIT_RMS = 0.01  # weights up to this size have a scale of 1
_UNIT_RATE = 0.0025  # their rate when the gradient is all signal
_MOST_SCALE = 16
_MOST_PLAIN_SCALE = 8
_MOST_GROWTH = 1.1  # of the scale in one step
_FLOOR = 0.4
_WARM_UP_STEPS = 50
_FADING_STEPS = 150
_SAME_LR = 1e-7  # the last lr is kept in float32, and so comes back up to 6e-8 off


class Rate(NamedTuple):
    """What multiplies Adam's direction, and what multiplies a decoupled weight decay."""

    of_step: Value
    of_decay: Value


def auto_rate(x: Tensors, o: Any, state: State, signal: Value) -> Rate:
    """The tensor's own rate, at most the highest `lr` so far, and lowered as `lr` is from there.

    While `lr` changes, a schedule is annealing the run, and a floor keeps noise from doing so a
    second time. Steps at an unchanged `lr` lower the rate a little, and the floor more.
    """
    is_steady = abs(o.lr - state.scalar("last_lr")) <= _SAME_LR * o.lr
    state.store("last_lr", o.lr, "tensor")
    steady_steps = state.store("steady_steps", state.scalar("steady_steps") + is_steady, "tensor")
    peak_lr = state.store("peak_lr", maximum(state.scalar("peak_lr"), o.lr), "tensor")

    fade = 1 / sqrt(sqrt(1 + steady_steps / _FADING_STEPS))
    floor = _FLOOR * minimum(x.step / _WARM_UP_STEPS, 1) * fade
    own_rate = _UNIT_RATE * _scale(o, state) * maximum(signal, floor) * fade
    rate = o.lr * (own_rate / maximum(peak_lr, own_rate))
    return Rate(rate, rate)


def plain_rate(o: Any, state: State, signal: Value) -> Rate:
    """The paper's rate: `lr` times the share of signal, whatever a schedule does."""
    rate = o.lr * signal
    return Rate(rate * _scale(o, state), rate)


def _scale(o: Any, state: State) -> Value | float:
    return state.scalar("scale", initial=1.0) if o.scale_parameter else 1.0


def measure_scale(x: Tensors, o: Any, state: State, weight: Value, is_first_step: Value) -> None:
    """Set the next step's scale from the moved weight. Measuring it before would cost a pass."""
    size = maximum(sqrt(tensor_sum(weight**2) / x.size) / _UNIT_RMS, 1)
    scale = state.scalar("scale", initial=1.0)
    if o.signal == "auto":
        size = minimum(size, _MOST_SCALE)
        # A rate that grows with the weights needs a schedule to bring it down again.
        earlier_steps = x.step - 2  # those that `steady_steps` has compared with the one before
        is_scheduled = state.scalar("steady_steps") < earlier_steps / 2
        scale = where(is_scheduled, minimum(size, _MOST_GROWTH * scale), scale)
    else:
        size = minimum(size, _MOST_PLAIN_SCALE)
    state.store("scale", where(is_first_step, size, scale), "tensor", initial=1.0)
