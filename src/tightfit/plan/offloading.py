"""Chooses which of a plan's stored values go to which link."""

from dataclasses import replace
from itertools import accumulate

from ..graph import SMALLEST_TRANSFER_BYTES, Graph
from .schedule import Choices, Trial

_LONGEST_BACKLOG = 0.05
"""The share of forward's time that a link may fall behind by and still count as keeping up."""


def offload_all(graph: Graph, trial: Trial) -> Choices:
    """Offload every stored value that a link has room for.

    Late values come back soonest, so they get the first and fastest link.
    """
    room = graph.link_room()
    away = {}
    for value in reversed(_stored(graph, trial)):
        nbytes = graph.values[value].nbytes
        link = next((link for link, free in enumerate(room) if free >= nbytes), None)
        if link is not None:
            away[value] = link
            room[link] -= nbytes
    return replace(trial.choices, away=away)


def offload_hidden(graph: Graph, trial: Trial) -> Choices:
    """Offload only as much as the links can carry while forward computes."""
    clock = [*accumulate(op.seconds for op in graph.ops)]
    clock.append(clock[-1])
    room = graph.link_room()
    idle_at = [0.0] * len(graph.links)
    away = {}
    for value in _stored(graph, trial):
        nbytes, now = graph.values[value].nbytes, clock[graph.values[value].born]
        for number, link in enumerate(graph.links):
            done = max(now, idle_at[number]) + link.out_seconds(nbytes)
            keeping_up = idle_at[number] <= now + _LONGEST_BACKLOG * clock[-1]
            if keeping_up and done <= clock[-1] and room[number] >= nbytes:
                away[value], idle_at[number] = number, done
                room[number] -= nbytes
                break
    return replace(trial.choices, away=away)


def _stored(graph: Graph, trial: Trial) -> list[int]:
    """The values worth moving that the plan carries into backward, in order of birth."""
    boundary = trial.plan.timeline.restored
    return sorted(
        life.value
        for life in trial.reads
        if life.start <= boundary < life.end
        and graph.values[life.value].nbytes >= SMALLEST_TRANSFER_BYTES
        and life.value not in graph.offloaded
        and graph.values[life.value].pin is None
    )
