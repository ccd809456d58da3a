"""The language of rules, and the machinery that runs a rule on every device.

A rule is plain arithmetic on symbolic values. It is traced once, cut into sweeps at its sums, and
compiled: see docs/plugins.md for writing one, and docs/architecture.md for the rest.
"""

from .compiler.language import (
    Value,
    column_sum,
    exp,
    log,
    map_matrices,
    matrix_sum,
    maximum,
    minimum,
    row_max,
    row_sum,
    sign,
    sqrt,
    tensor_max,
    tensor_sum,
    where,
)
from .compiler.tracing import Tensors

__all__ = [
    "Tensors",
    "Value",
    "column_sum",
    "exp",
    "log",
    "map_matrices",
    "matrix_sum",
    "maximum",
    "minimum",
    "row_max",
    "row_sum",
    "sign",
    "sqrt",
    "tensor_max",
    "tensor_sum",
    "where",
]
