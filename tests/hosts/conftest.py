import gc
import itertools
import shutil
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fairseq_runs import Run


@pytest.fixture(autouse=True)
def quick_collections():
    """Hide the imported libraries from the garbage collector, which each `Trainer.train` calls.

    To walk their objects takes several times as long as the training itself.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_accelerate_state():
    """Accelerate keeps its settings for the whole process, and transformers 4 in its variables."""
    AcceleratorState._reset_state(True)
    with mock.patch.dict("os.environ"):
        yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.fixture
def new(fairseq_data, tmp_path):
    """Makes a fairseq `Run` in a folder of its own, empty or copied from another's."""
    folders = (tmp_path / str(i) for i in itertools.count())

    def make(flags="", copy_of=None):
        folder = next(folders)
        if copy_of:
            shutil.copytree(copy_of.folder, folder)
        return Run(fairseq_data, folder, flags or (copy_of.flags if copy_of else ""))

    return make


@pytest.fixture
def stepped_rates():
    """The rate of each step that any optimizer takes during a test, in order."""
    rates = []
    with register_optimizer_step_pre_hook(lambda x, *_: rates.append(x.param_groups[0]["lr"])):
        yield rates


@pytest.fixture
def read_from_files(monkeypatch):
    """Everything that `torch.load` returns during a test, in order."""
    results, load = [], torch.load

    def recording_load(*args, **kwargs):
        results.append(load(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(torch, "load", recording_load)
    return results


@pytest.fixture
def train(tmp_path):
    """Runs the transformers Trainer. It is imported late, because most tests here need none."""
    from trainer_runs import trainer_in

    return trainer_in(tmp_path)
