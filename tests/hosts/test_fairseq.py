import logging
import re
import shutil
from pathlib import Path

import fairseq
import pytest
import torch

from optim_registry import hosts
from optim_registry.checkpoints import summary
from optim_registry.testing.case import error, same
from processes import ROOT, finish, run, start
from settings import CHANGED, HOST_NAMES, OPTIONS


def flags(name, options):
    fields = {option.name: field for field, option in hosts.fairseq_fields(name).items()}
    return " ".join(f"--{fields[key].replace('_', '-')} '{x}'" for key, x in options.items())


def bfloat16(cfg):  # on the command line, --bf16 means a TPU
    cfg.common.bf16 = cfg.common.memory_efficient_bf16 = True


@pytest.mark.parametrize("name", OPTIONS)
def test_every_optimizer_learns_by_name(name, new, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(logging.getLogger("fairseq"), "handlers", [caplog.handler])
    job = new(f"--optimizer {HOST_NAMES[name]} --lr 0.03").train(flags(name, OPTIONS[name]), 20)
    losses = [float(x) for x in re.findall(r" loss=([^,]+),", caplog.text)]
    assert len(losses) == 20 and f"{name} steps on the numba back end" in caplog.text
    assert sum(losses[-5:]) < sum(losses[:5]) - 0.5
    assert job.group.items() >= (hosts.defaults(name) | OPTIONS[name]).items()
    assert [(x["optimizer"], x["step"]) for x in summary.describe(job.folder)] == [(name, 20)]


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("precision", [lambda cfg: None, bfloat16], ids=["float32", "bfloat16"])
def test_resumes_repeat_every_bit_before_and_after_an_override(name, precision, new):
    common = f"--optimizer {HOST_NAMES[name]} --lr-scheduler inverse_sqrt --warmup-updates 3"
    given = f"--lr 0.02 {flags(name, OPTIONS[name])}"
    first = new(common).train(given, 2, precision)
    unbroken = new(common).train(given, 7, precision)
    assert same(new(copy_of=first).train("", 7, precision).weights, unbroken.weights)

    overridden = f'{given} --optimizer-overrides "{CHANGED[name] | {"lr": 0.01}}"'
    once = new(copy_of=first).train(overridden, 7, precision)
    twice = first.train(overridden, 4, precision).train(given, 7, precision)
    assert same(twice.weights, once.weights) and not same(once.weights, unbroken.weights)


@pytest.mark.parametrize("name", CHANGED)
def test_changed_flags_apply_and_omitted_ones_are_kept(name, new, caplog):
    first = new(f"--optimizer {HOST_NAMES[name]}")
    first.train(f"--lr 0.02 --wd 0.25 {flags(name, OPTIONS[name])}", 2)
    # The fixed schedule sets the rate from --lr, as it does for fairseq's own optimizers.
    reference = new(copy_of=first).edit(**CHANGED[name]).train("--lr 0.01", 4)
    caplog.clear()
    first.train(f"--lr 1e-2 {flags(name, CHANGED[name])}", 4)
    assert same(first.weights, reference.weights)
    assert first.group.items() >= (CHANGED[name] | {"lr": 0.01, "weight_decay": 0.25}).items()
    ((key, value),) = CHANGED[name].items()
    assert {f"{name}: lr 0.02 -> 0.01", f"{name}: {key} {OPTIONS[name][key]} -> {value}"} <= set(
        caplog.messages
    )


@pytest.mark.parametrize(
    "mode",
    [
        "--update-freq 2 --clip-norm 0.1",
        "--fp16 --fp16-no-flatten-grads",
        "--memory-efficient-fp16",
        "--amp",
    ],
)
def test_each_mode_trains_and_takes_overrides_by_flag_name(mode, new):
    job = new(f"--optimizer adagrad_clip --lr 0.1 --fp16-init-scale 4 {mode}").train(
        "--adagrad-clip 0.5", 2
    )
    before = job.weights
    job.train("""--optimizer-overrides "{'--adagrad-clip': '0.25', 'wd': 0.1, 'lr': [0.2]}" """, 4)
    assert job.group.items() >= {"grad_clip": 0.25, "weight_decay": 0.1, "lr": 0.2}.items()
    state = job.saved["last_optimizer_state"]["state"][0]
    assert (state["step"], state["sum"].dtype) == (4, torch.float32)
    assert all(x.isfinite().all() for x in job.weights) and not same(job.weights, before)


@pytest.mark.parametrize("name", OPTIONS)
def test_only_elementwise_rules_take_flat_fp16_weights(name, new):
    from fairseq import optim, options

    job = new(f"--optimizer {HOST_NAMES[name]} {flags(name, OPTIONS[name])}")
    args = options.parse_args_and_arch(options.get_training_parser(), job.arguments("", 1))
    adapter = optim.build_optimizer(args, [torch.nn.Parameter(torch.ones(3))])
    assert adapter.supports_flat_params == (name in ("adagrad", "adamw", "lion"))


@pytest.mark.parametrize("mode", ["", "--memory-efficient-fp16 --fp16-init-scale 4", "--amp"])
def test_a_resume_keeps_the_tensors_that_fairseq_read(mode, new, read_from_files):
    job = new(f"--optimizer adamp {mode}").train("", 2)
    halfway = job.saved["last_optimizer_state"]["state"][0]["exp_avg"]
    read_from_files.clear()
    job.train("", 4)
    (read,) = (x["last_optimizer_state"]["state"][0]["exp_avg"] for x in read_from_files)
    # The later steps wrote into the very tensor that came from the file.
    assert same(read, job.saved["last_optimizer_state"]["state"][0]["exp_avg"])
    assert not same(read, halfway)


def test_a_new_rate_keeps_the_plateaus_reductions(new):
    job = new(
        "--optimizer adamp --lr-scheduler reduce_lr_on_plateau --lr-shrink 0.5 --lr-threshold 0.9"
    )
    reduced = job.train("--lr 0.01", 15).group["lr"]
    assert reduced < 0.01
    assert job.train("--lr 0.04 --disable-validation", 17).group["lr"] == pytest.approx(4 * reduced)


@pytest.mark.parametrize(
    ("rates", "schedule"), [("0.02,0.01,0.005", "fixed"), ("0.02", "triangular --max-lr 0.1")]
)
def test_omitted_rates_are_kept_whole(rates, schedule, new, caplog):
    common = f"--optimizer sgdp --no-fused --lr-scheduler {schedule}"
    resumed = new(common).train(f"--lr {rates}", 6).train("", 8).train("", 14)
    assert not [
        x for x in caplog.records if x.name == "optim_registry" and x.levelno >= logging.WARNING
    ]
    assert same(resumed.weights, new(common).train(f"--lr {rates}", 14).weights)


def test_a_rate_that_fairseqs_own_optimizer_ignored_is_not_trusted(new):
    job = new("--lr-scheduler reduce_lr_on_plateau --disable-validation")
    job.train("--optimizer adafactor --lr 0.02", 1).train("--optimizer adafactor", 2)
    assert job.train("--optimizer adafactor_fused --lr 0.02", 3).group["lr"] == 0.02


def test_a_rate_that_the_scheduler_would_overwrite_is_refused(new):
    with pytest.raises(ValueError, match=r"set optimization\.lr"):
        new().train("--optimizer adamp", 1, lambda cfg: setattr(cfg.optimizer, "lr", [0.01]))


def test_reset_flags_and_missing_state(new, caplog):
    first = new("--optimizer adagrad_clip").train("--adagrad-clip 0.5", 2)
    assert new(copy_of=first).train("--reset-optimizer", 1).group["grad_clip"] == 0
    assert (
        new(copy_of=first).train("--reset-lr-scheduler --reset-meters", 3).group["grad_clip"] == 0.5
    )
    first.train("--no-save-optimizer-state", 3).train("", 1)
    assert "has no optimizer state" in caplog.text


@pytest.mark.parametrize("pair", [("adam", "adamp"), ("adamp", "adam"), ("adamp", "sgdp")])
def test_another_optimizers_state_is_refused_under_fp16(pair, new):
    job = new("--fp16 --fp16-no-flatten-grads --fp16-init-scale 4").train(
        f"--optimizer {pair[0]}", 1
    )
    before = (job.folder / "checkpoint_last.pt").read_bytes()
    with pytest.raises(ValueError, match="state of {}, which {} .*--reset-optimizer".format(*pair)):
        job.train(f"--optimizer {pair[1]}", 2)
    assert (job.folder / "checkpoint_last.pt").read_bytes() == before


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--optimizer adagrad_clip --adagrad-clip -1", "grad_clip must be a number in [0, inf)"),
        ("--optimizer adagrad_clip --adagrad-clp 1", "Did you mean --adagrad-clip?"),
        ("--optimizer adagrad_fused --lr-decay 1", "Did you mean --adagrad-lr-decay?"),
        ("--optimizer adamp --adamp-betas (0.9,)", "betas must be 2 numbers"),
        ("--optimizer adafactor_fused --adafactor-eps 0,001", "'0,001' may have a decimal comma"),
        ("--optimizer sgdp --momentum 0,9", "'0,9' may have a decimal comma"),
        ("--optimizer sgdp --lr 0,001", "'0,001' may have a decimal comma"),
        ("--lr=0,01 --optimizer=sgdp", "'0,01' may have a decimal comma"),
        ("--optimizer sgdp --lr 0,5", "'0,5' may have a decimal comma"),
    ],
)
def test_bad_flags_are_named(typed, message, new, capsys):
    with pytest.raises(SystemExit):
        new().train(typed, 1)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"_name": "adagrad_clp"}, "Did you mean 'adagrad_clip'?"),
        ({"_name": "adamp", "adamp_nestrov": True}, "Did you mean 'adamp_nesterov'?"),
        ({"_name": "adagrad_clip", "grad_clip": 0.1}, "Did you mean 'adagrad_clip'?"),
        ({"_name": "adamp", "adamp_delta": -1}, "delta must be"),
    ],
)
@pytest.mark.parametrize("in_a_group", [False, True])
def test_bad_fields_in_hydra_are_named(optimizer, message, in_a_group, new):
    recipe = {"optimizer": optimizer, "lr_scheduler": {"_name": "fixed"}}
    if in_a_group:
        recipe["optimizer"] = {"_name": "composite", "groups": {"default": dict(recipe)}}
    with pytest.raises(ValueError) as refusal:
        new().train_in_hydra(recipe, 1)
    assert message in str(refusal.value)


def test_flags_as_typed(new):
    typed = "--optimizer Adafactor-Fused --adafactor-eps '(1E-20, 1e-2,)'"
    typed += " --scale-parameter --beta1 None"
    group = new().train(f"{typed} --factor-by Channels --no-stochastic-rounding", 1).group
    expected = {
        "eps": (1e-20, 0.01),
        "scale_parameter": True,
        "relative_step": False,
        "beta1": None,
    }
    assert (
        group.items()
        >= (expected | {"factor_by": "channels", "stochastic_rounding": False}).items()
    )
    step = "--lr-scheduler step --lr-decay 0.5 --lr-deacy-period 1"
    assert new().train(f"--optimizer adagrad_fused {step}", 1).group["lr_decay"] == 0
    with pytest.raises(ValueError, match="fairseq cannot supply"):
        new().train("--optimizer auto_adam --auto-adam-variance examples", 1)


@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        ("adafactor", "adafactor_fused", "--beta1 0.5 --wd 0.1"),
        ("adagrad", "adagrad_fused", "--wd 0.1"),
        ("adagrad_with_grad_clip", "adagrad_clip", "--adagrad-clip 0.1"),
    ],
)
def test_fairseqs_own_checkpoints_continue_and_take_ours_back(
    theirs, ours, options, new, tmp_path, caplog
):
    # fairseq's own file, as the user directory that it asks for.
    example = tmp_path / "clip_example"
    example.mkdir()
    source = Path(fairseq.__file__).parent / "examples/adaptive_span/adagrad_with_grad_clip.py"
    shutil.copy(source, example / "__init__.py")
    user_dir = f"--user-dir {example}" if theirs == "adagrad_with_grad_clip" else ""
    common = f"--lr 0.01 --lr-scheduler inverse_sqrt --warmup-updates 2 {user_dir}"
    first = new(common).train(f"--optimizer {theirs} {options}", 3)
    expected = new(copy_of=first).train(f"--optimizer {theirs} {options}", 8).weights
    job = new(copy_of=first).train(f"--optimizer {ours}", 6)
    assert "->" not in "".join(x.message for x in caplog.records if x.name == "optim_registry")
    back = new(copy_of=job).train(f"--optimizer {theirs} {options}", 8)
    for result in (job.train(f"--optimizer {ours}", 8), back):
        assert error(result.weights, expected, first.weights) < 1e-3


def test_hydra_trains_and_resumes(new, tmp_path):
    job = new()
    command = ["fairseq-hydra-train", "--config-dir", ROOT / "examples/hydra", "--config-name"]
    command += ["language_model", f"task.data={job.data}", f"checkpoint.save_dir={job.folder}"]
    command += ["common.cpu=true", "distributed_training.distributed_world_size=1"]
    run(*command, "optimization.max_update=2", cwd=tmp_path)
    output = run(*command, "optimization.max_update=4", "optimizer.adagrad_clip=0.3", cwd=tmp_path)
    assert "grad_clip 0.1 -> 0.3" in output
    assert job.group.items() >= {"grad_clip": 0.3, "weight_decay": 1e-4, "lr": 0.1}.items()


def test_two_processes_train_and_resume(new, tmp_path):
    def train(job, flags, updates):
        spread = "--distributed-world-size 2 --distributed-backend gloo --ddp-backend legacy_ddp"
        spread += f" --distributed-no-spawn --distributed-init-method file://{job.folder}_{updates}"
        commands = [
            job.arguments(f"{flags} {spread} --distributed-rank {i}", updates) for i in (0, 1)
        ]
        return finish(*(start("fairseq-train", *x, GLOO_SOCKET_IFNAME="lo") for x in commands))

    job = new("--optimizer sgdp --decoder-ffn-embed-dim 256")  # large enough for narrow state
    output = train(job, "--momentum 0.9 --state-dtype bfloat16 --save-interval-updates 2", 4)
    assert "training on 2 devices" in output and "sgdp steps on the numba back end" in output
    resumed = new(copy_of=job).rewind(2)
    assert "Loaded checkpoint" in train(resumed, "", 4)
    assert same(resumed.weights, job.weights)


def test_a_killed_run_ends_like_an_unbroken_one(new):
    job = new("--optimizer adagrad_clip --adagrad-clip 0.1 --save-interval-updates 3")
    with start("fairseq-train", *job.arguments("", 10_000)) as process:
        for line in process.stdout:
            if "num_updates=8," in line:
                break
        process.kill()
    reached = job.saved["optimizer_history"][-1]["num_updates"]
    assert reached >= 6
    assert same(job.train("", reached + 4).weights, new(job.flags).train("", reached + 4).weights)


def test_fairseqs_own_optimizers_are_untouched(new):
    hooked, bare = new("--optimizer adafactor --lr 0.01"), new("--optimizer adafactor --lr 0.01")
    # Without the adapter, fairseq needs these two cures to run on this Python and torch at all.
    script = (
        "import argparse, runpy, torch\n"
        "getattr(torch.serialization, 'add_safe_globals', len)([argparse.Namespace])\n"
        f"shim = runpy.run_path('{ROOT}/integrations/optim_registry_fairseq/python_311.py')\n"
        "with shim['hashable_configs']():\n"
        "    import fairseq\n"
        "assert 'adamp' not in fairseq.optim.OPTIMIZER_REGISTRY\n"
        "from fairseq_cli.train import cli_main; cli_main()"
    )
    for updates in (2, 4):
        hooked.train("", updates)
        run("python", "-c", script, *bare.arguments("", updates), OPTIM_REGISTRY_AUTOLOAD=0)
    assert same(hooked.weights, bare.weights)


def test_the_translation_example_resumes_with_bleu_and_generates(tmp_path):
    output = run("bash", ROOT / "examples/fairseq_translation.sh", tmp_path, 4)
    assert "lr 0.1 -> 0.05" in output and "| bleu " in output and "BLEU4 = " in output
