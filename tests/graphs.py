"""Seeded random graphs, and an exact solver for small ones."""

import heapq
import random
from itertools import combinations

from tightfit.graph import Graph, Link, Op, Stage, Value

UNIT = 2**16


def random_graph(seed, size, links=False, hazards=True):
    """A chain with skip connections. `hazards` adds roots, in-place writes and extra results."""
    rng = random.Random(seed)
    sizes, born, producers = [UNIT], [0], [None]
    overwritten, shapes = set(), []
    for index in range(size):
        usable = [value for value in range(len(sizes)) if value not in overwritten]
        reads = tuple({usable[-1], rng.choice(usable[-5:])})
        kind = rng.random() if hazards else 1
        target = usable[-1] if 0.1 <= kind < 0.25 and index else None
        made = [sizes[target]] if target else [UNIT * rng.choice([1, 1, 2, 4])]
        made += [UNIT // 8] * (0.25 <= kind < 0.4)
        makes = tuple(range(len(sizes), len(sizes) + len(made)))
        sizes += made
        born += [index] * len(made)
        producers += [None if kind < 0.1 else index] * len(made)
        overwritten |= {target}
        shapes.append((reads, makes, target, kind >= 0.1))

    freed = list(born)
    for index, (reads, _, target, _) in enumerate(shapes):
        for value in reads:
            freed[value] = max(born[value], index - (value == target))
    ops, stages = [], []
    for index, (reads, makes, target, replayable) in enumerate(shapes):
        live = sum(n for n, b, f in zip(sizes, born, freed, strict=True) if b <= index <= f)
        ops.append(
            Op(
                "aten.op.default",
                reads if replayable else (),
                makes if replayable else (),
                rng.choice([1, 1, 3, 10]) * 1e-4,
                live,
                rng.choice([0, 0, UNIT]),
                target,
                heavy=rng.random() < 0.3,
                module=f"layers.{index // 5}",
            )
        )
        uses = tuple(v for v in (*reads, *makes) if v not in overwritten and rng.random() < 0.6)
        if uses:
            entry = UNIT + (size - index) * UNIT // 16
            node = entry + UNIT * rng.randint(0, 2)
            stages.append(Stage("Node", index, uses, 2 * ops[-1].seconds, entry, node, entry))
    values = tuple(
        Value(nbytes, b, f, producer, producer is None or number not in overwritten)
        for number, (nbytes, b, f, producer) in enumerate(
            zip(sizes, born, freed, producers, strict=True)
        )
    )
    tiers = (
        Link("host", 1e9, 1e9, rng.choice([4, 1000]) * UNIT, 1e-6),
        Link("disk", 1e8, 2e8, 1000 * UNIT, 1e-5, 1e-10),
    )
    return Graph(tuple(ops), values, tuple(reversed(stages)), links=tiers if links else ())


def optimal_recompute_seconds(graph, budget_bytes):
    """The least recompute of any schedule at all, by a shortest path over sets of held values."""
    computed = [n for n, value in enumerate(graph.values) if value.producer is not None]

    def nbytes(values):
        return sum(graph.values[value].nbytes for value in values)

    def forward_fits(stored):
        held = [*stored, *graph.roots]
        return nbytes(held) + graph.turn_bytes <= budget_bytes and all(
            op.live_bytes
            + op.workspace_bytes
            + nbytes(value for value in held if graph.values[value].freed < index)
            <= budget_bytes
            for index, op in enumerate(graph.ops)
        )

    subsets = (s for n in range(len(computed) + 1) for s in combinations(computed, n))
    queue = [(0.0, 0, subset) for subset in subsets if forward_fits(subset)]
    seen = set()
    while queue:
        seconds, at, held = heapq.heappop(queue)
        if at == len(graph.stages):
            return seconds
        if (at, held) in seen:
            continue
        seen.add((at, held))
        stage = graph.stages[at]
        present = {*held, *(root for root, last in graph.roots.items() if last >= at)}
        if present >= set(stage.uses) and nbytes(present) + stage.node_bytes <= budget_bytes:
            heapq.heappush(queue, (seconds, at + 1, held))
        for value in held:
            heapq.heappush(queue, (seconds, at, tuple(v for v in held if v != value)))
        for op in graph.ops:
            needed = nbytes(present) + nbytes(op.makes) + op.workspace_bytes + stage.entry_bytes
            if present >= set(op.reads) and needed <= budget_bytes:
                heapq.heappush(queue, (seconds + op.seconds, at, tuple(sorted({*held, *op.makes}))))
    return None
