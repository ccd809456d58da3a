"""What each rank runs and asserts in the sharding tests: `python jobs.py SCENARIO[,...] FOLDER`."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import optim_registry
from optim_registry.sweeps import row_max, tensor_max, tensor_sum
from optim_registry.testing.case import Case, available_backends, error, noise, run, same, set_grads
from settings import OPTIONS
from sharding import muon_jobs, storage_jobs
from sharding.scenarios import serve

# More settings that change what is summed.
VARIANTS = [
    *OPTIONS.items(),
    ("adafactor", {"factor_by": "channels"}),
    ("muon", {"use_muon": True}),
    ("auto_adam", {"tune_momentum": True, "ewma": 0.5}),
]


def my_share():
    """Which part of each batch this rank trains on, and of how many."""
    return dist.get_rank(), dist.get_world_size()


def line_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def square_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def network():
    """Shards of this are uneven, and on the last rank some are empty."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 1, 1), nn.Flatten()
    return nn.Sequential(*convolutions, nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 7))


def whole(model):
    return [w.full_tensor() if isinstance(w, DTensor) else w.detach() for w in model.parameters()]


def loss(model, step, part=0, parts=1):
    x = noise((8, 3, 6, 6), step).chunk(parts)[part].to(next(model.parameters()).dtype)
    return (model(x).float() - x.flatten(1)[:, :7]).square().mean()


def train(model, optimizer, steps, *share):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, *share).backward()
        optimizer.step()
    return model


def build(name, params, options, **extra):
    return optim_registry.create(
        name, params, **{"lr": 0.02, "weight_decay": 0.01} | options | extra
    )


def alone(name, options, steps=6, new_rate_at=None):
    model = network()
    optimizer = build(name, model, options)
    for step in range(steps):
        if step == new_rate_at:
            optimizer.param_groups[0]["lr"] = 0.05
        train(model, optimizer, [step])
    return whole(model)


def check(label, ours, theirs, start=None):
    distance = error(ours, theirs, start or whole(network()))
    print(f"{label}: {distance:.1e}")
    assert distance < 1e-4, label


def check_placements(mesh):
    """Every way to split matrices and kernels over the mesh, on every back end."""
    shapes = [(5, 3, 3, 3), (1, 7), (9, 20), (5,), (4, 3, 1, 1)]
    splits = list(itertools.product([Shard(0), Shard(1), Shard(-1), Replicate()], repeat=mesh.ndim))
    splits = splits if mesh.ndim == 1 else [splits[i] for i in (1, 2, 4, 12)]
    for (name, options), (i, split) in itertools.product(VARIANTS, enumerate(splits)):
        for backend in available_backends(quick=i > 0 or mesh.ndim > 1):
            case = Case(name, options | {"lr": 0.02}, backend)

            def spread(x, split=split):
                own = [Shard(p.dim % x.ndim) if p.is_shard() else p for p in split]
                return distribute_tensor(x.detach().clone(), mesh, own, src_data_rank=None)

            plain = case.weights(shapes)
            sharded = [nn.Parameter(spread(w)) for w in plain]
            with case.active():
                optimizer = case.build(sharded)
                for step in range(2):
                    set_grads(plain, step)
                    for ours, theirs in zip(sharded, plain, strict=True):
                        ours.grad = spread(theirs.grad)
                        if split == (Replicate(),):
                            ours.grad = DTensor.from_local(theirs.grad / 2, mesh, [Partial()])
                    optimizer.step()
            assert optimizer.backends == (backend,)
            reference = run(case.reference(plain), range(2))
            check(f"{name} {split} {backend}", [w.full_tensor() for w in sharded], reference, plain)


def placements_on_a_line(folder):
    check_placements(line_mesh())


def placements_on_a_square(folder):
    check_placements(square_mesh())


def check_fsdp2(mesh, share, before=lambda model: None, **policies):
    for name, options in VARIANTS:
        model = network()
        before(model)
        fully_shard(model, mesh=mesh, **policies)
        optimizer = build(name, model, options, fused=True)
        check(
            f"FSDP2 {name} {mesh}",
            whole(train(model, optimizer, range(6), *share)),
            alone(name, options),
        )


def fsdp2_only(folder):
    check_fsdp2(line_mesh(), my_share())


def fsdp2_with_cpu_offload(folder):
    check_fsdp2(line_mesh(), my_share(), offload_policy=CPUOffloadPolicy(pin_memory=False))


def hsdp(folder):
    check_fsdp2(square_mesh(), my_share())


def fsdp2_over_tensor_parallelism(folder):
    mesh, plan = square_mesh(), {"4": ColwiseParallel(), "6": RowwiseParallel()}
    share = mesh["data"].get_local_rank(), 2
    check_fsdp2(mesh["data"], share, lambda model: parallelize_module(model, mesh["tensor"], plan))


def in_backward_under_fsdp2(folder):
    """With a layer that runs twice, and a pass that only accumulates, with or without exchange."""
    mesh = line_mesh()

    def trained(name, dtype, in_backward):
        model = network()
        twice = nn.Linear(7, 7)
        model.extend([twice, nn.Tanh(), twice]).to(dtype)
        for part in (model[4], model[6], twice, model):
            fully_shard(part, mesh=mesh)
        optimizer = build(name, model, OPTIONS[name], in_backward=in_backward)
        for step in range(3):
            optimizer.zero_grad()
            model.set_requires_gradient_sync(step != 1)
            with optimizer.accumulating():
                loss(model, 9, *my_share()).backward()
            model.set_requires_gradient_sync(True)
            loss(model, step, *my_share()).backward()
            assert (model[4].weight.grad is None) == (in_backward and step > 0)
            optimizer.step()
        return model, optimizer

    for name, dtype in [("adafactor", torch.float32), ("adamw", torch.bfloat16)]:
        (theirs, _), (ours, optimizer) = (trained(name, dtype, x) for x in (False, True))
        assert same(whole(ours), whole(theirs)), name
    for foreach in (None, True):
        optimizer.zero_grad()
        loss(ours, 3, *my_share()).backward()
        nn.utils.clip_grad_norm_(ours.parameters(), 1.0, foreach=foreach)
        with pytest.raises(RuntimeError, match="max_grad_norm=0"):
            optimizer.step()


def in_backward_refuses_gradients_that_are_averaged_later(folder):
    cpu = torch.device("cpu")
    for wrap in (
        nn.parallel.DistributedDataParallel,
        lambda model: FullyShardedDataParallel(model, device_id=cpu),
    ):
        model = wrap(network())
        optimizer = build("adamw", model, {}, in_backward=True)
        with pytest.raises(RuntimeError, match="Use FSDP2"):
            loss(model, 0, *my_share()).backward()
        assert not optimizer.state


def collectives_do_not_grow_with_depth(folder):
    mesh = line_mesh()
    for name, options in OPTIONS.items():
        counts = []
        for depth in (10, 100):
            model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)))
            optimizer = build(name, fully_shard(model, mesh=mesh), options)
            for weight in model.parameters():
                weight.grad = torch.ones_like(weight)
            optimizer.step()
            with torch.profiler.profile() as profile:
                optimizer.step()
            calls = [event.name for event in profile.events() if event.name.startswith("gloo:")]
            assert name == "muon" or set(calls) <= {"gloo:all_reduce"}
            counts.append(len(calls))
        print(f"collectives of {name}: {counts}")
        assert counts[0] == counts[1] <= 4 and bool(counts[0]) != optimizer.elementwise


def resting_weights_with_a_rank_in_plain_torch(folder):
    """Other weights lack a gradient on each step, and the ranks do not share a back end."""
    mesh, shapes = line_mesh(), [(5, 7), (9,), (5, 7), (4, 6), (3,)]
    for name, options in OPTIONS.items():
        case = Case(name, options | {"lr": 0.02}, "torch" if dist.get_rank() else "numba")
        start = case.weights(shapes)
        reference = case.reference(start)
        sharded = [nn.Parameter(distribute_tensor(w.detach(), mesh, [Shard(0)])) for w in start]
        optimizer = case.build(sharded)
        for step in range(4):
            set_grads(run(reference, []), step)
            for i, (ours, theirs) in enumerate(zip(sharded, run(reference, []), strict=True)):
                ours.grad = distribute_tensor(theirs.grad.float(), mesh, [Shard(0)])
                if (i + step) % 3 == 0:
                    ours.grad = theirs.grad = None
            optimizer.step()
            reference.step()
        check(name, [w.full_tensor() for w in sharded], run(reference, []), start)


def a_folded_clip_takes_the_whole_norm(folder):
    """Uneven and empty shards, beside a weight that every rank holds whole."""
    mesh, share = line_mesh(), my_share()
    for name in ("adamw", "adagrad_clip", "muon"):
        sharded, plain = fully_shard(network(), mesh=mesh), network()
        extras = [nn.Parameter(torch.ones(3)) for _ in range(2)]
        ours, theirs = (
            build(name, [*model.parameters(), extra], OPTIONS[name])
            for model, extra in zip((sharded, plain), extras, strict=True)
        )
        for step in range(3):
            for optimizer in (ours, theirs):
                optimizer.zero_grad()
            (loss(sharded, step, *share) + extras[0].square().sum() / 9).backward()
            (loss(plain, step) + extras[1].square().sum() / 9).backward()
            expected = nn.utils.clip_grad_norm_(theirs.param_groups[0]["params"], 0.1)
            assert ours.clip_grad_norm(0.1) == pytest.approx(float(expected), rel=1e-5)
            ours.step()
            theirs.step()
        check(f"clipped {name}", whole(sharded), whole(plain))
    flat = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    with pytest.raises(RuntimeError, match=r"model\.clip_grad_norm_"):
        build("adamw", flat, {}).clip_grad_norm(1)


def state_is_described_only_once_sharded_and_asking_changes_nothing(folder):
    mesh, share = line_mesh(), my_share()
    for name, options in OPTIONS.items():
        model = network()
        assert not build(name, model, options).state_dict()["state"]
        optimizer = build(name, fully_shard(model, mesh=mesh), options)
        entries = optimizer.state_dict()["state"]
        assert len(entries) == len(whole(model)) and not optimizer.state
        for value in (x for entry in entries.values() for x in entry.values()):
            assert not getattr(value, "ndim", 0) or isinstance(value, DTensor)
        get_state_dict(model, optimizer)
        check(name, whole(train(model, optimizer, range(6), *share)), alone(name, options))


class Anchored(optim_registry.Optimizer):
    """Takes maxima, and has state that starts from the weight."""

    lr: float = optim_registry.option(default=0.1, help="Learning rate.")

    @staticmethod
    def rule(x, o):
        x.as_matrices("channels")
        scale = 9 + row_max(x.grad - 5) + tensor_max(x.weight - 3) + tensor_sum(x.grad) / x.size
        x.weight += (x.state("anchor", initial=x.weight) - x.weight) / 2 - o.lr * x.grad / scale


def maxima_and_copies_of_the_weight(folder):
    mesh, shapes = line_mesh(), [(5, 7), (1, 9), (6, 1)]
    for backend, split in itertools.product(available_backends(), [Shard(0), Shard(1)]):
        with Case("", {}, backend).active() as case:
            start, alone = case.weights(shapes), Anchored(case.weights(shapes), fused=False)
            sharded = [
                nn.Parameter(distribute_tensor(w.detach().clone(), mesh, [split])) for w in start
            ]
            optimizer = Anchored(sharded, fused=backend != "torch")
            for step in range(2):
                for ours, theirs in zip(sharded, run(alone, [step]), strict=True):
                    ours.grad = distribute_tensor(theirs.grad, mesh, [split])
                optimizer.step()
        check(f"{backend} {split}", [w.full_tensor() for w in sharded], run(alone, []), start)


def ddp_replicas_stay_equal(folder):
    share = my_share()
    for (name, options), dtype in itertools.product(
        OPTIONS.items(), [torch.float32, torch.bfloat16]
    ):
        model = nn.parallel.DistributedDataParallel(
            network().to(dtype), gradient_as_bucket_view=True
        )
        torch.manual_seed(share[0])
        mine, both = whole(train(model, build(name, model, options), range(50), *share)), [0, 0]
        dist.all_gather_object(both, mine)
        assert same(*both) and not same(mine, whole(network().to(dtype))), name


def per_example_variance_under_ddp(folder):
    results = []
    for distributed, share in [(True, my_share()), (False, (0, 1))]:
        model = network()
        optimizer = optim_registry.AutoAdam.published(model, ewma=0.5, lr=0.1)
        wrapped = nn.parallel.DistributedDataParallel(model) if distributed else model
        with mock.patch.object(dist, "is_initialized", return_value=distributed):
            for step in range(4):
                optimizer.zero_grad()
                loss(wrapped, step, *share).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
        assert all(state["examples"] == 8 for state in optimizer.state.values())
        results.append(whole(model))
    check("per-example variance under DDP", *results)


def flat_shards(wrap, label):
    """`wrap` returns a function that takes one step, and one that returns the whole weights."""
    for name, options in OPTIONS.items():
        if name in ("adagrad", "adamw", "lion"):
            step, weights = wrap(name, options)
            for i in range(6):
                step(i)
            check(f"{label} {name}", weights(), alone(name, options))
        else:
            with pytest.raises(RuntimeError, match="FSDP2"):
                wrap(name, options)[0](0)


def fsdp1_is_exact_or_refused(folder):
    share = my_share()
    for original in (True, False):

        def wrap(name, options, original=original):
            model = FullyShardedDataParallel(
                network(), device_id=torch.device("cpu"), use_orig_params=original
            )
            optimizer = build(name, model, options)

            def weights():
                with FullyShardedDataParallel.summon_full_params(model):
                    return copy.deepcopy(whole(model))

            return lambda i: train(model, optimizer, [i], *share), weights

        flat_shards(wrap, "FSDP1")


def save(folder):
    mesh, share = line_mesh(), my_share()
    for name, options in OPTIONS.items():
        model = fully_shard(network(), mesh=mesh)
        optimizer = build(name, model, options)
        state = get_state_dict(train(model, optimizer, range(3), *share), optimizer)
        dcp.save(dict(zip(("model", "optimizer"), state, strict=True)), checkpoint_id=folder / name)


def load(folder):
    """Go on from `save` at another rate. One rank alone loads into plain tensors."""
    mesh, share = line_mesh() if dist.get_world_size() > 1 else None, my_share()
    for name, options in OPTIONS.items():
        model = fully_shard(network(), mesh=mesh) if mesh else network()
        optimizer = build(name, model, options, lr=0.05)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / name)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        optim_registry.resume(optimizer)
        ours = whole(train(model, optimizer, range(3, 6), *share))
        check(f"{name} loaded on {share[1]}", ours, alone(name, options, new_rate_at=3))


def zero(folder):
    import deepspeed

    def wrap(name, options):
        model = network()
        config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True}
        config |= {"zero_optimization": {"stage": 2}, "gradient_clipping": 0}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=build(name, model, options), config=config
        )

        def step(i):
            engine.backward(loss(engine, i, *my_share()))
            engine.step()

        return step, lambda: whole(model)

    # DeepSpeed would compile a C++ extension for shared memory. Without it, it uses gloo.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        flat_shards(wrap, "ZeRO-2")


if __name__ == "__main__":
    serve(globals() | storage_jobs.SCENARIOS | muon_jobs.SCENARIOS)
