"""Compile the Triton kernels for a GPU that need not exist, and read their machine code.

    python machine_code.py ARCHITECTURE QUESTION...

prints one JSON object, with the answer to each question: a function of this file. Weights live on
the meta device, so a model of any size costs no memory.
This is a program of its own because Triton cannot compile once its interpreter is switched on.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

import optim_registry
from benchmarks.models import MODELS
from benchmarks.rules import OPTIONS
from optim_registry.sweeps import backends
from optim_registry.sweeps.compiler.levels import ELEMENT
from optim_registry.sweeps.runtime import memory

#: A transformer's and LoRA's shapes, all of which can be read 16 bytes at a time.
TYPICAL = [(50257, 768), (768, 3072), (768,), (16, 4096), (4096, 16)]
#: A ResNet's shapes, and odd ones beside the typical, so that kernels hold every kind of block.
MIXED = [*TYPICAL, (64, 3, 7, 7), (256, 256, 3, 3), (256, 64, 1, 1), (1000, 1001), (4099,)]
DTYPES = [torch.float32, torch.bfloat16]
TOOLS = next(Path(triton.__file__).parent.rglob("cuobjdump")).parent


def compile_without_a_gpu(architecture):
    """From now on a launch does nothing. Returns a function from a launch to its compiled code."""
    nothing = staticmethod(lambda *_: 0)
    if triton.__version__.startswith("2."):
        from triton.compiler import compiler

        target = "cuda", architecture
        compiler.CUDABackend.make_launcher_stub = nothing  # it would link against the driver

        def read_files(_, metadata):
            stem = Path(metadata).with_suffix("")
            files = {kind: Path(f"{stem}.{kind}").read_bytes() for kind in ("ptx", "cubin")}
            return SimpleNamespace(asm=files | {"ptx": files["ptx"].decode()})

        compiler.CompiledKernel = read_files
    else:
        from triton.backends.compiler import GPUTarget

        target = GPUTarget("cuda", architecture, 32)

    class Driver:
        get_current_device = get_current_stream = nothing
        get_current_target = staticmethod(lambda: target)

    if triton.__version__.startswith("2."):
        triton.runtime.driver._obj = Driver()
    else:
        triton.runtime.driver.set_active(Driver())
    run, arguments = triton.JITFunction.run, {}

    def remember(kernel, *args, **options):
        arguments[kernel] = args, options | {"warmup": True}

    def compiled(launch):
        args, options = arguments[launch.kernel]
        return run(launch.kernel, *args, **options)

    triton.JITFunction.run = remember
    backends.FOR_DEVICE["meta"] = "triton"
    return compiled


def step(name, weights, **options):
    """The batches of an optimizer that has taken one step."""
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    optimizer = optim_registry.create(name, weights, fused=True, **OPTIONS.get(name, {}) | options)
    optimizer.step()
    return optimizer._stepper.plan.batches


def launches(name, shapes, dtype, channels_last=False, **options):
    """The launches of one step."""
    weights = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    if channels_last:
        weights = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in weights]
    return [x for batch in step(name, weights, **options) for x in batch.launches if x.variants]


def resources(code):
    """The registers of each thread, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled": int(stack)}


def accesses(launch, code):
    """By their width in bytes: a thread's accesses in the PTX, and those that operands need.

    An operand needs 16-byte accesses, but a 16-bit one beside float32 state needs 8-byte ones.
    """
    found, needed = {8: 0, 16: 0}, {8: 0, 16: 0}
    for count, bits in re.findall(r"(?:ld|st)\.global\.v(\d)\.b(\d+)", code.asm["ptx"]):
        width = int(count) * int(bits) // 8
        found[width] = found.get(width, 0) + 1
    for _, task, block in launch.variants:
        if task.sweep.level == ELEMENT:
            sizes = [x.operand.dtype.itemsize for x in (*task.sweep.loads, *task.sweep.stores)]
            for size in sizes:
                width = memory.ALIGNMENT * size // max(sizes)
                needed[width] += -(-block.shape.size // 32 * size // width)
    return {"found": found, "needed": needed}


def launch_counts(compiled):
    """For each rule and dtype: the launches of a step on each model."""
    models = "gpt2", "llama_1b", "lora", "resnet50"
    return {
        f"{name} {dtype}": {x: len(launches(name, MODELS[x], dtype)) for x in models}
        for name, dtype in itertools.product(OPTIONS, DTYPES)
    }


def rules(compiled):
    """For each rule and dtype: its kernels' resources and accesses."""
    report = {}
    for name in OPTIONS:
        for dtype in DTYPES:
            kernels = []
            for launch in launches(name, MIXED, dtype):
                code = compiled(launch)
                kernels.append(resources(code) | {"atomics": "atom." in code.asm["ptx"]})
            report[f"{name} {dtype}"] = {
                "kernels": kernels,
                "accesses": [
                    accesses(launch, compiled(launch))
                    for launch in launches(name, TYPICAL, dtype)
                    if launch.variants[0].task.sweep.level == ELEMENT
                ],
            }
    for dtype in (torch.float16, torch.float64):
        shapes = [(8, 8, 3, 3), (8, 6, 2, 3), (9, 4, 5, 5), (7,)]
        for channels_last in (False, True):
            for launch in launches("adafactor", shapes, dtype, channels_last):
                assert compiled(launch).asm["cubin"]
    return report


def storages(compiled):
    """For narrow state, on an elementwise rule and on one with sums: launches and resources."""
    report = {}
    for name, state_dtype in itertools.product(["adamw", "adamp"], ["bfloat16", "int8"]):
        options = {"dtype": torch.bfloat16, "state_dtype": state_dtype}
        report[f"{name} {state_dtype}"] = {
            "launches": len(launches(name, MODELS["gpt2"], **options)),
            "kernels": [resources(compiled(x)) for x in launches(name, MIXED, **options)],
        }
    return report


def halves(compiled):
    """The resources of the sweeps around Muon's products, and their launches on GPT-2."""
    kernels = [resources(compiled(x)) for x in launches("muon", TYPICAL[1:], torch.bfloat16)]
    return {"kernels": kernels, "launches": len(launches("muon", MODELS["gpt2"], torch.bfloat16))}


def clips(compiled):
    """The launches and resources of a norm and of the step that applies its factor."""
    report = {}
    for name in ("adamw", "adagrad_clip"):
        weights = [torch.empty(shape, device="meta") for shape in MIXED]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        optimizer = optim_registry.create(name, weights, fused=True, **OPTIONS[name])
        optimizer.clip_grad_norm(1.0)  # a meta tensor has no value, so none can be read back
        optimizer.step()
        batches = optimizer._clipper._stepper.plan.batches + optimizer._stepper.plan.batches
        kernels = [resources(compiled(x)) for batch in batches for x in batch.launches]
        report[f"{name} clipped"] = {"launches": len(kernels), "kernels": kernels}
    return report


def thin(compiled):
    """The launches and resources of the widest matrix that is unrolled."""
    shapes = [(400_001, backends.MOST_THIN_COLUMNS)]
    kernels = [resources(compiled(x)) for x in launches("adamp", shapes, torch.float32)]
    return {"adamp thin": {"launches": len(kernels), "kernels": kernels}}


def features(compiled):
    """Narrow state, Muon, the folded clip and thin matrices."""
    return storages(compiled) | {"muon": halves(compiled)} | clips(compiled) | thin(compiled)


def shards(compiled):
    """The elements of an access, for each shard of ResNet-50 on the first of two ranks."""
    shapes = [(-(-shape[0] // 2), *shape[1:]) for shape in MODELS["resnet50"]]
    shapes += [(101,), (3, 7)]
    first = launches("adagrad_clip", shapes, torch.float32)[0]
    vectors = {"odd": [], "even": []}
    weights = [torch.empty(shape, device="meta") for shape in shapes]
    for weight, blocks in zip(weights, step("adagrad_clip", weights)[0].blocks, strict=True):
        vectors["odd" if weight.numel() % 4 else "even"].append(blocks[0].vector)
    return vectors | {"wide_loads": compiled(first).asm["ptx"].count("ld.global.v4")}


def growth(compiled):
    """How many kernels serve one, two, three and four vectors."""
    steps = [launches("adagrad_clip", [(4096,)] * count, torch.float32) for count in range(1, 5)]
    return {"kernels": len({compiled(launch).asm["cubin"] for x in steps for launch in x})}


def debug(compiled):
    """The overflow checks of a step that rounds stochastically, and of one that does not."""
    checks = {}
    for label, dtype in (("rounded", torch.bfloat16), ("exact", torch.float32)):
        (launch,) = launches("adagrad", [(4096,)], dtype)
        checks[label] = compiled(launch).asm["ttir"].count("overflow detected")
    return checks


if __name__ == "__main__":
    architecture, *questions = sys.argv[1:]
    compile_launch = compile_without_a_gpu(int(architecture))
    print(json.dumps({name: globals()[name](compile_launch) for name in questions}))
