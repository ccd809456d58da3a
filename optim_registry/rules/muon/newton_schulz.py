"""The Newton-Schulz iteration, X <- (aI + bR + cR^2) X with R = X X^T, in few operations.

Two facts save work. The factor H = aI + bR + cR^2 is symmetric, as is R, so only their upper
blocks need computing. And the next R is HRH, so a *run* of iterations can go on among the small
square matrices, and touch the long X only at its ends. Rounding errors grow within a run, which
limits its length.
"""

from __future__ import annotations

import functools

import torch

#: The longest run in each dtype. In bfloat16, 3 would give several times the error of no runs.
_LONGEST_RUN = {torch.bfloat16: 2, torch.float32: 3, torch.float64: 5}
#: Runs save work once the long side is this many times the short one.
_WORTH_RUNS = 1.5
#: On a CPU, a symmetric product that is larger than this is computed by blocks of rows.
_BLOCK = 256
#: Up to this short side, bfloat16 saves little time, and float32 is far more exact.
_NARROW = 32


@functools.cache
def _is_quick_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Without these instructions torch emulates them, which is slower than float32.
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)  # from torch 2.5
    return (
        device.type == "cpu" and bool(has_instructions()) and torch.backends.mkldnn.is_available()
    )


def quickest_dtype(device: torch.device, rows: int, columns: int) -> torch.dtype:
    """The dtype to iterate in, for matrices of this shape."""
    if min(rows, columns) > _NARROW and _is_quick_in_bfloat16(device):
        return torch.bfloat16
    return torch.float32


def _product(
    left: torch.Tensor,
    right: torch.Tensor,
    base: torch.Tensor | None = None,
    beta: float = 0.0,
    alpha: float = 1.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """beta * base + alpha * left @ right, with one rounding, for matrices or stacks of them."""
    if base is None:
        return torch.matmul(left, right, out=out)
    add_product = torch.addmm if left.ndim == 2 else torch.baddbmm
    return add_product(base, left, right, beta=beta, alpha=alpha, out=out)


def _symmetric(
    left: torch.Tensor,
    right: torch.Tensor,
    base: torch.Tensor | None = None,
    beta: float = 0.0,
    alpha: float = 1.0,
) -> torch.Tensor:
    """`_product`, for a result that is known to be symmetric."""
    if left.ndim > 2:
        return _product(left, right, base, beta, alpha)
    size = len(left)
    result = left.new_empty(size, size)
    for start in range(0, size, _BLOCK):
        end = start + _BLOCK
        upper = slice(start, end), slice(start, None)
        own_base = None if base is None else base[upper]
        _product(left[start:end], right[:, start:], own_base, beta, alpha, out=result[upper])
        result[end:, start:end] = result[start:end, end:].T
    return result


def _run(x: torch.Tensor, length: int, a: float, b: float, c: float) -> torch.Tensor:
    """`x` after `length` iterations. A tall `x` is multiplied from the right, and stays tall."""
    is_tall = x.shape[-2] > x.shape[-1]
    gram = _symmetric(x.mT, x) if is_tall else _symmetric(x, x.mT)
    rest = _symmetric(gram, gram, gram, b, c)  # H - aI
    if length == 1:
        return _product(x, rest, x, a) if is_tall else _product(rest, x, x, a)
    factor = rest.clone()
    factor.diagonal(dim1=-2, dim2=-1).add_(a)
    for _ in range(length - 1):
        half = _symmetric(gram, rest, gram, a)
        gram = _symmetric(rest, half, half, a)
        rest = _symmetric(gram, gram, gram, b, c)
        factor = _symmetric(rest, factor, factor, a)
    return _product(x, factor) if is_tall else _product(factor, x)


def _iterated(x: torch.Tensor, steps: int, a: float, b: float, c: float) -> torch.Tensor:
    short, long = sorted(x.shape[-2:])
    longest = _LONGEST_RUN[x.dtype] if long >= _WORTH_RUNS * short else 1
    full_runs, rest = divmod(steps, longest)
    if rest:  # with the short run first, the error is least
        x = _run(x, rest, a, b, c)
    for _ in range(full_runs):
        x = _run(x, longest, a, b, c)
    return x


def orthogonalised(
    matrices: torch.Tensor, steps: float, a: float, b: float, c: float
) -> torch.Tensor:
    """A stack of matrices with singular values of at most 1, with those values pushed towards 1."""
    if matrices.device.type != "cpu" or min(matrices.shape[1:]) <= _BLOCK:
        return _iterated(matrices, int(steps), a, b, c)
    for matrix in matrices:  # only a single matrix's products can use its blocks where they lie
        matrix.copy_(_iterated(matrix, int(steps), a, b, c))
    return matrices
