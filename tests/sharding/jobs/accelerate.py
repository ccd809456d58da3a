"""A loop under Accelerate's FSDP2, saved on some ranks and resumed on others."""

import os

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState

import optim_registry_accelerate
from settings import OPTIONS
from sharding.training import alone, check, loss, network, whole


def force_fsdp2(accelerator, kind):
    """On a CPU, Accelerate would fall back to DDP."""
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=kind, cpu_ram_efficient_loading=False
    )
    accelerator.state.distributed_type, accelerator.state.fsdp_plugin = DistributedType.FSDP, plugin
    PartialState().distributed_type = DistributedType.FSDP
    del os.environ["ACCELERATE_USE_FSDP"]


def loop(folder, resume):
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        for name, options in OPTIONS.items():
            AcceleratorState._reset_state(True)
            accelerator = Accelerator(cpu=True)
            force_fsdp2(accelerator, kind)
            rate = {"lr": 0.05} if resume else {"lr": 0.02, "weight_decay": 0.01}
            model, optimizer = optim_registry_accelerate.prepare(
                accelerator, name, network(), **options | rate
            )
            assert hasattr(model[0].weight, "device_mesh") and not optimizer.state
            if resume:
                optim_registry_accelerate.resume(accelerator, folder / kind / name, optimizer)
            for step in range(3, 6) if resume else range(3):
                optimizer.zero_grad()
                accelerator.backward(
                    loss(model, step, accelerator.process_index, accelerator.num_processes)
                )
                optimizer.step()
            if resume:
                check(f"{name} {kind}", whole(model), alone(name, options, new_rate_at=3))
            else:
                accelerator.save_state(folder / kind / name)


def save(folder):
    loop(folder, resume=False)


def resume(folder):
    loop(folder, resume=True)
