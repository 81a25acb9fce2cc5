"""Records one forward call, and finds or makes the route that it took."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._torch import Storage
from .._torch_distributed import local_of
from .._torch_fsdp import Unit
from ..distributed.gathers import Gathers
from ..distributed.partition import Partitioning
from ..graph import SplitChoices
from ..record.backward import Backward, read_backward
from ..record.marks import Mark
from ..record.recorder import Recorder
from ..record.state import RandomState, default_generator
from ..record.storages import Storages
from ..record.tape import Cell, Save
from ..record.tensors import differentiable, is_plain, leaves
from ..record.trace import Trace, ending
from ..sharded import local_part
from ..split import Deferred, Splitter
from .advice import Advice
from .arguments import Arguments
from .call import Call
from .footprint import Weights
from .handles import Handle
from .pins import Pins
from .recording import Recording
from .route import Family, Route
from .splitting import Splitting
from .steering import Steering

_UNDO_BYTES = 2**20


class ForwardPass:
    def __init__(
        self,
        call: Call,
        model: nn.Module,
        weights: Weights,
        arguments: Arguments,
        advice: Advice | None,
        mark: Mark | None,
    ) -> None:
        """``mark`` holds for the whole call."""
        self._call, self._arguments, self._weights = call, arguments, weights
        self._tape, self._holdings, self._site = call.tape, call.holdings, call.site
        self._weight_storages = weights.by_storage()
        self._storages = Storages(
            call.tape, call.holdings, self._weight_storages, call.site.before_outside_write
        )
        self._steering = Steering(call, model, self._storages, advice)
        self._splitter: Splitter | None = None
        self._on_trial = False
        self._mark = mark
        self.partitioned: dict[nn.Module, dist.ProcessGroup] = {}
        """The blocks whose replicated roots are stored in slices."""
        if not call.program:
            call.undo = _undoer(weights, call.site.device)

    @property
    def advice(self) -> Advice | None:
        """None if the call has run cautiously."""
        return self._steering.advice

    def allow_splitting(self, trial: SplitChoices | None) -> None:
        """Split as on the advised route, as ``trial`` says, or else wherever it seems needed."""
        call, advice = self._call, self.advice
        given, growth = (advice.route.choices, advice.growth) if advice else (trial, 1.0)
        self._on_trial = trial is not None
        # Dynamo would compile again for a step that has other function modes.
        compiled = advice is not None and advice.route.trace.is_compiled
        if compiled or not call.program or (given and (given.deferred or given.tied)):
            self._steering.splitting = splitting = Splitting(
                self._site, self._weights, call.accounts, self._holdings, given, growth
            )
            self._splitter = Splitter(splitting, self._site.device, self._weight_storages)
            call.accounts.copied_weight_bytes = self._splitter.weight_bytes
            if self._weights.parallelism.units:
                call.accounts.copied_weight_bytes = int
                call.accounts.freed_weight_bytes = partial(self._splitter.weight_bytes, True)

    def execute(
        self, forward: Callable[[], Any], inputs: list[Tensor], known: Sequence[Route]
    ) -> tuple[Any, Route]:
        """Run the user's forward, and return its output and the route that it took."""
        call = self._call
        pins = Pins(call, self._storages)
        recorder = Recorder(
            self._tape, self._storages, self._steering, pins, self._site.device, planned=True
        )
        if self._steering.splitting:
            self._steering.splitting.marking = recorder.marking
        if self._mark:
            recorder.marking.enter(self._mark)
        for tensor in inputs:
            if (storage := recorder.storage_of(tensor)) is not None:
                self._storages.count_outside(tensor, storage)
        self._steering.frame_id, first_node = id(sys._getframe()), _torch.sequence_number()
        recording = Recording(recorder, call)
        call.stopwatch.mark()
        try:
            with (
                self._following_ranks(recorder),
                recording.running(),
                self._splitter or nullcontext(),
            ):
                output = forward()
        finally:
            self._tape.latest.clear()
            if self._steering.splitting:
                self._steering.splitting.close()
            escaped = self._storages.close()
        call.stopwatch.mark()
        for value in recorder.marking.close(escaped, self._holdings.has):
            self._holdings.discard(value)
        return output, self._finish(output, recording.handles(), escaped, first_node, known)

    @contextmanager
    def _following_ranks(self, recorder: Recorder) -> Iterator[None]:
        with ExitStack() as stack:
            if (parallelism := self._weights.parallelism).units:
                stack.enter_context(
                    Gathers(parallelism.model, parallelism.units, recorder, self).following()
                )
            if self.partitioned:
                partitioning = Partitioning(self._tape, self._holdings, self._site.device)
                stack.enter_context(partitioning.following(self.partitioned))
            yield

    # What FSDP2's gathers tell us.

    @property
    def count(self) -> Callable[[Storage], None]:
        return self._site.ledger.track

    def make_room(self, nbytes: int) -> None:
        self._steering.make_room(nbytes)

    def add_weight(self, storage: Storage, shard: Tensor) -> None:
        self._weight_storages[id(storage)] = shard
        if self._splitter:
            self._splitter.add_weight(id(storage), id(local_of(shard).untyped_storage()))

    def entering(self, unit: Unit) -> None:
        """A plan replays for each stage, so it needs no block for each unit."""

    def leaving(self, unit: Unit, freed: set[int]) -> None:
        if self._splitter and freed:
            self._splitter.before_free(freed)

    # The end of forward.

    def _finish(
        self,
        output: Any,
        handles: list[Handle],
        escaped: list[Cell],
        first_node: int,
        known: Sequence[Route],
    ) -> Route:
        call, tape = self._call, self._tape
        saves = [handle.save for handle in handles]
        end = ending(tape, saves, escaped)
        choices = self._steering.splitting.made if self._steering.splitting else SplitChoices()
        route = self._known_route(end, choices, known)
        nodes: list[_torch.Node | None] = []
        if route is None or not route.measured:
            with self._site.tally.planning():
                backward, nodes = self._read_backward(output, escaped, saves, first_node)
                if route is None:
                    trace = Trace(tape, self._steering.signatures, end, saves, backward)
                    route = self._new_route(trace, choices)
        call.finish_forward(route, handles, escaped)
        if nodes:
            call.measure(nodes, only_unknown=self._steering.guide is not None)
        if not call.program:
            self._holdings.retain(route.trace.needed)
            if not self._steering.fits(route.trace.backward.loss_bytes):
                self._site.give_up()
        return route

    def _known_route(
        self, end: object, choices: SplitChoices, known: Sequence[Route]
    ) -> Route | None:
        if self.advice and not self._holdings.intact:
            self._steering.turn_cautious()
        if self.advice and self._call.program:
            route, trace = self.advice.route, self.advice.route.trace
            whole = len(trace.signatures) == len(self._steering.signatures) and trace.ending == end
            if whole and route.choices.covers(choices):
                self._call.growth = self.advice.growth or 1.0
                return route
            self._steering.turn_guided()
        if self._steering.guide:
            return None
        taken = end, self._steering.signatures, choices
        same = (r for r in known if (r.trace.ending, r.trace.signatures, r.choices) == taken)
        return next(same, None)

    def _read_backward(
        self, output: Any, escaped: list[Cell], saves: list[Save], first_node: int
    ) -> tuple[Backward, list[_torch.Node | None]]:
        parts = map(local_part, leaves(output))
        outputs = differentiable(t for t in parts if not isinstance(t, Deferred))
        kept = (cell.tensor() for cell in escaped)
        stashed = differentiable(t for t in kept if not isinstance(t, Deferred))
        pending = self._splitter.pending() if self._splitter else []
        costs = self._steering.guide.cost_of if self._steering.guide else None
        return read_backward(
            outputs, stashed, pending, self._tape, saves, first_node, self._site.device, costs
        )

    def _new_route(self, trace: Trace, choices: SplitChoices) -> Route:
        """If the call was guided, also plan its backward from what it has stored."""
        advice, guide, call = self.advice, self._steering.guide, self._call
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
        route.measured = advice.route.measured
        usable = self._site.limit.usable_bytes(len(self._tape.ops), route.measured)
        situation = call.accounts.expected(route, advice.situation.accumulating)
        advised = partial(guide.choices, present=present, away=away)
        call.program = route.adopt(present, advised, situation, advice.links, usable)
        if call.program:
            self._holdings.settle(call.program.plan, advice.links)
        else:
            self._steering.turn_cautious()
            route.measured = False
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
