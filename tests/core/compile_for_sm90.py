"""Compile every optimizer's Triton kernels for an H100, on a machine that needs no GPU."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget

from optim_registry.sweeps import backends
from optim_registry.testing.case import Case, run
from settings import OPTIONS


class Target:
    get_current_device = get_current_stream = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))


def compile_only(kernel, *args, launch=triton.JITFunction.run, **options):
    compiled = launch(kernel, *args, **options | {"warmup": True})
    assert compiled.asm["cubin"] and "atom." not in compiled.asm["ptx"]
    code.add(compiled.asm["ptx"])


triton.runtime.driver.set_active(Target())
triton.JITFunction.run = compile_only
backends.FOR_DEVICE["cpu"] = "triton"
for name, options in OPTIONS.items():
    for dtype in (torch.float32, torch.bfloat16):
        case, code = Case(name, options, "numba"), set()
        run(case.build(case.weights([(300, 520)], dtype)), range(1))
        wide = sum(len(re.findall(r"ld\.global\S*\.v4", ptx)) for ptx in code)
        assert wide
        print(f"{name} {dtype}: {len(code)} kernels, {wide} 16-byte loads")

case = Case("adafactor", {}, "numba")
kernel = case.weights([(8, 8, 3, 3)])[0].detach().to(memory_format=torch.channels_last)
odd = case.weights([(8, 6, 3, 3), (9, 4, 5, 5), (7,)], torch.float16) + case.weights(
    [(3,)], torch.float64
)
run(case.build([kernel, *odd]), range(1))
