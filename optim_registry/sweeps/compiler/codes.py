"""The 8-bit code of a state: a tiny float, times a power of two that a whole row shares.

That power, the row's *scale*, is the least one that no magnitude in the row exceeds. It is stored
as a float32's exponent byte. Since it is a power of two, a new scale disturbs hardly any value.

Code 0 is zero. The highest codes take eight steps to halve, and the lowest, *coarse* ones take one,
so a value far below its row's largest loses precision but is not lost. Between two powers of two
the steps are equal, as a float's are. Rounding a float's bits at random is therefore unbiased, and
a sum or an average goes on moving however small its terms are.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .graph import Node, apply, constant, integer
from .operations import Op

_FRACTION_BITS, _BIAS = 23, 127  # of a float32
_FINE_BITS = 3
#: The bits of a float32's fraction that a code lacks.
DROPPED_BITS = _FRACTION_BITS - _FINE_BITS
#: The exponents of scales. Each of these scales, and its inverse, is a normal float32.
_LEAST_EXPONENT, _MOST_EXPONENT = 1, 2 * _BIAS - 1
_SIGN_OF_CODE, _SIGN_OF_FLOAT = -(2**7), -(2**31)


def _with(op: Op, x: Node, number: int) -> Node:
    return apply(op, x, integer(number))


def exponent_for(largest: Node) -> Node:
    """The exponent of the scale of a row with this largest magnitude."""
    rounded_up = _with(Op.INT_ADD, apply(Op.BITS, largest), 2**_FRACTION_BITS - 1)
    exponent = _with(Op.INT_SHIFT, rounded_up, _FRACTION_BITS)
    return _with(Op.INT_MIN, _with(Op.INT_MAX, exponent, _LEAST_EXPONENT), _MOST_EXPONENT)


def scale_of(exponent: Node) -> Node:
    """The power of two that an exponent stands for."""
    return apply(Op.FROM_BITS, _with(Op.INT_MUL, exponent, 2**_FRACTION_BITS))


class Code(NamedTuple):
    """One way to hold a number in a byte.

    Attributes:
        dtype: int8 has a sign bit and a magnitude, and uint8 only a magnitude.
        coarse: The highest of the coarse codes.
        keeps_nonzero: Whether a value below the least code is raised to it, and never becomes 0.
    """

    dtype: torch.dtype
    coarse: int
    keeps_nonzero: bool

    @property
    def _top(self) -> int:
        """The code of the scale itself."""
        return int(torch.iinfo(self.dtype).max)

    @property
    def _fine_offset(self) -> int:
        """Added to a fine code's bits, it puts that code just above the coarse ones."""
        return (self.coarse << _FRACTION_BITS) - (self.coarse << DROPPED_BITS)

    @property
    def _halvings(self) -> int:
        """How far the top code lies below 1, if a coarse code is read as a float32's exponent."""
        return _BIAS - self.coarse - ((self._top - self.coarse) >> _FINE_BITS)

    def decode(self, code: Node, exponent: Node) -> Node:
        """The number that `code` stands for, in a row with this exponent."""
        magnitude = _with(Op.INT_AND, code, self._top) if self.dtype.is_signed else code
        coarse = _with(Op.INT_MUL, magnitude, 2**_FRACTION_BITS)
        fine = _with(Op.INT_ADD, _with(Op.INT_MUL, magnitude, 2**DROPPED_BITS), self._fine_offset)
        bits = apply(Op.INT_MIN, coarse, fine)
        if self.dtype.is_signed:
            bits = apply(Op.INT_XOR, bits, _with(Op.INT_AND, code, _SIGN_OF_FLOAT))
        share = apply(Op.MUL, apply(Op.FROM_BITS, bits), constant(2**self._halvings))
        return apply(Op.MUL, share, scale_of(exponent))

    def encode(self, value: Node, exponent: Node, carry: Node) -> Node:
        """The code of `value`. `carry` is added to the `DROPPED_BITS` before they are dropped."""
        magnitude = apply(Op.ABS, value)
        share = apply(Op.MUL, magnitude, apply(Op.DIV, constant(1), scale_of(exponent)))
        bits = _with(Op.INT_ADD, apply(Op.BITS, share), -self._halvings * 2**_FRACTION_BITS)
        coarse = _with(Op.INT_SHIFT, bits, _FINE_BITS)
        fine = _with(Op.INT_ADD, bits, -self._fine_offset)
        unrounded = apply(Op.INT_MAX, coarse, fine)
        code = _with(Op.INT_SHIFT, apply(Op.INT_ADD, unrounded, carry), DROPPED_BITS)
        least = (
            _with(Op.INT_MIN, apply(Op.BITS, magnitude), 1) if self.keeps_nonzero else integer(0)
        )
        code = _with(Op.INT_MIN, apply(Op.INT_MAX, code, least), self._top)  # infinity is the top
        if not self.dtype.is_signed:
            return code
        sign = _with(Op.INT_AND, _with(Op.INT_SHIFT, apply(Op.BITS, value), 31), _SIGN_OF_CODE)
        return apply(Op.INT_XOR, code, sign)


#: Fine down to 2^-13 of the scale, and coarse down to 2^-35.
SIGNED = Code(torch.int8, coarse=23, keeps_nonzero=False)
#: The same, for a state that the rule divides by.
DIVISOR = SIGNED._replace(keeps_nonzero=True)
#: Fine down to 2^-26 and coarse down to 2^-72: the squares of what `SIGNED` holds.
SQUARE = Code(torch.uint8, coarse=47, keeps_nonzero=True)
#: The code that reads each dtype.
BY_DTYPE = {SIGNED.dtype: SIGNED, SQUARE.dtype: SQUARE}
