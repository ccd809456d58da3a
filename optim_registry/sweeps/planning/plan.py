"""A plan: the batch of every trainable weight, whether or not it has a gradient at present."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import backends
from ..compiler.scaling import Scaling
from ..compiler.tracing import Program, Rule, Structure
from ..runtime import memory, state
from ..runtime.batch import Batch, Form
from . import placing
from .placing import Gradient, Place
from .roster import Roster, States


class Group(NamedTuple):
    """A parameter group: its weights, its checked options, and those as the rule sees them.

    `roles` has a word for each weight, or is empty.
    """

    weights: Sequence[torch.Tensor]
    options: Mapping[str, Any]
    structure: Structure
    roles: Sequence[str]

    @property
    def each_role(self) -> Sequence[str]:
        """A word for each weight, which is empty if none is known."""
        return self.roles or [""] * len(self.weights)


#: Called with a group's number and some of its weights, before their first update under a plan.
#: It raises to refuse them.
Vet = Callable[[int, Sequence[torch.Tensor]], None]


class Newcomer(NamedTuple):
    """A weight that must be checked in full, because it is new to the plan or has changed."""

    position: int
    weight: torch.Tensor
    grad: torch.Tensor


class _Planned(NamedTuple):
    roster: Roster
    slot: int
    place: Place


class Plan:
    """Keeps no tensor. A weight is known by its *position* among the groups' weights.

    The groups may hold only some of the optimizer's weights. `among_all` gives each one's position
    among all of those, which decides its random bits and names it in errors.

    Attributes:
        gradients: What each weight's gradient was like when last seen. The next plan assumes the
            same of a weight that has none, so that plans settle.
        unplanned: The positions of frozen weights, and of lazy ones that have no shape yet.
    """

    def __init__(
        self,
        rule: Rule,
        groups: Sequence[Group],
        grads: Sequence[torch.Tensor | None],
        fused: bool | None,
        earlier: Mapping[int, Gradient],
        among_all: Sequence[int],
        scaling: Scaling,
    ) -> None:
        self._rule, self._fused, self._among_all = rule, fused, among_all
        self.scaling = scaling
        self._group_of = [number for number, group in enumerate(groups) for _ in group.weights]
        self._roles = [role for group in groups for role in group.each_role]
        self._programs: dict[tuple[int, str, torch.Size, torch.dtype], Program] = {}
        self.gradients: dict[int, Gradient] = {}
        self.unplanned: list[int] = []
        planned = {}
        for position, weight in enumerate(x for group in groups for x in group.weights):
            if (grad := grads[position]) is not None:
                self.gradients[position] = Gradient.of(grad)
            elif position in earlier:
                self.gradients[position] = earlier[position]
            elif not weight.requires_grad or torch.nn.parameter.is_lazy(weight):
                self.unplanned.append(position)
                continue
            planned[position] = weight
        self._overlapping = memory.overlapping(planned)

        rosters: dict[Form, Roster] = {}
        self._planned: dict[int, _Planned] = {}
        for position, weight in planned.items():
            gradient = self.gradients.get(position, Gradient(weight.dtype))
            place = self._place(weight, position, gradient, groups)
            if place.form not in rosters:
                rosters[place.form] = Roster(place.form)
            roster = rosters[place.form]
            slot = roster.add(place.member, position, self._group_of[position])
            self._planned[position] = _Planned(roster, slot, place)
        self.rosters = list(rosters.values())
        self.on_cuda = any(form.device.type == "cuda" for form in rosters)

    @property
    def batches(self) -> list[Batch]:
        """The batches that have been built."""
        runners = [roster.batch for roster in self.rosters if roster.batch is not None]
        return [batch for runner in runners for batch in runner.batches]

    def misses_any(self, grads: Sequence[torch.Tensor | None]) -> bool:
        """Whether a weight that is not planned has a gradient."""
        return bool(self.unplanned) and any(grads[i] is not None for i in self.unplanned)

    def _place(
        self, weight: torch.Tensor, position: int, gradient: Gradient, groups: Sequence[Group]
    ) -> Place:
        number, role = self._group_of[position], self._roles[position]
        group, kind = groups[number], (number, role, weight.shape, weight.dtype)
        if kind not in self._programs:
            self._programs[kind] = state.program_for(self._rule, group.structure, weight, role)
        return placing.place(
            weight,
            self._among_all[position],
            gradient,
            self._programs[kind],
            stochastic=group.options["stochastic_rounding"],
            fused=self._fused,
            overlaps=position in self._overlapping,
            scaling=self.scaling,
        )

    def has_places_for(self, newcomers: Sequence[Newcomer], groups: Sequence[Group]) -> bool:
        """Whether these weights and their gradients are as the plan took them to be."""
        for position, weight, grad in newcomers:
            gradient = Gradient.of(grad)
            if self._place(weight, position, gradient, groups) != self._planned[position].place:
                return False
            self.gradients[position] = gradient
        return True

    def admit(
        self, newcomers: Sequence[Newcomer], groups: Sequence[Group], states: States, vet: Vet
    ) -> None:
        """Check these weights, compile for them and create their state, in that order."""
        for number, own in itertools.groupby(newcomers, lambda x: self._group_of[x.position]):
            vet(number, [newcomer.weight for newcomer in own])
        for position, weight, grad in newcomers:
            place, number = self._planned[position].place, self._among_all[position]
            if problem := placing.problem(weight, grad, place.form.program, states.get(weight, {})):
                raise ValueError(f"cannot update weight {number}: {problem}")
            if place.obstacle and self._fused:
                raise RuntimeError(f"fused=True, but weight {number} {place.obstacle}")
        for position, _, _ in newcomers:
            roster = self._planned[position].roster
            if roster.batch is None:
                roster.batch = backends.build(roster.form, roster.members, bool(self._fused))
        for position, weight, grad in newcomers:
            roster, slot, place = self._planned[position]
            entry = dict(states.get(weight, {}))
            entry["step"] = int(entry.get("step", 0))
            options = groups[self._group_of[position]].options
            entry = state.conformed(place.form.program, place.member.layout, weight, entry, options)
            state.replace(states[weight], entry)
            roster.admit(slot, weight, grad, entry)
