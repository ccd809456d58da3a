"""Read a checkpoint file safely, and without reading its tensors."""

from __future__ import annotations

import argparse
import os
import zipfile
from typing import Any

import numpy as np
import torch


def plain_types() -> list[Any]:
    """Types that hold only data, and that fairseq's checkpoints need beyond torch's own list."""
    array, number = np.zeros(1), np.float64(0)
    builders = [array.__reduce__()[0], number.__reduce__()[0]]
    kinds = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"}
    return [argparse.Namespace, np.ndarray, np.dtype, *builders, *kinds]


def skim(path: str | os.PathLike[str]) -> Any:
    """What `torch.save` wrote, with `weights_only` on, and the tensors mapped but not read."""
    try:
        if hasattr(torch.serialization, "add_safe_globals"):
            torch.serialization.add_safe_globals(plain_types())
        return torch.load(
            path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
        )
    except Exception as error:  # a damaged pickle can raise almost anything
        reason = next((x for x in str(error).splitlines() if "Unsupported" in x), str(error))
        reason = reason.strip().partition(". ")[0][:200] or type(error).__name__
        raise ValueError(f"{path} is not a whole checkpoint that loads safely: {reason}") from error
