"""Times the transfers of offloaded values.

::

    made      model lets go    release             prefetch     read
     |------------|..............|                     |..........|-----|
     `-- copy out (queued) --'                          `- copy in -'

The solid parts are needed even with blocking copies. The dotted parts buy overlap with compute:
each is as long as its link's queue needs, or as the ceiling on memory allows.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..graph import Plan, Span, StepKind, Timeline, Transfer
from .simulator import Profile, Simulator

_MARGIN = 1.5
"""Copies are given this many times their predicted duration, since links are unsteady."""


@dataclass(slots=True)
class _Visit:
    """One stay of an offloaded value in memory."""

    start: int
    ready: int
    """The step after which it has to be present."""
    end: int


@dataclass(slots=True)
class _Traveller:
    value: int
    nbytes: int
    link: int
    visits: list[_Visit]
    starts_away: bool
    ends_away: bool
    """It is a root that must stay recoverable past its last visit."""


def place_transfers(
    simulator: Simulator,
    timeline: Timeline,
    reads: Mapping[Span, list[int]],
    away: Mapping[int, int],
    ceiling_bytes: int,
) -> Plan:
    """Complete a plan, cutting the idle stretches out of the lives of the values in ``away``."""
    if not away:
        return Plan(timeline, list(reads), [], [])
    stages = timeline.stages.tolist()
    spans, travellers = [], []
    for life, steps in reads.items():
        if life.value in away and life.start <= timeline.restored:
            travellers.append(_cut(simulator, timeline, stages, life, steps, away[life.value]))
        else:
            spans.append(life)
    if ceiling_bytes:
        visits = [Span(t.value, v.start, v.end) for t in travellers for v in t.visits]
        room = ceiling_bytes - simulator.memory(timeline, spans + visits)
        stretcher = _Stretcher(simulator, timeline, room)
        stretcher.delay_releases(travellers)
        stretcher.advance_prefetches(travellers)

    offloads, prefetches = [], []
    for traveller in travellers:
        value, link = traveller.value, traveller.link
        visits_ = _merged(traveller.visits)
        spans += [Span(value, visit.start, visit.end) for visit in visits_]
        fetched = visits_ if traveller.starts_away else visits_[1:]
        prefetches += [Transfer(value, link, visit.start, visit.ready) for visit in fetched]
        if not traveller.starts_away and (fetched or traveller.ends_away):
            offloads.append(Transfer(value, link, visits_[0].start, visits_[0].end))
    offloads.sort(key=lambda copy: (copy.start, copy.wait))
    prefetches.sort(key=lambda copy: (copy.start, copy.wait))
    return Plan(timeline, spans, offloads, prefetches)


def _cut(
    simulator: Simulator,
    timeline: Timeline,
    stages: list[int],
    life: Span,
    steps: list[int],
    link: int,
) -> _Traveller:
    """Split a life wherever the value sits out the turn or a whole stage."""
    graph = simulator.graph
    value = graph.values[life.value]
    starts_away = life.value in graph.offloaded
    visits = []
    if not starts_away:
        let_go = life.start if graph.restart else max(life.start, value.freed)
        visits.append(_Visit(life.start, life.start, let_go))
    for step in reversed(steps):
        if visits and _adjacent(timeline, stages, visits[-1].end, step):
            visits[-1].end = step
            continue
        visits.append(_Visit(step - 1, step - 1, step))
    ends_away = not visits or visits[-1].end < life.end
    return _Traveller(life.value, value.nbytes, link, visits, starts_away, ends_away)


def _adjacent(timeline: Timeline, stages: list[int], before: int, after: int) -> bool:
    """Whether neither the turn nor a node lies between two steps."""
    if stages[before] == stages[after] or after - before <= 1:
        return True
    return stages[after] == stages[before] + 1 > 0 and before == timeline.nodes[stages[before]]


def _merged(visits: list[_Visit]) -> list[_Visit]:
    merged = visits[:1]
    for visit in visits[1:]:
        if visit.start <= merged[-1].end:
            merged[-1].end = visit.end
        else:
            merged.append(visit)
    return merged


class _Stretcher:
    """Lengthens visits, so that transfers overlap with compute, while there is room."""

    def __init__(self, simulator: Simulator, timeline: Timeline, room: Profile) -> None:
        self.links = simulator.graph.links
        self.clock = np.cumsum(simulator.step_seconds(timeline))
        self.turn = timeline.turn
        self.is_node = (timeline.kinds == StepKind.NODE).tolist()
        self.room = room

    def delay_releases(self, travellers: list[_Traveller]) -> None:
        idle_at = [0.0] * len(self.links)
        leaving = (t for t in travellers if not t.starts_away and (t.visits[1:] or t.ends_away))
        for traveller in sorted(leaving, key=lambda t: t.visits[0].start):
            first, link, nbytes = traveller.visits[0], traveller.link, traveller.nbytes
            queued = max(idle_at[link], self.clock[first.start])
            idle_at[link] = queued + self.links[link].out_seconds(nbytes)
            done = queued + _MARGIN * (idle_at[link] - queued)
            latest = traveller.visits[1].ready if traveller.visits[1:] else len(self.clock) - 1
            wanted = min(int(self.clock.searchsorted(done)), latest)
            end = first.end + _fitting(self.room[first.end + 1 : wanted + 1], nbytes)
            if end > first.end:
                end -= self.is_node[end]
                self.room[first.end + 1 : end + 1] -= nbytes
                first.end = end

    def advance_prefetches(self, travellers: list[_Traveller]) -> None:
        arrivals = [
            (visit, t.visits[number - 1].end if number else 0, t)
            for t in travellers
            for number, visit in enumerate(t.visits)
            if number or t.starts_away
        ]
        arrivals.sort(key=lambda arrival: arrival[0].ready)
        busy_from = [float("inf")] * len(self.links)
        begins = []
        for visit, _, traveller in reversed(arrivals):
            duration = self.links[traveller.link].in_seconds(traveller.nbytes)
            done = min(busy_from[traveller.link], self.clock[visit.ready])
            busy_from[traveller.link] = done - duration
            begins.append(done - _MARGIN * duration)
        wanted_steps = (self.clock.searchsorted(begins[::-1], side="right") - 1).tolist()

        # The earliest need gets the first claim on memory.
        for (visit, left, traveller), wanted in zip(arrivals, wanted_steps, strict=True):
            wanted -= self.is_node[wanted]
            # Backward may never come, so nothing is fetched before the turn.
            earliest = max(wanted, left, self.turn)
            window = self.room[earliest + 1 : visit.ready + 1]
            start = visit.ready - _fitting(window[::-1], traveller.nbytes)
            start += self.is_node[start] and start > left
            self.room[start + 1 : visit.ready + 1] -= traveller.nbytes
            visit.start = start


def _fitting(room: Profile, nbytes: int) -> int:
    """How many leading steps have room for ``nbytes`` more."""
    if not len(room):
        return 0
    full = room < nbytes
    first = int(full.argmax())
    return first if full[first] else len(room)
