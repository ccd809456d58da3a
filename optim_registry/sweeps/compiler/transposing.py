"""The same program for a weight whose columns, and not its rows, are runs of memory.

Such a weight is an ordinary one in a view that calls its rows columns. So only the levels change,
and the state keeps its shapes and its meaning.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from .graph import Fact, Node, Source, node
from .levels import COLUMN, ROW
from .tracing import Program, View

#: For each view with rows, the view that exchanges them with its columns.
TRANSPOSED_VIEW: Mapping[View, View] = {
    "channels": "channels, transposed",
    "last_two": "last_two, transposed",
}
_LEVELS = {ROW: COLUMN, COLUMN: ROW}
_SOURCES: Mapping[Source, Source] = {Fact.ROWS: Fact.COLUMNS, Fact.COLUMNS: Fact.ROWS}


def _exchanged(level: int) -> int:
    return _LEVELS.get(level, level)


@functools.cache
def transposed(program: Program) -> Program:
    """`program`, with rows and columns exchanged throughout."""
    new: dict[Node, Node] = {}
    for value in program.nodes:
        source, args = _SOURCES.get(value.source, value.source), (new[x] for x in value.args)
        new[value] = node(source, _exchanged(value.level), *args, kind=value.kind)
    return dataclasses.replace(
        program,
        view=TRANSPOSED_VIEW[program.view],
        state={key: x._replace(level=_exchanged(x.level)) for key, x in program.state.items()},
        stores={key: tuple(new[x] for x in parts) for key, parts in program.stores.items()},
        scale_level=_exchanged(program.scale_level),
    )
