"""Many scenarios in one set of processes, each with an outcome of its own.

Starting the ranks takes longer than most scenarios do, so a job runs several in turn.
"""

import fcntl
import json
from pathlib import Path
from typing import NamedTuple

from processes import PYTHON, ranks

RANK = Path(__file__).with_name("rank.py")


class Job(NamedTuple):
    name: str
    world_size: int
    #: In the order in which they run. Each is `module.function`, of a module in `jobs/`.
    scenarios: list[str]
    python: str | Path = PYTHON


class Outcome(NamedTuple):
    passed: bool
    #: What rank 0 printed, or else the traceback of each rank that failed.
    output: str


def _run(job, folder, records, env):
    """Run the scenarios in one set of processes. If one fails, run those after it in another."""
    try:
        ranks(job.world_size, job.python, RANK, folder, records, *job.scenarios, **env)
        job_failure = None
    except AssertionError as error:
        job_failure = str(error)
    found = {}
    for i, name in enumerate(job.scenarios):
        if (passed := records / f"{name}.passed").exists():
            found[name] = Outcome(True, passed.read_text())
            continue
        tracebacks = [path.read_text() for path in sorted(records.glob(f"{name}.failed_on_*"))]
        found[name] = Outcome(False, "\n".join(tracebacks) or job_failure)
        if rest := job.scenarios[i + 1 :]:
            found |= _run(job._replace(scenarios=rest), folder, records, env)
        return found
    if job_failure:  # every scenario passed, but the ranks did not end cleanly
        found[job.scenarios[-1]] = Outcome(False, job_failure)
    return found


def outcomes(job, folder, **env):
    """The outcome of each scenario, by name. Of all that share `folder`, only the first runs them.

    xdist may hand the tests of one job to several workers, and each sets up its own fixtures.
    """
    records = folder / f"outcomes_of_{job.name}"
    records.mkdir(exist_ok=True)
    kept = records / "all.json"
    with kept.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kept.exists():
            kept.write_text(json.dumps(_run(job, folder, records, env)))
        return {name: Outcome(*fields) for name, fields in json.loads(kept.read_text()).items()}


def output_of(outcome):
    """What a scenario printed. It must have passed."""
    assert outcome.passed, outcome.output
    return outcome.output
