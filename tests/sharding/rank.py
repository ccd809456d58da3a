"""One rank of a job: `python rank.py FOLDER RECORDS SCENARIO...`.

The scenario `fsdp2.save` is the function `save` of `jobs/fsdp2.py`. It is given FOLDER, which all
jobs share. Its outcome goes into RECORDS, where `scenarios.py` reads it.
"""

import contextlib
import fcntl
import gc
import importlib
import io
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from optim_registry.sweeps.backends.cpu import compiling


def compile_in_turns(lock_file):
    """Let one rank compile each kernel. The others then find it in Numba's cache."""
    compile_now = compiling.callback

    def compile_in_turn(*arguments):
        with lock_file.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile_now(*arguments)

    compiling.callback = compile_in_turn


def run(scenario, folder):
    module, function = scenario.split(".")
    jobs = importlib.import_module(f"sharding.jobs.{module}")
    gc.collect()
    gc.freeze()  # as in conftest.py
    getattr(jobs, function)(folder)
    dist.barrier()


def serve(folder, records, scenarios):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    compile_in_turns(records / "compiling.lock")
    for scenario in scenarios:
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed):
                run(scenario, folder)
        except BaseException:  # pytest's own failures are no Exceptions
            failure = f"Rank {rank}:\n{printed.getvalue()}{traceback.format_exc()}"
            (records / f"{scenario}.failed_on_{rank}").write_text(failure)
            raise  # the other ranks may wait in a collective, so this job cannot go on
        if rank == 0:
            (records / f"{scenario}.passed").write_text(printed.getvalue())
    dist.destroy_process_group()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
