"""Real processes over gloo. Most assertions are in the scenarios that they run, in `jobs/`."""

import json

import pytest

from optim_registry.cli import command
from settings import OPTIONS
from sharding import scenarios
from sharding.scenarios import Job, outcomes, output_of

pytestmark = pytest.mark.newest

# Accelerate and DeepSpeed leave global state behind, so their scenarios come last in each job.
ONE_RANK = Job(
    "one_rank",
    1,
    ["fsdp2.load", "storage.load", "trainer.a_deepspeed_config_with_its_own_optimizer_is_refused"],
)
TWO_RANKS = Job(
    "two_ranks",
    2,
    [
        "placements.on_a_line",
        "placements.resting_weights_with_a_rank_in_plain_torch",
        "placements.maxima_and_copies_of_the_weight",
        "fsdp2.on_a_line",
        "fsdp2.with_cpu_offload",
        "fsdp2.collectives_do_not_grow_with_depth",
        "fsdp2.state_is_described_only_once_sharded_and_asking_changes_nothing",
        "fsdp2.in_backward_is_exact",
        "fsdp2.a_folded_clip_takes_the_whole_norm",
        "fsdp2.save",
        "ddp.replicas_stay_equal",
        "ddp.per_example_variance",
        "ddp.a_sharded_load_into_the_optimizer_itself_is_whole",
        "ddp.in_backward_refuses_gradients_that_are_averaged_later",
        "flat.fsdp1_is_exact_or_refused",
        "storage.in_every_placement",
        "storage.fsdp1_takes_bfloat16_state_and_refuses_int8",
        "storage.save",
        "muon.each_rank_orthogonalises_its_share",
        "accelerate.save",
    ],
)
THREE_RANKS = Job("three_ranks", 3, ["storage.load", "muon.each_rank_orthogonalises_its_share"])
FOUR_RANKS = Job(
    "four_ranks",
    4,
    [
        "placements.on_a_square",
        "fsdp2.hsdp",
        "fsdp2.over_tensor_parallelism",
        "fsdp2.in_backward_is_exact",
        "fsdp2.load",
        "accelerate.resume",
    ],
)
HOSTS = Job(
    "hosts",
    2,
    [
        "trainer.resumes_under_ddp",
        "trainer.resumes_under_fsdp2",
        "trainer.in_backward_is_exact_under_fsdp2_and_refused_under_ddp",
        "trainer.changes_its_storage_under_fsdp2",
        "fairseq.bmuf_averages_the_state",
        "flat.zero_2_is_exact_or_refused",
    ],
)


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
    """This job saves the checkpoints that the next three load."""
    return outcomes(TWO_RANKS, folder, TRITON_INTERPRET=1)


@pytest.fixture(scope="module")
def one_rank(folder, two_ranks):
    return outcomes(ONE_RANK, folder, DS_ACCELERATOR="cpu")


@pytest.fixture(scope="module")
def three_ranks(folder, two_ranks):
    return outcomes(THREE_RANKS, folder)


@pytest.fixture(scope="module")
def four_ranks(folder, two_ranks):
    return outcomes(FOUR_RANKS, folder)


@pytest.fixture(scope="module")
def hosts(folder):
    return outcomes(HOSTS, folder, DS_ACCELERATOR="cpu")


@pytest.mark.parametrize(
    ("job", "scenario"),
    [
        (job.name, scenario)
        for job in (TWO_RANKS, ONE_RANK, THREE_RANKS, FOUR_RANKS, HOSTS)
        for scenario in job.scenarios
    ],
)
def test_the_scenario_passes(job, scenario, request):
    print(output_of(request.getfixturevalue(job)[scenario]))


@pytest.mark.parametrize(
    ("job", "scenario", "line", "count"),
    [
        ("one_rank", "fsdp2.load", " loaded on 1", len(OPTIONS)),
        ("four_ranks", "fsdp2.load", " loaded on 4", len(OPTIONS)),
        ("one_rank", "storage.load", " loaded on 1", 4),
        ("three_ranks", "storage.load", " loaded on 3", 4),
        ("four_ranks", "accelerate.resume", "_STATE_DICT: ", 2 * len(OPTIONS)),
        ("hosts", "trainer.resumes_under_ddp", "resumes to the bit", len(OPTIONS)),
        ("hosts", "trainer.resumes_under_fsdp2", "resumes to the bit", len(OPTIONS)),
    ],
)
def test_the_scenario_leaves_out_no_case(job, scenario, line, count, request):
    assert output_of(request.getfixturevalue(job)[scenario]).count(line) == count


def test_zero_2_takes_the_elementwise_rules(hosts):
    output = output_of(hosts["flat.zero_2_is_exact_or_refused"])
    assert all(f"ZeRO-2 {name}" in output for name in ("adagrad", "adamw", "lion"))


def test_inspect_reads_accelerates_sharded_and_full_checkpoints_alike(folder, two_ranks, capsys):
    reports = []
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        assert command.main(["inspect", "--json", str(folder / kind / "adafactor")]) == 0
        reports += [x | {"file": ""} for x in json.loads(capsys.readouterr().out)]
    sharded, full = reports
    assert sharded == full
    assert (full["optimizer"], full["step"]) == ("adafactor", 3)


def test_a_scenario_that_fails_on_one_rank_fails_alone(tmp_path, monkeypatch):
    job = Job("examples", 2, ["examples.broken", "examples.sound"])
    found = outcomes(job, tmp_path)
    broken, sound = found.values()
    assert not broken.passed and "only rank 1 fails" in broken.output
    assert output_of(sound) == "all is well\n"
    monkeypatch.delattr(scenarios, "ranks")  # whoever asks next starts no process
    assert outcomes(job, tmp_path) == found
