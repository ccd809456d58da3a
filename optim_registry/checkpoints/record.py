"""The record in each parameter group: whose state it is, in which format, and what was asked for.

It is a JSON string, which survives `weights_only=True` and torch.distributed.checkpoint, and
which can be read without this package.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..options.keys import RECORD_KEY

KEY = RECORD_KEY
#: Format 2 added `state_dtype`. A group of format 1 lacks only that option.
FORMAT = 2
_MAX_LENGTH = 100_000


@dataclasses.dataclass
class Record:
    """One group's record.

    Attributes:
        optimizer: The registered name.
        rate: The base rate, for when the scheduler keeps none in the group. See `base_rate`.
        asked: The arguments last passed for this group. An override does not change them.
        shared, overridden: The arguments last passed for the whole optimizer, and the overrides in
            force since. Groups that are added later get these. Release 0.1.0 saved neither.
        unchecked: The group was saved with options or state that a step would refuse. It loads
            as it is, and the next step refuses it, as it would have in the run that saved it.
        unstepped: The optimizer had taken no step. Beside state that has, the record is not the
            checkpoint's own: torch.distributed.checkpoint took it from the loading optimizer.
        state_dtype: The storage of the saved state, for a loader that leaves out that option.
    """

    optimizer: str
    rate: float
    asked: dict[str, Any]
    format: int = FORMAT
    shared: dict[str, Any] | None = None
    overridden: dict[str, Any] = dataclasses.field(default_factory=dict)
    unchecked: bool = False
    unstepped: bool = False
    state_dtype: str | None = None

    def write(self, group: dict[str, Any]) -> None:
        """Keep this record in `group`."""
        fields = {key: x for key, x in vars(self).items() if x is not None and x is not False}
        group[KEY] = json.dumps(fields, default=repr)


def for_new_group(
    optimizer: str,
    rate: float,
    shared: dict[str, Any],
    own: dict[str, Any],
    earlier_groups: Sequence[Mapping[str, Any]],
) -> Record:
    """The record of a group with the arguments `own`, in an optimizer that was passed `shared`.

    After a resume, the first group's record has the arguments of earlier runs too, and so wins.
    """
    first = read(earlier_groups[0]) if earlier_groups else None
    overridden = {}
    if first is not None and first.shared is not None:
        shared, overridden = first.shared, first.overridden
    return Record(optimizer, rate, shared | own, shared=shared, overridden=overridden)


def has_asked(asked: Mapping[str, Any], name: str, value: Any) -> bool:
    """Whether `value` is what a record holds as last passed for the option `name`."""
    return name in asked and json.dumps(asked[name]) == json.dumps(value, default=repr)


def read(group: Mapping[str, Any]) -> Record | None:
    """The record of a group, or None if another library's optimizer saved it."""
    if KEY not in group:
        return None
    try:
        if len(group[KEY]) > _MAX_LENGTH:
            raise ValueError(f"it is longer than {_MAX_LENGTH:,} characters")
        fields = json.loads(group[KEY])
        if fields["format"] <= FORMAT:
            return Record(
                str(fields["optimizer"]),
                float(fields["rate"]),
                dict(fields["asked"]),
                format=int(fields["format"]),
                shared=dict(fields["shared"]) if "shared" in fields else None,
                overridden=dict(fields.get("overridden", {})),
                unchecked=fields.get("unchecked") is True,
                unstepped=fields.get("unstepped") is True,
                state_dtype=str(fields["state_dtype"]) if "state_dtype" in fields else None,
            )
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"the checkpoint's {KEY!r} record is damaged: {error}") from error
    raise ValueError(
        f"the checkpoint has format {fields['format']}, but this release reads up to {FORMAT}: "
        "upgrade optim-registry"
    )


def base_rate(group: Mapping[str, Any]) -> Any:
    """A group's base rate: its learning rate before any schedule, which is what a user passes.

    Under OneCycleLR, that is the peak. None for another library's group that does not hold it.
    """
    for key in ("max_lr", "initial_lr"):
        if group.get(key) is not None:
            return group[key]
    known = read(group)
    return None if known is None else known.rate
