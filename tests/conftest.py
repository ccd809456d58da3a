import gc
import importlib.util
import os

# Workers and the processes that they start share few cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch

from examples.corpus import sentences
from ordering import slow_tests_first
from processes import run

# The interpreter of torch 2.3's Triton lacks operations that its compiler has.
_HAS_INTERPRETER = importlib.util.find_spec("triton") is not None and torch.__version__ >= "2.4"
if _HAS_INTERPRETER and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_itemcollected(item):
    if item.path.parent.name in ("hosts", "sharding", "package"):
        item.add_marker("hosts")


@pytest.hookimpl(trylast=True)  # after -m and -k have made their choice
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items[:] = slow_tests_first(items, config.workerinput["workercount"])


@pytest.fixture(scope="module", autouse=True)
def freeze_older_objects():
    """Hide what was imported so far from the collector, which every `Trainer.train` calls."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def fairseq_data(tmp_path_factory):
    """Real text, binarised by the real `fairseq-preprocess`."""
    folder = tmp_path_factory.mktemp("text")
    lines = [" ".join(words[:8]) + "\n" for words in sentences(72)]
    (folder / "train").write_text("".join(lines[8:]))
    (folder / "valid").write_text("".join(lines[:8]))
    texts = "--trainpref", folder / "train", "--validpref", folder / "valid"
    run("fairseq-preprocess", "--only-source", *texts, "--destdir", folder / "data")
    return folder / "data"
