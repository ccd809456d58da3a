"""Which back end updates which device's tensors, and what happens when a compiler fails."""

from __future__ import annotations

import functools
import importlib
import logging
from collections.abc import Sequence

import torch

from ..runtime.batch import Batch, Form, Member, Runner
from .halved import HalvedBatch

logger = logging.getLogger("optim_registry")

PLAIN, NUMBA = "torch", "numba"
#: The fused back end of each type of device.
FOR_DEVICE = {"cpu": NUMBA, "cuda": "triton"}
#: Only Numba runs banded schedules. A band is at least one row.
LONGEST_BAND = 2**17
#: Of thin matrices, Triton unrolls only single ones with so few columns that the registers suffice.
MOST_THIN_COLUMNS = 7
# Each is imported only when it is needed: Numba and Triton take long to import.
_MODULES = {PLAIN: ".plain.batch", NUMBA: ".cpu.batch", "triton": ".cuda.batch"}


def _build(form: Form, members: Sequence[Member]) -> Batch:
    batch: Batch = importlib.import_module(_MODULES[form.backend], __name__).build(form, members)
    return batch


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or "DefaultCPUAllocator" in str(error)


@functools.cache
def _warn_once(problem: str) -> None:
    logger.warning("%s; the weights concerned go on in plain torch, which is slower", problem)


def build(form: Form, members: Sequence[Member], required: bool) -> Runner:
    """A batch on `form.backend`, compiled and ready. Unless `required`, plain torch stands in."""
    if form.program.matrix_call is None:
        return _build_or_fall_back(form, members, required)
    return HalvedBatch(form, members, functools.partial(_build_or_fall_back, required=required))


def _build_or_fall_back(form: Form, members: Sequence[Member], required: bool) -> Batch:
    try:
        return _build(form, members)
    except Exception as error:  # compilers fail in many ways, and plain torch covers them all
        if form.backend == PLAIN or _is_out_of_memory(error):
            raise
        problem = f"the {form.backend} back end failed ({type(error).__name__}: {error})"
        if required:
            raise RuntimeError(f"fused=True, but {problem}") from error
        _warn_once(problem)
    # Unrolling only slows plain torch. But it changes the sums, which all ranks must share.
    unrolled = form.unrolled if form.sharding else None
    return _build(form._replace(backend=PLAIN, unrolled=unrolled, banded=False), members)
