"""One way through the model: a trace, the plans made for it, and what its backward has shown."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..graph import Graph, Link, SplitChoices, scaled
from ..plan import Choices, Planner, Trial, revised_chunks
from ..record.trace import Trace
from ..units import format_bytes, format_seconds
from .arguments import Arguments
from .needs import Need, least_forward, peak_place
from .program import Program

logger = logging.getLogger("tightfit")

_PROGRAMS_PER_ROUTE = 4
_REUSE_SHARE = 0.02
"""A plan is reused until the room around it has grown by this share of its peak."""
_SEARCHES = 3
"""After this many searches, a route's further plans are adjusted from its latest."""
_USES_BEFORE_SEARCH = 50
"""A route with an inherited plan earns a search of its own by being used this often."""
_SECOND_ORDER_COPIES = 10
"""The temporaries of a node's own derivative, in its largest tensor. A norm's needs the most."""
_WORTH_RESIZING = 1.3
_MIN_SLACK = 0.01
"""With budget="min", a plan this much above the smallest one may be taken if it is faster."""


class Situation(NamedTuple):
    """What surrounds a call, as far as it changes the best plan."""

    forward_base_bytes: int
    backward_base_bytes: int
    accumulating: bool
    share: float = 1.0
    """The part of the room that it may hold when forward ends. The rest is for later calls."""
    restart_at: int | None = None
    """The stage from which backward has to go on with only the roots."""
    offloaded: Mapping[int, int] = {}


@dataclass(eq=False)
class Family:
    """What a route shares with all those that were scaled from it."""

    measured_at: Arguments
    revisable: bool
    """Its splits were chosen on the way, and nobody has looked at them since."""
    has_accumulated: bool = False
    clears_gradients_late: bool = False
    """The user calls ``zero_grad`` between forward and backward."""
    successor: "Family | None" = None
    """The family that has its splits revised."""
    proven: bool = False
    """A backward has come through on one of its routes."""

    @property
    def superseded(self) -> bool:
        return self.successor is not None and self.successor.proven


class _Answer(NamedTuple):
    situation: Situation
    usable_bytes: float
    program: Program | None


class Route:
    def __init__(
        self, trace: Trace, arguments: Arguments, choices: SplitChoices, family: Family
    ) -> None:
        self.trace, self.arguments, self.choices, self.family = trace, arguments, choices, family
        self.measured = False
        self.varies = False
        """Calls have been leaving it, so they are guided by it and not matched with it."""
        self.rival: tuple[int, int] = 0, 0
        """A digest of the way that those calls took, and how many in a row took it."""
        self.extras: deque[int] = deque([0], maxlen=4)
        """What recent backward passes found live beyond the footprint, such as kept outputs."""
        self.new_graph_bytes = self.new_graph_fixed_bytes = 0
        """What a backward with ``create_graph`` has saved, and the part that had to stay."""
        self.parked_bytes = 0
        """The gradients that a zero-bubble pipeline keeps between its two passes."""
        self._answers: deque[_Answer] = deque(maxlen=_PROGRAMS_PER_ROUTE)
        self._seed: Choices | None = None
        self._searches_left = _SEARCHES
        self._uses_until_search = -1
        self._forward_needs: dict[bool, Need] = {}

    def mark_measured(self) -> None:
        self.measured = True
        self._answers.clear()

    def program(
        self, situation: Situation, links: tuple[Link, ...], usable_bytes: float
    ) -> Program | None:
        """The fastest program that fits, if any does."""
        self._uses_until_search -= 1
        if not self._uses_until_search:
            self._searches_left = _SEARCHES
            self._answers.clear()
        for answer in self._answers:
            if _serves(answer, situation, usable_bytes):
                return answer.program
        began, program = time.perf_counter(), None
        if found := self._plan(situation, links, usable_bytes):
            program = Program(*found, situation.accumulating)
            program.planning_seconds = time.perf_counter() - began
        self._answers.appendleft(_Answer(situation, usable_bytes, program))
        return program

    def rescaled(
        self, growth: float, situation: Situation, links: tuple[Link, ...], usable_bytes: float
    ) -> Trial | None:
        """A plan that should fit a call ``growth`` times as large."""
        graph = scaled(self._graph(situation, links), growth)
        found = self._shared(graph, situation.share, usable_bytes, search=False)
        return found[1] if found else None

    def adopt(
        self,
        present: set[int],
        advised: Callable[[Graph], Choices],
        situation: Situation,
        links: tuple[Link, ...],
        usable_bytes: float,
    ) -> Program | None:
        """A program for the call that made this route, whose forward has stored ``present``."""
        began, graph = time.perf_counter(), self._graph(situation, links)
        can_offload = not all(link.on_request for link in links)
        self._forward_needs[can_offload] = least_forward(graph, can_offload)
        values = (
            replace(v, storable=False)
            if v.storable and v.producer is not None and n not in present
            else v
            for n, v in enumerate(graph.values)
        )
        graph = replace(graph, values=tuple(values))
        budget = None if math.isinf(usable_bytes) else int(usable_bytes)
        trial = Planner(graph).refit(advised(graph), budget)
        if trial is None:
            return None
        self._searches_left, self._uses_until_search = 0, _USES_BEFORE_SEARCH
        program = Program(graph, trial, situation.accumulating)
        self._seed = None if program.keeps_all else trial.choices
        program.planning_seconds = time.perf_counter() - began
        # Later calls can hold what this one did not, which pays if much room is left.
        full = program.keeps_all or program.price.peak_bytes > (1 - _REUSE_SHARE) * usable_bytes
        if full and all(node.cost.peak_bytes is not None for node in self.trace.backward.nodes):
            self._answers.appendleft(_Answer(situation, usable_bytes, program))
        return program

    def revised_choices(
        self, situation: Situation, links: tuple[Link, ...], usable_bytes: float, growth: float
    ) -> SplitChoices | None:
        """Better splits than this route's, if there are any that are worth another first step."""
        self.family.revisable = False
        choices, planner = self.choices, Planner(self._graph(situation, links))
        target = self._target(planner, usable_bytes)
        if planner.smallest.price.peak_bytes > target:
            return None
        rows = revised_chunks(planner, choices.splits, target, sum(choices.outputs.values()))
        pairs = zip(choices.splits, rows, strict=True)
        if any(new is None or new > _WORTH_RESIZING * old.chunk_rows for old, new in pairs):
            return choices.with_chunks([new and math.ceil(new * growth) for new in rows])
        return None

    @cached_property
    def plain_bytes(self) -> int:
        """The peak of keeping everything, beside the weights' gradients. Read it once measured."""
        return Planner(self.trace.graph(accumulating=True)).keep_all.price.peak_bytes

    @property
    def saved_bytes(self) -> int:
        """What plain training holds between a call's forward and its last backward."""
        own = self.trace.saved_bytes + self.choices.spared_bytes + self.trace.outside_bytes
        return own + self.new_graph_bytes + self.parked_bytes

    @cached_property
    def largest_bytes(self) -> int:
        sizes = (value.nbytes for value in self.trace.values if not value.fixed)
        return max(self.choices.widest_bytes, *sizes, 0)

    @property
    def second_order_bytes(self) -> int:
        return _SECOND_ORDER_COPIES * self.largest_bytes

    @cached_property
    def least_backward(self) -> Need:
        """The least that backward needs above its base, with nothing offloaded."""
        return self.backward_need(Situation(0, 0, True, restart_at=0), ())

    def keep_all(self, situation: Situation) -> Program:
        graph = self._graph(situation, ())
        return Program(graph, Planner(graph).keep_all, situation.accumulating)

    def backward_need(self, situation: Situation, links: tuple[Link, ...]) -> Need:
        """The least that a restart needs, in this process or in a fresh one."""
        graph = self._graph(situation, links, pessimistic=True)
        smallest = Planner(graph).smallest
        return Need(smallest.price.peak_bytes, peak_place(graph, smallest))

    def forward_need(self, can_offload: bool) -> Need:
        if can_offload not in self._forward_needs:
            graph = self.trace.graph(accumulating=False)
            self._forward_needs[can_offload] = least_forward(graph, can_offload)
        return self._forward_needs[can_offload]

    def _plan(
        self, situation: Situation, links: tuple[Link, ...], usable_bytes: float
    ) -> tuple[Graph, Trial] | None:
        if situation.restart_at is None:
            self._searches_left -= 1
            graph = self._graph(situation, links)
            return self._shared(graph, situation.share, usable_bytes, self._searches_left >= 0)
        # The reported minimum comes from the pessimistic graph, so that one is the last resort.
        for pessimistic in (False, True):
            graph = self._graph(situation, links, pessimistic)
            if trial := self._search(Planner(graph), usable_bytes):
                return graph, trial
        return None

    def _shared(
        self, graph: Graph, share: float, usable_bytes: float, search: bool
    ) -> tuple[Graph, Trial] | None:
        """A plan for a whole step, which leaves room for later calls if any plan can."""
        graphs = [graph]
        if share < 1 and math.isfinite(usable_bytes):
            own_bytes = share * (usable_bytes - graph.backward_base_bytes)
            later_bytes = int(usable_bytes - graph.forward_base_bytes - own_bytes)
            graphs.insert(0, replace(graph, turn_bytes=max(graph.turn_bytes, later_bytes)))
        for graph in graphs:
            planner, trial = Planner(graph), None
            budget = None if math.isinf(usable_bytes) else self._target(planner, usable_bytes)
            if budget is not None and planner.keep_all.price.peak_bytes <= budget:
                return graph, planner.plan(budget) or planner.keep_all
            if self._seed and not search:
                trial = planner.refit(self._seed, budget)
            if trial := trial or self._search(planner, usable_bytes):
                self._seed = trial.choices
                return graph, trial
        return None

    def _search(self, planner: Planner, usable_bytes: float) -> Trial | None:
        if trial := planner.plan(self._target(planner, usable_bytes)):
            logger.info(
                "Planned %s: peak %s, %s of recompute, %d values offloaded",
                "a backward from scratch" if planner.graph.restart else "a step",
                format_bytes(trial.price.peak_bytes),
                format_seconds(trial.price.recompute_seconds),
                len(trial.plan.offloads),
            )
        return trial

    def _target(self, planner: Planner, usable_bytes: float) -> int:
        graph = planner.graph
        if math.isinf(usable_bytes):
            smallest = planner.smallest.price.peak_bytes
            return smallest + int(_MIN_SLACK * (smallest - graph.backward_base_bytes))
        if self.measured:
            return int(usable_bytes)
        # Backward's temporaries are still estimates, so leave room to be wrong where there is any.
        usable = int(usable_bytes)
        slack = 2 * max((value.nbytes for value in graph.values), default=0)
        if planner.keep_all.price.peak_bytes > usable - slack:
            slack = min(slack, max(0, usable - planner.smallest.price.peak_bytes) // 2)
        return usable - slack

    def _graph(
        self, situation: Situation, links: tuple[Link, ...], pessimistic: bool = False
    ) -> Graph:
        graph = self.trace.graph(situation.accumulating, pessimistic)
        stages = graph.stages
        if first := situation.restart_at:
            entry = stages[first].entry_bytes
            passed = (
                replace(stage, uses=(), entry_bytes=entry, node_bytes=entry, tail_bytes=entry)
                for stage in stages[:first]
            )
            stages = (*passed, *stages[first:])
        if situation.restart_at is not None and self.trace.backward.windows:
            values = (
                replace(v, storable=False) if v.confined and v.producer is not None else v
                for v in graph.values
            )
            graph = replace(graph, values=tuple(values))
        return replace(
            graph,
            stages=stages,
            forward_base_bytes=situation.forward_base_bytes,
            backward_base_bytes=situation.backward_base_bytes,
            links=links,
            restart=situation.restart_at is not None,
            offloaded=situation.offloaded,
        )


def _without_bases(situation: Situation) -> Situation:
    return situation._replace(forward_base_bytes=0, backward_base_bytes=0)


def _serves(answer: _Answer, now: Situation, usable_bytes: float) -> bool:
    """Whether the answer for an earlier situation, a program or none, holds for this one."""
    then, program = answer.situation, answer.program
    if _without_bases(now) != _without_bases(then):
        return False
    if math.isinf(usable_bytes) or math.isinf(answer.usable_bytes):
        return usable_bytes == answer.usable_bytes
    more_bytes = usable_bytes - answer.usable_bytes
    if program is None:
        forward = then.forward_base_bytes - now.forward_base_bytes
        return more_bytes + max(forward, then.backward_base_bytes - now.backward_base_bytes) <= 0
    peak = max(
        now.forward_base_bytes + program.forward_bytes,
        now.backward_base_bytes + program.backward_bytes[0],
    )
    gain = more_bytes + program.price.peak_bytes - peak
    return peak <= usable_bytes and (gain <= _REUSE_SHARE * peak or program.keeps_all)
