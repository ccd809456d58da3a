import copy

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from transformers.optimization import AdafactorSchedule

import optim_registry
import optim_registry_accelerate
from optim_registry import hosts
from optim_registry.testing.case import error, noise, same
from processes import PYTHON, ROOT, ranks, run
from settings import OPTIONS


def loss(model, rows):
    return model(noise((8, 5), 0)[rows].float()).square().mean()


@pytest.mark.parametrize("name", OPTIONS)
def test_accumulation_and_skipped_steps(name):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8)  # Accelerate's own needs a GPU
    start = torch.nn.Linear(5, 3)
    options, reference = OPTIONS[name] | {"lr": 0.1}, copy.deepcopy(start)
    model, optimizer = optim_registry_accelerate.prepare(
        accelerator, name, copy.deepcopy(start), **options
    )
    plain = optim_registry.create(name, reference, **options)
    for factor in (1, float("inf"), 1):
        for rows in (slice(4), slice(4, 8)):
            with accelerator.accumulate(model):
                accelerator.backward(factor * loss(model, rows))
                optimizer.step()
                optimizer.zero_grad()
        assert optimizer.step_was_skipped == (factor != 1)
        if factor == 1:
            plain.zero_grad()
            loss(reference, slice(8)).backward()
            plain.step()
    assert error(*(list(x.parameters()) for x in (model, reference, start))) < 1e-3


def test_resume_through_the_wrappers_in_mixed_precision(tmp_path):
    def build(**options):
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model, optimizer = optim_registry_accelerate.prepare(
            accelerator, "adamp", torch.nn.Linear(5, 3), **options
        )
        scheduler = accelerator.prepare(
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.5**t)
        )
        return accelerator, model, optimizer, scheduler

    def step(accelerator, model, optimizer, scheduler):
        accelerator.backward(loss(model, slice(8)))
        for action in (optimizer.step, optimizer.zero_grad, scheduler.step):
            action()

    first, second = build(lr=0.1, delta=0.5), build(lr=0.4)
    step(*first)
    first[0].save_state(tmp_path)
    before = copy.deepcopy(second[1].state_dict())
    with pytest.raises(ValueError, match="nesterov"):
        optim_registry_accelerate.resume(second[0], tmp_path, *second[2:], nestrov=True)
    assert same(second[1].state_dict(), before)
    optim_registry_accelerate.resume(second[0], tmp_path, *second[2:], eps=1e-4)
    step(*second)
    assert second[2].param_groups[0].items() >= {"lr": 0.1, "delta": 0.5, "eps": 1e-4}.items()


def test_each_of_two_optimizers_keeps_its_changes_from_the_latest_checkpoint(tmp_path):
    def build(**options):
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
        accelerator = Accelerator(cpu=True, project_config=project)
        models = torch.nn.Linear(5, 3), torch.nn.Linear(5, 2)
        pairs = [
            optim_registry_accelerate.prepare(accelerator, "adamp", x, **options) for x in models
        ]
        return accelerator, pairs

    first, pairs = build(lr=0.1)
    with pytest.raises(ValueError, match="has no checkpoint"):
        optim_registry_accelerate.resume(first, None, pairs[0][1])
    for _ in range(11):
        for model, optimizer in pairs:
            first.backward(loss(model, slice(8)))
            optimizer.step()
        first.save_state()

    second, pairs = build(lr=0.01)
    for (_, optimizer), eps in zip(pairs, (1e-3, 1e-4), strict=True):
        optim_registry_accelerate.resume(second, None, optimizer, eps=eps)
    for (model, optimizer), eps in zip(pairs, (1e-3, 1e-4), strict=True):
        assert optimizer.param_groups[0].items() >= {"lr": 0.01, "eps": eps}.items()
        assert optimizer.state[model.weight]["step"] == 11


def test_a_resume_keeps_the_tensors_that_accelerate_read(tmp_path, read_from_files):
    accelerator = Accelerator(cpu=True)
    model, optimizer = optim_registry_accelerate.prepare(
        accelerator, "adamp", torch.nn.Linear(5, 3)
    )
    accelerator.backward(loss(model, slice(8)))
    optimizer.step()
    accelerator.save_state(tmp_path)
    optim_registry_accelerate.resume(accelerator, tmp_path, optimizer)
    (saved,) = (x for x in read_from_files if "param_groups" in x)
    assert optimizer.state[model.weight]["exp_avg"] is saved["state"][0]["exp_avg"]


@pytest.mark.parametrize("built_on", ["the bare optimizer", "the wrapped one", "the wrapper"])
@pytest.mark.parametrize("first_step", ["is taken", "overflows"])
def test_transformers_adafactor_schedule_is_refused_under_a_scaler(built_on, first_step):
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8)
    model = torch.nn.Linear(5, 3)
    if built_on == "the bare optimizer":
        optimizer = optim_registry.Adafactor(model.parameters())
        schedule = AdafactorSchedule(optimizer)
        model, optimizer = accelerator.prepare(model, optimizer)
    else:
        model, optimizer = optim_registry_accelerate.prepare(accelerator, "adafactor", model)
        target = optimizer if built_on == "the wrapper" else optimizer.optimizer
        schedule = AdafactorSchedule(target)

    if first_step == "overflows":
        accelerator.backward(float("inf") * loss(model, slice(8)))
        optimizer.step()
        assert optimizer.step_was_skipped
        with pytest.raises(ValueError, match="AdafactorSchedule"):
            schedule.step()
        optimizer.zero_grad()
    accelerator.backward(loss(model, slice(8)))
    with pytest.raises(ValueError, match="AdafactorSchedule"):
        optimizer.step()


def test_a_rate_of_zero_is_no_adafactor_schedule_under_a_scaler():
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8)
    model, optimizer = optim_registry_accelerate.prepare(
        accelerator, "adafactor", torch.nn.Linear(5, 3), lr=0
    )
    accelerator.backward(loss(model, slice(8)))
    optimizer.step()
    assert optimizer.state[model.weight]["step"] == 1


@pytest.mark.parametrize(
    "config",
    [
        {"optimizer": {"type": "AdamW"}},
        {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}},
    ],
)
def test_a_deepspeed_config_that_would_replace_the_optimizer_is_refused(config):
    with pytest.raises(ValueError, match="would replace adamp"):
        hosts.check_deepspeed("adamp", config)


def test_the_example_runs_on_one_process_and_resumes_on_two(tmp_path):
    command = PYTHON, ROOT / "examples/accelerate_train.py", "--checkpoint", tmp_path, "--cpu"
    assert "step 20: accuracy" in run(*command, "--optimizer", "sgdp", "--lr", 0.5, "--steps", 20)
    output = ranks(2, *command, "--optimizer", "sgdp", "--lr", 0.2, "--steps", 60, "--resume")
    assert "lr 0.5 -> 0.2" in output and float(output.split("accuracy ")[1].split("%")[0]) > 80


def test_a_rate_that_is_a_tensor_outlasts_preparing():
    rate = torch.tensor(0.5)
    _, optimizer = optim_registry_accelerate.prepare(
        Accelerator(cpu=True), "adamp", torch.nn.Linear(5, 3), lr=rate
    )
    assert optimizer.param_groups[0]["lr"] is rate
