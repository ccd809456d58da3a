"""One optimizer's steps during backward: which gradient is used when, and what `step()` does."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..options.groups import weights_of
from ..sweeps.planning.stepper import Group
from . import refusals, survey
from .buckets import Buckets
from .hooks import Hooks
from .progress import Progress, outline


class Driver:
    """The half of an `Optimizer` that runs during backward. It is idle unless `in_backward` is on.

    Attributes:
        host_will_step: If a host accumulates gradients, says whether a step follows this pass.
    """

    def __init__(self, optimizer: Any) -> None:
        # Weak, so that the hooks go away with the optimizer's last reference.
        self._optimizer: Any = weakref.proxy(optimizer)
        self._hooks = Hooks(self._on_gradient)
        self.host_will_step: Callable[[], bool] | None = None
        self._accumulating = 0
        self._has_stepped = False
        self._buckets: Buckets | None = None
        self._buckets_are_for: Any = None
        #: The weights that only `step()` may update.
        self._waiting: set[torch.Tensor] = set()
        #: Weights with a later hook of the user's. They wait once, and then ours is put after it.
        self._overtaken: list[torch.Tensor] = []
        self._progress: Progress | None = None

    @property
    def is_active(self) -> bool:
        """Whether `finish` must stand in for the ordinary step."""
        return bool(self._optimizer.in_backward) or self._progress is not None

    @property
    def backends(self) -> tuple[str, ...]:
        """The back ends that the buckets have used."""
        return self._buckets.backends if self._buckets else ()

    def follow(self) -> None:
        """Hook the optimizer's present weights, or none if the option is off."""
        self._hooks.watch(weights_of(self._optimizer) if self._optimizer.in_backward else [])

    def take_over(self, weights: Sequence[torch.Tensor]) -> None:
        """Follow these weights too, and keep an earlier optimizer from updating them."""
        self._hooks.displace_others(weights)
        if self._optimizer.in_backward:
            self._hooks.add(weights)

    def rest(self) -> None:
        """Forget the host and any unfinished step, and ignore backward until the next `follow`."""
        self._hooks.watch([])
        self.host_will_step = None
        self._forget_step()

    def _forget_step(self) -> None:
        if self._progress is not None:
            self._progress.open_seals()
        self._progress = None

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within this, gradients are left alone."""
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def explained(self, refusal: RuntimeError) -> RuntimeError:
        """`refusal`, which also says so if it comes after this step has updated weights."""
        if self._progress is None or not self._progress.updated:
            return refusal
        return refusals.too_late(refusal, len(self._progress.updated))

    def _only_accumulates(self) -> bool:
        if self._accumulating or not self._optimizer.in_backward:
            return True
        if torch.is_grad_enabled():  # `create_graph=True`: a later pass needs the old weights
            return True
        return self.host_will_step is not None and not self.host_will_step()

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _on_gradient(self, weight: torch.Tensor) -> None:
        with self._optimizer._lock:  # each device has its own autograd thread
            if self._progress is not None:
                self._check_same_pass(self._progress, weight)
            if self._progress is None:
                if self._only_accumulates():
                    return
                self._progress = self._begin()
            self._progress.note_pass()
            position = self._progress.buckets.position_of.get(id(weight))
            if position is not None and weight.grad is not None:
                self._take(self._progress, position)

    def _check_same_pass(self, progress: Progress, weight: torch.Tensor) -> None:
        """Refuse a further backward pass. A step that has updated nothing is forgotten."""
        if not (progress.has_ended or progress.was_cut_short):
            return
        if not progress.updated:
            self._forget_step()
            if not progress.has_ended:
                return  # this pass starts the step again
        elif progress.buckets.position_of.get(id(weight)) in progress.updated:
            weight.grad = None  # so that `step()` can still finish the first pass
        raise self.explained(refusals.second_backward())

    def _begin(self) -> Progress:
        optimizer = self._optimizer
        groups = optimizer._refresh()
        optimizer._check_in_backward()
        is_trial = False
        if not self._has_stepped:
            is_trial = survey.wants_a_trial(optimizer.rule, groups, optimizer.state)
        return Progress(self._buckets_for(groups), groups, is_trial)

    def _buckets_for(self, groups: Sequence[Group]) -> Buckets:
        """The buckets, made anew if weights have been added, replaced or unfrozen."""
        self.follow()
        setting = outline(groups), len(self._hooks), [tuple(group.roles) for group in groups]
        if self._buckets is None or setting != self._buckets_are_for:
            buckets = Buckets(self._optimizer.rule, groups)
            waiting = survey.must_wait(buckets.weights)
            buckets.keep_together(waiting)
            self._waiting.update(buckets.weights[at] for at in waiting)
            self._buckets, self._buckets_are_for = buckets, setting
        return self._buckets

    def _take(self, progress: Progress, position: int) -> None:
        weights = progress.buckets.weights
        if position in progress.updated:
            raise self.explained(refusals.second_gradient(position))
        if position in progress.arrived:  # its gradient comes in parts, and nothing marks the last
            self._waiting.add(weights[position])
        progress.arrived.add(position)
        if weights[position] in self._waiting:
            return
        if not self._hooks.comes_last(weights[position]):
            self._overtaken.append(weights[position])
            return
        due = [at for at in progress.gather(position) if weights[at] not in self._waiting]
        if progress.is_trial:
            progress.buckets.keep_together(due)
        elif due:
            if not progress.updated:
                self._optimizer.before_update()
            progress.updated.update(due)
            self._update(progress.buckets, due, progress.groups)

    def _update(self, buckets: Buckets, positions: Sequence[int], groups: Sequence[Group]) -> None:
        optimizer = self._optimizer
        buckets.update(positions, groups, optimizer.state, optimizer.fused, optimizer._vet)

    def finish(self, groups: Sequence[Group]) -> None:
        """Update every weight that still has a gradient, and free that."""
        optimizer = self._optimizer
        progress = self._progress
        try:
            if "found_inf" in vars(optimizer):  # see `Optimizer._step_supports_amp_scaling`
                del optimizer.found_inf, optimizer.grad_scale
                raise self.explained(refusals.scaler())
            if progress is not None and (refusal := progress.refusal(groups)):
                raise self.explained(refusal)
        finally:
            self._forget_step()
        if progress is None or not progress.updated:
            for number, group in enumerate(groups):
                optimizer._vet(number, group.weights)
            optimizer.before_update()
        self._hooks.move_last(self._overtaken)
        self._overtaken = []
        buckets = self._buckets_for(groups)
        left = [at for at, weight in enumerate(buckets.weights) if weight.grad is not None]
        self._hooks.reattach([buckets.weights[at] for at in left])
        self._update(buckets, left, groups)
        if progress is not None:
            self._has_stepped = True
