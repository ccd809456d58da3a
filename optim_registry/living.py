"""Find live objects by their class. Nothing leads from an optimizer to those that act on it."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any


def _objects(older: object) -> list[Any]:
    objects = gc.get_objects()
    if not gc.get_freeze_count() or id(older) in map(id, objects):
        return objects
    # `gc.freeze()` hides objects from that list. Freezing again must not catch any garbage.
    del objects
    gc.collect()
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects


def instances(is_wanted: Callable[[type], bool], older: object) -> list[Any]:
    """The instances of the wanted classes. Any that were made before `older` may be missing."""
    objects = _objects(older)
    wanted = set(filter(is_wanted, set(map(type, objects))))
    return [x for x in objects if type(x) in wanted] if wanted else []
