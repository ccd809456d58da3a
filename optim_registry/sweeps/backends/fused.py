"""What the two compiled back ends share: the tables that change from step to step."""

from __future__ import annotations

import abc
import struct
from collections.abc import Sequence

import numpy as np
import torch

from ..compiler import storage
from ..compiler.schedule import FIRST_STATE_OPERAND, GRAD_OPERAND, WEIGHT_OPERAND, Buffer
from ..runtime import memory
from ..runtime.batch import Batch, Form, Member, Options, Update
from .tables import INPUTS, RESTING, Table, Tiling

_Operands = list[list[torch.Tensor]]


class FusedBatch(Batch):
    """Runs sweeps over raw addresses. A tensor in an order that no kernel reads is copied.

    Attributes:
        inputs, facts: An `Inputs` and a `Facts` for each member.
        scalars: A row of float64 for each cohort.
        changing: One array that holds both `inputs` and `scalars`.
    """

    tiling: Tiling
    scratch: torch.Tensor

    def __init__(self, form: Form, members: Sequence[Member]) -> None:
        super().__init__(form, members)
        self.facts: Table = np.array([member.facts for member in members], np.int64)
        count, width = len(members), INPUTS.first_address + len(self.schedule.operands)
        self.changing: Table = np.zeros(count * (width + self.schedule.scalar_count), np.int64)
        self.inputs: Table = self.changing[: count * width].reshape(count, width)
        scalars = self.changing[count * width :].view(np.float64)
        self.scalars = scalars.reshape(count, self.schedule.scalar_count)
        self._scalar_bytes = scalars.data
        self._row = struct.Struct(f"{self.schedule.scalar_count}d")
        self._cohorts = self.inputs[:, INPUTS.cohort]
        self._grad_addresses = self.inputs[:, INPUTS.first_address + GRAD_OPERAND]
        #: The operands after the state, such as a transit. They may be new on each step.
        kept = FIRST_STATE_OPERAND + len(storage.tensors(form.program))
        self._passing = range(kept, len(self.schedule.operands))
        self.factor_column = factor.number if (factor := self.schedule.factor) else None
        #: The arguments of the last `_write_inputs`, while the table still holds them.
        self._written: tuple[Sequence[int], ...] | None = None
        #: The slot and operand of each tensor that goes through a copy.
        self._copied: set[tuple[int, int]] = set()

    def _point_at(self, tensor: torch.Tensor, slot: int, operand: int) -> None:
        self._written = None
        self.inputs[slot, INPUTS.first_address + operand] = memory.address(tensor, self.form.device)

    def bind(self, slot: int, operands: Sequence[torch.Tensor]) -> None:
        layout = self.members[slot].layout
        for number, tensor in enumerate(operands):
            if number >= FIRST_STATE_OPERAND or memory.is_readable(tensor, layout):
                self._point_at(tensor, slot, number)
                self._copied.discard((slot, number))
            else:
                self._copied.add((slot, number))

    def run(self, update: Update, options: Options) -> None:
        operands = given = self.local_operands(update)
        if self._copied:
            operands = self._with_copies(update.slots, given)
        scalars = self.scalars_of(update, options)
        inputs = update.slots, scalars.cohorts, list(map(memory.data_ptr, operands[GRAD_OPERAND]))
        if inputs != self._written:  # allocators tend to give gradients the same places again
            self._write_inputs(*inputs)
        for number in self._passing:
            addresses = list(map(memory.data_ptr, operands[number]))
            self.inputs[update.slots, INPUTS.first_address + number] = addresses
        for cohort, row in enumerate(scalars.rows):  # numpy takes several times as long
            self._row.pack_into(self._scalar_bytes, cohort * self._row.size, *row)
        if self.factor_column is not None:
            self.set_factor(update.factor)
        self.begin(update)
        self.launch()
        if self._copied:
            for weight, copy in zip(given[WEIGHT_OPERAND], operands[WEIGHT_OPERAND], strict=True):
                if copy is not weight:
                    weight.detach().copy_(copy)

    def _write_inputs(self, slots: Sequence[int], cohorts: Sequence[int], grads: list[int]) -> None:
        self._written = None  # in case of an interrupt
        rows: slice | Table = slice(None)
        if len(slots) < len(self.members):
            self._cohorts[:] = RESTING
            rows = np.array(slots)
        self._cohorts[rows] = cohorts
        self._grad_addresses[rows] = grads
        self._written = slots, cohorts, grads

    def _with_copies(self, slots: Sequence[int], given: _Operands) -> _Operands:
        """The operands, with a readable copy of each tensor that needs one."""
        operands = [items.copy() for items in given]
        for number in (WEIGHT_OPERAND, GRAD_OPERAND):
            for index, slot in enumerate(slots):
                if (slot, number) in self._copied:
                    copy = memory.readable_copy(given[number][index], self.members[slot].layout)
                    self._point_at(copy, slot, number)
                    operands[number][index] = copy
        return operands

    def set_factor(self, factor: torch.Tensor | float) -> None:
        """Have the next launch multiply the gradients by `factor`."""
        self.scalars[:, self.factor_column] = float(factor)

    @abc.abstractmethod
    def launch(self) -> None:
        """Run every sweep, now that the tables are filled in."""

    def allocate_scratch(self, size: int) -> None:
        """Make `scratch`. It starts as zeros, since a resting member's sums are all-reduced too."""
        with memory.really():
            self.scratch = torch.zeros(size, dtype=self.schedule.dtype, device=self.form.device)

    def sums(self, buffer: Buffer) -> list[torch.Tensor]:
        """One buffer's values, for every member."""
        return [self.scratch[self.tiling.whole(buffer)]]
