import dataclasses
import itertools
import json
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import (
    HfArgumentParser,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.optimization import AdafactorSchedule

import optim_registry
from optim_registry import hosts
from optim_registry.checkpoints import summary
from optim_registry.testing.case import error, same
from processes import PYTHON, ROOT, run, start
from settings import CHANGED, HOST_NAMES, OPTIONS
from trainer_runs import (
    QUIET,
    ROWS,
    WARM_UP_RATIO,
    groups,
    ours,
    rates,
    resumes,
    weights,
    weights_at,
)


def typed(options):
    return ", ".join(f"{key}={value}" for key, value in options.items())


@dataclasses.dataclass
class Arguments(Seq2SeqTrainingArguments):
    learning_rate: float = 1e-3
    adam_beta2: float = 0.9


class Edit(TrainerCallback):
    """The reference for a resume with changes: an unbroken run, edited by hand at step 2."""

    def __init__(self, rate, options):
        self.rate, self.options = rate, options

    def on_step_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        if state.global_step == 2:
            lr_scheduler.base_lrs = [self.rate] * 2
            for group in optimizer.param_groups:
                group.update(self.options, lr=self.rate * lr_scheduler.lr_lambdas[0](2))


@pytest.mark.parametrize("name", OPTIONS)
def test_every_optimizer_learns_by_name(name, train):
    options = {"learning_rate": 0.03, "max_steps": 16, "logging_steps": 4, "save_strategy": "no"}
    trainer = train(optim=HOST_NAMES[name], optim_args=typed(OPTIONS[name]), **options)
    assert type(hosts.unwrap(trainer.optimizer)) is optim_registry.get(name)
    assert trainer.state.log_history[3]["loss"] < trainer.state.log_history[0]["loss"] - 0.1


@resumes
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_repeat_every_bit_and_changes_apply_at_once(name, dtype, train, caplog):
    common = {"optim": HOST_NAMES[name], "dtype": dtype}
    given = common | {
        "learning_rate": 0.02,
        "weight_decay": 0.1,
        "optim_args": typed(OPTIONS[name]),
    }
    unbroken = train(**given)
    assert same(weights(train((unbroken, 2), **given)), weights(unbroken))
    assert not ours(caplog)

    changed = common | {"learning_rate": 0.01, "optim_args": typed(CHANGED[name])}
    once = train((unbroken, 2), **changed)
    ((key, value),) = CHANGED[name].items()
    assert set(ours(caplog)) == {
        f"{name}: lr 0.02 -> 0.01",
        f"{name}: {key} {OPTIONS[name][key]} -> {value}",
    }
    assert [group["weight_decay"] for group in groups(once)] == [0.1, 0]
    reference = train(**given, extra={"callbacks": [Edit(0.01, CHANGED[name])]})
    assert same(weights(once), weights(reference)) and not same(weights(once), weights(unbroken))
    assert same(weights(train((once, 4), **common)), weights(once))


def test_a_checkpoint_of_the_model_alone_gives_its_recipe(train, caplog):
    # With no optimizer state to load, transformers resumes on the oldest torch too.
    recipe = {"learning_rate": 0.02, "lr_scheduler_type": "cosine", WARM_UP_RATIO: 0.5}
    first = train(optim="adamp", save_only_model=True, max_grad_norm=0.1, **recipe)
    args = train((first, 4), optim="adamp", max_grad_norm=1.0).args
    assert {field: getattr(args, field) for field in recipe} == recipe
    missing, clip = ours(caplog)
    assert "no optimizer state" in missing and clip == "max_grad_norm 0.1 -> 1.0"


@resumes
def test_a_resume_keeps_the_tensors_that_the_trainer_read(train, read_from_files):
    trainer = train((train(optim="adamp"), 4), optim="adamp")
    (saved,) = (x for x in read_from_files if "param_groups" in x)
    first_weight = groups(trainer)[0]["params"][0]
    assert trainer.optimizer.state[first_weight]["exp_avg"] is saved["state"][0]["exp_avg"]


def test_an_overridden_decay_reaches_the_group_that_the_trainer_would_decay(tmp_path):
    # T5's exempt group holds a matrix, the table of position biases, so shapes do not tell.
    config = T5Config(
        vocab_size=128, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    args = TrainingArguments(str(tmp_path), optim="adamp", max_steps=1, save_strategy="no", **QUIET)
    trainer = Trainer(T5ForConditionalGeneration(config), args, train_dataset=ROWS)
    trainer.train()
    assert any(weight.ndim == 2 for weight in groups(trainer)[1]["params"])
    optim_registry.override(trainer.optimizer, weight_decay=0.1)
    assert [group["weight_decay"] for group in groups(trainer)] == [0.1, 0]


def test_adafactor_schedule_is_refused_when_built_on_the_prepared_optimizer(train):
    class LoggingTrainer(Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = AdafactorSchedule(self.optimizer)
            return self.lr_scheduler

    with pytest.raises(ValueError, match="AdafactorSchedule"):
        train(kinds=(LoggingTrainer, TrainingArguments), optim="adafactor_fused")


@resumes
def test_a_typed_value_wins_even_if_it_equals_the_default(train):
    first = train(
        optim="adamp", learning_rate=0.02, weight_decay=0.1, adam_beta1=0.5, adam_beta2=0.6
    )
    group, exempt = groups(
        train((first, 4), optim="adamp", learning_rate=5e-5, weight_decay=0.0, adam_beta2=0.999)
    )
    assert (group["initial_lr"], group["weight_decay"], group["betas"]) == (5e-5, 0, (0.5, 0.999))
    first = train(optim="adamp")
    group, exempt = groups(train((first, 4), optim="adamp", weight_decay=0.3, adam_epsilon=1e-3))
    assert (group["weight_decay"], exempt["weight_decay"], exempt["eps"]) == (0.3, 0, 1e-3)


@resumes
def test_omitted_arguments_are_kept_through_subclasses_and_pickling(train):
    def pickled(*args, **kwargs):
        return pickle.loads(pickle.dumps(Arguments(*args, **kwargs)))

    first = train(optim="adamp", learning_rate=0.02, weight_decay=0.1, adam_beta2=0.5)
    assert same(weights(train((first, 2), kinds=(Trainer, pickled), optim="adamp")), weights(first))


@resumes
@pytest.mark.parametrize(
    ("schedule", "floor"), [("cosine_with_min_lr", "min_lr"), ("polynomial", "lr_end")]
)
def test_an_omitted_rate_keeps_a_schedules_floor(schedule, floor, train):
    common = {"optim": "sgdp", "lr_scheduler_type": schedule, "lr_scheduler_kwargs": {floor: 1e-3}}
    first = train(learning_rate=0.02, **common)
    assert same(weights(train((first, 2), **common)), weights(first))


@resumes
def test_the_same_trainer_resumes_with_edited_arguments(train):
    trainer = train(optim="adamp", learning_rate=0.02)
    trainer.args.learning_rate, trainer.args.optim_args = 0.005, "delta=0.5"
    trainer.train(f"{trainer.args.output_dir}/checkpoint-4")
    assert groups(trainer)[0].items() >= {"initial_lr": 0.005, "delta": 0.5}.items()
    (report,) = summary.describe(Path(trainer.args.output_dir))
    assert (report["step"], report["groups"][0]["delta"]) == (6, 0.5)


@resumes
def test_a_host_default_does_not_undo_a_saved_option(train):
    first = train(optim="adafactor_fused", optim_args="Scale-Parameter = TRUE,")
    group, _ = groups(train((first, 2), optim="adafactor_fused"))
    assert (group["scale_parameter"], group["relative_step"]) == (True, False)


@resumes
def test_schedules_change_on_resume(train, caplog):
    def last_rates(trainer):
        return rates(trainer)[-2:]

    common = {"optim": "sgdp", "logging_steps": 1, "learning_rate": 0.4}
    linear = train(**common)
    assert last_rates(train((linear, 4), **common, lr_scheduler_type="constant")) == [0.4, 0.4]
    assert "the schedule changed" in caplog.text

    plateau = {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    settings = {"patience": 0, "threshold": 0.9, "factor": 0.5}
    first = train(**common, **plateau, lr_scheduler_kwargs=settings)
    assert last_rates(first) == [0.05, 0.025]
    common["learning_rate"] = 0.8
    resumed = train(
        (first, 4), **common, **plateau, lr_scheduler_kwargs=settings | {"factor": 0.25}
    )
    assert last_rates(resumed) == [0.1, 0.025]
    common["lr_scheduler_type"] = "linear"
    assert last_rates(train((first, 4), **common)) == pytest.approx([0.8 * 2 / 6, 0.8 / 6])


@resumes
@pytest.mark.parametrize("theirs", ["adafactor", "adagrad"])
def test_the_trainers_own_checkpoints_continue_and_take_ours_back(theirs, train, caplog):
    common = {"learning_rate": 0.01, "weight_decay": 0.1}
    stock = train(optim=theirs, **common)
    assert not isinstance(hosts.unwrap(stock.optimizer), optim_registry.Optimizer)
    fused = train((stock, 2), optim=f"{theirs}_fused", **common)
    for result in (fused, train((fused, 4), optim=theirs, **common)):
        assert error(weights(result), weights(stock), weights_at(stock, 2)) < 1e-3
    assert not ours(caplog)


@resumes
def test_another_optimizers_state_is_refused(train):
    with pytest.raises(ValueError, match=r"like Adam.*which adamp cannot continue"):
        train((train(optim="adamw_torch"), 2), optim="adamp")
    with pytest.raises(ValueError, match="state of adamp, which AdamW cannot continue"):
        train((train(optim="adamp"), 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optim": "adagrad_clp"}, "Did you mean 'adagrad_clip'"),
        (
            {"optim": "adamp", "optim_args": "weight_decay=0.5"},
            "set weight_decay in TrainingArguments",
        ),
        ({"optim": "adamp", "optim_args": "LR=0.5"}, "set learning_rate in TrainingArguments"),
        ({"optim": "adamp", "optim_args": "nestrov=1"}, "Did you mean 'nesterov'"),
        ({"optim": "adamp", "adam_beta1": 1.5}, "betas must be"),
        ({"optim": "adamw_torch", "optim_args": "state_dtype=int8"}, "ignore state_dtype=int8"),
        ({"optim": "adafactor", "optim_args": "In-Backward=true"}, "ignore in_backward=true"),
    ],
)
def test_bad_arguments_are_named(options, message, train):
    with pytest.raises(ValueError, match=message):
        train(**options)


@pytest.mark.parametrize(
    "optim_args", ["state_dtype=float32,in_backward=False", "state_dtype=fp8", "my_in_backward=1"]
)
def test_the_trainers_own_optimizer_takes_what_asks_nothing_of_ours(optim_args, train, caplog):
    train(optim="adamw_torch", optim_args=optim_args, max_steps=1, save_strategy="no")
    assert not ours(caplog)


def test_a_subclass_that_chooses_its_optimizer_may_read_our_options_itself(train, caplog):
    class Choosing(Trainer):
        @staticmethod
        def get_optimizer_cls_and_kwargs(args, model=None):
            return Trainer.get_optimizer_cls_and_kwargs(args, model)

    options = {"optim": "adamw_torch", "optim_args": "state_dtype=int8", "max_steps": 1}
    train(kinds=(Choosing, TrainingArguments), **options)
    (warning,) = ours(caplog)
    assert "ignore state_dtype=int8" in warning


def test_idle_settings_are_reported(train, caplog):
    train(optim="adagrad_clip", optim_args="grad_clip=1", adam_beta1=0.5, max_steps=1)
    assert [x.split(":")[0] for x in ours(caplog)] == [
        "adagrad_clip does not use adam_beta1",
        "grad_clip=1.0 is idle",
    ]


def test_subclasses_mixed_precision_and_accumulation(train):
    options = {"optim_args": "betas=(0.9, 0.98),", "bf16": True, "gradient_accumulation_steps": 2}
    trainer = train(kinds=(Seq2SeqTrainer, Arguments), optim="AdamP", **options)
    assert groups(trainer)[0]["betas"] == (0.9, 0.98)
    assert {state["step"] for state in trainer.optimizer.state.values()} == {6}


def test_arguments_survive_round_trips(tmp_path):
    args = TrainingArguments(str(tmp_path), optim="adamp", optim_args="nesterov=True", **QUIET)
    fields = {
        k: x
        for k, x in json.loads(args.to_json_string()).items()
        if k.startswith(("optim", "use_cpu"))
    }
    (parsed,) = HfArgumentParser(TrainingArguments).parse_dict(fields)
    for other in (parsed, dataclasses.replace(args, seed=1)):
        cls, options = Trainer.get_optimizer_cls_and_kwargs(other)
        assert cls is optim_registry.AdamP and options["nesterov"] is True


def test_per_example_variance_sees_every_accumulated_example(train):
    options = {"optim_args": "variance=examples", "gradient_accumulation_steps": 2, "max_steps": 2}
    trainer = train(optim="auto_adam", per_device_train_batch_size=4, **options)
    assert trainer.optimizer.state[trainer.model.lm_head.weight]["examples"] == 8


def script(folder, *flags):
    common = "--use_cpu", "true", "--report_to", "none", "--logging_steps", 1, "--save_steps", 3
    return PYTHON, ROOT / "examples/trainer_lm.py", "--output_dir", folder, *common, *flags


def test_an_unmodified_script_and_its_files_without_this_package(tmp_path):
    assert "adamp steps on the numba back end" in run(
        *script(tmp_path, "--optim", "adamp", "--max_steps", 3)
    )
    check = f"""
import sys, torch, transformers
args = torch.load("{tmp_path}/checkpoint-3/training_args.bin", weights_only=False)  # our own file
torch.load("{tmp_path}/checkpoint-3/optimizer.pt", weights_only=True)
assert type(args.optim) is str and args.optim == "adamp" and "optim_registry" not in sys.modules

import optim_registry
model = transformers.AutoModelForCausalLM.from_pretrained("{tmp_path}/checkpoint-3")
choice = optim_registry.get("sgdp"), {{"lr": 0.1}}
args = transformers.TrainingArguments("{tmp_path}/other", max_steps=1, **{QUIET})
rows = {ROWS[:2]}
trainer = transformers.Trainer(model, args, train_dataset=rows, optimizer_cls_and_kwargs=choice)
trainer.train()
assert "optim_registry_transformers" not in sys.modules
print(trainer.optimizer.optimizer.backends)
"""
    assert "('numba',)" in run(PYTHON, "-c", check, OPTIM_REGISTRY_AUTOLOAD=0)


def test_the_trainers_own_optimizers_are_untouched(tmp_path):
    for switch in "01":
        run(
            *script(tmp_path / switch, "--optim", "adafactor", "--max_steps", 3),
            OPTIM_REGISTRY_AUTOLOAD=switch,
        )
    assert same(*(load_file(tmp_path / x / "checkpoint-3/model.safetensors") for x in "01"))


@resumes
def test_a_killed_run_ends_like_an_unbroken_one(tmp_path):
    flags = "--optim", "adafactor_fused", "--max_steps", 30
    with start(*script(tmp_path / "killed", *flags), PYTHONUNBUFFERED=1) as process:
        steps = (line for line in process.stdout if "'loss'" in line)
        next(itertools.islice(steps, 7, None))
        process.kill()
    assert not (tmp_path / "killed/checkpoint-30").exists()
    run(
        *script(
            tmp_path / "killed",
            *flags,
            "--resume_from_checkpoint",
            tmp_path / "killed/checkpoint-6",
        )
    )
    run(*script(tmp_path / "unbroken", *flags))
    assert same(
        *(
            load_file(tmp_path / x / "checkpoint-30/model.safetensors")
            for x in ("killed", "unbroken")
        )
    )


def test_a_decimal_comma_in_optim_args_is_named(train):
    with pytest.raises(ValueError, match="'0,001' may have a decimal comma"):
        train(optim="adafactor_fused", optim_args="eps=0,001")


@pytest.mark.newest
@pytest.mark.parametrize("route", ["yaml file", "json file", "json text", "omegaconf"])
def test_optim_args_may_be_a_mapping(route, train, tmp_path):
    from omegaconf import OmegaConf

    in_yaml = "{betas: [0.5, 0.75], eps: 1e-6, Nesterov: true}"
    in_json = '{"betas": [0.5, 0.75], "eps": 1e-6, "Nesterov": true}'
    parser, file = HfArgumentParser(TrainingArguments), tmp_path / "arguments"

    def arguments(output_dir, **options):
        options |= {"output_dir": output_dir, "optim": "adamp"}
        if route == "yaml file":
            file.write_text(yaml.dump(options) + f"optim_args: {in_yaml}")
            return parser.parse_yaml_file(file)[0]
        if route == "json file":
            file.write_text(json.dumps(options | {"optim_args": json.loads(in_json)}))
            return parser.parse_json_file(file)[0]
        optim_args = in_json if route == "json text" else OmegaConf.create(in_yaml)
        return TrainingArguments(**options, optim_args=optim_args)

    trainer = train(kinds=(Trainer, arguments), max_steps=2)
    expected = {"betas": (0.5, 0.75), "eps": 1e-6, "nesterov": True}
    assert all(group.items() >= expected.items() for group in groups(trainer))
    path = f"{trainer.args.output_dir}/checkpoint-2/training_args.bin"
    saved = torch.load(path, weights_only=False)
    assert json.loads(saved.to_json_string())["optim_args"] == trainer.args.optim_args
