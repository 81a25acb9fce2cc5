"""One recorded call after its forward: it feeds backward, by plan where it can."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from ..record.measure import Cost, Probe, Stopwatch
from ..record.replay import replaying
from ..record.tape import Cell, Save, Tape
from .footprint import Footprint, Weights
from .handles import Handle
from .holdings import Holdings
from .program import Program
from .route import Need, Route, Situation
from .site import Outcome, Site

_DOUBLE_BACKWARD_COPIES = 3
"""With create_graph, the new graph holds every saved value, and gradients about as large."""


class Call:
    """Only its handles keep it alive, so a forward with no backward leaves nothing behind."""

    route: Route

    def __init__(self, site: Site, weights: Weights, footprint: Footprint) -> None:
        self.site = site
        self.tape = Tape()
        self.holdings = Holdings(self.tape, site.ledger, site.stores)
        self.footprint = footprint
        self.forward_base_bytes = footprint.base_bytes(0) + footprint.gradient_bytes
        """Beside the ledger, and without the tensors from outside."""
        self.earlier_bytes = site.ledger.live_bytes - site.held_bytes()
        """What earlier calls' outputs held when forward began."""
        self.program: Program | None = None
        self.peak_bytes = 0
        self.stopwatch = Stopwatch(site.device)
        self.undo: Callable[[], None] | None = None
        """Takes back forward's side effects, should the budget turn out to be too small."""
        site.holdings.add(self.holdings)
        self._weights = weights
        self._escaped: Sequence[Cell] = ()
        self._escaped_saves: list[Save] = []
        self._backward_id = -1
        self._next_stage = 0
        self._measuring = False
        self._gradients_pending = False
        self._base_bytes = 0
        self._outputs_bytes = 0
        self._new_graph_bytes = 0
        self._stage_bytes: dict[int, int] = {}

    def finish_forward(self, route: Route, handles: Sequence[Handle], escaped: list[Cell]) -> None:
        self.route = route
        trace = route.trace
        self.holdings.handles = [[] for _ in trace.stage_of_node]
        for handle, stage in zip(handles, trace.stage_of_save, strict=True):
            if stage is not None and not handle.save.cell.exposed:
                handle.stage = stage
                self.holdings.handles[stage].append((handle.save.cell.value, weakref.ref(handle)))
        self._escaped = escaped
        values = {cell.value for cell in escaped}
        self._escaped_saves = [h.save for h in handles if h.save.cell.value in values]

    def measure(self, nodes: Mapping[int, _torch.Node], first_node: int) -> None:
        """Measure each node, and each replay, when backward runs it."""
        self._measuring = True
        trace, call = self.route.trace, weakref.ref(self)
        for node in trace.backward.nodes:
            if live := nodes.get(node.number - trace.backward.first_number + first_node):
                stage = trace.stage_of_node.get(node.number)
                timer = _NodeTimer(call, Probe(self.site.device), node.cost, stage)
                live.register_prehook(timer.start)
                live.register_hook(timer.stop)

    def storage_for(self, handle: Handle) -> Storage:
        value = handle.save.cell.value
        if handle.stage is not None and _torch.backward_id() >= 0:
            self.reach(handle.stage)
        storage = handle.storage
        if storage is None:
            # A model may differentiate inside its own forward, while the recorder is on.
            with _torch.unrecorded(), replaying(self.tape):
                storage = self.holdings.recover(value)
        # A custom backward may write to its saved tensors through a raw pointer.
        if self.holdings.needs(value) and _torch.in_custom_backward():
            storage = storage.clone()
        return storage

    def reach(self, stage: int) -> None:
        """Run the plan up to the point where the stage's node can run."""
        if self._backward_id != _torch.backward_id():
            self._begin_backward(stage)
        if stage < self._next_stage:
            return
        holdings = self.holdings
        if not holdings.keeps_roots:
            # A node that backward passed over may be the subject of another backward.
            holdings.keeps_roots = any(map(self._live_handles, range(self._next_stage, stage)))
        self._unserve()
        if not self._on_plan():
            self._restart(stage)
        program = self.program
        assert program is not None
        while (number := self._next_stage) <= stage:
            self._unserve()
            self._next_stage += 1
            holdings.intact, holdings.replay_peak_bytes = False, 0
            with replaying(self.tape) if number in program.replaying_stages else nullcontext():
                program.stages[number](holdings)
            holdings.intact = True  # Only now: an error in between must force a restart.
        base = self._planned_base(program)
        self._stage_bytes[stage] = base + self.site.ledger.live_bytes
        replay_peak = base + holdings.replay_peak_bytes + program.graph.stages[stage].entry_bytes
        self.peak_bytes = max(self.peak_bytes, replay_peak)

    def check_budget(self) -> None:
        """Raise ``BudgetError`` unless forward and the optimizer's step fit."""
        if max(self._other_needs(0)).nbytes > self._usable_bytes():
            self._count_surroundings(self._gradients_pending)
            self._restart(0)

    def _begin_backward(self, stage: int) -> None:
        site, holdings, route = self.site, self.holdings, self.route
        self._backward_id = _torch.backward_id()
        _torch.after_backward(self.end_backward)
        self.stopwatch.mark()
        if site.latest_backward[0] != self._backward_id:
            site.latest_backward = self._backward_id, id(self)
        if self._next_stage or any(
            _torch.version(s.watch) != s.version for s in self._escaped_saves
        ):
            self._unserve()
            self._next_stage, holdings.intact = 0, False
        holdings.keeps_roots = _torch.retains_graph()
        holdings.probe = Probe(site.device) if self._measuring else None

        at_forward = self.footprint
        # Another call's gradients wait inside autograd until this one's are added to them.
        self._count_surroundings(site.latest_backward[1] != id(self))
        if at_forward.gradient_bytes:
            route.clears_gradients_late = not self._gradients_pending
        expected = at_forward.base_bytes(self.tape.outside_bytes)
        found = self._base_bytes + self._foreign_bytes() - site.held_bytes(excluding=holdings)
        route.extras.append(max(0, found - expected))

        if max(self._other_needs(0)).nbytes > self._usable_bytes():
            self._restart(stage)
        if self.program is None and holdings.intact:
            self.program = route.keep_all(self._situation(None))
        if self._on_plan():
            self.undo = None

    def _count_surroundings(self, gradients_pending: bool) -> None:
        self.footprint = footprint = self.site.footprint(self._weights, self.holdings)
        self._gradients_pending = gradients_pending or footprint.gradient_bytes > 0
        self._base_bytes = footprint.base_bytes(self.tape.outside_bytes)
        storages = ((cell, cell.storage()) for cell in self._escaped)
        self._outputs_bytes = sum(
            cell.nbytes for cell, s in storages if s is not None and _torch.has_tensors(s)
        )
        self._new_graph_bytes = 0
        if _torch.backward_id() >= 0 and torch.is_grad_enabled():
            self._new_graph_bytes = _DOUBLE_BACKWARD_COPIES * self.route.trace.saved_bytes

    def _foreign_bytes(self) -> int:
        """What the ledger shows beyond this call's plan. Outputs stay when the plan lets go."""
        others = self.site.held_bytes(excluding=self.holdings)
        unplanned = self.site.ledger.live_bytes - self.holdings.held_bytes
        return max(unplanned, self._outputs_bytes + self._new_graph_bytes + others)

    def _planned_base(self, program: Program) -> int:
        counted = program.accumulating or self._gradients_pending
        return self._base_bytes + (self.footprint.trainable_bytes if counted else 0)

    def _usable_bytes(self) -> float:
        return self.site.limit.usable_bytes(len(self.tape.ops))

    def _on_plan(self) -> bool:
        """Whether the rest of the program can run, and fits beside what is live now."""
        program = self.program
        if program is None or not self.holdings.intact:
            return False
        rest = program.backward_bytes[self._next_stage]
        return self._planned_base(program) + self._foreign_bytes() + rest <= self._usable_bytes()

    def _situation(self, restart_at: int | None) -> Situation:
        gradients = self.footprint.trainable_bytes if self._gradients_pending else 0
        base = self._base_bytes + gradients + self._foreign_bytes()
        if restart_at is None:
            forward_base = self.forward_base_bytes + self.tape.outside_bytes + self.earlier_bytes
            return Situation(forward_base, base, self._gradients_pending)
        if self.holdings.keeps_roots:
            base += self.holdings.held_bytes
        return Situation(0, base, self._gradients_pending, restart_at, self.holdings.offloaded())

    def _restart(self, stage: int) -> None:
        """Drop everything but the roots, and plan the rest of backward from those."""
        site, holdings = self.site, self.holdings
        site.give_up()
        for other in list(site.holdings):
            other.evict_roots(only_idle=False)
        situation, links, usable = self._situation(stage), site.links(), self._usable_bytes()
        self.program = None
        if max(self._other_needs(0)).nbytes <= usable:
            self.program = self.route.program(situation, links, usable)
        if self.program is None:
            # The next forward will begin while this step's outputs are still held.
            needs = self._other_needs(self._outputs_bytes)
            needs.append(self.route.backward_need(situation, links))
            if self.undo:
                self.undo()
            raise site.budget_error(max(needs), len(self.tape.ops))
        self.undo = None
        self._next_stage, holdings.intact = 0, True

    def _other_needs(self, outputs_bytes: int) -> list[Need]:
        """The least that forward and the optimizer's step need."""
        footprint, outside = self.footprint, self.tape.outside_bytes
        nbytes, place = self.route.forward_need(bool(self.site.stores))
        nbytes += self.forward_base_bytes + outside + max(self.earlier_bytes, outputs_bytes)
        needs = [Need(nbytes, place)]
        if footprint.optimizer_bytes:
            stepping = footprint.base_bytes(outside, True) + footprint.optimizer_step_bytes
            needs.append(Need(stepping + self._outputs_bytes, "the optimizer's step"))
        return needs

    def _live_handles(self, stage: int) -> list[Any]:
        handles = (reference() for _, reference in self.holdings.handles[stage])
        return [handle for handle in handles if handle is not None]

    def _unserve(self) -> None:
        """Take back the previous stage's values from handles that outlive their node."""
        if self._next_stage:
            for handle in self._live_handles(self._next_stage - 1):
                handle.storage = None

    def end_backward(self) -> None:
        site, holdings, program = self.site, self.holdings, self.program
        self._unserve()
        holdings.give_up()
        holdings.probe = None
        if not any(map(self._live_handles, range(len(holdings.handles)))):
            holdings.retain(frozenset())
        self.stopwatch.mark()
        if program is None:
            return
        stages = program.graph.stages
        if self._measuring and not self.route.measured:
            self.route.mark_measured()
            stages = self.route.trace.graph(program.accumulating).stages
        for stage, nbytes in self._stage_bytes.items():
            self.peak_bytes = max(self.peak_bytes, nbytes + stages[stage].node_bytes)
        if self._stage_bytes:
            last = max(self._stage_bytes)
            ending = self._planned_base(program) + self._outputs_bytes + stages[last].tail_bytes
            self.peak_bytes = max(self.peak_bytes, ending)
        site.outcome = Outcome(self.route, program, self.footprint, self.peak_bytes, self.stopwatch)


class _NodeTimer:
    """Hooks for one node. They hold the call weakly, since a node outlives its backward."""

    def __init__(
        self, call: "weakref.ref[Call]", probe: Probe, cost: Cost, stage: int | None
    ) -> None:
        self._call, self._probe, self._cost, self._stage = call, probe, cost, stage
        self._running = False

    def start(self, _: Sequence[Tensor | None]) -> None:
        if self._stage is not None and (call := self._call()):
            call.reach(self._stage)  # First, so that replays are not counted as the node's work.
        self._running = not torch.is_grad_enabled()
        if self._running:
            self._probe.start(memory=True)

    def stop(self, *_: Sequence[Tensor | None]) -> None:
        if self._running:
            self._probe.stop(self._cost)
