"""Rotor: optimal nested checkpointing of a chain of unequal segments.

The dynamic program of Beaumont et al., "Optimal checkpointing for heterogeneous chains" (2019).
To differentiate segments ``first..last``, either run ``first`` keeping all that it saves, or
run on to some cut keeping only the cut's output, finish the right side, then redo the left.

It takes time cubic in the number of segments, and counts memory in whole slots, rounding up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .schedule import FORWARD, Choices
from .segments import Segments

_KEEP_ALL = -1
_SLOTS = 200


@dataclass(frozen=True)
class Segment:
    seconds: float
    output_bytes: int
    saved_bytes: int
    """What its backward needs, its output included and its input not."""
    forward_bytes: int
    """Its peak when it runs without saving."""
    entry_bytes: int
    """The gradients that are live when its backward begins."""
    backward_bytes: int
    """The peak of gradients and temporaries during its backward."""


@dataclass(frozen=True)
class Schedule:
    """For each segment, the last segment of the sweep in which something becomes held."""

    saved_from: tuple[int, ...]
    output_from: tuple[int, ...]
    seconds: float
    checkpoints: tuple[range, ...]
    """The same as runs of segments that are checkpointed, each within or apart from the others."""
    depth: int


class Rotor:
    """Solves a chain for every amount of memory at once."""

    def __init__(self, chain: Sequence[Segment], slot_bytes: int, slots: int) -> None:
        self.slots = slots
        self.size = size = len(chain)

        def in_slots(field: str) -> list[int]:
            return [min(-(-getattr(part, field) // slot_bytes), slots + 1) for part in chain]

        self.output, self.saved = in_slots("output_bytes"), in_slots("saved_bytes")
        entry, backward = in_slots("entry_bytes"), in_slots("backward_bytes")
        forward = np.array(in_slots("forward_bytes"))
        elapsed = np.cumsum([0.0, *(part.seconds for part in chain)])
        memory = np.arange(slots + 1)
        # The last column stays infinite, and stands for every negative amount of memory.
        self.cost = np.full((size + 1, size, slots + 2), np.inf)
        self.move = np.zeros((size, size, slots + 1), dtype=np.int16)
        beside_output = np.maximum(memory - np.array(self.output)[:, None], -1)
        for last in range(size):
            self.cost[last + 1, last, :-1] = 0.0
            for first in range(last, -1, -1):
                rest = self.cost[first + 1, last, np.maximum(memory - self.saved[first], -1)]
                keep_all = chain[first].seconds + rest
                keep_all[: self.saved[first] + max(backward[first], entry[last])] = np.inf
                cuts = np.arange(first, last)
                checkpoint = (
                    (elapsed[cuts + 1] - elapsed[first])[:, None]
                    + self.cost[cuts[:, None] + 1, last, beside_output[cuts]]
                    + self.cost[first, cuts, :-1]
                )
                sweep = entry[last] + np.maximum.accumulate(forward[cuts])
                checkpoint[memory < sweep[:, None]] = np.inf
                options = np.vstack([keep_all, checkpoint])
                self.cost[first, last, :-1] = options.min(axis=0)
                best = options.argmin(axis=0)
                self.move[first, last] = np.where(best == 0, _KEEP_ALL, first + best - 1)

    def schedule(self, slots: int) -> Schedule | None:
        """The fastest schedule within ``slots``, if there is one."""
        seconds = float(self.cost[0, self.size - 1, slots])
        if seconds == np.inf:
            return None
        saved_from, output_from = [0] * self.size, [0] * self.size
        checkpoints, deepest = [], 0
        problems = [(0, self.size - 1, slots, 0)]
        while problems:
            first, last, memory, depth = problems.pop()
            cut, deepest = int(self.move[first, last, memory]), max(deepest, depth)
            if cut == _KEEP_ALL:
                saved_from[first] = last
                output_from[first] = max(output_from[first], last)
                if first < last:
                    problems.append((first + 1, last, memory - self.saved[first], depth))
            else:
                output_from[cut] = last
                checkpoints.append(range(first, cut + 1))
                problems.append((first, cut, memory, depth + 1))
                problems.append((cut + 1, last, memory - self.output[cut], depth))
        return Schedule(tuple(saved_from), tuple(output_from), seconds, tuple(checkpoints), deepest)

    def schedules(self) -> Iterator[Schedule]:
        """Each schedule that is faster than all that need less memory, smallest first."""
        fastest = np.inf
        for slots, seconds in enumerate(self.cost[0, self.size - 1, :-1]):
            if seconds < fastest * (1 - 1e-9) and (schedule := self.schedule(slots)):
                fastest = seconds
                yield schedule


def rotor_schedules(segments: Segments, seconds: Sequence[float]) -> list[Schedule]:
    """Rotor's schedules for a graph read as a chain, smallest first."""
    chain = as_chain(segments, seconds)
    most = sum(part.saved_bytes for part in chain) + max(part.backward_bytes for part in chain)
    return list(Rotor(chain, max(1, -(-most // _SLOTS)), _SLOTS + len(chain)).schedules())


def rotor_choices(segments: Segments, seconds: Sequence[float]) -> list[Choices]:
    """The same as choices for each value."""
    graph = segments.graph
    # A sweep that ends in segment n runs when backward reaches n; the first sweep is forward.
    stage_segments = [-segments.of_op[stage.op] for stage in graph.stages]
    reached = np.searchsorted(np.maximum.accumulate(stage_segments), -np.arange(len(segments)))
    reached[-1] = FORWARD
    owner = np.array(segments.of_value)
    is_input = np.isin(np.arange(len(owner)), list(segments.inputs))
    return [
        Choices(
            np.where(
                is_input,
                reached[np.array(schedule.output_from)][owner],
                reached[np.array(schedule.saved_from)][owner],
            ).tolist()
        )
        for schedule in rotor_schedules(segments, seconds)
    ]


def as_chain(segments: Segments, seconds: Sequence[float]) -> list[Segment]:
    graph, size = segments.graph, len(segments)
    times = [0.0] * size
    output, saved, forward, entry, backward = ([0] * size for _ in range(5))
    for op, segment, op_seconds in zip(graph.ops, segments.of_op, seconds, strict=False):
        times[segment] += op_seconds
        touched = sum(graph.values[value].nbytes for value in (*op.reads, *op.makes))
        forward[segment] = max(forward[segment], touched + op.workspace_bytes)
    for value in graph.saved | segments.inputs:
        saved[segments.of_value[value]] += graph.values[value].nbytes
        if value in segments.inputs:
            output[segments.of_value[value]] += graph.values[value].nbytes
    for stage in reversed(graph.stages):
        segment = segments.of_op[stage.op]
        entry[segment] = stage.entry_bytes
        backward[segment] = max(backward[segment], stage.node_bytes)
    parts = zip(times, output, saved, forward, entry, backward, strict=True)
    return [Segment(*fields) for fields in parts]
