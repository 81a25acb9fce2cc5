"""Which ranks share a node, and the order of shards that follows. Plain arithmetic.

The ranks of a group form a grid. A rail joins the ranks that have the same place in their nodes:

              rail 0  rail 1
    node 0      0       1         A gather runs along the rails, and then within the nodes.
    node 1      2       3         A reduction runs within the nodes, and then along the rails.

So each byte crosses to a node once. Between the two hops, shards lie rail by rail: 0, 2, 1, 3.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Grid:
    """All ranks are global. Nodes and rails list theirs in rising order, as a new group does."""

    ranks: Ranks
    """The owner of each shard."""
    nodes: tuple[Ranks, ...]

    @property
    def node_size(self) -> int:
        return len(self.nodes[0])

    @property
    def rails(self) -> tuple[Ranks, ...]:
        return tuple(tuple(sorted(rail)) for rail in zip(*self.nodes, strict=True))

    @property
    def rail_order(self) -> list[int]:
        """The shards, rail by rail."""
        shard_of = {rank: shard for shard, rank in enumerate(self.ranks)}
        return [shard_of[rank] for rail in self.rails for rank in rail]

    @property
    def shard_order(self) -> list[int]:
        """Where each shard lies in ``rail_order``."""
        return sorted(range(len(self.ranks)), key=self.rail_order.__getitem__)


def node_numbers(places: Sequence[Hashable], node_size: int | None) -> list[int]:
    """The node of each rank of the job, given where each one runs."""
    nodes = _grouped(range(len(places)), places)
    if node_size is not None:
        if len(places) % node_size:
            raise ValueError(
                f"A node size of {node_size} does not divide the job's {len(places)} ranks. "
                "Give the ranks in one node, or leave it out to have it found."
            )
        # Ranks stay with those that they really share a host with, as far as the size allows.
        ranks = [rank for node in nodes for rank in node]
        nodes = [tuple(ranks[at : at + node_size]) for at in range(0, len(ranks), node_size)]
    number_of = {rank: number for number, node in enumerate(nodes) for rank in node}
    return [number_of[rank] for rank in range(len(places))]


def grid_of(ranks: Ranks, node_of: Sequence[int]) -> Grid:
    nodes = _grouped(sorted(ranks), node_of)
    sizes = [len(node) for node in nodes]
    if len(set(sizes)) > 1:
        raise ValueError(
            f"The model is sharded over unequal nodes, of {', '.join(map(str, sizes))} ranks. "
            f"Start as many ranks on each, or pass node_size={math.gcd(*sizes)} to treat them "
            "as more, smaller nodes."
        )
    return Grid(ranks, tuple(nodes))


def _grouped(ranks: Iterable[int], labels: Sequence[Hashable]) -> list[Ranks]:
    groups: dict[Hashable, list[int]] = {}
    for rank in ranks:
        groups.setdefault(labels[rank], []).append(rank)
    return [tuple(group) for group in groups.values()]
