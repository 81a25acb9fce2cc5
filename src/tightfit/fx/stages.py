"""Reads a graph as a chain of stages, each of which passes one tensor to the next."""

from bisect import bisect_right

import numpy as np

from ..plan.segments import Segments
from .costs import Costs

_LARGEST_SHARE = 1 / 4
"""While a stage saves more than this share, the tensor that spans most of it counts as shared."""
_MOST_SHARED = 64
_MOST_STAGES = 64
"""Rotor's time grows with the cube of this."""


def boundaries(costs: Costs) -> dict[int, int]:
    """The operators at which a region may begin or end, each with the position of its node.

    A view, a write in place and a resharding stay with the node whose result they work on.
    """
    ops, found = costs.graph.ops, {}
    for position, (first, end) in enumerate(
        zip(costs.first_ops, costs.first_ops[1:], strict=False)
    ):
        own = range(first, end)
        if own and (
            not first or (ops[first].overwrites is None and costs.collectives.isdisjoint(own))
        ):
            found[first] = position
    return found


def linearise(costs: Costs) -> Segments:
    """Masks, and others that need no gradient, are shared by all stages and block no cut."""
    graph = costs.graph
    last_reads = {value: index for index, op in enumerate(graph.ops) for value in op.reads}
    spans = {
        number: range(value.born + 1, last + 1)
        for number, last in last_reads.items()
        if not (value := graph.values[number]).fixed
        and (value.producer is not None or value.freed >= value.born + 1)
        and bisect_right(costs.first_ops, value.born) - 1 not in costs.constant
    }
    saved = np.zeros(len(graph.ops) + 2)
    for number in graph.saved:
        saved[graph.values[number].born + 1] += graph.values[number].nbytes
    saved_before, allowed = np.cumsum(saved), np.array(sorted(boundaries(costs)))

    for _ in range(_MOST_SHARED):
        change = np.zeros(len(graph.ops) + 1, dtype=int)
        for number, span in spans.items():
            # A tensor that is overwritten later cannot be a checkpoint.
            weight = 1 if graph.values[number].storable else 2
            change[span.start] += weight
            change[span.stop] -= weight
        starts = np.union1d([0], allowed[np.cumsum(change)[allowed] <= 1])
        edges = np.append(starts, len(graph.ops) + 1)
        sizes = np.diff(saved_before[edges])
        # A skip connection or an encoder's output would make one stage of all that it spans.
        largest = range(*edges[sizes.argmax() :][:2])
        overlaps = {
            number: min(span.stop, largest.stop) - max(span.start, largest.start)
            for number, span in spans.items()
            if graph.values[number].storable
        }
        longest = max(overlaps, key=overlaps.__getitem__, default=None)
        small = sizes.max() <= _LARGEST_SHARE * saved_before[-1]
        if small or longest is None or 2 * overlaps[longest] < len(largest):
            break
        del spans[longest]
    return Segments(graph, _thinned(starts.tolist(), saved_before[starts].tolist()))


def _thinned(starts: list[int], saved_before: list[float]) -> list[int]:
    """At most ``_MOST_STAGES`` of the starts, with about equally much saved between them."""
    if len(starts) <= _MOST_STAGES:
        return starts
    levels = np.linspace(0, saved_before[-1], _MOST_STAGES)
    return sorted({starts[at] for at in np.searchsorted(saved_before, levels)})
