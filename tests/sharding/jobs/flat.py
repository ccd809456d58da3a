"""FSDP1 and ZeRO, which give the optimizer flat pieces of the weights."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from settings import OPTIONS
from sharding.training import alone, build, check, loss, my_share, network, train, whole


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
                    return whole(model)

            return lambda i: train(model, optimizer, [i], *share), weights

        flat_shards(wrap, "FSDP1")


def zero_2_is_exact_or_refused(folder):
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
