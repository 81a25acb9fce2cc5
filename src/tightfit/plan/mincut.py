"""The exact best trade of recompute seconds against stored bytes, at a given price per byte.

Replaying an operator needs its inputs, and a needed value is either stored or replayed. Those
are implications between yes-or-no choices, so the cheapest answer is a minimum cut (Picard,
"Maximal closure of a graph", 1976).

It sees only what is stored at the end of forward, and nothing of backward's peak. Left alone it
builds one long chain of replays, so callers pass *anchors*: values that are stored regardless.
"""

from collections.abc import Collection

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from ..graph import Graph
from .schedule import FORWARD, RECOMPUTE, Choices

_INFINITE = 2**30
_TOTAL_CAPACITY = 2**28  # SciPy's flows are 32-bit integers.


class MinCut:
    """Nodes on the sink's side are the replayed operators and the needed values."""

    def __init__(self, graph: Graph, anchors: Collection[int]) -> None:
        first_value = len(graph.ops)
        self.source = first_value + len(graph.values)
        self.sink = self.source + 1
        self.producers = np.array([value.producer or 0 for value in graph.values], dtype=int)
        self.free = np.array(
            [
                value.producer is None or (value.storable and number in anchors)
                for number, value in enumerate(graph.values)
            ],
            dtype=bool,
        )
        # Each edge is (tail, head, seconds, bytes).
        edges = [(first_value + value, self.sink, np.inf, 0) for value in graph.saved]
        for index, op in enumerate(graph.ops):
            edges.append((self.source, index, op.seconds, 0))
            edges += [(first_value + value, index, np.inf, 0) for value in op.reads]
            for number in op.makes:
                value = graph.values[number]
                if not self.free[number]:
                    seconds = 0.0 if value.storable else np.inf
                    edges.append((index, first_value + number, seconds, value.nbytes))
        tails, heads, self.seconds, self.nbytes = np.array(edges).T
        self.ends = tails.astype(np.int32), heads.astype(np.int32)
        self.scale = _TOTAL_CAPACITY / (sum(op.seconds for op in graph.ops) or 1.0)

    def solve(self, seconds_per_byte: float) -> Choices:
        cost = (self.seconds + seconds_per_byte * self.nbytes) * self.scale
        capacity = np.minimum(np.ceil(cost), _INFINITE).astype(np.int32)
        network = csr_array((capacity, self.ends), shape=(self.sink + 1, self.sink + 1))
        residual = network - maximum_flow(network, self.source, self.sink).flow
        residual.eliminate_zeros()
        replayed = np.ones(self.sink + 1, dtype=bool)
        replayed[breadth_first_order(residual, self.source, return_predecessors=False)] = False
        dropped = replayed[self.producers] & ~self.free
        return Choices(np.where(dropped, RECOMPUTE, FORWARD).tolist())
