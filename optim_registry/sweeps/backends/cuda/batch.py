"""A batch on a GPU: one Triton launch for each stage, over every tensor of the batch."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ...compiler.schedule import Buffer, Sweep
from ...runtime import memory
from ...runtime.batch import Batch, Form, Member
from ...runtime.layout import Stack, swept
from ..fused import FusedBatch
from ..tables import GEOMETRY, STORAGE, Table, Tiling, partials, starts
from . import blocks, codegen
from .blocks import Block
from .codegen import SLOT_SHIFT, VARIANT_SHIFT, Variant
from .stages import Stage, stages


@functools.cache
def _compile(source: str) -> Any:
    # Triton reads a kernel's text back through `inspect`, which consults this cache.
    name = f"<optim_registry stage {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)  # noqa: S102 - generated from a schedule alone
    # Triton would otherwise compile again whenever a table's alignment changes.
    return triton.jit(scope["stage"], do_not_specialize=list(codegen.PARAMETERS))


class Launch(NamedTuple):
    """A stage's kernel and its jobs, one for each program. There may be none on this rank."""

    kernel: Any
    variants: list[Variant]
    jobs: torch.Tensor
    finishes: tuple[Sweep, ...]


class TritonBatch(FusedBatch):
    """Keeps its tables on the device. Each step uploads only addresses and scalars.

    Attributes:
        blocks: For each member, its block in each sweep.
        launches: Those of one step.
    """

    def __init__(self, form: Form, members: Sequence[Member]) -> None:
        super().__init__(form, members)
        own_stages = stages(self.schedule, form.sharding is not None)
        self._tasks = [task for stage in own_stages for task in stage.tasks]
        self.schedule = self.schedule._replace(sweeps=tuple(task.sweep for task in self._tasks))
        self._warps = blocks.TUNING.warps
        self._factor_on_device: torch.Tensor | None = None

        kinds = [(x.layout.stack, x.address % memory.ALIGNMENT == 0) for x in members]
        blocks_of = {kind: self._choose_blocks(*kind) for kind in set(kinds)}
        cuts_of = {
            (stack, aligned): [
                block.cut(swept(stack, sweep.level))
                for block, sweep in zip(own, self.schedule.sweeps, strict=True)
            ]
            for (stack, aligned), own in blocks_of.items()
        }
        self.blocks = [blocks_of[kind] for kind in kinds]
        stacks = [member.layout.stack for member in members]
        self.tiling = Tiling(self.schedule, stacks, [cuts_of[kind] for kind in kinds])
        self.allocate_scratch(self.tiling.shared_size)

        with memory.really(), self._on_device():
            self._changing = self._upload(self.changing).clone()
            fixed = self.tiling.geometry, self.tiling.storage, self.facts
            scalars = self._changing[self.inputs.size :].view(torch.float64)
            self._scalars_on_device = scalars.view(self.scalars.shape)
            self._tables = *map(self._upload, fixed), self._changing, scalars, self.scratch
            self.launches, first_sweep = [], 0
            for stage in own_stages:
                self.launches.append(self._prepare(stage, first_sweep))
                first_sweep += len(stage.tasks)
                # An empty grid compiles and loads a kernel, so that a failure precedes any update.
                self._start(self.launches[-1], programs=0)

    def _choose_blocks(self, stack: Stack, aligned: bool) -> list[Block]:
        """A member's block in each sweep."""
        chosen, counts = [], dict[Buffer, int]()
        for sweep, folds, _ in self._tasks:
            own = swept(stack, sweep.level)
            most = max((counts[fold[0]] for fold in folds), default=0)
            chosen.append(blocks.block(sweep, own, aligned, most))
            for buffer, _ in sweep.sums:
                counts[buffer] = partials(sweep, buffer, chosen[-1].cut(own).counts)
        return chosen

    def _prepare(self, stage: Stage, first_sweep: int) -> Launch:
        variants, jobs = list[Variant](), [np.zeros(0, np.int64)]
        for number, task in enumerate(stage.tasks, first_sweep):
            tiles = self.tiling.geometry[:, number, GEOMETRY.tiles]
            if task.only_folds:  # a single partial is its own sum
                parts = self.tiling.storage[:, task.folds[0][0].number, STORAGE.parts]
                tiles = np.where(parts == 1, 0, tiles)
            users: dict[Block, list[int]] = {}
            for slot in np.flatnonzero(tiles):
                users.setdefault(self.blocks[slot][number], []).append(int(slot))
            for block in sorted(users):
                jobs.append(_jobs(len(variants), np.array(users[block]), tiles[users[block]]))
                variants.append(Variant(number, task, block))
        text = codegen.source(self.schedule, variants, self.form.planar, hasattr(tl, "gather"))
        return Launch(_compile(text), variants, self._upload(np.concatenate(jobs)), stage.finishes)

    def _on_device(self) -> Any:
        device = self.form.device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def _pinned(self, table: Table) -> torch.Tensor:
        """A copy that torch keeps until the device has read it, so that the host need not wait."""
        host = torch.from_numpy(table)
        return host.pin_memory() if self.form.device.type == "cuda" else host

    def _upload(self, table: Table) -> torch.Tensor:
        return self._pinned(table).to(self.form.device, non_blocking=True)

    def _start(self, launch: Launch, programs: int) -> None:
        if launch.variants:
            launch.kernel[(programs,)](launch.jobs, *self._tables, num_warps=self._warps)

    def set_factor(self, factor: torch.Tensor | float) -> None:
        self._factor_on_device = None
        if isinstance(factor, torch.Tensor) and factor.device.type != "cpu":
            self._factor_on_device = factor  # to read it here would be to wait for it
        else:
            super().set_factor(factor)

    def launch(self) -> None:
        with self._on_device():
            self._changing.copy_(self._pinned(self.changing), non_blocking=True)
            if self._factor_on_device is not None:
                self._scalars_on_device[:, self.factor_column].copy_(self._factor_on_device)
            for launch in self.launches:
                self._start(launch, len(launch.jobs))
                for sweep in launch.finishes:
                    self.all_reduce(sweep, self.sums)


def _jobs(variant: int, slots: Table, tiles: Table) -> Table:
    """A job for each tile of each of these members."""
    tile = np.arange(tiles.sum()) - starts(tiles).repeat(tiles)
    jobs: Table = variant << VARIANT_SHIFT | slots.repeat(tiles) << SLOT_SHIFT | tile
    return jobs


def build(form: Form, members: Sequence[Member]) -> Batch:
    """The back end's entry point."""
    return TritonBatch(form, members)
