"""Cuts forward into consecutive segments, and checkpoints them as a user would by hand."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..graph import Graph
from .schedule import FORWARD, RECOMPUTE, Choices

_LIST_ITEM = re.compile(r"(?:^|\.)\d+(?=\.|$)")
_DEEPEST_LIST = 3


class Segments:
    """A partition of the operators into consecutive runs."""

    def __init__(self, graph: Graph, starts: Sequence[int], blocks: Sequence[bool] = ()) -> None:
        self.graph = graph
        self.starts = list(starts)
        self.blocks = [n for n in range(len(starts)) if not blocks or blocks[n]]
        """The segments that checkpointing wraps; the others are such things as stem and head."""
        positions = np.arange(len(graph.ops) + 1)
        self.of_op: list[int] = (np.searchsorted(starts, positions, side="right") - 1).tolist()
        self.of_value = [self.of_op[value.born] for value in graph.values]
        self.inputs = {
            value
            for op, segment in zip(graph.ops, self.of_op, strict=False)
            for value in op.reads
            if self.of_value[value] != segment
        }
        """Values that one segment passes to a later one."""

    def __len__(self) -> int:
        return len(self.starts)

    def checkpoint(self, count: int, selective: bool = False) -> Choices:
        """Checkpoint the first ``count`` blocks; ``selective`` keeps heavy operators' results."""
        wrapped = set(self.blocks[:count])
        hold_from = [
            RECOMPUTE if segment in wrapped and value not in self.inputs else FORWARD
            for value, segment in enumerate(self.of_value)
        ]
        if selective:
            for op in self.graph.ops:
                for value in op.makes if op.heavy else ():
                    hold_from[value] = FORWARD
        return Choices(hold_from)


def module_blocks(graph: Graph) -> list[Segments]:
    """One partition for each depth of numbered modules, such as ``layers.3``."""
    found: list[Segments] = []
    item_ends = {op.module: _item_ends(op.module) for op in graph.ops}
    for depth in range(_DEEPEST_LIST):
        block_of = {
            module: module[: ends[: depth + 1][-1]] if ends else None
            for module, ends in item_ends.items()
        }
        names = [block_of[op.module] for op in graph.ops]
        starts = [n for n, name in enumerate(names) if n == 0 or name != names[n - 1]]
        if len(starts) > 1 and all(starts != other.starts for other in found):
            found.append(Segments(graph, starts, [names[n] is not None for n in starts]))
    return found


def _item_ends(module: str) -> list[int]:
    return [match.end() for match in _LIST_ITEM.finditer(module)]


def narrow_cuts(graph: Graph, count: int) -> Segments:
    """About ``count`` segments that save equally much, cut where the fewest bytes cross."""
    size = len(graph.ops)
    last_read = {value: index for index, op in enumerate(graph.ops) for value in op.reads}
    change = np.zeros(size + 2)
    for number, last in last_read.items():
        value = graph.values[number]
        # A cut through a value that cannot be stored would not be a cut.
        weight = value.nbytes * (1 if value.storable else 4)
        change[min(value.born, last) + 1] += weight
        change[last + 1] -= weight
    crossing = np.cumsum(change)[:size]

    saved = np.zeros(size + 1)
    for number in graph.saved:
        saved[graph.values[number].born] += graph.values[number].nbytes
    mass = np.cumsum(saved[:size])
    edges = np.searchsorted(mass, mass[-1] * (np.arange(count) + 0.5) / count)
    cuts = {low + int(crossing[low:high].argmin()) for low, high in pairwise(edges) if high > low}
    return Segments(graph, sorted({0, *map(int, cuts)}))
