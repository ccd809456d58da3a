"""Real installs, of the package and of plugins."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fairseq_runs import Run
from package.environments import Environment
from processes import PYTHON, ROOT, TESTS, run
from sharding.scenarios import Job, outcomes, output_of

pytestmark = pytest.mark.newest
FAIRSEQ_TRAIN = Path(PYTHON).with_name("fairseq-train")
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


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the working tree's files."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("optim_registry", "integrations"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the package"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    """What to give pip, for each form of install. Each is made straight from the source."""
    folder = tmp_path_factory.mktemp("dist")
    run(PYTHON, "-m", "build", "--no-isolation", "--wheel", "--sdist", "-o", folder, source)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}


@pytest.fixture(scope="module")
def with_lamb(built, tmp_path_factory):
    """An environment with the package and the example plugin."""
    env = Environment(tmp_path_factory.mktemp("env"))
    return env.install(built["wheel"], ROOT / "examples/plugin")


@pytest.fixture(scope="module")
def more_plugins(with_lamb, tmp_path_factory):
    """A PYTHONPATH that adds a plain torch class and a broken plugin."""
    project, target = tmp_path_factory.mktemp("others"), tmp_path_factory.mktemp("plugins")
    (project / "pyproject.toml").write_text(OTHER_PLUGINS)
    with_lamb.install("--target", target, project)
    return f"{TESTS}{os.pathsep}{target}"


def train_in_fairseq(env, folder, data, flags, updates, **variables):
    arguments = Run(data, folder / "fairseq").arguments(flags, updates)
    return env.run(FAIRSEQ_TRAIN, *arguments, cwd=folder, **variables)


def train_in_trainer(env, folder, flags, updates, **variables):
    flags += f" --max_steps {updates} --output_dir trainer --report_to none --use_cpu true"
    return env.run(ROOT / "examples/trainer_lm.py", *flags.split(), cwd=folder, **variables)


def installed_files(env):
    """The bytes of each file that pip has put among the packages, but for its own notes."""
    files = {}
    for item in env.packages.iterdir():
        if item.is_symlink():  # borrowed
            continue
        for path in [item, *item.rglob("*")]:
            is_note = path.suffix == ".pyc" or path.name in ("RECORD", "direct_url.json")
            if path.is_file() and not is_note:
                files[str(path.relative_to(env.packages))] = path.read_bytes()
    return files


def test_the_wheel_runs_the_main_job_and_leaves_nothing_behind(built, tmp_path, fairseq_data):
    env = Environment(tmp_path / "env").install(built["wheel"])
    assert (env.packages / "optim_registry/py.typed").exists()
    assert not (env.packages / "integrations").exists()
    # Without the tests' sitecustomize.py, these two start and end exactly as a user's runs do.
    flags = "--optimizer adagrad_clip --adagrad-clip 0.1"
    for output in (
        train_in_fairseq(env, tmp_path, fairseq_data, flags, 2, PYTHONPATH=""),
        train_in_trainer(env, tmp_path, "--optim adagrad_clip", 2, PYTHONPATH=""),
    ):
        assert "adagrad_clip steps on the numba back end" in output
    env.run("-m", "pip", "uninstall", "-y", "optim-registry")
    assert not list(env.packages.glob("optim_registry*.p*"))
    assert not list(env.packages.glob("optim_registry*.start"))
    script = "import sys; print([x for x in sys.modules if 'optim_reg' in x])"
    assert env.run("-c", script) == "[]\n"


def test_the_sdist_and_git_install_the_same_bytes_as_the_wheel(built, tmp_path):
    found = {
        form: installed_files(Environment(tmp_path / form).install("--no-compile", target))
        for form, target in built.items()
    }
    assert "optim_registry_autoload.pth" in found["wheel"]
    assert found["sdist"] == found["wheel"]
    assert found["git"] == found["wheel"]


def test_the_core_needs_no_host(source, tmp_path):
    absent = "fairseq transformers accelerate triton pytest hydra omegaconf scipy"
    env = Environment(tmp_path / "env", without=absent.split()).install(source)
    report = json.loads(env.run(env.folder / "bin/optim-registry", "doctor", "--json"))
    assert report["backends"]["numba"] == report["backends"]["torch"] == {"ok": True}
    assert {x["problem"] for x in report["hosts"].values()} == {"not installed"}


@pytest.mark.parametrize(("name", "option"), [("lamb_fused", "eps"), ("nadam", "momentum_decay")])
def test_plugins_train_and_resume_in_both_hosts_beside_a_broken_one(
    name, option, with_lamb, more_plugins, tmp_path, fairseq_data
):
    canonical = name.removesuffix("_fused")

    def train_in_both_hosts(value, updates, resume=""):
        flags = f"--optimizer {name} --{canonical}-{option.replace('_', '-')} {value}"
        yield train_in_fairseq(
            with_lamb, tmp_path, fairseq_data, flags, updates, PYTHONPATH=more_plugins
        )
        flags = f"--optim {name} --optim_args {option}={value} {resume}"
        yield train_in_trainer(with_lamb, tmp_path, flags, updates, PYTHONPATH=more_plugins)

    for output in train_in_both_hosts("0.01", 2):
        assert "plugin 'faulty'" in output
    for output in train_in_both_hosts("2e-2", 4, "--resume_from_checkpoint trainer/checkpoint-2"):
        assert f"{canonical}: {option} 0.01 -> 0.02" in output


def test_a_broken_plugin_shows_its_error(with_lamb, more_plugins):
    command = with_lamb.folder / "bin/optim-registry", "show", "faulty"
    assert "no_such_module" in with_lamb.run(*command, PYTHONPATH=more_plugins, fails=True)


def test_the_example_plugin_passes_the_contract(with_lamb, tmp_path):
    shutil.copy(ROOT / "examples/plugin/test_lamb.py", tmp_path)
    output = with_lamb.run("-m", "pytest", "-q", "test_lamb.py", cwd=tmp_path, TRITON_INTERPRET=1)
    assert " passed" in output and "skipped" not in output


def test_the_example_plugin_equals_one_process_under_fsdp2(with_lamb, tmp_path):
    job = Job("plugin", 2, ["fsdp2.the_example_plugin"], with_lamb.python)
    (outcome,) = outcomes(job, tmp_path).values()
    assert "FSDP2 lamb" in output_of(outcome)
