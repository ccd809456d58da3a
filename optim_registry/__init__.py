"""One set of fused PyTorch optimizers, chosen by name and resumable with new hyperparameters."""

from .checkpoints import pickles
from .factory import create
from .optimizer import Optimizer
from .options import host_defaults
from .options.option import option
from .registry import get, names, register
from .resuming.changes import override, resume
from .rules.adafactor import Adafactor
from .rules.adagrad import Adagrad, AdagradWithGradClip
from .rules.adamp import SGDP, AdamP
from .rules.adamw import AdamW, StableAdamW
from .rules.auto_adam import AutoAdam
from .rules.lion import Lion
from .rules.muon import Muon

__version__ = "0.2.0"

__all__ = [
    "SGDP",
    "Adafactor",
    "Adagrad",
    "AdagradWithGradClip",
    "AdamP",
    "AdamW",
    "AutoAdam",
    "Lion",
    "Muon",
    "Optimizer",
    "StableAdamW",
    "create",
    "get",
    "names",
    "option",
    "override",
    "register",
    "resume",
]


def _pickle_by_public_names() -> None:
    """A pickle names a class by its `__module__`, and must still open after its file has moved."""
    for name in __all__:
        public = globals()[name]
        if isinstance(public, type) and public is not Optimizer:
            public.__module__ = __name__
            host_defaults.with_host_defaults(public).__module__ = __name__


_pickle_by_public_names()
pickles.provide_old_names()
