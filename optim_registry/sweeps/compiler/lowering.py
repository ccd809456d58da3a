"""From a traced rule to a schedule: each rewrite in its turn, and then the cut into sweeps."""

from __future__ import annotations

import dataclasses
import functools

from . import halves, storage
from .halves import TRANSIT, Half
from .levels import ELEMENT, TENSOR
from .rounding import rounded
from .scalars import Evaluator
from .scaling import SQUARES, Scaling, scaled
from .schedule import Dtypes, Schedule
from .scheduling import schedule_of
from .storage import StateTensor
from .tracing import Program
from .unrolling import Unrolling, unrolled


@functools.cache
def lower(
    program: Program,
    dtypes: Dtypes,
    stochastic: bool,
    unrolling: Unrolling | None,
    banded: bool,
    half: Half | None,
    scaling: Scaling,
) -> tuple[Schedule, Evaluator]:
    """The sweeps of `program`, and the function that gives their scalars on each step.

    A rule with a function of matrices needs a `half`.
    """
    state = storage.tensors(program)
    if scaling is Scaling.FACTOR_AND_SQUARES:
        state = {**state, SQUARES: StateTensor(TENSOR)}
    stores, encoded = storage.narrowed(program, scaled(program.stores, scaling))
    program = dataclasses.replace(program, stores=stores)
    program = rounded(program, dtypes.weight, stochastic)
    if half is not None:
        program = dataclasses.replace(program, stores=halves.stores_of(half, program.stores))
        state = {**state, TRANSIT: StateTensor(ELEMENT, half.transit)}
    if unrolling is not None:
        program = unrolled(program, unrolling)
    return schedule_of(program, state, dtypes, encoded if banded else None)
