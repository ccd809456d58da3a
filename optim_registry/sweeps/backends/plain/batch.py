"""A batch in plain torch: its members, sorted into packs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...compiler.schedule import GRAD_OPERAND, Buffer
from ...compiler.tracing import WEIGHT
from ...runtime.batch import Batch, Form, Member, Options, Update
from ...runtime.layout import kept, swept
from .pack import Pack


class PlainBatch(Batch):
    """Interprets each sweep with torch's operators."""

    def __init__(self, form: Form, members: Sequence[Member]) -> None:
        super().__init__(form, members)
        self._draws_bits = form.stochastic or form.program.state_dtype != "float32"
        self._factor = self.schedule.factor
        self._salts: dict[int, torch.Tensor] = {}

    def _salt(self, slot: int) -> torch.Tensor:
        if slot not in self._salts:
            salt, device = self.members[slot].facts.salt, self.form.device
            self._salts[slot] = torch.full((), salt, dtype=torch.int32, device=device)
        return self._salts[slot]

    def _packs(self, update: Update, options: Options) -> list[tuple[Update, Pack]]:
        """Each pack, and its part of the update."""
        scalars, operands = self.scalars_of(update, options), self.local_operands(update)
        rows: list[list[Any]] = list(map(list, scalars.rows))
        if self._factor is not None:
            for row in rows:
                row[self._factor.number] = update.factor
        indices_by_kind = defaultdict[Any, list[int]](list)
        for index, slot in enumerate(update.slots):
            member, kind = self.members[slot], [scalars.cohorts[index]]
            if not self.form.real or member.overlaps:
                kind.append(slot)  # it stays alone
            indices_by_kind[(member.shape, member.layout.shape, *kind)].append(index)
        found = []
        for indices in indices_by_kind.values():
            own = update.of(indices)
            pack = Pack(
                self.form,
                [[items[index] for index in indices] for items in operands],
                self.members[own.slots[0]].facts,
                list(map(self._salt, own.slots)) if self._draws_bits else [],
                rows[scalars.cohorts[indices[0]]],
            )
            found.append((own, pack))
        return found

    @torch.no_grad()
    def run(self, update: Update, options: Options) -> None:
        packs = self._packs(update, options)
        if self.form.sharding:
            self._run_in_step(update, packs)
            return
        while packs:  # each is dropped when it is done, and its buffers with it
            own, pack = packs.pop(0)
            if own.operands[GRAD_OPERAND][0].layout == torch.strided:
                self._run_alone(own, pack)
            else:
                self._run_sparse(own, pack)

    def _run_alone(self, update: Update, pack: Pack) -> None:
        self.begin(update)
        for sweep in self.schedule.sweeps:
            pack.run(sweep)

    def _run_in_step(self, update: Update, packs: list[tuple[Update, Pack]]) -> None:
        """Take all packs through one sweep before the next, so that they share its collectives."""
        seats = {slot: (pack, i) for own, pack in packs for i, slot in enumerate(own.slots)}
        self.begin(update)
        for sweep in self.schedule.sweeps:
            for _, pack in packs:
                pack.run(sweep)
            self.all_reduce(sweep, functools.partial(self._sums, seats))

    def _sums(self, seats: Mapping[int, tuple[Pack, int]], buffer: Buffer) -> list[torch.Tensor]:
        """Each member's values of a buffer. One without a gradient contributes zeros."""
        pieces = []
        for slot, member in enumerate(self.members):
            if slot in seats:
                pack, i = seats[slot]
                pieces.append(pack.buffers[buffer][i])
            else:
                size = swept(member.layout.stack, buffer.level).size
                pieces.append(torch.zeros(size, dtype=self.schedule.dtype, device=self.form.device))
        return pieces

    def _scales_span_rows(self, grad: torch.Tensor) -> bool:
        """Whether a new scale of 8-bit state would also apply to rows that `grad` leaves out."""
        program = self.form.program
        indexed = kept(tuple(grad.shape), program.view, program.scale_level)
        return program.state_dtype == "int8" and len(indexed) < grad.sparse_dim()

    def _run_sparse(self, update: Update, pack: Pack) -> None:
        """Gather the rows that the gradient touches, update those, and put them back."""
        weight, grad, *state = (tensor for (tensor,) in pack.operands)
        grad = grad.to_sparse_coo().to(self.schedule.dtype).coalesce()
        if self._scales_span_rows(grad):
            operands = [[tensor] for tensor in (weight, grad.to_dense(), *state)]
            self._run_alone(update, Pack(self.form, operands, pack.facts, pack.salts, pack.scalars))
            return
        rows, whole = tuple(grad.indices()), [weight, *state]
        pieces = [tensor[rows] if tensor.ndim else tensor for tensor in whole]
        operands = [[tensor] for tensor in (pieces[0], grad.values(), *pieces[1:])]
        self._run_alone(update, Pack(self.form, operands, pack.facts, pack.salts, pack.scalars))
        for tensor, piece in zip(whole, pieces, strict=True):
            if tensor.ndim and (tensor is not weight or WEIGHT in self.form.program.stores):
                tensor[rows] = piece


def build(form: Form, members: Sequence[Member]) -> Batch:
    """The back end's entry point."""
    return PlainBatch(form, members)
