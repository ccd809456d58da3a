"""Real installs, into environments outside the checkout that borrow only our dependencies."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from fairseq_runs import Run
from processes import PYTHON, ROOT, ranks, run

pytestmark = pytest.mark.newest
PACKAGES = Path(sysconfig.get_path("purelib"))


class Environment:
    def __init__(self, folder, without=()):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        (self.packages,) = folder.glob("lib/python*/site-packages")
        for item in PACKAGES.iterdir():
            if "optim_registry" not in item.name and not item.name.startswith(("__", *without)):
                (self.packages / item.name).symlink_to(item)

    def run(self, *command, **options):
        return run(self.python, *command, cwd=self.folder, **options)

    def install(self, *targets):
        self.run(
            "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", *targets
        )
        return self

    def train_in_both_hosts(self, name, data, fairseq_flags=(), trainer_flags=(), updates=2):
        arguments = Run(data, self.folder / "fairseq").arguments(f"--optimizer {name}", updates)
        output = self.run(
            shutil.which("fairseq-train", path=Path(PYTHON).parent), *arguments, *fairseq_flags
        )
        flags = (
            "--output_dir",
            "trainer",
            "--optim",
            name,
            "--max_steps",
            updates,
            "--report_to",
            "none",
        )
        return output, self.run(
            ROOT / "examples/trainer_lm.py", *flags, "--use_cpu", "true", *trainer_flags
        )


@pytest.fixture
def source(tmp_path):
    """A repository with the working tree's files."""
    folder = tmp_path / "source"
    for name in ("optim_registry", "integrations"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the package"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_each_install_runs_the_main_job_and_leaves_nothing_behind(
    form, source, tmp_path, fairseq_data
):
    target = f"git+{source.as_uri()}"
    if form != "git":
        run(PYTHON, "-m", "build", "--no-isolation", f"--{form}", "-o", tmp_path / "dist", source)
        (target,) = (tmp_path / "dist").iterdir()
    env = Environment(tmp_path / "env").install(target)
    assert (env.packages / "optim_registry/py.typed").exists()
    assert not (env.packages / "integrations").exists()
    for output in env.train_in_both_hosts("adagrad_clip", fairseq_data, ["--adagrad-clip", 0.1]):
        assert "adagrad_clip steps on the numba back end" in output
    env.run("-m", "pip", "uninstall", "-y", "optim-registry")
    assert not [
        *env.packages.glob("optim_registry*.p*"),
        *env.packages.glob("optim_registry*.start"),
    ]
    assert (
        env.run("-c", "import sys; print([x for x in sys.modules if 'optim_reg' in x])") == "[]\n"
    )


def test_the_core_needs_no_host(source, tmp_path):
    hosts = (
        "fairseq",
        "transformers",
        "accelerate",
        "triton",
        "pytest",
        "hydra",
        "omegaconf",
        "scipy",
    )
    env = Environment(tmp_path / "env", without=hosts).install(source)
    report = json.loads(env.run(env.folder / "bin/optim-registry", "doctor", "--json"))
    assert report["backends"]["numba"] == report["backends"]["torch"] == {"ok": True}
    assert {x["problem"] for x in report["hosts"].values()} == {"not installed"}


OTHER_PLUGINS = """
[project]
name = "others"
version = "1"
[project.entry-points."optim_registry.optimizers"]
faulty = "no_such_module:Faulty"
nadam = "torch.optim:NAdam"
[build-system]
build-backend = "hatchling.build"
requires = []
[tool.hatch.build.targets.wheel]
bypass-selection = true
"""


@pytest.mark.parametrize(("name", "option"), [("lamb_fused", "eps"), ("nadam", "momentum_decay")])
def test_plugins_train_and_resume_in_both_hosts_beside_a_broken_one(
    name, option, source, tmp_path, fairseq_data
):
    (tmp_path / "others").mkdir()
    (tmp_path / "others/pyproject.toml").write_text(OTHER_PLUGINS)
    env = Environment(tmp_path / "env").install(
        source, ROOT / "examples/plugin", tmp_path / "others"
    )
    canonical = name.removesuffix("_fused")
    flag = f"--{canonical}-{option.replace('_', '-')}"
    for output in env.train_in_both_hosts(
        name, fairseq_data, [flag, 0.01], ["--optim_args", f"{option}=0.01"]
    ):
        assert "plugin 'faulty'" in output
    resume = "--optim_args", f"{option}=2e-2", "--resume_from_checkpoint", "trainer/checkpoint-2"
    for output in env.train_in_both_hosts(name, fairseq_data, [flag, 0.02], resume, updates=4):
        assert f"{canonical}: {option} 0.01 -> 0.02" in output
    assert "no_such_module" in env.run(
        env.folder / "bin/optim-registry", "show", "faulty", fails=True
    )


def test_the_plugin_passes_the_contract_and_equals_one_process_under_fsdp2(source, tmp_path):
    env = Environment(tmp_path / "env").install(source, ROOT / "examples/plugin")
    shutil.copy(ROOT / "examples/plugin/test_lamb.py", env.folder)
    output = env.run("-m", "pytest", "-q", "test_lamb.py", TRITON_INTERPRET=1)
    assert " passed" in output and "skipped" not in output
    assert "FSDP2 lamb" in ranks(
        2, env.python, ROOT / "tests/sharding/jobs.py", "fsdp2_only", tmp_path
    )
