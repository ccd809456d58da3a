"""The Newton-Schulz iteration, X <- (aI + bR + cR^2) X with R = X X^T, in few operations.

Two facts save work. The factor H = aI + bR + cR^2 is symmetric, as is R, so only their upper
blocks need computing. And the next R is HRH, so a *run* of iterations can go on among the small
square matrices, and touch the long X only at its ends. Rounding errors grow within a run, which
limits its length.
"""

from __future__ import annotations

import functools

import torch

from ...sweeps.runtime import memory

#: The longest run in each dtype. In bfloat16, 3 would give several times the error of no runs.
_LONGEST_RUN = {torch.bfloat16: 2, torch.float32: 3, torch.float64: 5}
#: Runs save work once the long side is this many times the short one.
_WORTH_RUNS = 1.5
#: From this ratio on, X's products are nearly all the work, and float32 takes the longest runs.
_THIN = 32
#: On a CPU, a symmetric product is computed by blocks of this many rows, if it has two.
_BLOCK = 256
#: Up to this short side, or this many elements, float32 is as quick as bfloat16 and far more exact.
_NARROW, _SMALL = 32, 64 * 64


@functools.cache
def _is_quick_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    # Without these instructions torch emulates them, which is slower than float32.
    if not hasattr(torch.cpu, "_is_avx512_bf16_supported"):  # torch 2.3 cannot tell
        return False
    return bool(torch.cpu._is_avx512_bf16_supported())


def quickest_dtype(device: torch.device, rows: int, columns: int) -> torch.dtype:
    """The dtype to iterate in, for matrices of this shape."""
    if min(rows, columns) > _NARROW and rows * columns > _SMALL and _is_quick_in_bfloat16(device):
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
    # Neither vmap nor the flop counter of torch 2.3 knows products that write in place.
    if out is not None and (memory.is_traced() or torch._C._len_torch_dispatch_stack()):
        return out.copy_(_product(left, right, base, beta, alpha))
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
    size = left.shape[-2]
    if left.ndim > 2 or size < 2 * _BLOCK or left.device.type != "cpu":
        return _product(left, right, base, beta, alpha)
    result = left.new_empty(size, size)
    for start in range(0, size, _BLOCK):
        end = start + _BLOCK
        upper = slice(start, end), slice(start, None)
        own_base = None if base is None else base[upper]
        _product(left[start:end], right[:, start:], own_base, beta, alpha, out=result[upper])
        result[end:, start:end] = result[start:end, end:].T
    return result


def _run(x: torch.Tensor, length: int, a: float, b: float, c: float, out: torch.Tensor) -> None:
    """Put `x` after `length` iterations into `out`. A tall `x` is multiplied from the right."""
    is_tall = x.shape[-2] > x.shape[-1]
    gram = _symmetric(x.mT, x) if is_tall else _symmetric(x, x.mT)
    rest = _symmetric(gram, gram, gram, b, c)  # H - aI
    if length == 1:
        _product(*((x, rest) if is_tall else (rest, x)), base=x, beta=a, out=out)
        return
    factor = rest.clone()
    factor.diagonal(dim1=-2, dim2=-1).add_(a)
    for _ in range(length - 1):
        half = _symmetric(gram, rest, gram, a)
        gram = _symmetric(rest, half, half, a)
        rest = _symmetric(gram, gram, gram, b, c)
        factor = _symmetric(rest, factor, factor, a)
    _product(*((x, factor) if is_tall else (factor, x)), out=out)


def _float32_is_exact() -> bool:
    """Whether torch has not been allowed to multiply float32 in fewer bits."""
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:  # that was set for a single back end
        return False


def _run_lengths(x: torch.Tensor, steps: int) -> list[int]:
    short, long = sorted(x.shape[-2:])
    longest = _LONGEST_RUN[x.dtype] if long >= _WORTH_RUNS * short else 1
    if x.dtype == torch.float32 and long >= _THIN * short and _float32_is_exact():
        longest = _LONGEST_RUN[torch.float64]
    full_runs, rest = divmod(steps, longest)
    lengths = [longest] * full_runs
    return [rest, *lengths] if rest else lengths  # with the short run first, the error is least


def _iterate(
    x: torch.Tensor, spare: torch.Tensor, steps: int, a: float, b: float, c: float
) -> None:
    """Iterate on `x` in place. New memory for each long product would cost page faults."""
    source, target = x, spare
    for length in _run_lengths(x, steps):
        _run(source, length, a, b, c, out=target)
        source, target = target, source
    x.copy_(source)


def orthogonalised(
    matrices: torch.Tensor, steps: float, a: float, b: float, c: float
) -> torch.Tensor:
    """A stack of matrices with singular values of at most 1, with those values pushed towards 1."""
    by_blocks = matrices.device.type == "cpu" and min(matrices.shape[1:]) >= 2 * _BLOCK
    # Only a single matrix's products can use its blocks where they lie.
    parts = matrices.unbind() if by_blocks or len(matrices) == 1 else [matrices]
    spare = torch.empty_like(parts[0])
    for part in parts:
        _iterate(part, spare, int(steps), a, b, c)
    return matrices
