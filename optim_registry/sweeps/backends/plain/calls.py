"""A sweep as few of torch's calls as possible: `s + g * g` is one `addcmul`, in place."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...compiler.graph import Constant, Fact
from ...compiler.operations import Op
from ...compiler.schedule import Load, Operand, Scalar, Sweep

_WITH_PRODUCT = {Op.MUL: torch.addcmul, Op.DIV: torch.addcdiv}
_WRITE_IN_PLACE = (Op.ADD, Op.SUB, Op.MUL, Op.DIV)


class Fusion(NamedTuple):
    """`function(*args, keyword=sign * factor)`, in place of a sum and the product within it."""

    function: Callable[..., torch.Tensor]
    args: tuple[int, ...]
    keyword: str
    sign: int
    factor: int | None


class Call(NamedTuple):
    """How to get the value at one position of a sweep's code.

    Attributes:
        args: The positions that it reads.
        target: The operand that it may write its result into, as nothing needs the old value.
        expiring: The positions that nothing needs afterwards.
    """

    position: int
    fusion: Fusion | None
    args: tuple[int, ...]
    target: Operand | None
    expiring: tuple[int, ...]


class Calls(NamedTuple):
    """The calls of a sweep. `squares` maps each term `a * a` that is only summed to `a`."""

    calls: list[Call]
    squares: dict[int, int]


class _Fuser:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.code = sweep, sweep.code
        self.outputs = [x.position for x in sweep.exports + sweep.sums]
        self.outputs += [position for store in sweep.stores for position in store.positions]
        self.uses = Counter([arg for x in sweep.code for arg in x.args] + self.outputs)
        #: The positions that hold Python's numbers, and no tensors.
        self.numbers: set[int] = set()
        for i, (source, _, args) in enumerate(sweep.code):
            given = isinstance(source, Constant | Scalar | Fact) and source is not Fact.SALT
            given = given and not (isinstance(source, Scalar) and source.is_factor)
            if given or (isinstance(source, Op) and self.numbers.issuperset(args)):
                self.numbers.add(i)
        #: The positions that a later call computes along the way.
        self.absorbed: set[int] = set()

    def _is_product(self, position: int) -> bool:
        """Whether this is a product or quotient of two tensors, used just once."""
        source, _, args = self.code[position]
        return (
            source in _WITH_PRODUCT and self.uses[position] == 1 and self.numbers.isdisjoint(args)
        )

    def _scaled(self, position: int) -> tuple[int, int | None]:
        """The tensor and the number, if this is their product and is used just once."""
        source, _, args = self.code[position]
        if source is Op.MUL and self.uses[position] == 1:
            for tensor, number in (args, args[::-1]):
                if number in self.numbers and tensor not in self.numbers:
                    return tensor, number
        return position, None

    def fuse(self, position: int) -> Fusion | None:
        """Make a sum absorb the product within it, if it can."""
        source, _, args = self.code[position]
        if source not in (Op.ADD, Op.SUB) or not self.numbers.isdisjoint(args):
            return None
        sign = 1 if source is Op.ADD else -1
        for base, term in [args, args[::-1]] if source is Op.ADD else [args]:
            inner, factor = self._scaled(term)
            if self._is_product(inner):
                self.absorbed |= {term, inner}
                product: Any = self.code[inner]
                function = _WITH_PRODUCT[product.source]
                return Fusion(function, (base, *product.args), "value", sign, factor)
            if factor is not None:
                self.absorbed.add(term)
                return Fusion(torch.add, (base, inner), "alpha", sign, factor)
        return None

    def absorb_squares(self) -> dict[int, int]:
        """Leave each square that is only summed to its sum."""
        found = {}
        for buffer, position in self.sweep.sums:
            source, _, args = self.code[position]
            if (
                not buffer.largest
                and source is Op.MUL
                and self._is_product(position)
                and args[0] == args[1]
            ):
                found[position] = args[0]
        self.absorbed |= found.keys()
        return found

    def target(self, position: int, last_use: dict[int, int]) -> Operand | None:
        operands = [x.operand for x in self.sweep.stores if x.positions == (position,)]
        if len(operands) != 1 or self.code[position].source not in _WRITE_IN_PLACE:
            return None
        for i, (source, _, _) in enumerate(self.code):
            if source == Load(operands[0], 1, 0) and last_use[i] > position:
                return None
        return operands[0]


@functools.cache
def calls(sweep: Sweep) -> Calls:
    """The calls that compute a sweep's outputs."""
    fuser = _Fuser(sweep)
    squares = fuser.absorb_squares()
    fusions = [fuser.fuse(i) for i in range(len(sweep.code))]
    reads = {}
    for i, fusion in enumerate(fusions):
        if i not in fuser.absorbed:
            reads[i] = sweep.code[i].args if fusion is None else fusion.args
    last_use = {arg: i for i, args in reads.items() for arg in args}
    last_use |= dict.fromkeys([*fuser.outputs, *squares.values()], len(sweep.code))
    found = []
    for i, args in reads.items():
        expiring = tuple(x for x in set(args) - fuser.numbers if last_use[x] == i)
        found.append(Call(i, fusions[i], args, fuser.target(i, last_use), expiring))
    return Calls(found, squares)
