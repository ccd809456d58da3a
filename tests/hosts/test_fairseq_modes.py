"""fairseq's flat `--fp16`, BMUF, sharding, user directories and saved dictionaries."""

import pytest
import torch
from fairseq import checkpoint_utils, optim, options
from fairseq.data import Dictionary
from fairseq.tasks.language_modeling import LanguageModelingTask

from optim_registry.testing.case import error, same

FP16 = "--fp16 --fp16-init-scale 4 --lr 0.01"
APART = "--fp16-no-flatten-grads"


@pytest.fixture
def flat_on_a_cpu(monkeypatch):
    """fairseq files the flat tensor under the GPU's number, and looks up the weights' own."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: torch.device("cpu").index)


def tensors_with_state(job):
    return len(job.saved["last_optimizer_state"]["state"])


def test_a_rule_that_takes_norms_leaves_the_weights_apart(new):
    job = new(f"--optimizer adamp {FP16}").train("", 2).train("", 3)
    assert job.saved["cfg"]["common"]["fp16_no_flatten_grads"]
    assert same(job.weights, new(job.flags).train(APART, 2).train(APART, 3).weights)


def test_flat_state_is_split_and_joined(new, flat_on_a_cpu):
    flat = new(f"--optimizer adagrad_clip {FP16}").train("", 2)
    start, split = flat.weights, new(copy_of=flat).train(APART, 3)
    assert tensors_with_state(flat) == 1 < tensors_with_state(split)
    joined = split.train("", 4)
    assert tensors_with_state(joined) == 1
    assert error(joined.weights, flat.train("", 3).train("", 4).weights, start) < 1e-2

    # A clip takes each tensor's norm, whether it is overridden now or saved.
    flat.train("""--optimizer-overrides "{'grad_clip': 0.1}" """, 5).train("", 6)
    assert tensors_with_state(flat) > 1 and flat.group["grad_clip"] == 0.1


def test_a_flat_run_goes_on_in_8_bits_and_comes_back(new, flat_on_a_cpu):
    job = new(f"--optimizer adamw {FP16} --decoder-ffn-embed-dim 256").train("", 2)
    start, reference = job.weights, new(copy_of=job)
    for flags, updates in [("--state-dtype int8", 3), ("", 4)]:
        entries = job.train(flags, updates).saved["last_optimizer_state"]["state"].values()
        assert any("exp_avg_codes" in entry for entry in entries)
    with pytest.raises(ValueError, match="state_dtype=float32"):
        new(FP16, copy_of=job).train("--optimizer adam --decoder-ffn-embed-dim 256", 5)
    job.train("--state-dtype float32", 5).train("--state-dtype bfloat16", 6)
    (entry,) = job.saved["last_optimizer_state"]["state"].values()
    assert entry["exp_avg"].dtype == torch.bfloat16
    for updates in range(3, 7):
        reference.train("", updates)
    assert error(job.weights, reference.weights, start) < 0.05


@pytest.mark.parametrize("mode", ["--lr 0.01", FP16, f"{FP16} --memory-efficient-fp16"])
def test_bfloat16_state_is_saved_as_it_is_and_goes_on_anywhere(mode, new, flat_on_a_cpu):
    def dtypes(job):
        return {x["exp_avg"].dtype for x in job.saved["last_optimizer_state"]["state"].values()}

    job = new(f"{mode} --decoder-ffn-embed-dim 256")
    start = job.train("--optimizer adamw --state-dtype bfloat16", 2).weights
    assert torch.bfloat16 in dtypes(job)
    assert {x.dtype for x in start} == {torch.float32}  # as fairseq saves them

    # Earlier releases saved this state as float32.
    earlier, saved = new(copy_of=job), job.saved
    for entry in saved["last_optimizer_state"]["state"].values():
        entry.update({key: entry[key].float() for key in ("exp_avg", "exp_avg_sq")})
    torch.save(saved, earlier.folder / "checkpoint_last.pt")
    theirs = new(copy_of=job).train(f"--optimizer adam {APART}", 3)
    for run in (job, earlier):
        run.train(f"--optimizer adamw {APART}", 3)
    assert same(job.weights, earlier.weights) and dtypes(job) == {torch.bfloat16, torch.float32}
    assert error(theirs.weights, job.weights, start) < 0.05 and dtypes(theirs) == {torch.float32}


def test_fairseqs_own_optimizer_takes_our_flat_state_back(new, flat_on_a_cpu):
    ours = new(FP16).train("--optimizer adagrad_fused", 2)
    start, theirs = ours.weights, new(copy_of=ours).train(f"--optimizer adagrad {APART}", 3)
    assert error(theirs.weights, ours.train("--optimizer adagrad_fused", 3).weights, start) < 1e-2


ADAM = "--adam-betas '(0.8, 0.9)' --adam-eps 1e-12 --lr 0.01 --lr-scheduler inverse_sqrt"


@pytest.mark.parametrize("decay", ["", "--weight-decay 0.5"])
def test_only_the_name_changes_from_adam_to_adamw(decay, new):
    start = new(f"--optimizer adam {ADAM} --warmup-updates 2").train("", 1).weights
    ours, theirs = (
        new(f"--optimizer {name} {ADAM} --warmup-updates 2 {decay}").train("", 4)
        for name in ("adamw", "adam")
    )
    assert ours.group["weight_decay"] == theirs.group["weight_decay"]
    assert error(ours.weights, theirs.weights, start) < 1e-3


@pytest.mark.parametrize("mode", ["", FP16, "--memory-efficient-fp16 --fp16-init-scale 4"])
def test_adamw_goes_on_from_adam_at_a_new_rate_and_hands_the_run_back(
    mode, new, flat_on_a_cpu, stepped_rates
):
    recipe = f"--optimizer adam {ADAM} --warmup-updates 1 --weight-decay 0.1"
    job = new(mode.removesuffix(" --lr 0.01")).train(recipe, 2)
    start, reference = job.weights, new(copy_of=job).train(f"{recipe} --lr 0.02", 4)
    # fairseq's own optimizer gets a new base rate from the flag too, under this schedule.
    expected = stepped_rates[2:]
    job.train("--optimizer adamw --lr 0.02", 4)
    assert stepped_rates[4:] == expected == pytest.approx([0.02 / 2**0.5, 0.02 / 3**0.5])
    assert job.group.items() >= {"betas": (0.8, 0.9), "eps": 1e-12, "weight_decay": 0.1}.items()
    assert (tensors_with_state(job) == 1) == (mode == FP16)

    for run in (job, reference):
        run.train(f"{recipe} --lr 0.02", 6)
    assert job.saved["last_optimizer_state"]["state"][0]["step"] == 6
    assert error(job.weights, reference.weights, start) < (0.05 if mode else 1e-3)


def test_the_state_of_fairseqs_own_adam_is_split_and_joined(new):
    from optim_registry_fairseq.flat_state import fitted

    def adam(*shapes):
        words = new().arguments("--optimizer adam --adam-betas 0.9,0.99", 1)
        args = options.parse_args_and_arch(options.get_training_parser(), words)
        optimizer = optim.build_optimizer(args, [torch.ones(x, requires_grad=True) for x in shapes])
        sizes = [x.numel() for x in optimizer.params]
        gradients = torch.arange(float(sum(sizes))).split(sizes)
        for weight, gradient in zip(optimizer.params, gradients, strict=True):
            weight.grad = gradient.view_as(weight)
        optimizer.step()
        return optimizer

    flat, apart = adam((10,)), adam((2, 3), (), (3,))
    for source, target in [(flat, apart), (apart, flat)]:
        assert same(fitted(source.state_dict(), target)["state"], target.state_dict()["state"])
    with pytest.raises(ValueError, match="has 10 numbers, but the weights have 5"):
        fitted(flat.state_dict(), adam((2,), (3,)))


def test_changes_outlast_the_warm_up_of_bmuf(new, tmp_path, stepped_rates):
    def as_if_one_of_two(cfg):  # with one process, BMUF skips the end of its warm-up
        cfg.bmuf.distributed_world_size = 2

    job = new("--optimizer sgdp --use-bmuf --warmup-iterations 2 --disable-validation")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        job.train("--lr 0.02 --wd 0.1 --lr-scheduler reduce_lr_on_plateau", 3, as_if_one_of_two)
        job.train("--lr 0.01 --wd 0.2", 7, as_if_one_of_two)
    finally:
        torch.distributed.destroy_process_group()
    assert stepped_rates == [0.02] * 3 + [0.01] * 4
    assert job.group["weight_decay"] == 0.2


def test_fully_sharded_weights_get_advice_that_fairseq_can_follow(new):
    words = new().arguments("--optimizer adamp", 1)
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    shard = torch.nn.Parameter(torch.ones(3))
    shard._is_flat_param = True  # as fairscale marks it
    with pytest.raises(RuntimeError, match="--zero-sharding os") as refusal:
        optim.build_optimizer(args, [shard])
    assert "FSDP2" not in str(refusal.value)


USERS_OPTIMIZER = """
import dataclasses, typing, torch
from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer, register_optimizer

@dataclasses.dataclass
class Config(FairseqDataclass):
    pull: float = 0.0

@register_optimizer("adamp", dataclass=Config)
class Mine(FairseqOptimizer):
    def __init__(self, cfg, params):
        super().__init__(cfg)
        self._optimizer = torch.optim.SGD(params, lr=0.1, momentum=cfg.pull)
"""


@pytest.mark.parametrize("route", ["flags", "hydra"])
def test_a_users_optimizer_takes_the_name(route, new, tmp_path, monkeypatch, caplog):
    from hydra.core.config_store import ConfigStore

    for table in (optim.OPTIMIZER_REGISTRY, optim.OPTIMIZER_DATACLASS_REGISTRY):
        monkeypatch.setitem(table, "adamp", table["adamp"])
    nodes = ConfigStore.instance().repo["optimizer"]
    monkeypatch.setitem(nodes, "adamp.yaml", nodes["adamp.yaml"])
    folder = tmp_path / f"mine_by_{route}"
    folder.mkdir()
    (folder / "__init__.py").write_text(USERS_OPTIMIZER)

    if route == "flags":
        job = new().train(f"--user-dir {folder} --optimizer adamp --pull 0.5", 1)
    else:
        yaml = {"optimizer": {"_name": "adamp", "pull": 0.5}, "lr_scheduler": {"_name": "fixed"}}
        job = new().train_in_hydra(yaml, 1, f"common.user_dir={folder}")
    assert job.saved["optimizer_history"][-1]["optimizer_name"] == "Mine"
    assert job.group["momentum"] == 0.5
    assert "--optimizer adamp is now" in caplog.text


def test_a_dictionary_in_the_tasks_state_resumes_and_generates(new, monkeypatch):
    def build_model(task, *args, build=LanguageModelingTask.build_model, **kwargs):
        task.state.merge_state_dict({"dictionaries": [task.dictionary]})  # as HuBERT's task does
        return build(task, *args, **kwargs)

    monkeypatch.setattr(LanguageModelingTask, "build_model", build_model)
    job = new("--optimizer adamp").train("", 1).train("", 2)
    assert isinstance(job.saved["task_state"]["dictionaries"][0], Dictionary)
    assert job.saved["last_optimizer_state"]["state"][0]["step"] == 2

    path = str(job.folder / "checkpoint_last.pt")
    models, cfg, task = checkpoint_utils.load_model_ensemble_and_task([path])
    cfg.generation.max_len_b = 3
    prompt = {"src_tokens": torch.tensor([[2, 5]]), "src_lengths": torch.tensor([2])}
    generator = task.build_generator(models, cfg.generation)
    (hypotheses,) = task.inference_step(generator, models, {"net_input": prompt})
    assert task.state.dictionaries[0].string(hypotheses[0]["tokens"])
