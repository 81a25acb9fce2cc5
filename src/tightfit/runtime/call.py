"""One recorded call after its forward: it feeds backward, by plan where it can."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NoReturn

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from ..graph import Link
from ..record.measure import Cost, Probe, Stopwatch
from ..record.replay import replaying
from ..record.tape import Cell, Save, Tape
from ..record.weights import WeightSample
from ..record.windows import Window
from .accounts import Accounts
from .footprint import Footprint, Weights
from .handles import Handle, check_version
from .holdings import Holdings, Served
from .needs import Need
from .new_graph import NewGraph
from .program import Program
from .route import Route, Situation
from .site import Outcome, Site
from .splitting import refusal
from .weight_pass import WeightPass


class Call:
    """Only its handles keep it alive, so a forward with no backward leaves nothing behind."""

    route: Route

    def __init__(self, site: Site, weights: Weights, footprint: Footprint) -> None:
        self.site = site
        self.tape = Tape()
        self.holdings = Holdings(self.tape, site.ledger, site.stores, site.requested)
        self.accounts = Accounts(site, self.holdings, weights, footprint)
        self.program: Program | None = None
        self.growth = 1.0
        """Its size over its route's. It may be a little smaller than that."""
        self.peak_bytes = 0
        self.stopwatch = Stopwatch(site.device)
        self.undo: Callable[[], None] | None = None
        """Takes back forward's side effects, should the budget turn out to be too small."""
        site.holdings.add(self.holdings)
        self._escaped: Sequence[Cell] = ()
        self._escaped_saves: list[Save] = []
        self._sample: WeightSample | None = None
        self._sample_checked = False
        self._backward_id = -1
        self._next_stage = 0
        self._measuring = self._probes_replays = False
        self._weights = weights
        self._new_graph: NewGraph | None = None
        self._weight_pass: WeightPass | None = None
        self._loss: _Loss | None = None
        self._building = self._at_least = False
        """Backward builds a graph. It goes on in the least memory, to learn what that needs."""
        self._stage_bytes: dict[int, int] = {}

    def finish_forward(self, route: Route, handles: Sequence[Handle], escaped: list[Cell]) -> None:
        self.route = route
        self.holdings.handles = [[] for _ in route.trace.stage_of_node]
        for handle, stage in zip(handles, route.trace.stage_of_save, strict=True):
            if stage is not None and not handle.save.cell.exposed:
                handle.stage = stage
                self.holdings.handles[stage].append((handle.save.cell.value, weakref.ref(handle)))
        self._escaped = escaped
        if getattr(self._weights.parallelism.stage, "is_last", False):
            self._loss = _Loss()
            self.site.ledger.charge(self._loss, route.trace.backward.loss_kept_bytes)
        values = {cell.value for cell in escaped}
        self._escaped_saves = [h.save for h in handles if h.save.cell.value in values]
        with _torch.unrecorded():
            self._sample = WeightSample(self.tape)

    def measure(self, nodes: Sequence[_torch.Node | None], only_unknown: bool) -> None:
        """Measure each node, and each replay, when backward runs it."""
        self._measuring, self._probes_replays = True, not only_unknown
        trace, call = self.route.trace, weakref.ref(self)
        if len(nodes) != len(trace.backward.nodes):
            return
        for node, live in zip(trace.backward.nodes, nodes, strict=True):
            wanted = not only_unknown or node.cost.peak_bytes is None
            if wanted and live and live.name() == node.name:
                stage = trace.stage_of_node.get(node.number)
                timer = _NodeTimer(call, Probe(self.site.device), node.cost, stage)
                live.register_prehook(timer.start)
                live.register_hook(timer.stop)

    def check_budget(self) -> None:
        """Raise ``BudgetError`` unless forward and the optimizer's step fit."""
        if not self._fits_outside_backward():
            self.accounts.recount(self.route, self._escaped, follows_another=False)
            self._restart(0)

    def storage_for(self, handle: Handle) -> Storage:
        value = handle.save.cell.value
        if handle.stage is not None and _torch.backward_id() >= 0:
            self.reach(handle.stage)
        storage = handle.storage
        if self._weight_pass and self.in_weight_pass():
            storage = self._weight_pass.storage_for(value, self._room_bytes, self.rebuild)
        elif self._weight_pass and storage is not None and self.program and self.program.keeps_all:
            self._weight_pass.spare(value, storage)
        if storage is None:
            storage = self.rebuild(value, {}, lambda _: False)
        if self._building and self._new_graph and _torch.backward_id() == self._backward_id:
            self._new_graph.follow(self, value, storage)
        # A custom backward may write to its saved tensors through a raw pointer.
        if self.holdings.needs(value) and _torch.may_overwrite_saved(_torch.running_node()):
            storage = storage.clone()
        _torch.disarm(storage)  # Some backward kernels assert on an armed storage.
        return storage

    def rebuild(
        self, value: int, known: dict[int, Storage], keeps: Callable[[int], bool]
    ) -> Storage:
        # A model may differentiate inside its own forward, while the recorder is on.
        with _torch.unrecorded(), replaying(self.tape):
            self._check_weights()
            return self.holdings.recover(value, known, keeps)

    def make_way(self) -> None:
        """Make the new graph, and then other calls, give up what the budget has no room for."""
        accounts, ledger = self.accounts, self.site.ledger
        base = accounts.footprint.base_bytes(self.tape.outside_bytes, accumulating=True)
        coming = self.route.least_backward.nbytes
        if self._building and self.program and self.holdings.intact:
            coming = self.program.backward_bytes[self._next_stage] - self.holdings.held_bytes
        most = self._usable_bytes() - base - self.route.second_order_bytes - max(0, coming)
        most = 0 if self.site.limit.minimal else most
        for graph in self.site.pool.new_graphs if ledger.live_bytes > most else ():
            graph.shed(most)
        if ledger.live_bytes > most:
            self.site.give_up(sparing=self.holdings if self._building else None)

    def reach(self, stage: int) -> None:
        """Run the plan up to the point where the stage's node can run."""
        if self.in_weight_pass():
            if self._room_bytes() < 0:
                self.holdings.give_up()
            if self._room_bytes() < 0 and not self.site.limit.minimal:
                self.site.give_up(all_roots=True)
            return
        if self._backward_id != _torch.backward_id():
            self._begin_backward(stage)
        if stage < self._next_stage:
            return
        holdings = self.holdings
        if not holdings.keeps_roots:
            # A node that backward passed over may be the subject of another backward.
            holdings.keeps_roots = any(map(self._live_handles, range(self._next_stage, stage)))
        self._unserve()
        if self._building:
            self.make_way()
        program = self._program_that_fits() or self._restart(stage)
        if self.tape.windows:
            program = self._within_windows(program, stage)
        while (number := self._next_stage) <= stage:
            self._unserve()
            self._next_stage += 1
            holdings.replay_peak_bytes = 0
            replays = number in program.replaying_stages
            try:
                with replaying(self.tape) if replays else nullcontext():
                    if replays:
                        self._check_weights()
                    program.stages[number](holdings)
            except BaseException:
                holdings.give_up()
                raise
        base = self.accounts.backward_base_bytes(program)
        self._stage_bytes[stage] = base + self.site.ledger.live_bytes
        replay_peak = base + holdings.replay_peak_bytes + program.graph.stages[stage].entry_bytes
        self.peak_bytes = max(self.peak_bytes, replay_peak)
        if self._new_graph and stage == len(program.stages) - 1:
            self._new_graph.forget_gradients()

    def in_weight_pass(self) -> bool:
        return self._weight_pass is not None and self._backward_id != _torch.backward_id()

    def _room_bytes(self) -> float:
        """What is free beside the least that a node and its replays need."""
        base = self.accounts.footprint.base_bytes(self.tape.outside_bytes, accumulating=True)
        needed = base + self.site.ledger.live_bytes + self.route.least_backward.nbytes
        if self.site.limit.minimal:  # The input pass has needed about this much already.
            return self.route.least_backward.nbytes - self.holdings.held_bytes
        return self._usable_bytes() - needed

    def _within_windows(self, program: Program, stage: int) -> Program:
        """Make sure that the replays up to the stage have the weights that they read."""

        def closed(number: int) -> list[Window]:
            around = (self.tape.windows[at] for at in self.route.trace.stage_windows[number])
            return [window for window in around if not window.is_open()]

        passed = program.replaying_stages.intersection(range(self._next_stage, stage))
        if any(map(closed, passed)):
            program = self._restart(stage)
        # A node beside a unit's outputs, as an auxiliary loss is, runs before FSDP2's own hook.
        for window in closed(stage):
            if window.layout.unit is None or stage in program.replaying_stages:
                window.open()
        return program

    def _begin_backward(self, stage: int) -> None:
        site, holdings = self.site, self.holdings
        self._backward_id, self._sample_checked = _torch.backward_id(), False
        self._loss = None
        if (
            self._weights.parallelism.stage
            and _torch.retains_graph()
            and not torch.is_grad_enabled()
        ):
            self._weight_pass = WeightPass(holdings, self.route.trace)
            self.route.parked_bytes = self.route.trace.parked_bytes
        else:
            site.pool.stop_waiting(self)
        _torch.after_backward(self._end_backward)
        self.stopwatch.mark()
        overwritten = [s for s in self._escaped_saves if _torch.version(s.watch) != s.version]
        for save in overwritten:
            if self.tape.values[save.cell.value].stored:  # There is nothing to rebuild it from.
                check_version(save.watch, save.version, save.view.size)
        if self._next_stage or overwritten:
            self._unserve()
            self._next_stage = 0
            holdings.give_up()
        holdings.keeps_roots = _torch.retains_graph() or self._serves_new_graph()
        self._building, self._at_least = torch.is_grad_enabled(), False
        if self._new_graph:
            self._new_graph.forget_frontier()
        elif self._building:
            self._new_graph = NewGraph(site, self.tape, set(self._weights.by_storage()))
        holdings.probe = Probe(site.device) if self._probes_replays else None
        if self._new_graph:
            self.accounts.allow_second_order(self.route, self._building)

        follows_another = site.pool.latest_backward_id == self._backward_id
        site.pool.latest_backward_id = self._backward_id
        self.accounts.recount(self.route, self._escaped, follows_another)
        self.accounts.teach(self.route, self.growth)
        if not self._fits_outside_backward():
            self._restart(stage)
        if self.program is None and holdings.intact:
            self.program = self.route.keep_all(self.accounts.situation(None))
        if self._program_that_fits() and not self._building:
            self.undo = None

    def _serves_new_graph(self) -> bool:
        return self._new_graph is not None and self._new_graph.needs_forward

    def _usable_bytes(self) -> float:
        return self.site.limit.usable_bytes(len(self.tape.ops), self.route.measured)

    def _fits_outside_backward(self) -> bool:
        return self.accounts.need_outside_backward(self.route).nbytes <= self._usable_bytes()

    def _program_that_fits(self) -> Program | None:
        """The program, if the rest of it can run, and fits beside what is live now."""
        program, accounts = self.program, self.accounts
        if program is None or not self.holdings.intact:
            return None
        around = accounts.backward_base_bytes(program) + accounts.foreign_bytes()
        fits = around + program.backward_bytes[self._next_stage] <= self._usable_bytes()
        return program if fits or self._at_least else None

    def _restart(self, stage: int) -> Program:
        """Drop everything but the roots, and plan the rest of backward from those."""
        site, accounts = self.site, self.accounts
        if self._weight_pass:
            self._weight_pass.forget_spared()
        site.give_up(all_roots=True)
        situation, links = accounts.situation(stage), site.links()
        self.program = None
        if self._fits_outside_backward() or self._building:
            with site.tally.planning():
                self.program = self._restart_program(situation, links)
        if self.program is None:
            # The next forward will begin while this step's outputs are still held.
            outside = accounts.need_outside_backward(self.route, accounts.outputs_bytes)
            self._refuse(max(outside, self.route.backward_need(situation, links)))
        if not self._building:
            self.undo = None
        self._next_stage, self.holdings.intact = 0, True
        return self.program

    def _restart_program(self, situation: Situation, links: tuple[Link, ...]) -> Program | None:
        route, usable = self.route, self._usable_bytes()
        if not self._building:
            return route.program(situation, links, usable)
        coming = route.new_graph_fixed_bytes if route.new_graph_bytes else route.trace.saved_bytes
        program = route.program(situation, links, usable - coming)
        self._at_least = program is None
        return program or route.program(situation, links, math.inf)

    def _refuse(self, need: Need) -> NoReturn:
        undo, self.undo = self.undo, None
        if undo:
            undo()
        raise refusal(self.site, self.route, self.accounts.footprint, need)

    def _check_second_order(self, graph: NewGraph) -> None:
        """Only now is it known what the second backward will need."""
        route, accounts = self.route, self.accounts
        route.new_graph_bytes = graph.saved_bytes + accounts.second_order_bytes
        route.new_graph_fixed_bytes = sum(graph.fixed_bytes())
        route.extras.append(
            max(route.extras[-1], route.new_graph_fixed_bytes + accounts.second_order_bytes)
        )
        if accounts.second_order_need(route).nbytes > self._usable_bytes():
            self.site.give_up(all_roots=True)
        need = accounts.second_order_need(route)
        need = max(need, accounts.need_outside_backward(route, accounts.outputs_bytes))
        if need.nbytes > self._usable_bytes():
            self._refuse(need)
        self.undo = None

    def _check_weights(self) -> None:
        if self._sample and not self._sample_checked:
            self._sample_checked = True
            with _torch.unrecorded():
                self._sample.forbid_changed()

    def _live_handles(self, stage: int) -> list[Served]:
        handles = (reference() for _, reference in self.holdings.handles[stage])
        return [handle for handle in handles if handle is not None]

    def _unserve(self) -> None:
        """Take back the previous stage's values from handles that outlive their node."""
        if self._next_stage:
            for handle in self._live_handles(self._next_stage - 1):
                handle.storage = None

    @_torch.hidden_from_dynamo
    def _end_backward(self) -> None:
        holdings = self.holdings
        self._unserve()
        holdings.give_up()
        if self._weight_pass:
            self._weight_pass.end_input_pass()
        holdings.probe = None
        wanted = any(map(self._live_handles, range(len(holdings.handles))))
        if not (wanted or self._serves_new_graph()):
            holdings.retain(frozenset())
        self.stopwatch.mark()
        building, self._building = self._building, False
        if building and self._new_graph:
            self._check_second_order(self._new_graph)
        if self.program and self._stage_bytes:
            self._publish(self.program)

    def _publish(self, program: Program) -> None:
        stages, accounts = program.graph.stages, self.accounts
        if self._measuring and not self.route.measured:
            self.route.mark_measured()
        self.route.family.proven = True
        if self._probes_replays:
            stages = self.route.trace.graph(program.accumulating).stages
        ending = accounts.backward_base_bytes(program) + accounts.outputs_bytes
        ending += stages[max(self._stage_bytes)].tail_bytes
        nodes = (nbytes + stages[stage].node_bytes for stage, nbytes in self._stage_bytes.items())
        peak = max(self.peak_bytes, ending, *nodes)
        self.site.publish(Outcome(self.route, accounts.footprint, program, peak, self.stopwatch))


class _Loss:
    """Stands in the ledger for what a pipeline's loss saves, while later micro-batches run."""


class _NodeTimer:
    """Hooks for one node. They hold the call weakly, since a node outlives its backward."""

    def __init__(
        self, call: "weakref.ref[Call]", probe: Probe, cost: Cost, stage: int | None
    ) -> None:
        self._call, self._probe, self._cost, self._stage = call, probe, cost, stage
        self._running = False

    @_torch.hidden_from_dynamo
    def start(self, _: Sequence[Tensor | None]) -> None:
        if (call := self._call()) and self._stage is not None:
            call.reach(self._stage)  # First, so that replays are not counted as the node's work.
        self._running = not (torch.is_grad_enabled() or (call and call.in_weight_pass()))
        if self._running:
            self._probe.start(memory=True)

    @_torch.hidden_from_dynamo
    def stop(self, *_: Sequence[Tensor | None]) -> None:
        if self._running:
            self._probe.stop(self._cost)
