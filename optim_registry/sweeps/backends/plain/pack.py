"""A pack: weights of one shape and cohort, which torch's operators update as one tensor.

A value keeps all of a weight's dimensions, with size 1 where it does not vary. If several weights
are stacked, it has one more in front. What depends on no element is a Python number, so nothing
is ever copied to the device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...compiler.graph import Constant, Fact, Index, Spread
from ...compiler.levels import ELEMENT
from ...compiler.operations import Kind, Op
from ...compiler.scalars import on_numbers
from ...compiler.schedule import WEIGHT_OPERAND, Buffer, Instruction, Load, Operand, Scalar, Sweep
from ...runtime.batch import Facts, Form
from ...runtime.layout import roles
from .calls import Call, calls

#: Stacking costs a copy. That pays for up to this many elements, where a call costs more.
_SMALL = 2**18
#: The most elements that are stacked at once.
_STACK = 2**24
#: With narrow state, a larger weight is swept in bands of about this many elements. Each operator
#: makes a float32 temporary, and those of a whole weight would undo much of the saving.
_BAND = 2**20
#: On a CPU, torch's norm of more elements than this is less exact than its sum of their squares.
_EXACT_NORM = 2**12
#: From here on, torch's threads share a lone sum, and so add in another order than in a stack.
_SHARED_SUM = 2**15

#: Some of a pack's members: one alone, or several that are stacked.
Chunk = int | slice


class Pack:
    """One step of some weights. `buffers` has each buffer's values, for all of them."""

    def __init__(
        self,
        form: Form,
        operands: Sequence[Sequence[torch.Tensor]],
        facts: Facts,
        salts: Sequence[torch.Tensor],
        scalars: Sequence[Any],
    ) -> None:
        self.form, self.operands, self.facts, self.salts = form, operands, facts, salts
        self.dtype, self.scalars = form.dtypes.working, scalars
        weights = operands[WEIGHT_OPERAND]
        self.size, self.whole_shape = len(weights), weights[0].shape
        self.shape, self.roles = self.whole_shape, roles(form.program.view, weights[0].ndim)
        if form.unrolled:
            self.shape, self.roles = self.shape[:-2], roles("flat", len(self.shape) - 2)
        self.buffers: dict[Buffer, torch.Tensor] = {}

    def shape_at(self, level: int) -> list[int]:
        """The shape of one member's value at `level`."""
        return [n if role & level else 1 for n, role in zip(self.shape, self.roles, strict=True)]

    def run(self, sweep: Sweep) -> None:
        """Run one sweep for every member."""
        for buffer, _ in sweep.exports + sweep.sums if self.form.real else ():
            shape = self.size, *self.shape_at(buffer.level)
            self.buffers[buffer] = torch.empty(shape, dtype=self.dtype, device=self.form.device)
        elements = math.prod(self.shape_at(sweep.level))
        if self._takes_bands(sweep, elements):
            for member in range(self.size):
                self._run_in_bands(sweep, member, height=max(_BAND * self.shape[0] // elements, 1))
            return
        by_norm = self.form.real and (self.form.device.type != "cpu" or elements <= _EXACT_NORM)
        for chunk in self._chunks(elements):
            _Pass(self, sweep, chunk, by_norm).run()
        for buffer, position in sweep.sums:
            if by_norm and position in calls(sweep).squares:
                self.buffers[buffer].square_()

    def _takes_bands(self, sweep: Sweep, elements: int) -> bool:
        is_narrow = self.form.program.state_dtype != "float32" and self.form.real
        return is_narrow and sweep.level == ELEMENT and elements > _BAND and self.shape[0] > 1

    def _run_in_bands(self, sweep: Sweep, member: int, height: int) -> None:
        """Sweep one member's elements as several packs, each of some of its leading indices."""
        for buffer, _ in sweep.sums:
            self.buffers[buffer][member].fill_(buffer.empty_sum)
        for start in range(0, self.shape[0], height):
            rows = slice(start, start + height)
            tensors = (items[member] for items in self.operands)
            operands = [[x[rows] if x.shape == self.whole_shape else x] for x in tensors]
            skipped = start * math.prod(self.whole_shape[1:])  # the random bits go by element
            salt = self.salts[member] + ((skipped + 2**31) % 2**32 - 2**31)
            band = Pack(self.form, operands, self.facts, [salt], self.scalars)
            own = {
                buffer: values[member : member + 1, rows if self.roles[0] & buffer.level else ...]
                for buffer, values in self.buffers.items()
            }
            band.buffers = dict(own)
            band.run(sweep)
            for buffer, _ in sweep.sums:
                combine = torch.maximum if buffer.largest else torch.add
                combine(own[buffer], band.buffers[buffer], out=own[buffer])

    def keep(self, buffer: Buffer, chunk: Chunk, values: torch.Tensor) -> None:
        """Put a chunk's values into a buffer."""
        if self.form.real:
            self.buffers[buffer][chunk].copy_(values)
        else:  # an ordinary tensor may be unable to hold them, but the pack has only this member
            self.buffers[buffer] = values.expand(1, *self.shape_at(buffer.level)).clone()

    def _chunks(self, elements: int) -> Sequence[Chunk]:
        # A 16-bit weight is copied to float32 in any case, and its rounding takes many calls.
        worth_it = elements <= _SMALL or self.form.dtypes.weight != self.dtype
        at_once = _STACK // max(elements, 1)
        if not worth_it or min(at_once, self.size) < 2:
            return range(self.size)
        return [slice(first, first + at_once) for first in range(0, self.size, at_once)]


class _Pass:
    """One sweep over one chunk. With `by_norm`, a sum of squares is left as its square root."""

    def __init__(self, pack: Pack, sweep: Sweep, chunk: Chunk, by_norm: bool) -> None:
        self.pack, self.sweep, self.chunk, self.by_norm = pack, sweep, chunk, by_norm
        self.form, self.dtype, self.device = pack.form, pack.dtype, pack.form.device
        self.shape = pack.shape_at(sweep.level)
        self.stacked = [len(range(pack.size)[chunk])] if isinstance(chunk, slice) else []
        self.values: dict[int, Any] = {}
        self.written: set[Operand] = set()

    def _view(self, tensor: torch.Tensor, part: int) -> torch.Tensor:
        """One part of one member's operand, with the dimensions of a value."""
        if self.sweep.level == ELEMENT and self.form.unrolled:
            entry: Any = np.unravel_index(part, tensor.shape[len(self.shape) :])
            return tensor[(..., *entry)]
        if self.sweep.level == ELEMENT:
            return tensor
        return tensor[tuple(slice(None) if x & self.sweep.level else None for x in self.pack.roles)]

    def _views(self, operand: Operand, part: int = 0) -> Any:
        own = self.pack.operands[operand.number][self.chunk]
        if isinstance(own, torch.Tensor):
            return self._view(own, part)
        return [self._view(tensor, part) for tensor in own]

    def _tensor(self, value: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        return torch.full((), value, dtype=self.dtype, device=self.device)

    def _number(self, number: float, kind: Kind) -> float:
        """A number as the kernels would hold it, so that torch finds none out of range."""
        if kind is Kind.INT:
            return int(number)
        if self.dtype == torch.float64:
            return float(number)
        with np.errstate(over="ignore"):
            return float(np.float32(number))

    def _read(self, instruction: Instruction) -> Any:
        pack, source = self.pack, instruction.source
        match source:
            case Constant(number):
                return self._number(number, instruction.kind)
            case Scalar(number, is_factor=True):
                return self._tensor(pack.scalars[number]).to(self.device, self.dtype)
            case Scalar(number):
                return self._number(pack.scalars[number], instruction.kind)
            case Fact.SALT:
                salts: Any = pack.salts[self.chunk]
                return (
                    torch.stack(salts).view(-1, *[1] * len(self.shape)) if self.stacked else salts
                )
            case Fact():
                return float(getattr(pack.facts, source.value))
            case Buffer():
                return pack.buffers[source][self.chunk]
            case Load(operand, _, part):
                views = self._views(operand, part)
                dtype = torch.int32 if instruction.kind is Kind.INT else self.dtype
                return (torch.stack(views) if self.stacked else views).to(dtype)
            case Index(_, part):
                index = torch.arange(math.prod(pack.whole_shape), device=self.device)
                return self._view(index.to(torch.int32).view(pack.whole_shape), part)
        assert isinstance(source, Spread)
        return self._tensor(self.values[instruction.args[0]]).expand(self.stacked + self.shape)

    def _compute(self, op: Op, call: Call) -> Any:
        args = [self.values[i] for i in call.args]
        if op is Op.WHERE and not isinstance(args[0], torch.Tensor):
            chosen = args[1] if args[0] else args[2]
            both_numbers = not any(isinstance(x, torch.Tensor) for x in args)
            return chosen if both_numbers else self._tensor(chosen).clone()
        if not any(isinstance(x, torch.Tensor) for x in args):
            result = on_numbers(op, *args)
            return (
                bool(result) if op.value.result is Kind.BOOL else self._number(result, Kind.FLOAT)
            )
        if op is Op.WHERE:
            args = list(map(self._tensor, args))
        function: Any = op.value.torch
        keywords: dict[str, Any] = {}
        if call.fusion is not None:
            function, _, keyword, sign, factor = call.fusion
            keywords[keyword] = sign if factor is None else sign * self.values[factor]
        if call.target is not None and self._in_place(call.target, args):
            keywords["out"] = self._views(call.target)
            self.written.add(call.target)
        return function(*args, **keywords)

    def _in_place(self, target: Operand, args: Sequence[Any]) -> bool:
        if self.stacked or not self.form.real or target.dtype != self.dtype:
            return False
        return any(isinstance(x, torch.Tensor) and list(x.shape) == self.shape for x in args)

    def _sum(self, buffer: Buffer, position: int, squared: int | None) -> None:
        summed = self.sweep.level & ~buffer.level
        dims = [i - len(self.shape) for i, role in enumerate(self.pack.roles) if role & summed]
        terms = self._tensor(self.values[position if squared is None else squared])
        terms = terms.expand(self.stacked + self.shape)
        if squared is not None and not self.by_norm:
            terms = terms * terms
        if buffer.largest:
            self.pack.keep(buffer, self.chunk, self._largest(terms, dims))
            return
        if not dims or not self.form.real:
            self.pack.keep(buffer, self.chunk, terms.sum(dims, keepdim=True) if dims else terms)
            return
        target = self.pack.buffers[buffer][self.chunk]
        if squared is not None and self.by_norm:
            torch.linalg.vector_norm(terms, dim=dims, keepdim=True, out=target)
        elif self.stacked and self.device.type == "cpu" and math.prod(self.shape) >= _SHARED_SUM:
            for own_terms, own_target in zip(terms, target, strict=True):
                torch.sum(own_terms, dims, keepdim=True, out=own_target)
        else:
            torch.sum(terms, dims, keepdim=True, out=target)

    def _largest(self, terms: torch.Tensor, dims: list[int]) -> torch.Tensor:
        if not terms.numel():  # an empty shard
            return self._tensor(-math.inf)
        return terms.amax(dims, keepdim=True) if dims else terms

    def _store(self) -> None:
        writes = []
        for operand, positions in self.sweep.stores:
            for part, i in enumerate(() if operand in self.written else positions):
                value = self._tensor(self.values[i]).expand(self.stacked + self.shape)
                if isinstance(self.sweep.code[i].source, Load):  # another store may overwrite it
                    value = value.clone()
                writes.append((self._views(operand, part), value))
        for target, value in writes:
            if self.stacked:
                torch._foreach_copy_(target, value.to(target[0].dtype).unbind())
            else:
                target.copy_(value)

    def run(self) -> None:
        plan = calls(self.sweep)
        for call in plan.calls:
            instruction = self.sweep.code[call.position]
            if isinstance(instruction.source, Op):
                self.values[call.position] = self._compute(instruction.source, call)
            else:
                self.values[call.position] = self._read(instruction)
            for position in call.expiring:
                del self.values[position]
        for buffer, position in self.sweep.sums:
            self._sum(buffer, position, plan.squares.get(position))
        for buffer, position in self.sweep.exports:
            self.pack.keep(buffer, self.chunk, self._tensor(self.values[position]))
        self._store()
