"""Let official fairseq import on Python 3.11 and later."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def hashable_configs() -> Iterator[None]:
    """While this is in force, fairseq's dataclasses hash by identity.

    fairseq uses config instances as field defaults, and reads them back from there. Since 3.11,
    Python refuses a default that is unhashable.
    """
    original = dataclasses.dataclass

    @functools.wraps(original)
    def dataclass(cls: Any = None, /, **options: Any) -> Any:
        if cls is None:
            return functools.partial(dataclass, **options)
        cls = original(cls, **options)
        if cls.__hash__ is None and cls.__module__.startswith("fairseq."):
            cls.__hash__ = object.__hash__
        return cls

    if sys.version_info >= (3, 11):
        dataclasses.dataclass = dataclass
    try:
        yield
    finally:
        dataclasses.dataclass = original
