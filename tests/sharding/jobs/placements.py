"""Weights that are placed on a mesh by hand, with no model."""

import itertools

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import optim_registry
from optim_registry.sweeps import row_max, tensor_max, tensor_sum
from optim_registry.testing.case import Case, available_backends, run, set_grads
from settings import OPTIONS
from sharding.training import VARIANTS, check, line_mesh, square_mesh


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


def on_a_line(folder):
    check_placements(line_mesh())


def on_a_square(folder):
    check_placements(square_mesh())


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
