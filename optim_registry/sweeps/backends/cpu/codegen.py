"""The body of a Numba kernel: the loops over one tile, in LLVM."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from ...compiler.graph import Constant, Fact, Index, Spread
from ...compiler.levels import COLUMN, ELEMENT, ROW, TENSOR
from ...compiler.operations import Kind, Op
from ...compiler.schedule import Buffer, Load, Operand, Scalar, Schedule, Sweep
from ..tables import FACTS, GEOMETRY, INPUTS, STORAGE
from .vectors import INT, LANES, WORD, Place, Vectors, lanes, vector

#: Rows shorter than this go in groups of `_MIXED_ROWS`, each `_ROWS_APART` after the last.
_SHORT_ROW, _MIXED_ROWS, _ROWS_APART = 2 * LANES, 32, 5


class Arguments(NamedTuple):
    """A kernel's arguments: which sweep and tile, and the addresses of its member's tables."""

    sweep: Any
    tile: Any
    geometry: Any
    storage: Any
    inputs: Any
    facts: Any
    scalars: Any
    scratch: Any


class _Axis(NamedTuple):
    """One axis of the stack: its size, the tile's number along it, and the tile's bounds."""

    size: Any
    number: Any
    start: Any
    end: Any


class _Tile:
    """Emits one tile of one sweep."""

    def __init__(
        self, builder: Any, schedule: Schedule, sweep: Sweep, planar: bool, args: Arguments
    ) -> None:
        operands_read = len({load.operand for load in sweep.loads})
        self.build, self.vectors = builder, Vectors(builder, schedule.dtype, operands_read)
        self.dtype, self.sweep, self.planar, self.args = schedule.dtype, sweep, planar, args
        self.float, self.banded = self.vectors.float, schedule.banded
        self.first_loads = next(x.loads for x in schedule.sweeps if x.level == ELEMENT)
        self.matrices, self.rows, self.columns = self._axes()
        self.addresses = {
            operand: self.vectors.word(args.inputs, INPUTS.first_address + operand.number)
            for operand in schedule.operands
        }
        self.written = {x: self._in_scratch(x, STORAGE.written) for x in schedule.buffers}
        self.read = {x: self._in_scratch(x, STORAGE.read) for x in schedule.buffers}
        #: By position, the values that are the same all along a row.
        self.fixed = {
            i: self.vectors.splat(number)
            for i, (source, kind, _) in enumerate(sweep.code)
            if (number := self._number(source, kind)) is not None
        }
        # A tensor's sum goes through its rows' sums too: long runs of additions lose precision.
        # The columns of a row's tail have totals too: a masked load waits long for a masked store.
        self.totals = {
            (span, buffer): cgutils.alloca_once(builder, vector(self.float))
            for span in (ROW, TENSOR, COLUMN)
            for buffer, _ in sweep.sums
        }

    def _axes(self) -> list[_Axis]:
        build, rest, axes = self.build, self.args.tile, []
        for fields in (
            (GEOMETRY.columns, GEOMETRY.tile_columns),
            (GEOMETRY.rows, GEOMETRY.tile_rows),
            (GEOMETRY.matrices, GEOMETRY.tile_matrices),
        ):
            size, side = (self.vectors.word(self.args.geometry, field) for field in fields)
            count = build.sdiv(build.sub(build.add(size, side), WORD(1)), side)
            number, rest = build.srem(rest, count), build.sdiv(rest, count)
            start = build.mul(number, side)
            end = build.add(start, side)
            end = build.select(build.icmp_signed("<", end, size), end, size)
            axes.append(_Axis(size, number, start, end))
        return axes[::-1]

    def _in_scratch(self, buffer: Buffer, field: int) -> Any:
        offset = self.vectors.word(self.args.storage, buffer.number * len(STORAGE) + field)
        if self.banded:  # the buffer starts at this tile, and not at the tensor's first row
            first = self.rows.start if self.sweep.level == ELEMENT else self.columns.start
            if buffer.level == ELEMENT:
                first = self.build.mul(first, self.columns.size)
            offset = self.build.sub(offset, first)
        return self.build.add(self.args.scratch, self.build.mul(offset, WORD(self.dtype.itemsize)))

    def _number(self, source: Any, kind: Kind) -> Any:
        """The value of an instruction that is one number for the whole tile, or else None."""
        build, integer = self.build, kind is Kind.INT
        match source:
            case Constant(number):
                return INT(int(number)) if integer else self.float(number)
            case Fact():
                fact = self.vectors.word(self.args.facts, getattr(FACTS, source.value))
                return build.trunc(fact, INT) if integer else build.sitofp(fact, self.float)
            case Scalar(number):
                at = self.vectors.pointer(self.args.scalars, WORD(number), ir.DoubleType())
                double = build.load(at)
                return build.fptosi(double, INT) if integer else build.fptrunc(double, self.float)
        return None

    def index(self, outer: Any, size: Any, inner: Any) -> Any:
        """The flat index of (outer, inner), where the inner axis has this size."""
        return self.build.add(self.build.mul(outer, size), inner)

    def add_to(self, span: int, buffer: Buffer, term: Any) -> None:
        """Add a vector to the running total of a row, of the tile, or of the tail's columns."""
        total = self.totals[span, buffer]
        self.build.store(self.vectors.combine(self.build.load(total), term, buffer.largest), total)

    def _loop(self, start: Any, end: Any, step: int = 1) -> Any:
        return cgutils.for_range_slice(self.build, start, end, WORD(step))

    @contextlib.contextmanager
    def _scope(self, span: int, read_at: Any, write_at: Any) -> Iterator[None]:
        """A row or a tensor: read its values before the loop inside, and write its sums after."""
        build, vectors = self.build, self.vectors
        for i, (source, _, _) in enumerate(self.sweep.code):
            if isinstance(source, Buffer) and self.sweep.span(source) == span:
                number = build.load(vectors.pointer(self.read[source], read_at, self.float))
                self.fixed[i] = vectors.splat(number)
        for buffer, _ in self.sweep.sums:
            build.store(vectors.filled(buffer.empty_sum), self.totals[span, buffer])
        yield
        if span == ROW:
            for buffer in self.sweep.sums_by(TENSOR):
                self.add_to(TENSOR, buffer, build.load(self.totals[ROW, buffer]))
        for buffer in self.sweep.sums_by(span):
            target = vectors.pointer(self.written[buffer], write_at, self.float)
            build.store(
                vectors.total(build.load(self.totals[span, buffer]), buffer.largest), target
            )

    def _row_at(self, turn: Any, tail: Any) -> Any:
        """The row whose turn it is. Short rows with a tail do not follow their neighbours.

        The tail's masked store reaches into the next row, and a load from there would wait for it.
        """
        if not self.sweep.stores:
            return turn
        build, rows = self.build, self.rows
        place = build.urem(build.sub(turn, rows.start), WORD(_MIXED_ROWS))
        first = build.sub(turn, place)
        mixed = build.urem(build.mul(place, WORD(_ROWS_APART)), WORD(_MIXED_ROWS))
        is_whole = build.icmp_signed("<=", build.add(first, WORD(_MIXED_ROWS)), rows.end)
        is_short = build.icmp_signed("<", self.columns.size, WORD(_SHORT_ROW))
        has_tail = build.icmp_signed(">", tail, WORD(0))
        is_mixed = build.and_(is_whole, build.and_(is_short, has_tail))
        return build.select(is_mixed, build.add(first, mixed), turn)

    def emit(self) -> None:
        build, matrices, rows, columns = self.build, self.matrices, self.rows, self.columns
        tail = build.and_(build.sub(columns.end, columns.start), WORD(LANES - 1))
        tail_start = build.sub(columns.end, tail)
        with (
            self._scope(TENSOR, WORD(0), self.args.tile),
            self._loop(matrices.start, matrices.end) as (matrix, _),
        ):
            # Partial sums lie as if each tile along the summed axis had a stack of its own.
            column_partials = build.mul(
                self.index(rows.number, matrices.size, matrix), columns.size
            )
            row_partials = build.mul(self.index(columns.number, matrices.size, matrix), rows.size)
            for buffer in self.sweep.sums_by(COLUMN):
                with self._loop(columns.start, columns.end) as (column, _):
                    at = build.add(column_partials, column)
                    partial = self.vectors.pointer(self.written[buffer], at, self.float)
                    build.store(self.float(buffer.empty_sum), partial)
                build.store(self.vectors.filled(buffer.empty_sum), self.totals[COLUMN, buffer])
            with self._loop(rows.start, rows.end) as (turn, _):
                row = self._row_at(turn, tail)
                line = self.index(matrix, rows.size, row)
                with self._scope(ROW, line, build.add(row_partials, row)):
                    with self._loop(columns.start, tail_start, LANES) as (column, _):
                        _Strip(self, matrix, line, column, None).emit(column_partials)
                    with build.if_then(build.icmp_signed(">", tail, WORD(0))):
                        _Strip(self, matrix, line, tail_start, tail).emit(column_partials)
            for buffer in self.sweep.sums_by(COLUMN):
                at = build.add(column_partials, tail_start)
                place = Place(self.written[buffer], at, self.dtype, tail)
                self.vectors.store(build.load(self.totals[COLUMN, buffer]), place)


class _Strip:
    """Emits 16 columns of one row, or the first `valid` of them. A line is a row of the stack."""

    def __init__(self, tile: _Tile, matrix: Any, line: Any, column: Any, valid: Any) -> None:
        self.tile, self.vectors = tile, tile.vectors
        self.matrix, self.line, self.column, self.valid = matrix, line, column, valid
        self.element = tile.index(line, tile.columns.size, column)
        self.values = dict(tile.fixed)
        self.loaded: dict[Operand, list[Any]] = {}

    def _start(self, parts: int, part: int) -> Any:
        """The index in memory of the strip's first element, in one part of an operand."""
        tile = self.tile
        if tile.planar:
            run = tile.index(self.line, WORD(parts), WORD(part))
            return tile.index(run, tile.columns.size, self.column)
        return tile.index(self.element, WORD(parts), WORD(part))

    def _places(self, operand: Operand, parts: int) -> list[Place]:
        """The strip's vectors in an operand. Unless planar, they hold its parts interleaved."""
        build, address = self.tile.build, self.tile.addresses[operand]
        places = []
        for number in range(parts):
            if self.tile.planar:
                index, valid = self._start(parts, number), self.valid
            else:
                before = WORD(number * LANES)
                index, valid = build.add(self._start(parts, 0), before), None
                if self.valid is not None:
                    valid = build.sub(build.mul(self.valid, WORD(parts)), before)
            places.append(Place(address, index, operand.dtype, valid))
        return places

    def _scratch(self, address: Any, index: Any) -> Place:
        return Place(address, index, self.tile.dtype, self.valid)

    def _value(self, source: Any, args: list[Any]) -> Any:
        tile, vectors = self.tile, self.vectors
        match source:
            case Op():
                return vectors.compute(source, args)
            case Spread():
                return args[0]
            case Load(operand, parts, part):
                if operand not in self.loaded:
                    runs = list(map(vectors.load, self._places(operand, parts)))
                    if parts > 1 and not tile.planar:
                        runs = vectors.separate(runs)
                    self.loaded[operand] = runs
                return self.loaded[operand][part]
            case Index(parts, part):
                step = 1 if tile.planar else parts
                first = vectors.splat(tile.build.trunc(self._start(parts, part), INT))
                return tile.build.add(first, lanes(range(0, step * LANES, step)))
        index = self.element
        if tile.sweep.span(source) != ELEMENT:
            index = tile.index(self.matrix, tile.columns.size, self.column)
        return vectors.load(self._scratch(tile.read[source], index))

    def _prefetch_next_band(self) -> None:
        """A band's first sweep is short, and would wait for memory. Its last has time to spare."""
        tile = self.tile
        band = tile.build.mul(tile.build.sub(tile.rows.end, tile.rows.start), tile.columns.size)
        for load in tile.first_loads:
            address, index = tile.addresses[load.operand], tile.build.add(self.element, band)
            self.vectors.prefetch(Place(address, index, load.operand.dtype, None))

    def emit(self, column_partials: Any) -> None:
        tile, vectors, values, sweep = self.tile, self.vectors, self.values, self.tile.sweep
        for i, (source, _, args) in enumerate(sweep.code):
            if i not in values:
                values[i] = self._value(source, [values[arg] for arg in args])
        if tile.banded and sweep.level == ELEMENT and not sweep.sums:
            self._prefetch_next_band()
        for operand, positions in sweep.stores:
            runs = [values[i] for i in positions]
            if len(runs) > 1 and not tile.planar:
                runs = vectors.interleave(runs)
            for run, place in zip(runs, self._places(operand, len(runs)), strict=True):
                vectors.store(run, place)
        for buffer, i in sweep.exports:
            vectors.store(values[i], self._scratch(tile.written[buffer], self.element))
        for buffer, i in sweep.sums:
            term = values[i]
            if sweep.span(buffer) == COLUMN and self.valid is not None:
                tile.add_to(COLUMN, buffer, term)
            elif sweep.span(buffer) == COLUMN:
                at = tile.build.add(column_partials, self.column)
                place = self._scratch(tile.written[buffer], at)
                vectors.store(vectors.combine(vectors.load(place), term, buffer.largest), place)
            else:
                if self.valid is not None:
                    term = tile.build.select(
                        vectors.below(self.valid), term, vectors.filled(buffer.empty_sum)
                    )
                tile.add_to(ROW, buffer, term)


def emit(builder: Any, schedule: Schedule, planar: bool, args: Arguments) -> None:
    """Emit code that runs one tile of any sweep of `schedule`.

    Only a sweep along the columns can be `planar`.
    """
    for number, sweep in enumerate(schedule.sweeps):
        with builder.if_then(builder.icmp_signed("==", args.sweep, WORD(number))):
            is_planar = planar and sweep.level in (ELEMENT, COLUMN)
            _Tile(builder, schedule, sweep, is_planar, args).emit()
