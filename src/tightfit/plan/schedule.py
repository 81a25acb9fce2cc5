"""Turns a solver's choices into a complete plan.

Solvers only say from when each value is held and which values go to a link. Whatever a stage
needs and does not find is replayed just before it, and each value is released after its last
read. So any choices give a valid plan, and solvers can change them freely.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..graph import Graph, Plan, Span, Timeline, ancestry
from .simulator import Price, Simulator
from .transfers import place_transfers

FORWARD = -1
"""Hold the value from forward on: keep it."""
RECOMPUTE = 0
"""Drop the value in forward, and hold it from its first replay on."""
NEVER = sys.maxsize
"""Replay the value for every stage that needs it."""

UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class Choices:
    hold_from: Sequence[int]
    """Per value: a copy made before this stage is dropped again, a later one is held."""
    away: Mapping[int, int] = field(default_factory=dict)
    """The link on which each offloaded value waits while it is idle."""
    ceiling_bytes: int = UNLIMITED
    """Transfers may hold memory up to here to overlap with compute. 0 makes them block."""


@dataclass(frozen=True)
class Trial:
    """Choices with their plan and its price."""

    choices: Choices
    plan: Plan
    price: Price
    reads: dict[Span, list[int]]
    """Each value's lives as if nothing were offloaded, with their reading steps, latest first."""

    @cached_property
    def lives(self) -> dict[int, list[Span]]:
        """The keys of ``reads`` by value, latest first."""
        lives: dict[int, list[Span]] = {}
        for span in self.reads:
            lives.setdefault(span.value, []).append(span)
        return lives


class TooManyReplaysError(Exception):
    """The choices would replay more operators than any useful plan does."""


class Scheduler:
    """Builds and prices plans for one graph."""

    MOST_REPLAYS_PER_OP = 8
    """On average. Beyond this, time grows with the square of the depth for almost no memory."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.simulator = Simulator(graph)
        self._producers = [value.producer for value in graph.values]
        self._reads = [op.reads for op in graph.ops]
        self._makes = [op.makes for op in graph.ops]

    def trial(self, choices: Choices) -> Trial:
        plan, reads = self._plan(choices)
        return Trial(choices, plan, self.simulator.price(plan), reads)

    def _plan(self, choices: Choices) -> tuple[Plan, dict[Span, list[int]]]:
        graph = self.graph
        replays, stored = self._replays(choices.hold_from)
        restore = ancestry(graph.ops, graph.values, stored) if graph.restart else []
        timeline = Timeline(graph, replays, restore)
        reads = self._lives(timeline, replays, restore)
        away, ceiling = (
            {**graph.pinned_away, **choices.away, **graph.offloaded},
            choices.ceiling_bytes,
        )
        if graph.pinned_away and not choices.away and ceiling == UNLIMITED:
            ceiling = 0  # The solver knew nothing of these transfers, so it left them no room.
        return place_transfers(self.simulator, timeline, reads, away, ceiling), reads

    def _replays(self, hold_from: Sequence[int]) -> tuple[list[list[int]], list[int]]:
        """Each stage's replays, and the computed values that they expect from forward."""
        producers, reads, makes = self._producers, self._reads, self._makes
        from_forward = [
            start == FORWARD and value.storable
            for start, value in zip(hold_from, self.graph.values, strict=True)
        ]
        held = from_forward.copy()
        allowance = self.MOST_REPLAYS_PER_OP * len(makes)
        replays, stored = [], []
        for number, stage in enumerate(self.graph.stages):
            # This is `ancestry`, unrolled: the planner spends most of its time here.
            needed: set[int] = set()
            pending = list(stage.uses)
            while pending:
                value = pending.pop()
                op = producers[value]
                if op is None or op in needed:
                    continue
                if not held[value]:
                    needed.add(op)
                    pending += reads[op]
                elif from_forward[value]:
                    stored.append(value)
            for op in needed:
                for value in makes[op]:
                    if hold_from[value] <= number:
                        held[value] = True
            allowance -= len(needed)
            if allowance < 0:
                raise TooManyReplaysError
            replays.append(sorted(needed))
        return replays, stored

    def _lives(
        self, timeline: Timeline, replays: list[list[int]], restore: list[int]
    ) -> dict[Span, list[int]]:
        """Scan the steps backwards, matching each read with the latest step that made it."""
        graph, reads, makes = self.graph, self._reads, self._makes
        lives: dict[Span, list[int]] = {}
        pending: dict[int, list[int]] = {}

        def scan(ops: list[int], step: int) -> None:
            for op in reversed(ops):
                for value in makes[op]:
                    if value in pending:
                        steps = pending.pop(value)
                        lives[Span(value, step, steps[0])] = steps
                for value in reads[op]:
                    pending.setdefault(value, []).append(step)
                step -= 1

        for stage, ops, node in zip(graph.stages[::-1], replays[::-1], timeline.nodes[::-1]):  # noqa: B905
            for value in stage.uses:
                pending.setdefault(value, []).append(node)
            if ops:
                scan(ops, node - 1)
        scan(restore, timeline.restored)

        for value in pending.keys() | graph.roots.keys():
            steps = pending.get(value, [])
            born = 0 if graph.restart else graph.values[value].born
            end = max(steps[0] if steps else timeline.turn, born)
            last_stage = graph.roots.get(value, -1)
            if last_stage >= 0 and end < timeline.nodes[last_stage]:
                end = timeline.nodes[last_stage] + 1
            lives[Span(value, born, end)] = steps
        return lives
