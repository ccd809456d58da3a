"""One optimizer's steps: keep a plan for as long as it fits, and make a new one when not."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..compiler.scaling import Scaling
from ..compiler.schedule import WEIGHT_OPERAND
from ..compiler.tracing import Rule, trace
from ..runtime import memory
from ..runtime.batch import Update
from .placing import Gradient
from .plan import Group, Newcomer, Plan, Vet
from .roster import States

__all__ = ["Group", "Scale", "Stepper"]

_grad_of = operator.attrgetter("grad")


class Scale(NamedTuple):
    """A factor on all gradients and, if known, a weight's sum of squared gradients without it."""

    factor: torch.Tensor | float
    squares_of: Callable[[torch.Tensor], torch.Tensor] | None


class Stepper:
    """Runs one rule. `backends` names the back ends of the last step that updated anything.

    If it is given only some of the optimizer's weights, `among_all` has their positions among all.
    """

    def __init__(self, rule: Rule, among_all: Sequence[int] | None = None) -> None:
        self._rule, self._among_all = rule, among_all
        self._planned_for: Any = None
        self._scaling = Scaling.NONE
        self.plan: Plan | None = None
        self._used: list[str] = []
        self.backends: tuple[str, ...] = ()

    def step(
        self,
        groups: Sequence[Group],
        states: States,
        fused: bool | None,
        vet: Vet,
        grads: Sequence[torch.Tensor | None] | None = None,
        scale: Scale | None = None,
    ) -> list[Update]:
        """Update every weight that has a gradient. All are checked before any is changed.

        `grads`, if given, stands in for the weights' own. Returns each batch's update.
        """
        weights: list[torch.Tensor] = []
        options = []
        if scale is not None or self._scaling is not Scaling.NONE:
            self._scaling = self._scaling_for(scale)
        setting: list[Any] = [fused, self._scaling, torch.get_num_threads(), memory.is_traced()]
        for group in groups:
            weights += group.weights
            options.append(group.options)
            setting += len(group.weights), group.structure, tuple(group.roles)
        if grads is None:
            grads = list(map(_grad_of, weights))
        plan = self.plan
        if plan is None or setting != self._planned_for or plan.misses_any(grads):
            plan = self._replan(groups, grads, fused, setting)
        if plan.on_cuda:
            _refuse_capture()

        updates, changed = [], []
        for roster in plan.rosters:
            updates.append(roster.collect(weights, grads, states))
            if not roster.is_familiar(updates[-1]):
                changed += roster.unfamiliar(updates[-1])
        if changed:
            newcomers = _newcomers(sorted(changed), weights, grads)
            if not plan.has_places_for(newcomers, groups):
                plan = self._replan(groups, grads, fused, setting)
                newcomers = _newcomers(range(len(weights)), weights, grads)
            plan.admit(newcomers, groups, states, vet)
            updates = [roster.collect(weights, grads, states) for roster in plan.rosters]

        used = []
        for number, update in enumerate(updates):
            if update.slots:
                batch: Any = plan.rosters[number].batch
                if scale is not None:
                    _add_scale(update, scale, batch.form.scaling)
                batch.run(update, options)
                used.append(batch.form.backend)
        if used and used != self._used:
            self._used, self.backends = used, tuple(sorted(set(used)))
        return updates

    def can_use_squares(self, groups: Sequence[Group]) -> bool:
        """Whether a step has a use for sums of squares, judged by each group's first weight."""
        if self._scaling is Scaling.FACTOR:
            return False
        for group in groups:
            if group.weights and not torch.nn.parameter.is_lazy(group.weights[0]):
                ndim, role = group.weights[0].ndim, group.each_role[0]
                program = trace(self._rule, group.structure, ndim, role, torch.float32)
                if Scaling.FACTOR_AND_SQUARES.used_by(program) is Scaling.FACTOR_AND_SQUARES:
                    return True
        return False

    def _scaling_for(self, scale: Scale | None) -> Scaling:
        """A plan with a factor serves any step, so a run that clips only at times keeps it."""
        if scale is None or scale.squares_of is None or self._scaling is Scaling.FACTOR:
            return Scaling.FACTOR
        return Scaling.FACTOR_AND_SQUARES

    def _replan(
        self, groups: Sequence[Group], grads: Sequence[Any], fused: bool | None, setting: Any
    ) -> Plan:
        earlier: Mapping[int, Gradient] = self.plan.gradients if self.plan else {}
        among_all = self._among_all or range(len(grads))
        plan = Plan(self._rule, groups, grads, fused, earlier, among_all, self._scaling)
        if plan.on_cuda:
            _refuse_capture()
        self.plan, self._planned_for = plan, setting
        return plan


def _add_scale(update: Update, scale: Scale, scaling: Scaling) -> None:
    update.factor = scale.factor
    if scaling is Scaling.FACTOR_AND_SQUARES:
        assert scale.squares_of is not None
        update.operands.append(list(map(scale.squares_of, update.operands[WEIGHT_OPERAND])))


def _newcomers(
    positions: Iterable[int], weights: Sequence[torch.Tensor], grads: Sequence[Any]
) -> list[Newcomer]:
    return [Newcomer(i, weights[i], grads[i]) for i in positions if grads[i] is not None]


def _refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a step cannot be captured in a CUDA graph, which would freeze the learning rate and "
            "the step count: capture the forward and backward passes, and call step() outside"
        )
