"""The contract that every optimizer passes, as a pytest class. A plugin's tests need only:

from optim_registry.testing import Contract

class TestLamb(Contract):
    optimizers = {"lamb": {"weight_decay": 0.01}}
"""

import pytest

for _module in ("clipping", "interface", "numerics", "safety", "storage", "tensors"):
    pytest.register_assert_rewrite(f"{__name__}.{_module}")

from .case import Case, Parametrized  # noqa: E402
from .clipping import ClippingTests  # noqa: E402
from .interface import InterfaceTests  # noqa: E402
from .numerics import NumericTests  # noqa: E402
from .safety import SafetyTests  # noqa: E402
from .storage import StorageTests  # noqa: E402
from .tensors import TensorTests  # noqa: E402


class Contract(
    NumericTests,
    TensorTests,
    InterfaceTests,
    SafetyTests,
    StorageTests,
    ClippingTests,
    Parametrized,
):
    """Runs each test for each optimizer on each back end.

    Triton runs on a GPU if there is one, and in its interpreter if `TRITON_INTERPRET=1` is set.
    """


__all__ = ["Case", "Contract", "Parametrized"]
