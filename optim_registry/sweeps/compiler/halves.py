"""Cut a rule in two at its function of whole matrices, which torch computes between the halves.

The first half only writes the function's argument into one more operand, the *transit*. The second
is the whole rule, with the function's result read from there. So the first half changes nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from . import rounding
from .graph import MatrixFunction, Node, Stored, node, reachable, substituted
from .levels import ELEMENT

TRANSIT = "<transit>"


class Half(NamedTuple):
    """One half of a rule, and the dtype of its transit."""

    is_first: bool
    transit: torch.dtype


def stores_of(half: Half, stores: Mapping[str, tuple[Node, ...]]) -> dict[str, tuple[Node, ...]]:
    """The stores of one half of a rule with these stores."""
    nodes = reachable(value for parts in stores.values() for value in parts)
    (call,) = (value for value in nodes if isinstance(value.source, MatrixFunction))
    if not half.is_first:
        return substituted(stores, {call: node(Stored(TRANSIT), ELEMENT)})
    argument = call.args[0]
    if half.transit == torch.bfloat16:
        argument = rounding.to_bfloat16(argument, stream=None)
    return {TRANSIT: (argument,)}
