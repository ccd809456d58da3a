"""Training with state in bfloat16 and in 8 bits, against float32."""

from __future__ import annotations

import argparse
import functools
import statistics
from typing import Any, NamedTuple

import optim_registry

from .tasks import FINE_TUNING, TASKS, train
from .timing import publish, table

SEEDS = range(3)
STORAGES = "float32", "bfloat16", "int8"


class Recipe(NamedTuple):
    from_scratch: float  # the rate
    fine_tuning: float
    options: dict[str, Any]


RECIPES = {
    "adamw": Recipe(3e-3, 5e-5, {}),
    "adagrad_clip": Recipe(3e-2, 2e-4, {"grad_clip": 1.0}),
}


def mean_score(task: str, name: str, state_dtype: str) -> float:
    recipe = RECIPES[name]
    rate = recipe.fine_tuning if task in FINE_TUNING else recipe.from_scratch
    build = functools.partial(
        optim_registry.create, name, lr=rate, state_dtype=state_dtype, **recipe.options
    )
    return statistics.mean(train(task, build, "warm-up and decay", seed) for seed in SEEDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    rows = []
    for task in parser.parse_args().tasks:
        for name in RECIPES:
            exact, *narrow = (mean_score(task, name, state_dtype) for state_dtype in STORAGES)
            rows.append([task, name, f"{exact:.4g}", *(f"{x / exact - 1:+.2%}" for x in narrow)])
            print(*rows[-1], flush=True)
    method = (
        f"Means of {len(SEEDS)} seeds, with a warm-up and a linear decay. The score is accuracy "
        "for `mlp` and `cnn`, and otherwise the validation loss. `factorisation` and `denoiser` "
        "have only small tensors, whose state stays float32."
    )
    publish("storage_quality", f"{method}\n\n{table(['Task', 'Optimizer', *STORAGES], rows)}")


if __name__ == "__main__":
    main()
