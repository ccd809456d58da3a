"""`in_backward=True` in plain loops: the ordinary step to the bit, or an error with the cure."""

import copy
import functools
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optim_registry
from optim_registry.sweeps import tensor_sum
from optim_registry.testing.case import noise, same, snapshot
from settings import OPTIONS


class Network(nn.Module):
    """Has tied weights, an unused one, a layer that runs twice and one that runs now and then."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.unused = nn.Embedding(20, 12), nn.Linear(3, 3)
        self.layers = nn.ModuleList(nn.Linear(12, 12) for _ in range(8))
        self.head = nn.Linear(12, 20)
        self.head.weight = self.embedding.weight
        self.reentrant = reentrant

    def forward(self, step):
        tokens = (torch.arange(6) * 3 + step) % 20
        x = self.embedding(tokens)
        for number in (0, 1, 2, 3, 1, 4, 5, 6, 7):
            if number == 5 and step % 2 == 0:
                continue
            block = nn.Sequential(self.layers[number], nn.Tanh())
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(x).float(), tokens)


def build(name="adamw", model=None, **options):
    model = Network() if model is None else model
    weights = list(model.parameters())
    groups = [
        {"params": [x for x in weights if x.ndim > 1]},
        {"params": [x for x in weights if x.ndim == 1], "lr": 0.03},
    ]
    options = {"lr": 0.01, "in_backward": True} | OPTIONS.get(name, {}) | options
    return model, optim_registry.create(name, groups, **options)


def gradients(model):
    return sum(weight.grad is not None for weight in model.parameters())


def train(model, optimizer, steps=range(4), scheduler=None):
    """Returns the number of gradients that the last backward pass left."""
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        left = gradients(model)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return left


def assert_exact(loop, name="adamw", network=Network, **options):
    """`loop` returns what `train` does."""
    runs = [build(name, network(), in_backward=x, **options) for x in (False, True)]
    all_gradients, left = (loop(*run) for run in runs)
    assert same(snapshot(runs[0][1]), snapshot(runs[1][1]))
    assert left < all_gradients / 2 and gradients(runs[1][0]) == 0


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("name", OPTIONS)
def test_every_rule_steps_to_the_bit_under_a_scheduler(name, fused):
    def loop(model, optimizer):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 3)
        left = train(model, optimizer, scheduler=scheduler)
        assert optimizer.backends == ("numba" if fused else "torch",)
        return left

    assert_exact(loop, name, lambda: Network().bfloat16(), fused=fused)


class Wide(nn.Sequential):
    """Its matrices are large enough for narrow state, and for torch's threads to share a sum."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(*(nn.Linear(191, 191) for _ in range(7)))

    def forward(self, step):
        return super().forward(noise((4, 191), step).float()).square().mean()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_state_is_rounded_as_in_the_ordinary_step(state_dtype):
    assert_exact(train, network=Wide, state_dtype=state_dtype)


def test_plain_torch_adds_large_sums_alike_in_any_bucket():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_exact(train, "adafactor", Wide, fused=False)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    assert_exact(train, network=lambda: Network(reentrant))


def test_weights_that_share_memory_wait_for_the_step():
    def network():
        model = Network()
        model.layers[7].weight = nn.Parameter(model.layers[0].weight.detach())
        return model

    assert_exact(train, network=network)


def test_accumulation_and_closures():
    def loop(model, optimizer):
        def closure(step):
            optimizer.zero_grad()
            with optimizer.accumulating():
                model(step + 1).backward()
            model(step).backward()
            return gradients(model)

        return [optimizer.step(functools.partial(closure, step)) for step in range(4)][-1]

    assert_exact(loop)


def test_weights_may_be_frozen_unfrozen_and_added():
    def loop(model, optimizer):
        model.layers[2].requires_grad_(False)
        model.head.bias = nn.Parameter(torch.zeros(20, dtype=torch.bfloat16), requires_grad=False)
        optimizer.add_param_group({"params": [model.head.bias]})
        train(model, optimizer, range(2))
        model.requires_grad_(True).layers[3].requires_grad_(False)
        return train(model, optimizer, range(2, 4))

    assert_exact(loop, network=lambda: Network().bfloat16())


def test_gradients_are_freed_again_after_the_weights_tensors_are_swapped():
    def loop(model, optimizer):
        train(model, optimizer, [0])
        for weight in model.parameters():
            torch.utils.swap_tensors(weight, nn.Parameter(weight.detach().clone()))
        return train(model, optimizer, range(1, 4))

    assert_exact(loop)


def reloaded(run):
    model, optimizer = build(model=copy.deepcopy(run[0]))
    optimizer.load_state_dict(run[1].state_dict())
    optim_registry.resume(optimizer)
    return model, optimizer


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run)), reloaded]
)
def test_a_copy_goes_on_by_itself(clone):
    run = build()
    train(*run)
    twin = clone(run)
    assert train(*twin, range(4, 6)) == train(*run, range(4, 6))
    assert same(snapshot(twin[1]), snapshot(run[1]))


def test_the_option_belongs_to_the_run():
    model, optimizer = build(in_backward=False)
    optimizer.load_state_dict(build()[1].state_dict())
    all_gradients = train(model, optimizer)
    optim_registry.override(optimizer, in_backward=True)
    assert train(model, optimizer) < all_gradients
    assert "in_backward" not in repr(optimizer.state_dict()["param_groups"])
    optim_registry.override(optimizer, in_backward=False)
    assert train(model, optimizer) == all_gradients
    with pytest.raises(ValueError, match="whole optimizer"):
        optimizer.add_param_group({"params": [torch.ones(1)], "in_backward": True})


@pytest.mark.newest  # torch 2.3 takes a real step to make the state
def test_a_distributed_checkpoint_may_ask_for_the_state():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def loop(model, optimizer):
        get_optimizer_state_dict(model, optimizer)
        assert {entry["step"] for entry in optimizer.state.values()} == {0}
        return train(model, optimizer)

    assert_exact(loop)


@pytest.mark.parametrize("how", ["deleted", "replaced"])
def test_an_optimizer_that_is_gone_updates_nothing(how):
    model, optimizer = build()
    train(model, optimizer)
    if how == "deleted":
        del optimizer
    else:
        build(model=model, in_backward=False)
    before = copy.deepcopy(model.state_dict())
    model(0).backward()
    assert same(model.state_dict(), before)
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())


def clip_by_norm(model, optimizer):
    model(0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def clip_by_value(model, optimizer):
    model(0).backward()
    nn.utils.clip_grad_value_(model.parameters(), 1.0, foreach=True)
    optimizer.step()


def clip_through_data(model, optimizer):
    model(0).backward()
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad.data.clamp_(-1.0, 1.0)
    optimizer.step()


def replace_data(model, optimizer):
    model(0).backward()
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad.data = weight.grad.data / 2
    optimizer.step()


def scale(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(0)).backward()
    scaler.step(optimizer)


def go_backward_twice(model, optimizer):
    model(0).backward()
    model(1).backward()


def set_the_rate_late(model, optimizer):
    model(0).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()


MISTAKES = {
    clip_by_norm: "max_grad_norm=0: adagrad_clip",
    clip_by_value: "max_grad_norm=0",
    clip_through_data: "max_grad_norm=0",
    replace_data: "max_grad_norm=0",
    scale: "GradScaler.*bfloat16",
    go_backward_twice: r"second backward.*accumulating\(\)",
    set_the_rate_late: "before backward or after step",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused_before_the_first_update_and_on_any_later_step(mistake):
    model, optimizer = build()
    with pytest.raises(RuntimeError, match=MISTAKES[mistake]) as refusal:
        mistake(model, optimizer)
    assert same(model.state_dict(), Network().state_dict()) and not optimizer.state
    assert "already updated" not in str(refusal.value)
    assert {type(x.grad) for x in model.parameters()} == {torch.Tensor, type(None)}

    model, optimizer = build()
    train(model, optimizer, range(2))
    with pytest.raises(RuntimeError, match=f"{MISTAKES[mistake]}.*already updated"):
        mistake(model, optimizer)
    assert max(entry["step"] for entry in optimizer.state.values()) == 3


def test_a_waiting_gradient_may_be_read_and_copied():
    model, optimizer = build()
    model(0).backward()
    grad = model.head.bias.grad
    for found in (grad.data, grad * 1, copy.deepcopy(grad), pickle.loads(pickle.dumps(grad))):
        assert type(found) is torch.Tensor and torch.equal(found, grad)
    optimizer.step()
    assert type(grad) is torch.Tensor


def test_a_first_pass_that_fails_may_be_repeated():
    def out_of_memory(grad):
        raise MemoryError

    def loop(model, optimizer):
        with model.layers[0].weight.register_hook(out_of_memory), pytest.raises(MemoryError):
            model(0).backward()
        return train(model, optimizer)

    assert_exact(loop)


def test_a_gradient_that_comes_in_parts_only_later_is_an_error():
    model, optimizer = build(model=Network(reentrant=True))
    train(model, optimizer)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        (model(0) + model(1)).backward()


class Large(nn.Sequential):
    """Its gradients take more memory than a trial may add."""

    reentrant = False

    def __init__(self):
        super().__init__(*(nn.Linear(1024, 1024) for _ in range(6)))

    def forward(self, step):
        x = self[0](torch.ones(1, 1024))
        for layer in [*self, self[-1]]:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x.sum()


def test_the_first_step_keeps_its_gradients_only_where_that_is_free_or_needed(caplog):
    gc.collect()  # the scalers and graphs of other tests
    model = Large()
    assert train(*build("adamw", model), [0]) == 12
    assert train(*build("adafactor", model, beta1=None), [0]) < 6
    assert not caplog.records
    model.reentrant = True
    assert train(*build("adafactor", model, beta1=None), [0]) == 12
    assert "use_reentrant=False" in caplog.text
    model.reentrant = False
    _, optimizer = build("adafactor", model, beta1=None)
    with pytest.raises(RuntimeError, match="GradScaler"):
        scale(model, optimizer)
    assert not optimizer.state


def test_a_scaler_is_refused_in_time_though_the_collector_is_frozen(request):
    model, optimizer = build("adafactor", Large(), beta1=None)
    scaler = torch.amp.GradScaler("cpu")
    request.addfinalizer(gc.unfreeze)
    gc.freeze()
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    assert not optimizer.state


def test_a_plugin_needs_no_line_of_its_own_unless_it_reads_all_gradients():
    class Normalised(optim_registry.Optimizer):
        lr: float = optim_registry.option(default=0.1, help="The rate.")

        @staticmethod
        def rule(x, o):
            x.weight -= o.lr * x.grad / (1 + tensor_sum(x.grad**2))

    class Peeking(Normalised):
        def before_update(self):
            self.norm = sum(x.grad.norm() for x in self.param_groups[0]["params"])

    models = Network(), Network()
    left = [
        train(model, Normalised(model.parameters(), in_backward=in_backward, fused=False))
        for model, in_backward in zip(models, (False, True), strict=True)
    ]
    assert same(models[0].state_dict(), models[1].state_dict()) and left[1] < left[0]
    with pytest.raises(RuntimeError, match="Peeking with these options"):
        Peeking(Network().parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match='variance="steps"'):
        build("auto_adam", variance="examples")


@pytest.mark.parametrize("name", OPTIONS)
def test_a_subclass_of_any_rule_that_may_read_all_gradients_is_refused(name):
    class Peeking(optim_registry.get(name)):
        def before_update(self):
            super().before_update()

    with pytest.raises(RuntimeError, match="Peeking with these options"):
        Peeking([torch.ones(1)], in_backward=True)


def test_a_hook_that_is_added_later_still_gets_each_gradient_first():
    def clamp(weight):
        weight.grad.clamp_(-0.01, 0.01)

    results = []
    for in_backward in (True, False):
        model, optimizer = build(in_backward=in_backward)
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(clamp)
        train(model, optimizer)
        results.append(snapshot(optimizer)[0])
        model(0).backward()
        assert (gradients(model) < 10) == in_backward
    assert same(*results)
