"""Real processes over gloo. The assertions are in the jobs that they run."""

import json
from pathlib import Path

import pytest

from optim_registry.cli import command
from processes import PYTHON, ranks
from settings import OPTIONS
from sharding.scenarios import outcomes

pytestmark = pytest.mark.newest
JOBS, HOST_JOBS = (Path(__file__).with_name(name) for name in ("jobs.py", "host_jobs.py"))
SHARES = "each_rank_orthogonalises_its_share"
ON_TWO_RANKS = [
    "placements_on_a_line",
    "fsdp2_only",
    "fsdp2_with_cpu_offload",
    "collectives_do_not_grow_with_depth",
    "resting_weights_with_a_rank_in_plain_torch",
    "state_is_described_only_once_sharded_and_asking_changes_nothing",
    "maxima_and_copies_of_the_weight",
    "ddp_replicas_stay_equal",
    "per_example_variance_under_ddp",
    "fsdp1_is_exact_or_refused",
    "narrow_state_in_every_placement",
    "fsdp1_takes_bfloat16_state_and_refuses_int8",
    "in_backward_under_fsdp2",
    "in_backward_refuses_gradients_that_are_averaged_later",
    SHARES,
    "a_folded_clip_takes_the_whole_norm",
    "save",
    "save_narrow",
]
ON_FOUR_RANKS = [
    "placements_on_a_square",
    "hsdp",
    "fsdp2_over_tensor_parallelism",
    "in_backward_under_fsdp2",
]
TRAINERS = ["trainer_under_ddp", "trainer_under_fsdp2"]
STORAGE = "sharded_trainer_changes_its_storage"
IN_BACKWARD = "in_backward_in_the_trainer"
BMUF = "fairseqs_bmuf_averages_the_state"


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """One folder for the whole run. Those of xdist's workers lie side by side in the run's own."""
    base = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        base = base.parent
    shared = base / "sharding"
    shared.mkdir(exist_ok=True)
    return shared


@pytest.fixture(scope="module")
def two_ranks(folder):
    return outcomes(JOBS, 2, ON_TWO_RANKS, folder, TRITON_INTERPRET=1)


@pytest.fixture(scope="module")
def one_rank(folder, two_ranks):
    return outcomes(JOBS, 1, ["load", "load_narrow"], folder)


@pytest.fixture(scope="module")
def three_ranks(folder, two_ranks):
    return outcomes(JOBS, 3, ["load_narrow", SHARES], folder)


@pytest.fixture(scope="module")
def four_ranks(folder, two_ranks):
    return outcomes(JOBS, 4, [*ON_FOUR_RANKS, "load"], folder)


@pytest.fixture(scope="module")
def trainers(folder):
    return outcomes(HOST_JOBS, 2, [*TRAINERS, IN_BACKWARD, BMUF, STORAGE], folder)


def output_of(outcome):
    assert outcome.passed, outcome.output
    print(outcome.output)
    return outcome.output


@pytest.mark.parametrize("scenario", ON_TWO_RANKS)
def test_on_two_ranks(scenario, two_ranks):
    assert two_ranks[scenario].passed, two_ranks[scenario].output


@pytest.mark.parametrize("scenario", ON_FOUR_RANKS)
def test_on_four_ranks(scenario, four_ranks):
    assert four_ranks[scenario].passed, four_ranks[scenario].output


@pytest.mark.parametrize("job", ["one_rank", "four_ranks"])
def test_a_checkpoint_of_two_ranks_loads(job, request):
    output = output_of(request.getfixturevalue(job)["load"])
    assert output.count(" loaded on ") == len(OPTIONS)


@pytest.mark.parametrize("job", ["one_rank", "three_ranks"])
def test_narrow_state_of_two_ranks_loads(job, request):
    assert output_of(request.getfixturevalue(job)["load_narrow"]).count(" loaded on ") == 4


def test_three_ranks_share_muons_matrices(three_ranks):
    assert three_ranks[SHARES].passed, three_ranks[SHARES].output


def test_the_sharded_trainer_resumes_in_another_storage(trainers):
    assert trainers[STORAGE].passed, trainers[STORAGE].output


def test_fairseqs_bmuf_averages_the_state(trainers):
    assert trainers[BMUF].passed, trainers[BMUF].output


FAILS_ON_ONE_RANK = """
import torch.distributed as dist
from sharding.scenarios import serve

def broken(folder):
    assert dist.get_rank() == 0, "only rank 1 fails"

def sound(folder):
    print("all is well")

serve(globals())
"""


def test_a_scenario_that_fails_on_one_rank_fails_alone(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(FAILS_ON_ONE_RANK)
    found = outcomes(script, 2, ["broken", "sound"], tmp_path)
    assert not found["broken"].passed and "only rank 1 fails" in found["broken"].output
    assert output_of(found["sound"]) == "all is well\n"
    script.unlink()  # whoever asks next gets the same outcomes without a job
    assert outcomes(script, 2, ["broken", "sound"], tmp_path) == found


def test_zero_2_is_exact_or_refused(tmp_path):
    output = ranks(2, PYTHON, JOBS, "zero", tmp_path, DS_ACCELERATOR="cpu")
    print(output)
    assert all(f"ZeRO-2 {name}" in output for name in ("adagrad", "adamw", "lion"))


def test_accelerate_saves_on_two_ranks_and_resumes_on_four(tmp_path, capsys):
    ranks(2, PYTHON, HOST_JOBS, "save", tmp_path)
    assert ranks(4, PYTHON, HOST_JOBS, "resume", tmp_path).count("_STATE_DICT: ") == 2 * len(
        OPTIONS
    )
    reports = []
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        assert command.main(["inspect", "--json", str(tmp_path / kind / "adafactor")]) == 0
        reports += [x | {"file": ""} for x in json.loads(capsys.readouterr().out)]
    assert reports[0] == reports[1] and (reports[0]["optimizer"], reports[0]["step"]) == (
        "adafactor",
        3,
    )


@pytest.mark.parametrize("scenario", TRAINERS)
def test_the_trainer_resumes_to_the_bit(scenario, trainers):
    assert output_of(trainers[scenario]).count("resumes to the bit") == len(OPTIONS)


def test_in_backward_is_exact_in_a_sharded_trainer_and_refused_under_ddp(trainers):
    assert trainers[IN_BACKWARD].passed, trainers[IN_BACKWARD].output


def test_both_hosts_refuse_a_deepspeed_config_with_its_own_optimizer(tmp_path):
    assert "is done" in ranks(1, PYTHON, HOST_JOBS, "deepspeed", tmp_path, DS_ACCELERATOR="cpu")
