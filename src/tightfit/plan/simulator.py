"""The one place where a plan gets its price: peak bytes and seconds.

Memory does not depend on timing, because the runtime waits for a slow transfer instead of
running ahead of it. Time is compute, plus stalls on the links' queues, plus the links' tax.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ..graph import Graph, Plan, Span, StepKind, Timeline

Profile = NDArray[np.int64]
"""The bytes in memory at each step."""


@dataclass(frozen=True)
class Price:
    profile: Profile
    peak_bytes: int
    seconds: float
    recompute_seconds: float
    stall_seconds: float
    tax_seconds: float


class Simulator:
    """Prices plans for one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        ops, stages = graph.ops, graph.stages
        self.nbytes = np.array([value.nbytes for value in graph.values], dtype=np.int64)
        self._freed = np.array([value.freed for value in graph.values], dtype=np.int64)
        self._entry_bytes = np.array([stage.entry_bytes for stage in stages] or [0])

        # One row of costs for each kind of step and index, so that a timeline is a lookup.
        forward, backward = graph.forward_base_bytes, graph.backward_base_bytes
        results = [sum(graph.values[value].nbytes for value in op.makes) for op in ops]
        rows = [
            [(forward + op.live_bytes + op.workspace_bytes, op.seconds) for op in ops],
            [(0 if graph.restart else forward + graph.turn_bytes, 0.0)],
            [
                (backward + nbytes + op.workspace_bytes, op.seconds)
                for op, nbytes in zip(ops, results, strict=True)
            ],
            [(backward + stage.node_bytes, stage.seconds) for stage in stages],
            [(backward + stage.tail_bytes, 0.0) for stage in stages],
        ]
        self._first_row = np.cumsum([0, *map(len, rows)])
        self._step_bytes = np.array([row[0] for row in chain(*rows)], dtype=np.int64)
        self._step_seconds = np.array([row[1] for row in chain(*rows)])
        # A root is copied before a replay writes to it; other values only if needed again.
        self._reusable = np.array(
            [
                -1
                if op.overwrites is None or graph.values[op.overwrites].producer is None
                else op.overwrites
                for op in ops
            ]
            or [-1]
        )

    def step_seconds(self, timeline: Timeline) -> NDArray[np.float64]:
        seconds: NDArray[np.float64] = self._step_seconds[self._rows(timeline)]
        return seconds

    def memory(self, timeline: Timeline, spans: Sequence[Span]) -> Profile:
        profile: Profile = self._step_bytes[self._rows(timeline)]
        replays = timeline.kinds == StepKind.REPLAY
        profile[replays] += self._entry_bytes[np.maximum(timeline.stages[replays], 0)]

        values, starts, ends = np.fromiter(chain(*spans), np.int64).reshape(-1, 3).T
        nbytes = self.nbytes[values]
        # Until the model lets go of a value, holding it too is free.
        starts = np.where(starts < timeline.turn, np.maximum(starts, self._freed[values]), starts)
        change = np.zeros(len(timeline) + 1, dtype=np.int64)
        np.add.at(change, np.minimum(starts, ends) + 1, nbytes)
        np.subtract.at(change, ends + 1, nbytes)
        profile += np.cumsum(change[:-1])

        replayed = np.where(replays[ends], timeline.indices[ends], 0)
        in_place = replays[ends] & (self._reusable[replayed] == values)
        profile[ends[in_place]] -= nbytes[in_place]
        return profile

    def price(self, plan: Plan) -> Price:
        profile = self.memory(plan.timeline, plan.spans)
        seconds = self.step_seconds(plan.timeline)
        stall = self._stall_seconds(plan, np.cumsum(seconds)) if plan.prefetches else 0.0
        tax = sum(
            self.graph.links[copy.link].tax_seconds(self.graph.values[copy.value].nbytes)
            for copy in chain(plan.offloads, plan.prefetches)
        )
        recompute = float(seconds[plan.timeline.kinds == StepKind.REPLAY].sum())
        total = float(seconds.sum()) + stall + tax
        return Price(profile, int(profile.max()), total, recompute, stall, tax)

    def _rows(self, timeline: Timeline) -> NDArray[np.int64]:
        rows: NDArray[np.int64] = self._first_row[timeline.kinds] + timeline.indices
        return rows

    def _stall_seconds(self, plan: Plan, clock: NDArray[np.float64]) -> float:
        """Run each link's two first-in, first-out queues against the compute clock."""
        events = sorted(
            (step, inward, waits, number, copy)
            for inward, copies in enumerate((plan.offloads, plan.prefetches))
            for number, copy in enumerate(copies)
            for waits, step in enumerate((copy.start, copy.wait))
        )
        step_ends = clock.tolist()
        idle_at: dict[tuple[int, int], float] = {}
        done_at: dict[int, float] = {}
        stall = 0.0
        for step, inward, waits, _, copy in events:
            now = step_ends[step] + stall
            if waits:
                stall += max(0.0, done_at[copy.value] - now)
                continue
            link, nbytes = self.graph.links[copy.link], self.graph.values[copy.value].nbytes
            duration = link.in_seconds(nbytes) if inward else link.out_seconds(nbytes)
            queue = copy.link, inward
            done_at[copy.value] = idle_at[queue] = max(now, idle_at.get(queue, 0.0)) + duration
        return stall
