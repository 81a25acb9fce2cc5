"""Runs one forward call: along a plan while it matches, and cautiously otherwise.

The cautious policy has two states. While activations fill under half of the room, and the next
operator surely fits, it keeps what autograd saves. After that it keeps only the roots, which is
the least that any plan could hold, and backward starts by recomputing what its plan needs.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..graph import SplitChoices
from ..record.backward import read_backward
from ..record.measure import Cost, Probe, cost_of, operator_key, predicted_bytes
from ..record.origin import Locator
from ..record.recorder import Recorder
from ..record.state import RandomState, default_generator
from ..record.storages import Storages
from ..record.tape import Cell, Origin, TapeOp
from ..record.tensors import arguments_tensors, differentiable, is_plain, leaves
from ..record.trace import Signature, Trace, ending, signature
from ..split import Deferred, Splitter
from .call import Call
from .footprint import Weights
from .handles import Handle, Kept, unpack
from .program import Program
from .route import Route
from .splitting import Splitting

_UNKNOWN_OP_COPIES = 3
"""An operator never run before is allowed this many times its inputs and results."""
_UNDO_BYTES = 2**20


class ForwardPass:
    def __init__(
        self, call: Call, model: nn.Module, weights: Weights, plan: tuple[Route, Program] | None
    ) -> None:
        self._call = call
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
        self._route = plan[0] if plan else None
        call.program = plan[1] if plan else None
        self._exact = plan is None
        self._script: Iterator[int | None] = iter(())
        self._resume_after: int | None = None
        self._frame_id = 0
        if call.program:
            self._script = call.program.forward(call.holdings)
            self._resume_after = next(self._script)
        else:
            call.holdings.keeps_saved = call.holdings.intact = not call.site.limit.minimal
            call.undo = _undoer(weights, call.site.device)

    def allow_splitting(self, trial: SplitChoices | None) -> None:
        """Split as on the plan's route, as ``trial`` says, or else wherever it seems needed."""
        call, given = self._call, self._route.choices if self._route else trial
        self._on_trial = trial is not None
        if given is None or given.deferred or given.tied:
            self._splitting = Splitting(
                self._site, self._weights, call.accounts, self._holdings, given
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
        index = len(self._tape.ops)
        if self._route:
            trace = self._route.trace
            if self._holdings.intact and index < len(trace.signatures):
                expected = trace.signatures[index]
                nbytes = expected.new_bytes + trace.workspace_bytes(index)
                if expected.func is op.func and expected.reads == op.reads and self._fits(nbytes):
                    op.origin = trace.origins[index]
                    return op.func(*args, **kwargs)
            self._leave_plan()

        self._storages.sweep()
        self._locator = self._locator or Locator(self._model, self._frame_id)
        cost = Cost() if op.dynamic else cost_of(operator_key(op.func, args, kwargs))
        op.origin = Origin(*self._locator.locate(), cost)
        if self._holdings.keeps_saved and not self._roomy(op, args, kwargs):
            self._site.give_up()
        if not self._holdings.keeps_saved:
            self._holdings.evict_roots(only_idle=True)
        before = self._site.ledger.live_bytes
        result = self._probe.measure(cost, partial(op.func, *args, **kwargs))
        self._note_peak(before + (cost.peak_bytes or 0))
        return result

    def recorded(self, op: TapeOp) -> None:
        index = len(self._signatures)
        self._signatures.append(signature(self._tape, op))
        if not self._route:
            return
        if self._signatures[index] != self._route.trace.signatures[index]:
            self._leave_plan()
        elif index == self._resume_after:
            self._resume_after = next(self._script)

    def _pack(self, recorder: Recorder, tensor: Tensor) -> Handle | Kept:
        save = recorder.save(tensor)
        if save is None:
            return Kept(tensor)
        handle = Handle(self._call, save)
        self._handles.append(weakref.ref(handle))
        return handle

    def _room_bytes(self) -> float:
        route = self._route
        ops = len(route.trace.signatures if route else self._tape.ops)
        usable = self._site.limit.usable_bytes(ops, route is not None and route.measured)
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

    def _roomy(self, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        assert op.origin is not None
        live, room = self._site.ledger.live_bytes, self._room_bytes()
        nbytes = op.origin.cost.peak_bytes
        if nbytes is None and self._site.held_bytes():
            inputs = sum(t.numel() * t.itemsize for t in arguments_tensors(args))
            results = predicted_bytes(op.func, args, kwargs) or 0
            nbytes = _UNKNOWN_OP_COPIES * (inputs + results)
        return live <= room / 2 and live + (nbytes or 0) <= room

    def _leave_plan(self) -> None:
        assert self._route is not None
        expected, self._route, self._call.program = self._route.trace.values, None, None
        self._site.give_up()
        if self._splitting:
            self._splitting.given = None
        # Holding values has hidden when the model let go of them. The plan's trace knows.
        for cell in self._tape.cells:
            if cell.last_op is not None and cell.first_op < len(self._signatures) - 1:
                known = expected[cell.value].freed if cell.value < len(expected) else cell.last_op
                cell.last_op = max(cell.first_op, min(cell.last_op, known))

    def _finish(
        self, output: Any, escaped: list[Cell], first_node: int, known: Sequence[Route]
    ) -> Route:
        call, tape = self._call, self._tape
        handles = [handle for reference in self._handles if (handle := reference()) is not None]
        saves = [handle.save for handle in handles]
        end = ending(tape, saves, escaped)
        choices = self._splitting.made if self._splitting else SplitChoices()

        def matches(route: Route) -> bool:
            trace = route.trace
            return (trace.ending, trace.signatures, route.choices) == (
                end,
                self._signatures,
                choices,
            )

        route = self._route
        if route and not (self._holdings.intact and matches(route)):
            self._leave_plan()
            route = None
        route = route or next((r for r in known if r.exact >= self._exact and matches(r)), None)
        nodes: list[_torch.Node | None] = []
        if route is None or not route.measured:
            outputs = differentiable(t for t in leaves(output) if not isinstance(t, Deferred))
            kept = (cell.tensor() for cell in escaped)
            stashed = differentiable(t for t in kept if not isinstance(t, Deferred))
            pending = self._splitter.pending() if self._splitter else []
            device = self._site.device
            backward, nodes = read_backward(outputs, stashed, pending, saves, first_node, device)
            if route is None:
                route = Route(
                    Trace(tape, self._signatures, end, saves, backward), self._exact, choices
                )
                route.revisable = bool(choices.splits) and not self._on_trial
        call.finish_forward(route, handles, escaped)
        if nodes:
            call.measure(nodes)
        if not call.program:
            self._holdings.retain(route.trace.needed)
            if not self._fits(route.trace.backward.loss_bytes):
                self._site.give_up()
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
