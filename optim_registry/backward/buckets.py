"""Buckets: weights whose gradients arrive together. Each bucket keeps a plan of its own."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from ..sweeps.compiler.tracing import Rule
from ..sweeps.planning.plan import Vet
from ..sweeps.planning.roster import States
from ..sweeps.planning.stepper import Group, Stepper

#: A large model has about this many buckets, so that one holds little of its gradients.
_MOST_BUCKETS = 64
#: A smaller bucket than this costs more in calls and launches than it saves.
_LEAST_BYTES_ON_CPU, _LEAST_BYTES_ELSEWHERE = 4 * 2**20, 32 * 2**20
#: A tiny model is still cut into about this many.
_FEWEST_BUCKETS = 4


def gradient_bytes(weight: torch.Tensor) -> int:
    """Those of the whole gradient and not of a shard, so that all ranks make the same buckets."""
    if torch.nn.parameter.is_lazy(weight):
        return 0
    return weight.numel() * weight.element_size()


class _Bucket:
    """Some weights, by their positions among all the optimizer's."""

    def __init__(self, rule: Rule, positions: Iterable[int], group_of: Sequence[int]) -> None:
        self.positions = sorted(positions)
        self.by_group = {
            number: list(own)
            for number, own in itertools.groupby(self.positions, group_of.__getitem__)
        }
        self.stepper = Stepper(rule, self.positions)


class Buckets:
    """A weight joins a bucket when it first has a gradient, and stays there.

    Attributes:
        weights, sizes: Each weight and the bytes of its gradient, by position.
        limit: The bytes of gradients that fill a bucket.
    """

    def __init__(self, rule: Rule, groups: Sequence[Group]) -> None:
        self._rule = rule
        self._group_of = [number for number, group in enumerate(groups) for _ in group.weights]
        self.weights = [weight for group in groups for weight in group.weights]
        self._roles = [role for group in groups for role in group.each_role]
        self.position_of = {id(weight): position for position, weight in enumerate(self.weights)}
        self.sizes = list(map(gradient_bytes, self.weights))
        total = sum(gradient_bytes(weight) for weight in self.weights if weight.requires_grad)
        on_cpu = all(weight.device.type == "cpu" for weight in self.weights)
        least = _LEAST_BYTES_ON_CPU if on_cpu else _LEAST_BYTES_ELSEWHERE
        self.limit = max(total // _MOST_BUCKETS, min(least, total // _FEWEST_BUCKETS))
        self._home: dict[int, _Bucket] = {}
        self.backends: tuple[str, ...] = ()

    def keep_together(self, positions: Iterable[int]) -> None:
        """Make one bucket of those of these weights that are in none."""
        if homeless := [position for position in positions if position not in self._home]:
            bucket = _Bucket(self._rule, homeless, self._group_of)
            self._home.update(dict.fromkeys(homeless, bucket))

    def _fill_new_buckets(self, positions: Iterable[int]) -> None:
        chosen, size = [], 0
        for position in positions:
            if position in self._home:
                continue
            chosen.append(position)
            size += self.sizes[position]
            if size >= self.limit:
                self.keep_together(chosen)
                chosen, size = [], 0
        self.keep_together(chosen)

    def update(
        self,
        positions: Sequence[int],
        groups: Sequence[Group],
        states: States,
        fused: bool | None,
        vet: Vet,
    ) -> None:
        """Update these weights, and free each bucket's gradients before the next one's turn."""
        self._fill_new_buckets(positions)
        due = defaultdict[_Bucket, set[int]](set)
        for position in positions:
            due[self._home[position]].add(position)
        for bucket, own in due.items():
            self._step(bucket, own, groups, states, fused, vet)
            for position in own:
                self.weights[position].grad = None

    def _step(
        self,
        bucket: _Bucket,
        due: set[int],
        groups: Sequence[Group],
        states: States,
        fused: bool | None,
        vet: Vet,
    ) -> None:
        weights, numbers = self.weights, list(bucket.by_group)
        own_groups = [
            groups[number]._replace(
                weights=[weights[at] for at in own], roles=[self._roles[at] for at in own]
            )
            for number, own in bucket.by_group.items()
        ]
        # Another member may hold a gradient that is still being accumulated.
        grads = [weights[at].grad if at in due else None for at in bucket.positions]
        bucket.stepper.step(own_groups, states, fused, lambda i, x: vet(numbers[i], x), grads)
        if bucket.stepper.backends != self.backends:
            self.backends = tuple(sorted({*self.backends, *bucket.stepper.backends}))
