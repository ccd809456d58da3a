"""The job loop that each thread runs. It is a C callback, so that threads need no Python."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ..tables import FACTS, GEOMETRY, INPUTS, RESTING, STORAGE, WORD_BYTES, Table
from . import compiling

#: In place of a tile's number: every tile of every sweep, or only the folds of one sweep.
ALL_TILES, FOLD_ONLY = -1, -2
#: In place of a sweep's number: every sweep, for this many bands from the job's tile on.
ALL_SWEEPS, BANDS_A_JOB = -1, 16

_WORD = numba.int64


class Job(NamedTuple):
    """What one thread does at a time."""

    slot: int
    sweep: int
    tile: int


class Context(NamedTuple):
    """What the loop is given, followed by its jobs. Tables and scratch are given by address.

    The first two fields count the threads that have started, and the jobs that have been taken.
    """

    threads: int
    taken: int
    jobs: int
    kernel: int
    sweeps: int
    buffers: int
    input_width: int
    scalar_count: int
    geometry: int
    storage: int
    inputs: int
    facts: int
    scalars: int
    item_bytes: int
    shared_scratch: int
    private_scratch: int
    private_bytes: int


_JOB = Job(*range(len(Job._fields)))
_AT = Context(*range(len(Context._fields)))


def packed(context: Context, jobs: Table) -> Table:
    """The array that `loop` takes the address of. `jobs` has a `Job` in each row."""
    return np.concatenate([np.array(context._replace(jobs=len(jobs)), np.int64), jobs.ravel()])


def rewind(words: memoryview) -> None:
    """Make a packed context ready for another run."""
    words[_AT.threads] = words[_AT.taken] = 0


@intrinsic
def _pointer(typing: Any, address: Any, item: Any) -> Any:
    result = numba.types.CPointer(item.instance_type)

    def emit(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], target.get_value_type(result))

    return result(address, item), emit


@intrinsic
def _take(typing: Any, counter: Any) -> Any:
    """Add 1 to the word at an address, atomically, and return what it held."""

    def emit(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        pointer = builder.inttoptr(args[0], word.as_pointer())
        return builder.atomic_rmw("add", pointer, word(1), "monotonic")

    return _WORD(_WORD), emit


@intrinsic
def _call(typing: Any, function: Any, arguments: Any) -> Any:
    def emit(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = [builder.extract_value(args[1], i) for i in range(len(arguments))]
        kind = ir.FunctionType(ir.IntType(64), [word.type for word in words])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), words)

    return _WORD(function, arguments), emit


@numba.njit(inline="always")
def _row(table: int, number: int, width: int) -> int:
    """The address of one row of a table."""
    return table + WORD_BYTES * number * width


@numba.njit(inline="always")
def _add_parts(source: Any, target: Any, parts: int, length: int, largest: int) -> None:
    if largest:
        for i in range(length):
            target[i] = -np.inf
            for part in range(parts):
                target[i] = max(target[i], source[part * length + i])
    elif length == 1:  # may be many thousands of terms
        total = 0.0
        for part in range(parts):
            total += source[part]
        target[0] = total
    else:
        for i in range(length):
            target[i] = 0
        for part in range(parts):
            for i in range(length):
                target[i] += source[part * length + i]


@numba.njit(inline="always")
def _fold(storage: Any, scratch: int, item_bytes: int) -> None:
    source = scratch + item_bytes * storage[STORAGE.written]
    target = scratch + item_bytes * storage[STORAGE.read]
    parts, length, largest = (
        storage[STORAGE.parts],
        storage[STORAGE.length],
        storage[STORAGE.largest],
    )
    if item_bytes == 4:
        _add_parts(
            _pointer(source, numba.float32), _pointer(target, numba.float32), parts, length, largest
        )
    else:
        _add_parts(
            _pointer(source, numba.float64), _pointer(target, numba.float64), parts, length, largest
        )


def _loop(address: int) -> None:
    context = _pointer(address, _WORD)
    sweeps, buffers = context[_AT.sweeps], context[_AT.buffers]
    thread = _take(address + WORD_BYTES * _AT.threads)
    private_scratch = context[_AT.private_scratch] + thread * context[_AT.private_bytes]
    while True:
        number = _take(address + WORD_BYTES * _AT.taken)
        if number >= context[_AT.jobs]:
            return
        job = _pointer(_row(address + WORD_BYTES * len(_AT), number, len(_JOB)), _WORD)
        slot, first_sweep, tile = job[_JOB.slot], job[_JOB.sweep], job[_JOB.tile]
        inputs = _row(context[_AT.inputs], slot, context[_AT.input_width])
        cohort = _pointer(inputs, _WORD)[INPUTS.cohort]
        if cohort == RESTING:
            continue
        whole = tile == ALL_TILES
        storage = _row(context[_AT.storage], slot * buffers, len(STORAGE))
        facts = _row(context[_AT.facts], slot, len(FACTS))
        scalars = _row(context[_AT.scalars], cohort, context[_AT.scalar_count])
        scratch = private_scratch if whole else context[_AT.shared_scratch]
        if first_sweep == ALL_SWEEPS:
            first = _row(context[_AT.geometry], slot * sweeps, len(GEOMETRY))
            for band in range(
                tile, min(tile + BANDS_A_JOB, _pointer(first, _WORD)[GEOMETRY.tiles])
            ):
                for sweep in range(sweeps):
                    geometry = _row(first, sweep, len(GEOMETRY))
                    tables = geometry, storage, inputs, facts, scalars, private_scratch
                    _call(context[_AT.kernel], (sweep, band, *tables))
            continue
        backwards = False
        for sweep in range(first_sweep, sweeps if whole else first_sweep + 1):
            geometry = _row(context[_AT.geometry], slot * sweeps + sweep, len(GEOMETRY))
            tables = geometry, storage, inputs, facts, scalars, scratch
            if tile >= 0:
                _call(context[_AT.kernel], (sweep, tile, *tables))
                continue
            if whole:
                count = _pointer(geometry, _WORD)[GEOMETRY.tiles]
                for i in range(count):
                    _call(context[_AT.kernel], (sweep, count - 1 - i if backwards else i, *tables))
                if count > 1:  # the next pass starts with what is still in the cache
                    backwards = not backwards
            for buffer in range(buffers):
                own = _pointer(_row(storage, buffer, len(STORAGE)), _WORD)
                if own[STORAGE.summed_in] == sweep and own[STORAGE.parts] != 1:
                    _fold(own, scratch, context[_AT.item_bytes])


@functools.cache
def loop() -> Any:
    """The compiled loop. Any number of threads may run it on one context."""
    return compiling.callback(_loop, numba.void(_WORD), "")
