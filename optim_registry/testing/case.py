"""One optimizer on one back end, and the seeded weights and gradients that the tests feed it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import pytest
import torch

from .. import factory, registry
from ..optimizer import Optimizer
from ..sweeps import backends
from ..sweeps.runtime import shards
from .reference import Reference

SHAPES = ((6, 10), (5,))
#: How far each storage may take the weights from a float32 run, as a share of the way moved.
DRIFT = {"float32": 0.0, "bfloat16": 0.02, "int8": 0.12}
_NARROW_PRODUCTS = 0.03  # the same, for a function of matrices that computes in bfloat16
Weights = Sequence[torch.Tensor]


def noise(shape: Sequence[int], seed: int) -> torch.Tensor:
    """Seeded normal numbers that every floating dtype holds exactly."""
    values = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))
    return (values * 32).round().clamp(-127, 127).double() / 64


def set_grads(weights: Weights, step: int, scale: float = 1.0, first: int = 0) -> None:
    """Give each weight its gradient for this step: a lasting signal, and noise."""
    for i, weight in enumerate(weights, first):
        grad = noise(weight.shape, 1000 + i) + noise(weight.shape, 7919 * (step + 1) + i)
        weight.grad = torch.empty_like(weight).copy_(scale * grad)


def run(optimizer: Any, steps: Iterable[int], scale: float = 1.0) -> list[torch.Tensor]:
    """Take these steps, and return the optimizer's weights."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for step in steps:
        set_grads(weights, step, scale)
        optimizer.step()
    return weights


def flatten(weights: Weights) -> torch.Tensor:
    """A copy of all the weights, as one float64 vector."""
    return torch.cat([weight.detach().cpu().double().flatten() for weight in weights])


def error(weights: Weights, reference: Weights, start: Weights) -> float:
    """The distance from `reference`, as a share of the distance that it moved from `start`."""
    ours, theirs, origin = map(flatten, (weights, reference, start))
    return float((ours - theirs).norm() / (theirs - origin).norm())


def same(a: Any, b: Any) -> bool:
    """Whether two nests of tensors and plain values are equal to the bit."""
    if isinstance(a, torch.Tensor):
        return bool(a.dtype == b.dtype and torch.equal(shards.local(a), shards.local(b)))
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b)


def snapshot(optimizer: Any) -> Any:
    """A copy of an optimizer's weights, options and state."""
    weights = [w.detach() for group in optimizer.param_groups for w in group["params"]]
    return copy.deepcopy((weights, optimizer.state_dict()))


@dataclasses.dataclass
class Case:
    """An optimizer's name and options, and a back end: "torch", "numba" or "triton"."""

    name: str
    options: Mapping[str, Any]
    backend: str

    @property
    def device(self) -> str:
        return "cuda" if self.backend == "triton" and torch.cuda.is_available() else "cpu"

    @property
    def declared_options(self) -> Mapping[str, Any]:
        """The declaration of each option, by name."""
        cls: Any = registry.get(self.name)
        return dict(cls.options)

    @property
    def drift(self) -> float:
        """The error that narrow state and narrow products may add, for large enough weights."""
        return DRIFT[self.options.get("state_dtype", "float32")] + self.product_error

    @property
    def product_error(self) -> float:
        """The error of a function of whole matrices, which is up to torch's kernels. Else 0."""
        (weight,) = self.weights([(2, 2)])
        optimizer = self.build([weight])
        (group,) = optimizer._refresh()
        program = optimizer.program(group.structure, weight, "")
        return 0.0 if program.matrix_call is None else _NARROW_PRODUCTS

    @contextlib.contextmanager
    def active(self) -> Iterator[Case]:
        """While this is in force, CPU tensors go to Triton's interpreter if this case needs it."""
        interpreted = {"cpu": "triton"} if (self.backend, self.device) == ("triton", "cpu") else {}
        with mock.patch.dict(backends.FOR_DEVICE, interpreted), np.errstate(all="ignore"):
            yield self

    def weights(
        self, shapes: Iterable[Sequence[int]] = SHAPES, dtype: torch.dtype = torch.float32
    ) -> list[torch.Tensor]:
        """The same weights on every call."""
        values = (noise(shape, i) / 8 for i, shape in enumerate(shapes))
        return [torch.nn.Parameter(x.to(self.device, dtype)) for x in values]

    def build(self, params: Any, **options: Any) -> Any:
        """The optimizer, which raises unless it runs on this back end."""
        fused = {"fused": self.backend != "torch"}
        return factory.create(self.name, params, **{**self.options, **fused, **options})

    def without_decay(self) -> dict[str, Any]:
        """The options that turn weight decay off, if the optimizer has any."""
        return {"weight_decay": 0} if "weight_decay" in self.declared_options else {}

    def reference(self, weights: Weights, **options: Any) -> Reference:
        """The rule itself, run directly on contiguous float64 copies of `weights`."""
        copies = [w.detach().cpu().double().contiguous().clone() for w in weights]
        return Reference(self.build(copies, **options))


def available_backends(quick: bool = False) -> list[str]:
    """The back ends of this machine. Triton's interpreter is not `quick`."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and not quick
    if torch.cuda.is_available() or interpreted:
        return ["torch", "numba", "triton"]
    return ["torch", "numba"]


class Parametrized:
    """Gives each test a `case`, or a `quick_case` if it takes hundreds of steps."""

    #: The options to test with, by name. None means every optimizer that is written as a rule.
    optimizers: ClassVar[Mapping[str, Mapping[str, Any]] | None] = None

    def pytest_generate_tests(self, metafunc: Any) -> None:
        rules = [name for name in registry.names() if issubclass(registry.get(name), Optimizer)]
        chosen = self.optimizers or {name: {} for name in rules}
        for fixture in {"case", "quick_case"}.intersection(metafunc.fixturenames):
            backends = available_backends(quick=fixture == "quick_case")
            cases = [Case(*item, backend) for item in chosen.items() for backend in backends]
            ids = [f"{case.name}-{case.backend}" for case in cases]
            metafunc.parametrize(fixture, cases, ids=ids, indirect=True)

    @pytest.fixture
    def case(self, request: Any) -> Iterator[Case]:
        with request.param.active() as case:
            yield case

    @pytest.fixture
    def quick_case(self, request: Any) -> Any:
        return request.param
