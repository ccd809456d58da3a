"""torch's own tables of inputs for Adagrad, and of those that it refuses."""

import copy
import json
import re
import warnings

import pytest
import torch

import optim_registry
import processes
from optim_registry.testing.case import Case, error, run

#: By their descriptions. docs/choosing.md lists the same.
DIFFERENCES = {"a param group cannot have duplicate parameters": ValueError}


def compare_steps(row, dtype, backend):
    case = Case("adagrad", row.kwargs, backend)
    start = case.weights(dtype=dtype)
    theirs = torch.optim.Adagrad(copy.deepcopy(start), **row.kwargs)
    ours = case.build(copy.deepcopy(start))
    assert error(run(ours, range(7)), run(theirs, range(7)), start) < 1e-4, row.desc
    for key, value in row.kwargs.items():
        assert torch.is_tensor(ours.param_groups[0][key]) == torch.is_tensor(value), row.desc


def compare_refusal(row):
    given = row.optimizer_error_input
    params = [torch.zeros(1, requires_grad=True)] if given.params is None else given.params
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(DIFFERENCES.get(given.desc, row.error_type)) as raised:
            optim_registry.Adagrad(params, **given.kwargs)
    messages = [str(raised.value), *(str(warning.message) for warning in caught)]
    assert any(re.search(row.error_regex, message) for message in messages), messages


def compare_all():
    from torch.testing._internal import common_optimizers as tables

    inputs = tables.optim_inputs_func_adagrad("cpu")
    for row in inputs:
        for dtype in (torch.float32, torch.float64):
            for backend in ("torch", "numba"):
                compare_steps(row, dtype, backend)
    refusals = tables.optim_error_inputs_func_adagrad("cpu", torch.float32)
    for row in refusals:
        compare_refusal(row)
    return {"inputs": len(inputs), "refusals": len(refusals)}


@pytest.mark.newest
@pytest.mark.hosts
def test_ours_takes_and_refuses_what_torchs_adagrad_does():
    # In a process of its own, since importing the tables changes torch's global settings.
    counts = json.loads(processes.run(processes.PYTHON, __file__).splitlines()[-1])
    assert counts["inputs"] >= 7 and counts["refusals"] >= 7


if __name__ == "__main__":
    print(json.dumps(compare_all()))
