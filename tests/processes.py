"""Run real programs, with this environment's executables first on the path."""

import os
import socket
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
PYTHON = sys.executable


def environment(**extra):
    env = {key: x for key, x in os.environ.items() if key != "TRITON_INTERPRET"}
    env["PATH"] = f"{Path(PYTHON).parent}{os.pathsep}{env['PATH']}"
    env["PYTHONPATH"] = str(TESTS)  # for the shared modules, and for sitecustomize.py
    return env | {key: str(x) for key, x in extra.items()}


def start(*command, cwd=None, **env):
    return subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*jobs, fails=False):
    """The first job's output. Every job is ended, whatever happens."""
    try:
        outputs = []
        for job in jobs:
            outputs.append(job.communicate(timeout=600)[0])
            assert bool(job.returncode) == fails, outputs[-1][-6000:]
        return outputs[0]
    finally:
        for job in jobs:
            job.kill()
            job.wait()


def run(*command, fails=False, **kwargs):
    return finish(start(*command, **kwargs), fails=fails)


def ranks(count, *command, **env):
    """Run `count` ranks of a job, as torchrun would, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": port}
    shared |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return finish(*(start(*command, RANK=i, LOCAL_RANK=i, **shared, **env) for i in range(count)))
