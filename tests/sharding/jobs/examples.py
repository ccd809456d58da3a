"""Scenarios for the test of `scenarios.py` itself."""

import torch.distributed as dist


def broken(folder):
    assert dist.get_rank() == 0, "only rank 1 fails"


def sound(folder):
    print("all is well")
