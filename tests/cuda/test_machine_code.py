"""What the compiled kernels cost, read from their machine code. No GPU is needed."""

import json
import os
from importlib.metadata import version
from pathlib import Path

import pytest

from benchmarks.rules import OPTIONS
from processes import PYTHON, ROOT, TESTS, run

pytestmark = pytest.mark.hosts

# Triton 2, of the oldest stack, needs more for the same code. It must only not spill.
MOST_REGISTERS = 255 if version("triton").startswith("2.") else 128
#: The most launches of a step on a transformer's weights. ResNet-50 may take twice as many.
MOST_LAUNCHES = {
    "adagrad": 1,
    "adagrad_clip": 3,
    "adafactor": 10,
    "adamp": 6,
    "sgdp": 6,
    "auto_adam": 4,
    "adamw": 1,
    "stable_adamw": 3,
    "lion": 1,
}


def inspect(architecture, *questions, **env):
    """The answers of `machine_code.py`, by question."""
    program, path = Path(__file__).with_name("machine_code.py"), f"{TESTS}{os.pathsep}{ROOT}"
    output = run(PYTHON, program, architecture, *questions, PYTHONPATH=path, **env)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def plans():
    """The answers that are the same for every architecture."""
    return inspect(90, "launch_counts", "shards", "growth")


def test_every_rule_takes_few_launches(plans):
    assert len(plans["launch_counts"]) == 2 * len(OPTIONS)
    for case, counts in plans["launch_counts"].items():
        most = MOST_LAUNCHES[case.split()[0]]
        for model, launches in counts.items():
            assert 0 < launches <= (2 * most if model == "resnet50" else most), (case, model)


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_rule_compiles_to_lean_kernels_with_wide_accesses(architecture):
    report = inspect(architecture, "rules")["rules"]
    assert len(report) == 2 * len(OPTIONS)
    for case, found in report.items():
        for kernel in found["kernels"]:
            assert kernel["registers"] <= MOST_REGISTERS, case
            assert not kernel["spilled"] and not kernel["atomics"], case
        for kernel in found["accesses"]:
            assert kernel["needed"]["16"] > 0, case
            for width, count in kernel["needed"].items():
                assert kernel["found"][width] >= count, (case, width)


@pytest.mark.newest
def test_narrow_state_muon_the_clip_and_thin_matrices_compile_to_few_lean_kernels():
    report = inspect(90, "features")["features"]
    most = {"adamw bfloat16": 2, "adamw int8": 5, "adamp bfloat16": 6, "adamp int8": 7, "muon": 43}
    most |= {"adamw clipped": 3, "adagrad_clip clipped": 4, "adamp thin": 4}
    assert report.keys() == most.keys()
    for case, found in report.items():
        assert 0 < found["launches"] <= most[case], case
        for kernel in found["kernels"]:
            assert kernel["registers"] <= MOST_REGISTERS and not kernel["spilled"], case


def test_odd_shards_leave_the_others_their_wide_accesses(plans):
    found = plans["shards"]
    assert found["odd"] and set(found["odd"]) == {1}
    assert found["even"] and set(found["even"]) == {4}
    assert found["wide_loads"] > 0


def test_one_tensor_more_compiles_nothing(plans):
    assert plans["growth"] == {"kernels": 3}


@pytest.mark.newest
def test_rounding_has_no_overflow_checks_in_debug_mode():
    found = inspect(90, "debug", TRITON_DEBUG=1)["debug"]
    assert found["rounded"] == found["exact"] > 0  # those of the tile's indices
