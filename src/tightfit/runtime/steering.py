"""Runs the operators of one forward call, in the first of three ways that still works.

1. It follows a route's program, while its operators are the route's and no larger.
2. It is guided by the route's plan, while what that holds fits. See ``guide.py``.
3. It runs cautiously.

The cautious policy has two states. While activations fill under half of the room, and the next
operator surely fits, it keeps what autograd saves. After that it keeps only the roots, which is
the least that any plan could hold, and backward starts by recomputing what its plan needs.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn

from .. import _torch
from ..record.measure import Cost, Probe, cost_of, operator_key, predicted_bytes
from ..record.operators import facts_of
from ..record.origin import Locator
from ..record.storages import Storages
from ..record.tape import Origin, TapeOp
from ..record.tensors import arguments_tensors, size_of
from ..record.trace import Signature, signature
from .advice import Advice
from .call import Call
from .guide import Guide
from .splitting import Splitting

_UNKNOWN_OP_COPIES = 3
"""An operator never run before is allowed this many times its inputs and results."""


class Steering:
    def __init__(
        self, call: Call, model: nn.Module, storages: Storages, advice: Advice | None
    ) -> None:
        self.advice = advice
        """None once the call runs cautiously."""
        self.guide: Guide | None = None
        self.signatures: list[Signature] = []
        self.splitting: Splitting | None = None
        self.frame_id = 0
        """The frame from which the user's forward is called."""
        self._call, self._model, self._storages = call, model, storages
        self._tape, self._holdings, self._site = call.tape, call.holdings, call.site
        self._operands: tuple[int, ...] = ()
        self._basis: Cost | None = None
        """The running operator's operands, and the measurement that stands in for its own."""
        self._probe = Probe(call.site.device)
        self._locator: Locator | None = None
        self._script: Iterator[int | None] = iter(())
        self._resume_after: int | None = None
        if advice and advice.program:
            call.program = advice.program
            self._script = call.program.forward(call.holdings)
            self._resume_after = next(self._script)
        elif advice:
            self.guide = Guide(advice)
        else:
            call.holdings.keeps_saved = call.holdings.intact = not call.site.limit.minimal

    def run(self, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A whole graph whose sizes follow from its data may need any amount of room.
        unbounded = op.dynamic and facts_of(op.func).compiled
        if unbounded or (self.advice and not self._holdings.intact):
            self.turn_cautious()
        if self._call.program and self._follows(op):
            return op.func(*args, **kwargs)

        self._storages.sweep()
        self._locator = self._locator or Locator(self._model, self.frame_id)
        module, source = self._locator.locate()
        self._operands, self._basis = self._operand_bytes(args), None
        if self.guide:
            self._basis = self.guide.pair(op, module, source, self._operands)
            if not self._guided_room(self.guide, op, args, kwargs):
                self.turn_cautious()
        if self._basis:
            op.origin = Origin(module, source, self._basis)
            return op.func(*args, **kwargs)

        shared = not (op.dynamic or self.guide)
        cost = cost_of(operator_key(op.func, args, kwargs)) if shared else Cost()
        op.origin = Origin(module, source, cost)
        if not self.guide:
            if self._holdings.keeps_saved and not self._roomy(cost, op, args, kwargs):
                self._site.give_up()
            if not self._holdings.keeps_saved:
                self._holdings.evict_roots(only_idle=True)
        before = self._site.ledger.live_bytes
        result = self._probe.measure(cost, partial(op.func, *args, **kwargs))
        self._note_peak(before + (cost.peak_bytes or 0))
        return result

    def recorded(self, op: TapeOp) -> None:
        index, latest = len(self.signatures), signature(self._tape, op)
        assert op.origin is not None
        module, source, cost = op.origin
        if self._call.program:
            assert self.advice is not None
            if self.advice.route.trace.signatures[index].covers(latest):
                self.signatures.append(latest)
                if index == self._resume_after:
                    self._resume_after = next(self._script)
                return
            self._operands, self._basis = cost.sizes[:-1], cost.basis or cost
            self.turn_guided().pair(op, module, source, self._operands)

        self.signatures.append(latest)
        sizes = *self._operands, op.new_bytes
        if self._basis:
            op.origin = Origin(module, source, cost := self._basis.scaled(sizes))
            self._note_peak(self._site.ledger.live_bytes + (cost.peak_bytes or 0) - op.new_bytes)
        else:
            cost.sizes = sizes
        for value, store in self.guide.decisions(self._tape) if self.guide else ():
            if self._tape.values[value].producer is not None and value in self._tape.latest:
                self._holdings.keep(value)
                self._storages.watch(self._tape.latest[value])
            if store:
                self._holdings.offload(value, store)

    def _follows(self, op: TapeOp) -> bool:
        """Whether the program expects this operator, and it fits. If not, leave the program."""
        assert self.advice is not None
        index, trace = len(self._tape.ops), self.advice.route.trace
        expected = trace.signatures[index] if index < len(trace.signatures) else None
        if expected is None or expected.func is not op.func or expected.reads != op.reads:
            self.turn_guided()
        elif self.fits(expected.new_bytes + trace.workspace_bytes(index)):
            op.origin = trace.origins[index]
            return True
        else:
            self.turn_cautious()
        return False

    def _operand_bytes(self, args: Sequence[Any]) -> tuple[int, ...]:
        sizes = list(map(size_of, arguments_tensors(args)))
        splits = self.splitting.made.splits if self.splitting else []
        if splits and splits[-1].op == len(self._tape.ops):
            sizes.append(splits[-1].chunk_bytes)
        return tuple(sizes)

    def _guided_room(
        self, guide: Guide, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> bool:
        """Whether the operator fits, once stored values have made way for it."""
        assert self.advice is not None
        basis, operands, room = self._basis, self._operands, self._room_bytes()
        if basis is None:
            nbytes = self._unknown_bytes(op, args, kwargs)
        else:  # A result may grow with the product of two operands.
            growth = max(1.0, basis.growth(operands), self.advice.growth)
            nbytes = math.ceil((basis.peak_bytes or 0) * growth**2)
        planned = guide.forward_peak_bytes - self._base_bytes()
        self._holdings.release_offloaded(min(room, planned) - nbytes)
        if basis and self._site.ledger.live_bytes + nbytes > room:
            results = predicted_bytes(op.func, args, kwargs)
            if results is None:
                results = math.ceil(basis.sizes[-1] * basis.growth(operands))
            nbytes = basis.scaled((*operands, results)).peak_bytes or 0
        self._holdings.shed(room - nbytes)
        return self._site.ledger.live_bytes + nbytes <= room

    def _unknown_bytes(self, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
        results = predicted_bytes(op.func, args, kwargs) or 0
        inputs = sum(map(size_of, arguments_tensors(args)))
        # The other operand is a region's chunk, which is an estimate from above already.
        return (
            (_UNKNOWN_OP_COPIES - 1) * inputs + sum(self._operands) + _UNKNOWN_OP_COPIES * results
        )

    def _room_bytes(self) -> float:
        route = self.advice.route if self.advice else None
        ops = len(route.trace.signatures if route else self._tape.ops)
        usable = self._site.limit.usable_bytes(ops, route is not None and route.measured)
        return usable - self._base_bytes()

    def _base_bytes(self) -> int:
        return self._call.accounts.forward_base_bytes() + self._tape.gathered_bytes

    def _note_peak(self, tracked_bytes: int) -> None:
        self._call.peak_bytes = max(self._call.peak_bytes, self._base_bytes() + tracked_bytes)

    def make_room(self, nbytes: int) -> None:
        """For memory that is taken between two operators."""
        if not self._call.program:
            self._storages.sweep()
        if self.guide:
            self._holdings.release_offloaded(self._room_bytes() - nbytes)
            self._holdings.shed(self._room_bytes() - nbytes)
        if not self.fits(nbytes):
            self.turn_cautious()

    def fits(self, nbytes: int) -> bool:
        tracked = self._site.ledger.live_bytes + nbytes
        if tracked > self._room_bytes():
            return False
        self._note_peak(tracked)
        return True

    def _roomy(self, cost: Cost, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        live, room, nbytes = self._site.ledger.live_bytes, self._room_bytes(), cost.peak_bytes
        if nbytes is None and self._site.held_bytes():
            nbytes = self._unknown_bytes(op, args, kwargs)
        return live <= room / 2 and live + (nbytes or 0) <= room

    def _leave_program(self) -> None:
        """Holding values has hidden when the model let go of them. The route's trace knows."""
        assert self.advice is not None
        expected, self._call.program = self.advice.route.trace.values, None
        for cell in self._tape.cells:
            storage = cell.storage()
            if storage is not None and _torch.has_tensors(storage):
                self._storages.watch(storage)
            elif cell.value < len(expected):
                latest = len(self._tape.ops) - 1 if cell.last_op is None else cell.last_op
                cell.last_op = max(cell.first_op, min(latest, expected[cell.value].freed))

    def turn_guided(self) -> Guide:
        assert self.advice is not None
        self._leave_program()
        self.guide = Guide(self.advice)
        self.guide.take_over(self._tape, len(self.signatures))
        return self.guide

    def turn_cautious(self) -> None:
        if self._call.program:
            self._leave_program()
        self.advice = self.guide = self._basis = None
        self._site.give_up()
        if self.splitting:
            self.splitting.given = None
