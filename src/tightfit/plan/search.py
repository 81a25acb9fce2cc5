"""Finds the fastest plan within a budget. Solvers propose, and the simulator prices.

The search does not know the budget until its last part. It first collects a *frontier* of plans
from the smallest to the fastest, picks the best that fits, and then refines that one upwards,
accepting only plans that are faster and no smaller. Two budgets therefore follow the same path
until the larger one accepts a plan that the smaller one cannot hold, and so a tighter budget
never gives a higher peak.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import TypeVar

import numpy as np

from ..graph import Graph
from .fill import fill
from .frontier import Point, pareto, with_family
from .mincut import MinCut
from .neighbours import neighbours
from .offloading import offload_all, offload_hidden
from .rotor import rotor_choices
from .schedule import FORWARD, Choices, Scheduler, TooManyReplaysError, Trial
from .segments import Segments, module_blocks, narrow_cuts
from .shave import shave, static_work

T = TypeVar("T")

_FULL_EFFORT_OPS = 300
_LONGEST_ROTOR_CHAIN = 40
_BASELINE_OPS = 100_000
"""A family of baselines is searched until its trials add up to this many operators."""
_SMALL_GRAPH_OPS = 32
_LARGE_GRAPH_OPS = 5000
_POLISH_TRIALS = 200
_SWING = 0.15
_REFIT_SHAVES = 4


class Planner:
    """Plans one graph, for any number of budgets."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.scheduler = Scheduler(graph)
        # Effort is a count of trials and never a time limit, so that plans are deterministic.
        # A restart plan mostly runs once, and searching longer would cost more than it saves.
        self._effort = min(1.0, math.sqrt(_FULL_EFFORT_OPS / max(1, len(graph.ops))))
        self._thorough = not graph.restart
        self._seconds = [op.seconds for op in graph.ops]

    @cached_property
    def keep_all(self) -> Trial:
        return self.scheduler.trial(Choices([FORWARD] * len(self.graph.values)))

    @cached_property
    def smallest(self) -> Trial:
        """A plan whose peak is as low as the search can go whatever the measured seconds."""
        return self.scheduler.trial(min(self._descent, key=lambda point: point[:2]).choices)

    def plan(self, budget_bytes: int) -> Trial | None:
        """The fastest plan found that peaks within the budget, if there is one."""
        best = self._fastest(budget_bytes)
        if best and self.graph.pinned_away:
            return self.scheduler.trial(replace(best.choices, ceiling_bytes=budget_bytes))
        return best

    def _fastest(self, budget_bytes: int) -> Trial | None:
        if self.keep_all.price.peak_bytes <= budget_bytes:
            return self.keep_all
        fitting = [point for point in self.frontier if point.peak_bytes <= budget_bytes]
        if not fitting:
            return None
        best = self.scheduler.trial(fitting[-1].choices)
        low, high = best.price.peak_bytes, self.frontier[len(fitting)].peak_bytes
        for _ in range(self._count(5) if self._thorough else 0):
            ceiling = (low + high) // 2
            trial = self._exchanged(self._filled(best, ceiling), ceiling)
            peak, seconds = trial.price.peak_bytes, trial.price.seconds
            better = seconds < best.price.seconds and peak >= best.price.peak_bytes
            if better and peak > budget_bytes:
                high = ceiling
            else:
                low, best = ceiling, trial if better else best
        return best

    def refit(self, choices: Choices, budget_bytes: int | None) -> Trial | None:
        """Adjust the choices of a similar graph or budget, in a few trials and with no search.

        With no budget they stay as they are, and transfers overlap only under their peak.
        """
        trial = next(self._trials([replace(choices, ceiling_bytes=budget_bytes or 0)]), None)
        if trial is None:
            return None
        if budget_bytes is None:
            return self.scheduler.trial(replace(choices, ceiling_bytes=trial.price.peak_bytes))
        if trial.price.peak_bytes > budget_bytes and choices.away:
            trial = self.scheduler.trial(offload_all(self.graph, trial))
        for attempt in range(_REFIT_SHAVES):
            if (excess := trial.price.peak_bytes - budget_bytes) <= 0:
                break
            # What is dropped makes chains of replays, which take some of the room back.
            shaved = shave(self.graph, trial, self._seconds, budget_bytes - attempt * excess)
            shaved = replace(trial.choices, hold_from=shaved.hold_from)
            trial = next(self._trials([shaved]), trial)
        if trial.price.peak_bytes > budget_bytes:
            return None
        filled = self._filled(trial, budget_bytes)
        better = filled.price.seconds < trial.price.seconds
        return filled if better and filled.price.peak_bytes <= budget_bytes else trial

    def _with_baselines(self, points: list[Point], rotor: list[Choices]) -> list[Point]:
        """Add whatever block, selective or Rotor checkpointing the frontier does not beat."""
        affordable = _BASELINE_OPS // len(self.graph.ops)
        for blocks, selective in product(self._blocks, (False, True)):
            price = partial(self._checkpointed, blocks, selective)
            points = with_family(points, len(blocks.blocks) + 1, price, max(2, affordable // 4))
        # Rotor's own memory model orders its schedules only roughly, so all are better than some.
        if len(rotor) <= affordable:
            return pareto([*points, *map(Point.of, self._trials(rotor))])
        return with_family(points, len(rotor), lambda level: self._point(rotor[level]), affordable)

    def _checkpointed(self, blocks: Segments, selective: bool, spared: int) -> Point | None:
        return self._point(blocks.checkpoint(len(blocks.blocks) - spared, selective))

    def _point(self, choices: Choices) -> Point | None:
        return next(map(Point.of, self._trials([choices])), None)

    @cached_property
    def _blocks(self) -> list[Segments]:
        return module_blocks(self.graph) or [self._cuts]

    @cached_property
    def _cuts(self) -> Segments:
        return narrow_cuts(self.graph, round(math.sqrt(len(self.graph.ops))) + 1)

    @cached_property
    def _chain(self) -> Segments:
        short = [blocks for blocks in self._blocks if len(blocks) <= _LONGEST_ROTOR_CHAIN]
        return short[-1] if short else narrow_cuts(self.graph, _LONGEST_ROTOR_CHAIN)

    @cached_property
    def _descent(self) -> list[Point]:
        """Ever smaller plans, none of which depends on measured seconds."""
        graph = self.graph
        points = [Point.of(self.keep_all)]
        if not graph.stages or not graph.ops:
            return points
        work = static_work(graph)
        seeds = [blocks.checkpoint(len(blocks)) for blocks in (*self._blocks, self._cuts)]
        seeds += rotor_choices(self._chain, work)[: self._count(3)]
        best = self.keep_all
        for trial in self._trials(seeds):
            points.append(Point.of(trial))
            best = min(best, trial, key=lambda trial: trial.price.peak_bytes)

        floor = int(self.scheduler.simulator.memory(self.keep_all.plan.timeline, []).max())
        depth = 0.5
        for _ in range(self._count(12)):
            peak = best.price.peak_bytes
            cut_bytes = round(depth * (peak - floor))
            if cut_bytes < (peak - graph.backward_base_bytes) / 200:
                break
            shaved = next(self._trials([shave(graph, best, work, peak - cut_bytes)]), best)
            if shaved.price.peak_bytes < peak:
                best = shaved
                points.append(Point.of(best))
            else:
                depth /= 2
        if graph.links:
            blocking = (
                replace(offload_all(graph, t), ceiling_bytes=0) for t in (self.keep_all, best)
            )
            points += map(Point.of, self._trials(blocking))
        return points

    @cached_property
    def frontier(self) -> list[Point]:
        """Plans in order of rising peak and falling seconds. The last one keeps everything."""
        if len(self._descent) == 1:
            return self._descent
        seeds = list(self._descent)
        rotor = rotor_choices(self._chain, self._seconds) if self._thorough else []
        seeds += map(Point.of, self._trials(_spread(rotor, self._count(6))))
        cut_points, offloading = self._cut_seeds()
        points = pareto(seeds + cut_points)
        top = self.keep_all.price.peak_bytes

        # Climb a ladder of ceilings, each time filling the plans that lead there.
        bottom, base = points[0].peak_bytes, self.graph.backward_base_bytes
        rungs = self._count(12 if self._thorough else 5)
        lowest = max(bottom - base, (top - base) // 100, 1)
        ceilings = base + np.geomspace(lowest, max(top - base, lowest), rungs + 1)[:-1]
        for ceiling in [bottom, *(max(bottom, int(ceiling)) for ceiling in ceilings[1:])]:
            starts = [p.choices for p in points if p.peak_bytes <= ceiling][-1:]
            fitting_cuts = [p for p in pareto(cut_points) if p.peak_bytes <= ceiling]
            starts += [p.choices for p in fitting_cuts[-1:] if p.choices is not starts[0]]
            trials = list(self._trials(starts))
            squeezed = [replace(c, ceiling_bytes=ceiling) for c in offloading]
            fits = [t for t in self._trials(squeezed) if t.price.peak_bytes <= ceiling]
            trials += sorted(fits, key=lambda trial: trial.price.seconds)[:1]
            filled = [self._filled(trial, ceiling) for trial in trials]
            fastest = min(filled, key=lambda trial: trial.price.seconds)
            filled.append(self._exchanged(fastest, ceiling))
            points = pareto([*points, *map(Point.of, trials + filled)])
        if self._thorough:
            points = self._with_baselines(points, rotor)
        if self._thorough and len(self.graph.ops) <= _SMALL_GRAPH_OPS:
            points = self._polished(points)
        return [*(point for point in points if point.peak_bytes < top), Point.of(self.keep_all)]

    def _polished(self, points: list[Point]) -> list[Point]:
        """Try each frontier plan's neighbours, for as long as that is cheap and finds better."""
        tried = {tuple(point.choices.hold_from) for point in points}
        visited: list[Point] = []
        while len(tried) < _POLISH_TRIALS and (fresh := [p for p in points if p not in visited]):
            visited.append(fresh[-1])
            nearby = neighbours(self.graph, self.scheduler.trial(fresh[-1].choices))
            untried = [choices for choices in nearby if tuple(choices.hold_from) not in tried]
            tried.update(tuple(choices.hold_from) for choices in untried)
            points = pareto([*points, *map(Point.of, self._trials(untried))])
        return points

    def _cut_seeds(self) -> tuple[list[Point], list[Choices]]:
        """Min-cuts at several prices of memory, and the best few of them with offloading."""
        graph = self.graph
        rates = [
            op.seconds / nbytes
            for op in graph.ops
            if (nbytes := sum(graph.values[value].nbytes for value in op.makes)) >= 1024
        ]
        low, high = np.quantile(rates or [1e-9], [0.1, 0.95]) + 1e-18
        prices = np.geomspace(low, 2 * high, self._count(10 if self._thorough else 4))
        cut = MinCut(graph, self._chain.inputs if len(self._blocks[0]) < 3 else self._anchors)
        proposals = {tuple(c.hold_from): c for c in map(cut.solve, prices.tolist())}
        points: list[Point] = []
        offloading: list[Point] = []
        for trial in self._trials(proposals.values()):
            points.append(Point.of(trial))
            if graph.links:
                everything, hidden = offload_all(graph, trial), offload_hidden(graph, trial)
                variants = [everything] + [hidden] * (hidden.away != everything.away)
                offloading += map(Point.of, self._trials(variants))
        fastest = sorted(pareto(offloading), key=lambda point: point.seconds)
        return points + offloading, [point.choices for point in _spread(fastest, 2)]

    @cached_property
    def _anchors(self) -> set[int]:
        """The inputs of the blocks whose count is nearest to the square root of the length."""
        ideal = math.sqrt(len(self.graph.ops))
        return min(self._blocks, key=lambda blocks: abs(math.log(len(blocks) / ideal))).inputs

    def _filled(self, trial: Trial, ceiling_bytes: int) -> Trial:
        if trial.plan.prefetches and trial.choices.ceiling_bytes < ceiling_bytes:
            # Overlap has the first claim on new room.
            trial = self.scheduler.trial(replace(trial.choices, ceiling_bytes=ceiling_bytes))
        return next(self._trials([fill(self.graph, trial, ceiling_bytes)]), trial)

    def _exchanged(self, trial: Trial, ceiling_bytes: int) -> Trial:
        """Trade cheap values that are held for dear ones that are not, by overshooting each way."""
        if trial.choices.away or not self._thorough or len(self.graph.ops) > _LARGE_GRAPH_OPS:
            return trial
        swing = round(_SWING * (ceiling_bytes - self.graph.backward_base_bytes))
        for detour in (ceiling_bytes - swing, ceiling_bytes + swing):
            moved = self._filled(trial, detour) if detour > ceiling_bytes else trial
            if moved.price.peak_bytes > (target := min(detour, ceiling_bytes)):
                shaved = shave(self.graph, moved, self._seconds, target)
                moved = next(self._trials([shaved]), trial)
            moved = self._filled(moved, ceiling_bytes)
            if (
                moved.price.peak_bytes <= ceiling_bytes
                and moved.price.seconds < trial.price.seconds
            ):
                trial = moved
        return trial

    def _trials(self, proposals: Iterable[Choices]) -> Iterator[Trial]:
        for choices in proposals:
            with suppress(TooManyReplaysError):
                yield self.scheduler.trial(choices)

    def _count(self, at_full_effort: int) -> int:
        return max(2, round(at_full_effort * self._effort))


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most ``count`` evenly spaced items, with the first and the last."""
    positions = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(position)] for position in positions]
