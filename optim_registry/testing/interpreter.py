"""Triton's interpreter, which runs the GPU's kernels on CPU tensors."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from unittest import mock

from ..sweeps import backends


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """While this is in force, the fused back end for CPU tensors is the interpreter."""
    from triton.runtime.interpreter import interpreter_builder

    options = interpreter_builder.options
    # Outside debug mode the interpreter tests each integer operation for overflow, which takes a
    # quarter of its time, and then drops the answer.
    if getattr(options, "sanitize_overflow", False) and not options.debug:
        options = dataclasses.replace(options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter_builder, "options", options),
        mock.patch.dict(backends.FOR_DEVICE, cpu="triton"),
    ):
        yield
