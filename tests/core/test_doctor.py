"""What `doctor` finds of the back ends. tests/package has what it finds of the hosts."""

import shutil

import pytest

from optim_registry.cli import doctor
from optim_registry.sweeps.backends.cpu.batch import NumbaBatch
from processes import PYTHON, ROOT, run


def test_a_back_end_that_runs_but_gives_other_weights_is_reported(monkeypatch):
    working = doctor.backends()
    assert working["numba"] == {"ok": True} and doctor.caches(working) == {"numba": {"ok": True}}
    monkeypatch.setattr(NumbaBatch, "launch", lambda self: None)
    found = doctor.backends()
    assert found["torch"] == {"ok": True}
    assert "differ from those of plain torch" in found["numba"]["problem"]


@pytest.mark.hosts
def test_a_cache_that_cannot_be_written_is_reported(tmp_path):
    # A file where each folder should be stops root too, which permissions would not.
    package = tmp_path / "optim_registry"
    shutil.copytree(ROOT / package.name, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "sweeps/backends/cpu/__pycache__"
    blocked.touch()
    script = "from optim_registry.cli import doctor; print(doctor.caches({'numba': {'ok': True}}))"
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), blocked)
    output = run(PYTHON, "-c", script, cwd=tmp_path, **folders)
    assert "every process compiles again" in output and "set NUMBA_CACHE_DIR" in output
