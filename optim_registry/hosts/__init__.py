"""All that an adapter may import, besides the package's public names.

A host is a training library that builds the optimizer for the user: fairseq, the transformers
Trainer or Accelerate. Its adapter is a package in `integrations/`.

The simplest adapter is a few functions that the user calls, as Accelerate's is. It builds with
`optim_registry.create`, lets the host load its checkpoint within `loading_from_file`, and then
calls `optim_registry.resume`.

An adapter that adds our names to the host's own settings, as fairseq's and the Trainer's do, needs
more:

1. To patch the host, it registers a function with `optim_registry_autoload.when_imported`. That
   runs once the host's module is imported, whichever of the two was imported first.
2. It offers the names (`subscribe`), and turns the host's settings into options (`parse_for`).
3. After loading, it calls `apply` in place of `resume`, with a `Request` of what the user passed.
   Such a host also hands the constructor defaults of its own, which must not count as passed.

If the host has schedulers of its own, the adapter handles them with a subclass of `Schedule`.
"""

from ..adafactor_schedule import guard_wrapper
from ..checkpoints import record
from ..checkpoints.authors import OtherOptimizerError, mismatch
from ..checkpoints.converting import (
    check_for_another_library,
    expecting_if_sharded,
    widened_entries,
)
from ..checkpoints.files import skim
from ..checkpoints.ownership import loading_from_file
from ..checkpoints.summary import describe, last_numbered
from ..options import text
from ..options.declaration import group_options, options_of, parse_for
from ..options.option import Option
from ..options.request import Request, request_of
from ..registry import UnknownOptimizerError, broken_plugins, canonical, subscribe, unknown_name
from ..resuming.changes import apply
from ..resuming.schedules import Schedule, schedule_for
from ..resuming.wrappers import unwrap
from ..sweeps.runtime.flat import FlatShardsError
from .backward import join_backward, leave_backward, steps_in_backward
from .clipping import can_clip_for, may_defer_scaling
from .deepspeed import check_deepspeed
from .spelling import SHORT_FLAGS, TRAINER_FIELDS, defaults, fairseq_fields

__all__ = [
    "SHORT_FLAGS",
    "TRAINER_FIELDS",
    "FlatShardsError",
    "Option",
    "OtherOptimizerError",
    "Request",
    "Schedule",
    "UnknownOptimizerError",
    "apply",
    "broken_plugins",
    "can_clip_for",
    "canonical",
    "check_deepspeed",
    "check_for_another_library",
    "defaults",
    "describe",
    "expecting_if_sharded",
    "fairseq_fields",
    "group_options",
    "guard_wrapper",
    "join_backward",
    "last_numbered",
    "leave_backward",
    "loading_from_file",
    "may_defer_scaling",
    "mismatch",
    "options_of",
    "parse_for",
    "record",
    "request_of",
    "schedule_for",
    "skim",
    "steps_in_backward",
    "subscribe",
    "text",
    "unknown_name",
    "unwrap",
    "widened_entries",
]
