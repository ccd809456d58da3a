"""Schedulers that have no handler of their own: a new rate is tried out on them, or refused."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from .schedule import Groups, Move, Schedule, move_base_rate

#: How far a trial run goes: this many steps from the present one, and then from each of these.
_STEPS = 20
_JUMPS = [round(1.5**power) for power in range(8, 42)]


def _refusal(scheduler: Any, reason: str) -> ValueError:
    return ValueError(
        f"cannot change lr under {type(scheduler).__name__}: {reason}. Keep the saved rate, or "
        "give this scheduler a handler, as docs/resuming.md describes."
    )


class Unknown(Schedule):
    """Any scheduler that we know nothing of. It may hold rates of its own, in any form."""

    def check(self, groups: Groups, moves: Sequence[Move]) -> None:
        raise _refusal(self.scheduler, "its next step might undo the change")


class Custom(Schedule):
    """A user's subclass of torch's `LRScheduler`. Most are proportional to `base_lrs`."""

    def survives_zero(self) -> bool:
        return False

    def move_own_rates(self, move: Move, group: dict[str, Any]) -> None:
        move_base_rate(self.scheduler, move, group)

    def note_present_rates(self, groups: Groups) -> None:
        self.scheduler._last_lr = [group["lr"] for group in groups]

    def check(self, groups: Groups, moves: Sequence[Move]) -> None:
        try:
            before, after = self._trial(groups, []), self._trial(groups, moves)
        except Exception as error:  # it is the user's code
            raise _refusal(self.scheduler, f"a trial run of it raised {error!r}") from error
        for number, old, new in moves:
            for was, now in zip(before, after, strict=False):
                if not math.isclose(was[number] * new, now[number] * old, rel_tol=1e-9):
                    raise _refusal(
                        self.scheduler, "its rates are not proportional to the base rate"
                    )

    def _trial(self, groups: Groups, moves: Sequence[Move]) -> list[list[float]]:
        """The groups' rates at many later steps, under a copy of the scheduler."""
        stand_in = torch.optim.SGD([{"params": []} for _ in groups], lr=1.0)
        for own, group in zip(stand_in.param_groups, groups, strict=True):
            own.update(copy.deepcopy({key: x for key, x in group.items() if key != "params"}))
        scheduler = copy.deepcopy(self.scheduler, {id(self.scheduler.optimizer): stand_in})
        base_rates = [self.base_rate(group) for group in groups]
        for move in moves:
            base_rates[move.number] = move.new
        Custom(scheduler).set_base_rates(stand_in.param_groups, base_rates)

        rates, start = [], scheduler.last_epoch
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for jump in [0] * _STEPS + _JUMPS:
                scheduler.last_epoch = max(scheduler.last_epoch, start + jump)
                try:
                    scheduler.step()
                    rates.append([float(group["lr"]) for group in stand_in.param_groups])
                except (ArithmeticError, IndexError, TypeError, ValueError, AssertionError):
                    if not rates:
                        raise
                    break  # past the end of its schedule
        return rates
