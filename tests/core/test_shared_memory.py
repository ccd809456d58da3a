"""`share_memory`, for processes that update the same weights."""

import copy

import pytest
import torch

import optim_registry
import processes
from optim_registry.testing.case import Case, run, same
from settings import OPTIONS


def build(name):
    case = Case(name, OPTIONS[name], "torch" if name != "adagrad" else "numba")
    kernel, matrix, bias = case.weights([(4, 2, 3, 3), (6, 10), (5,)])
    kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)
    matrix.data = matrix.data.t()
    return case.build([kernel, matrix, bias])


def step_all(optimizers):
    for optimizer in optimizers:
        run(optimizer, range(2))


def tensors(optimizer):
    states = [optimizer.state[weight] for weight in run(optimizer, [])]
    return [{key: x for key, x in state.items() if torch.is_tensor(x)} for state in states]


def share_with_a_child(start_method):
    shared = [build(name) for name in OPTIONS]
    for optimizer in shared:
        optimizer.share_memory()
        for weight in run(optimizer, []):
            weight.share_memory_()
    child = torch.multiprocessing.get_context(start_method).Process(target=step_all, args=[shared])
    child.start()
    child.join()
    assert child.exitcode == 0
    for name, optimizer in zip(OPTIONS, shared, strict=True):
        alone = build(name)
        assert same(run(optimizer, []), run(alone, range(2))), name
        assert same(tensors(optimizer), tensors(alone)), name
    print(start_method, "shares")


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(
    ("name", "options"), [("adafactor", {}), ("adamp", {}), ("lion", {"state_dtype": "int8"})]
)
def test_a_step_keeps_the_shared_or_loaded_state_in_any_memory_order(name, options, backend):
    case = Case(name, OPTIONS[name] | options, backend)
    kernel, matrix = case.weights([(4, 2, 3, 3), (130, 35)])
    weights = [kernel.detach().contiguous(memory_format=torch.channels_last), matrix.detach().t()]
    optimizer = case.build([weight.requires_grad_() for weight in weights])

    def addresses():
        return [x.data_ptr() for state in tensors(optimizer) for x in state.values()]

    for prepare in (
        optimizer.share_memory,
        lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    ):
        prepare()
        before = addresses()
        run(optimizer, range(1))
        assert before and addresses() == before


def test_an_override_before_the_first_step_leaves_the_state_shared():
    optimizer = build("adamw")
    for weight in run(optimizer, []):
        weight.requires_grad_()
    optimizer.share_memory()
    optim_registry.override(optimizer, weight_decay=0.5, eps=0.1)
    run(optimizer, range(1))
    assert all(x.is_shared() for state in tensors(optimizer) for x in state.values())


@pytest.mark.hosts
def test_a_second_process_updates_the_shared_state():
    # In a process of its own, since forking pytest's threads is not safe.
    output = processes.run(processes.PYTHON, __file__)
    assert "fork shares" in output and "spawn shares" in output


if __name__ == "__main__":
    share_with_a_child("fork")
    share_with_a_child("spawn")
