"""A factor on all gradients, such as that of a global clip, applied as each gradient is loaded."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from .graph import GradFactor, Node, Stored, Sum, apply, node, substituted
from .levels import ELEMENT, HOST, TENSOR
from .operations import Op
from .tracing import GRAD, Program

#: One more operand: the sum of each gradient's squares, which the global norm has already taken.
SQUARES = "<squares>"

_GRAD = node(Stored(GRAD), ELEMENT)
_SUM_OF_SQUARES = node(Sum(), TENSOR, apply(Op.MUL, _GRAD, _GRAD))
_FACTOR = node(GradFactor(), HOST)


class Scaling(enum.Enum):
    """What a step is given besides the gradients."""

    NONE = enum.auto()
    FACTOR = enum.auto()
    FACTOR_AND_SQUARES = enum.auto()

    def used_by(self, program: Program) -> Scaling:
        """As much of this as `program` has a use for."""
        # By rows, the squares would be added in another order, which changes the last bit.
        takes_same_sum = program.view == "flat" and _SUM_OF_SQUARES in program.nodes
        if self is Scaling.FACTOR_AND_SQUARES and not takes_same_sum:
            return Scaling.FACTOR
        return self


def scaled(stores: Mapping[str, tuple[Node, ...]], scaling: Scaling) -> dict[str, tuple[Node, ...]]:
    """`stores`, for gradients that are yet to be multiplied by the factor."""
    replacements = {}
    if scaling is not Scaling.NONE:
        replacements[_GRAD] = apply(Op.MUL, _GRAD, _FACTOR)
    if scaling is Scaling.FACTOR_AND_SQUARES:
        once = apply(Op.MUL, node(Stored(SQUARES), TENSOR), _FACTOR)
        replacements[_SUM_OF_SQUARES] = apply(Op.MUL, once, _FACTOR)
    return substituted(stores, replacements)
