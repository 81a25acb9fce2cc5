"""A plan: what is replayed when, and when each value is in memory or on a link.

Everything is timed in *steps*, numbered along one line::

    forward ops ... | turn | restore replays | replays, node, tail | replays, node, tail | ...
                                               `---- stage 0 ----'   `---- stage 1 ----'

A restart has no forward steps, and only a restart has restore replays.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .step import Graph


class StepKind(IntEnum):
    FORWARD = 0
    TURN = 1
    REPLAY = 2
    NODE = 3
    TAIL = 4


class Timeline:
    """The steps of a plan, as parallel arrays."""

    def __init__(
        self, graph: Graph, replays: Sequence[Sequence[int]], restore: Sequence[int] = ()
    ) -> None:
        self.turn = 0 if graph.restart else len(graph.ops)
        self.restored = self.turn + len(restore)
        """The last step before stage 0's own replays."""
        indices = [*range(self.turn), 0, *restore]
        self.nodes: list[int] = []
        """The step of each stage's node."""
        for stage, ops in enumerate(replays):
            indices += ops
            self.nodes.append(len(indices))
            indices += (stage, stage)
        self.indices = np.array(indices)
        """The operator of a forward or replay step; the stage of a node or tail step."""
        nodes = np.array(self.nodes, dtype=int)
        self.kinds = np.full(len(indices), StepKind.REPLAY.value)
        self.kinds[: self.turn] = StepKind.FORWARD
        self.kinds[self.turn] = StepKind.TURN
        self.kinds[nodes] = StepKind.NODE
        self.kinds[nodes + 1] = StepKind.TAIL
        self.stages = np.searchsorted(nodes + 1, np.arange(len(indices)))
        """The stage of each step, or -1 up to ``restored``."""
        self.stages[: self.restored + 1] = -1

    def __len__(self) -> int:
        return len(self.indices)


class Span(NamedTuple):
    """The plan holds ``value`` in memory from the end of step ``start`` to the end of ``end``."""

    value: int
    start: int
    end: int


class Transfer(NamedTuple):
    """A copy that is queued after step ``start`` and awaited after step ``wait``."""

    value: int
    link: int
    start: int
    wait: int


class Verb(IntEnum):
    """What can happen between two steps, in the order that it happens."""

    KEEP = 0
    OFFLOAD = 1
    RELEASE = 2
    PREFETCH = 3
    AWAIT = 4


class Action(NamedTuple):
    verb: Verb
    value: int
    link: int = 0


@dataclass(frozen=True)
class Plan:
    timeline: Timeline
    spans: list[Span]
    offloads: list[Transfer]
    prefetches: list[Transfer]

    def steps(self) -> Iterator[tuple[StepKind, int, list[Action]]]:
        """Each step's kind and index, with the actions that follow it."""
        after: list[list[Action]] = [[] for _ in range(len(self.timeline))]
        fetched = {(copy.value, copy.start) for copy in self.prefetches}
        for value, start, end in self.spans:
            if (value, start) not in fetched:
                after[start].append(Action(Verb.KEEP, value))
            after[end].append(Action(Verb.RELEASE, value))
        for copy in self.offloads:
            after[copy.start].append(Action(Verb.OFFLOAD, copy.value, copy.link))
        for copy in self.prefetches:
            after[copy.start].append(Action(Verb.PREFETCH, copy.value, copy.link))
            after[copy.wait].append(Action(Verb.AWAIT, copy.value, copy.link))
        kinds, indices = self.timeline.kinds.tolist(), self.timeline.indices.tolist()
        for kind, index, actions in zip(kinds, indices, after, strict=True):
            yield StepKind(kind), index, sorted(actions, key=lambda action: action.verb)
