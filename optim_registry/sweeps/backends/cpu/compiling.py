"""Compiling with Numba, through a disk cache that may be damaged, or may not be writable."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from ...compiler import operations
from ...compiler.schedule import Schedule
from ...runtime import batch
from .. import tables
from . import codegen, vectors

_WORD = numba.int64
_OPTIONS = {"error_model": "numpy"}


@functools.cache
def _generator() -> bytes:
    """The source that compiled code depends on. Numba watches only a function's own file."""
    modules = operations, batch, tables, codegen, vectors
    return b"".join(Path(str(module.__file__)).read_bytes() for module in modules)


def _digest(identity: str) -> str:
    return hashlib.sha256(identity.encode() + _generator()).hexdigest()[:32]


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Numba's own cache first prepares the whole compiler, and so imports SciPy.

    That would be most of a first step's time. Finished code needs only Numba's runtime.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


def _through_cache(function: Any, signature: Any) -> Any:
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, _OPTIONS)
    compiled._cache = _QuickCache(function)
    compiled.compile()
    return compiled


def callback(function: Any, signature: Any, identity: str) -> Any:
    """`function` as a C callback. `identity` tells it apart from others with the same source."""
    # Numba names cache files after the function. Kernels that shared a name would share an index
    # file, which processes that compile at the same time can leave pointing at the wrong code.
    function.__qualname__ = f"{function.__name__}_{_digest(identity)}"
    with contextlib.suppress(Exception):  # a damaged pickle can raise almost anything
        return _through_cache(function, signature)
    with contextlib.suppress(Exception):
        FunctionCache(function).flush()
        return _through_cache(function, signature)
    return numba.cfunc(signature, **_OPTIONS)(function)


_requests: dict[str, tuple[Schedule, bool]] = {}


@intrinsic(prefer_literal=True)
def _emit_tile(typing: Any, digest: Any, arguments: Any) -> Any:
    def emit(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = [builder.extract_value(args[1], i) for i in range(len(arguments))]
        codegen.emit(builder, *_requests[digest.literal_value], codegen.Arguments(*words))
        return words[0]

    return _WORD(digest, arguments), emit


def _converts_float16() -> bool:
    """Whether Numba's target, which may not be this processor, has instructions for float16.

    Without them LLVM calls a helper that is not linked, and the process crashes.
    """
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features.split(",")


@functools.cache
def kernel(schedule: Schedule, planar: bool) -> Any:
    """A function of `codegen.Arguments` that runs one tile of any sweep of `schedule`."""
    if any(x.dtype == torch.float16 for x in schedule.operands) and not _converts_float16():
        raise RuntimeError("Numba's target processor has no instructions for float16")
    identity = repr((schedule, planar))
    digest = _digest(identity)
    _requests[digest] = schedule, planar

    def tile(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> Any:
        return _emit_tile(digest, (a, b, c, d, e, f, g, h))

    return callback(tile, _WORD(*[_WORD] * len(codegen.Arguments._fields)), identity)
