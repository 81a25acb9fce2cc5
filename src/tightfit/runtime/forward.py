"""Runs one forward call, in the first of three ways that still works.

1. It follows a route's program, while its operators are the route's and no larger.
2. It is guided by the route's plan, while what that holds fits. See ``guide.py``.
3. It runs cautiously.

The cautious policy has two states. While activations fill under half of the room, and the next
operator surely fits, it keeps what autograd saves. After that it keeps only the roots, which is
the least that any plan could hold, and backward starts by recomputing what its plan needs.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..graph import SplitChoices
from ..record.backward import Backward, read_backward
from ..record.measure import Cost, Probe, cost_of, operator_key, predicted_bytes
from ..record.origin import Locator
from ..record.recorder import Recorder
from ..record.state import RandomState, default_generator
from ..record.storages import Storages
from ..record.tape import Cell, Origin, Save, TapeOp
from ..record.tensors import arguments_tensors, differentiable, is_plain, leaves
from ..record.trace import Signature, Trace, ending, signature
from ..split import Deferred, Splitter
from .advice import Advice
from .arguments import Arguments
from .call import Call
from .footprint import Weights
from .guide import Guide
from .handles import Handle, Kept, unpack
from .route import Family, Route
from .splitting import Splitting
from .stepping import size_of

_UNKNOWN_OP_COPIES = 3
"""An operator never run before is allowed this many times its inputs and results."""
_UNDO_BYTES = 2**20


class ForwardPass:
    def __init__(
        self,
        call: Call,
        model: nn.Module,
        weights: Weights,
        arguments: Arguments,
        advice: Advice | None,
    ) -> None:
        self._call, self._arguments = call, arguments
        self.advice = advice
        """None once the call runs cautiously."""
        self._guide: Guide | None = None
        self._operands: tuple[int, ...] = ()
        self._basis: Cost | None = None
        """The running operator's operands, and the measurement that stands in for its own."""
        self._model, self._weights = model, weights
        self._weight_storages = weights.by_storage()
        self._splitting: Splitting | None = None
        self._splitter: Splitter | None = None
        self._on_trial = False
        self._tape, self._holdings, self._site = call.tape, call.holdings, call.site
        self._storages = Storages(
            call.tape, call.holdings, self._weight_storages, call.site.before_outside_write
        )
        self._signatures: list[Signature] = []
        self._handles: list[weakref.ref[Handle]] = []
        self._probe = Probe(call.site.device)
        self._locator: Locator | None = None
        self._script: Iterator[int | None] = iter(())
        self._resume_after: int | None = None
        self._frame_id = 0
        if advice and advice.program:
            call.program = advice.program
            self._script = call.program.forward(call.holdings)
            self._resume_after = next(self._script)
            return
        call.undo = _undoer(weights, call.site.device)
        if advice:
            self._guide = Guide(advice)
        else:
            call.holdings.keeps_saved = call.holdings.intact = not call.site.limit.minimal

    def allow_splitting(self, trial: SplitChoices | None) -> None:
        """Split as on the advised route, as ``trial`` says, or else wherever it seems needed."""
        call, advice = self._call, self.advice
        given, growth = (advice.route.choices, advice.growth) if advice else (trial, 1.0)
        self._on_trial = trial is not None
        if not call.program or (given and (given.deferred or given.tied)):
            self._splitting = Splitting(
                self._site, self._weights, call.accounts, self._holdings, given, growth
            )
            self._splitter = Splitter(self._splitting, self._site.device, self._weight_storages)
            call.accounts.copied_weight_bytes = self._splitter.weight_bytes

    def execute(
        self, forward: Callable[[], Any], inputs: list[Tensor], known: Sequence[Route]
    ) -> tuple[Any, Route]:
        """Run the user's forward, and return its output and the route that it took."""
        call = self._call
        recorder = Recorder(self._tape, self._storages, self, self._site.device)
        for tensor in inputs:
            if (storage := recorder.storage_of(tensor)) is not None:
                self._storages.count_outside(tensor, storage)
        self._frame_id, first_node = id(sys._getframe()), _torch.sequence_number()
        # Dynamo would trace a hook that a compiled submodule calls.
        pack = partial(torch.compiler.disable(self._pack), recorder)
        hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
        call.stopwatch.mark()
        try:
            with hooks, recorder, self._splitter or nullcontext():
                output = forward()
        finally:
            self._tape.latest.clear()
            if self._splitting:
                self._splitting.close()
            escaped = self._storages.close()
        call.stopwatch.mark()
        return output, self._finish(output, escaped, first_node, known)

    def run(self, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.advice and not self._holdings.intact:
            self._turn_cautious()
        if self._call.program and self._follows(op):
            return op.func(*args, **kwargs)

        self._storages.sweep()
        self._locator = self._locator or Locator(self._model, self._frame_id)
        module, source = self._locator.locate()
        self._operands, self._basis = self._operand_bytes(args), None
        if self._guide:
            self._basis = self._guide.pair(op, module, source, self._operands)
            if not self._guided_room(self._guide, op, args, kwargs):
                self._turn_cautious()
        if self._basis:
            op.origin = Origin(module, source, self._basis)
            return op.func(*args, **kwargs)

        shared = not (op.dynamic or self._guide)
        cost = cost_of(operator_key(op.func, args, kwargs)) if shared else Cost()
        op.origin = Origin(module, source, cost)
        if not self._guide:
            if self._holdings.keeps_saved and not self._roomy(cost, op, args, kwargs):
                self._site.give_up()
            if not self._holdings.keeps_saved:
                self._holdings.evict_roots(only_idle=True)
        before = self._site.ledger.live_bytes
        result = self._probe.measure(cost, partial(op.func, *args, **kwargs))
        self._note_peak(before + (cost.peak_bytes or 0))
        return result

    def recorded(self, op: TapeOp) -> None:
        index, latest = len(self._signatures), signature(self._tape, op)
        assert op.origin is not None
        module, source, cost = op.origin
        if self._call.program:
            assert self.advice is not None
            if self.advice.route.trace.signatures[index].covers(latest):
                self._signatures.append(latest)
                if index == self._resume_after:
                    self._resume_after = next(self._script)
                return
            self._operands, self._basis = cost.sizes[:-1], cost.basis or cost
            self._turn_guided().pair(op, module, source, self._operands)

        self._signatures.append(latest)
        sizes = *self._operands, op.new_bytes
        if self._basis:
            op.origin = Origin(module, source, cost := self._basis.scaled(sizes))
            self._note_peak(self._site.ledger.live_bytes + (cost.peak_bytes or 0) - op.new_bytes)
        else:
            cost.sizes = sizes
        for value, store in self._guide.decisions(self._tape) if self._guide else ():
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
            self._turn_guided()
        elif self._fits(expected.new_bytes + trace.workspace_bytes(index)):
            op.origin = trace.origins[index]
            return True
        else:
            self._turn_cautious()
        return False

    def _operand_bytes(self, args: Sequence[Any]) -> tuple[int, ...]:
        sizes = list(map(size_of, arguments_tensors(args)))
        splits = self._splitting.made.splits if self._splitting else []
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
        planned = guide.forward_peak_bytes - self._call.accounts.forward_base_bytes()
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

    def _pack(self, recorder: Recorder, tensor: Tensor) -> Handle | Kept:
        save = recorder.save(tensor)
        if save is None:
            return Kept(tensor)
        handle = Handle(self._call, save)
        self._handles.append(weakref.ref(handle))
        return handle

    def _room_bytes(self) -> float:
        route = self.advice.route if self.advice else None
        ops = len(route.trace.signatures if route else self._tape.ops)
        measured = route is not None and route.measured and not self._guide
        usable = self._site.limit.usable_bytes(ops, measured)
        return usable - self._call.accounts.forward_base_bytes()

    def _note_peak(self, tracked_bytes: int) -> None:
        total = self._call.accounts.forward_base_bytes() + tracked_bytes
        self._call.peak_bytes = max(self._call.peak_bytes, total)

    def _fits(self, nbytes: int) -> bool:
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

    def _turn_guided(self) -> Guide:
        assert self.advice is not None
        self._leave_program()
        self._guide = Guide(self.advice)
        self._guide.take_over(self._tape, len(self._signatures))
        return self._guide

    def _turn_cautious(self) -> None:
        if self._call.program:
            self._leave_program()
        self.advice = self._guide = self._basis = None
        self._site.give_up()
        if self._splitting:
            self._splitting.given = None

    def _finish(
        self, output: Any, escaped: list[Cell], first_node: int, known: Sequence[Route]
    ) -> Route:
        call, tape = self._call, self._tape
        handles = [handle for reference in self._handles if (handle := reference()) is not None]
        saves = [handle.save for handle in handles]
        end = ending(tape, saves, escaped)
        choices = self._splitting.made if self._splitting else SplitChoices()
        route = self._known_route(end, choices, known)
        nodes: list[_torch.Node | None] = []
        if route is None or not route.measured:
            with self._site.tally.planning():
                backward, nodes = self._read_backward(output, escaped, saves, first_node)
                if route is None:
                    trace = Trace(tape, self._signatures, end, saves, backward)
                    route = self._new_route(trace, choices)
        call.finish_forward(route, handles, escaped)
        if nodes:
            call.measure(nodes, only_unknown=self._guide is not None)
        if not call.program:
            self._holdings.retain(route.trace.needed)
            if not self._fits(route.trace.backward.loss_bytes):
                self._site.give_up()
        return route

    def _known_route(
        self, end: object, choices: SplitChoices, known: Sequence[Route]
    ) -> Route | None:
        if self.advice and not self._holdings.intact:
            self._turn_cautious()
        if self.advice and self._call.program:
            route, trace = self.advice.route, self.advice.route.trace
            whole = len(trace.signatures) == len(self._signatures) and trace.ending == end
            if whole and route.choices.covers(choices):
                self._call.growth = self.advice.growth or 1.0
                return route
            self._turn_guided()
        if self._guide:
            return None
        taken = end, self._signatures, choices
        same = (r for r in known if (r.trace.ending, r.trace.signatures, r.choices) == taken)
        return next(same, None)

    def _read_backward(
        self, output: Any, escaped: list[Cell], saves: list[Save], first_node: int
    ) -> tuple[Backward, list[_torch.Node | None]]:
        outputs = differentiable(t for t in leaves(output) if not isinstance(t, Deferred))
        kept = (cell.tensor() for cell in escaped)
        stashed = differentiable(t for t in kept if not isinstance(t, Deferred))
        pending = self._splitter.pending() if self._splitter else []
        costs = self._guide.cost_of if self._guide else None
        return read_backward(outputs, stashed, pending, saves, first_node, self._site.device, costs)

    def _new_route(self, trace: Trace, choices: SplitChoices) -> Route:
        """If the call was guided, also plan its backward from what it has stored."""
        advice, guide, call = self.advice, self._guide, self._call
        if advice is None or guide is None:
            family = Family(self._arguments, bool(choices.splits) and not self._on_trial)
            return Route(trace, self._arguments, choices, family)
        family = advice.route.family
        if len(choices.splits) > len(advice.route.choices.splits):
            family = replace(family, measured_at=self._arguments, revisable=True, successor=None)
        route = Route(trace, self._arguments, choices, family)
        route.varies = advice.route.varies
        route.extras.append(round(max(advice.route.extras) * max(1.0, advice.growth)))
        present, away = self._holdings.stored()
        usable = self._site.limit.usable_bytes(len(self._tape.ops), measured=False)
        situation = call.accounts.expected(route, advice.situation.accumulating)
        advised = partial(guide.choices, present=present, away=away)
        call.program = route.adopt(present, advised, situation, advice.links, usable)
        if call.program:
            self._holdings.settle(call.program.plan, advice.links)
        else:
            self._turn_cautious()
            route.family = Family(self._arguments, revisable=bool(choices.splits))
        return route


def _undoer(weights: Weights, device: torch.device) -> Callable[[], None]:
    """Remember the running statistics and random state that a refused step must leave alone."""
    small = [b for b in weights.buffers if is_plain(b) and b.numel() * b.itemsize <= _UNDO_BYTES]
    copies = [buffer.detach().clone() for buffer in small]
    generators = {default_generator(device), torch.default_generator}
    states = [RandomState(generator) for generator in generators]

    def undo() -> None:
        for buffer, copy in zip(small, copies, strict=True):
            if buffer.shape == copy.shape and not torch.equal(buffer, copy):
                buffer.data.copy_(copy)
        for state in states:
            state.restore()

    return undo
