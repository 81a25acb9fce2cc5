"""Predicts a step's graph for a batch of another size."""

from dataclasses import replace
from itertools import accumulate

from .step import Graph


def scaled(graph: Graph, growth: float) -> Graph:
    """The graph if all that depends on the batch were ``growth`` times as large.

    It only advises which values to hold in forward. Backward is planned from the real sizes.
    """

    def grown(nbytes: int, fixed_bytes: int = 0) -> int:
        return nbytes + round(max(0, nbytes - fixed_bytes) * (growth - 1))

    change = [0] * (len(graph.ops) + 2)
    for value in graph.values:
        if value.fixed:
            change[value.born] += value.nbytes
            change[value.freed + 1] -= value.nbytes
    ops = (
        replace(
            op,
            seconds=op.seconds * growth,
            live_bytes=grown(op.live_bytes, fixed_bytes),
            # It may follow a weight's size, so it is not counted on to shrink.
            workspace_bytes=max(op.workspace_bytes, grown(op.workspace_bytes)),
        )
        for op, fixed_bytes in zip(graph.ops, accumulate(change), strict=False)
    )
    stages = (
        replace(
            stage,
            seconds=stage.seconds * growth,
            entry_bytes=grown(stage.entry_bytes, stage.fixed_bytes),
            node_bytes=grown(stage.node_bytes, stage.fixed_bytes),
            tail_bytes=grown(stage.tail_bytes, stage.fixed_bytes),
        )
        for stage in graph.stages
    )
    values = (v if v.fixed else replace(v, nbytes=grown(v.nbytes)) for v in graph.values)
    return replace(
        graph,
        ops=tuple(ops),
        values=tuple(values),
        stages=tuple(stages),
        turn_bytes=grown(graph.turn_bytes),
    )
