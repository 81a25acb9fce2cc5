"""Chooses which regions stay split, and the size of their chunks.

A first step has to decide before it has seen the rest of the model, so it splits wherever it is
in doubt. Its graph then shows how much room each region really has: the budget, less what the
smallest plan holds while the region runs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..graph import Source, Split, StepKind
from .search import Planner

_DEAR_SHARE = 1 / 3
"""Roughly the part of what forward saves that takes a matmul to recompute."""
_NEGLIGIBLE_SHARE = 1 / 12
_INPUT_COPIES = 2
"""Room that a region needs beside its own to run whole, since the search is a heuristic."""
_CHUNK_SHARE = 0.6
"""The most of its room that a chunk takes from stored activations."""


def dear_bytes(widest_bytes: int, saved_bytes: int) -> int:
    """The activations that a whole loss must leave room for, since splitting it repeats no work."""
    return round(_DEAR_SHARE * saved_bytes) * (widest_bytes > _NEGLIGIBLE_SHARE * saved_bytes)


def revised_chunks(
    planner: Planner, splits: Sequence[Split], budget_bytes: int, kept_bytes: int
) -> list[int | None]:
    """The rows in a chunk for each region, or None where it can run whole.

    ``kept_bytes`` is the size of the deferred outputs, which would last through backward if real.
    """
    graph = planner.graph
    rooms = _rooms(planner, splits, budget_bytes, smallest=True)
    spare = _rooms(planner, splits, budget_bytes, smallest=False)
    outputs_fit = planner.smallest.price.peak_bytes + kept_bytes <= budget_bytes
    saved_bytes = sum(graph.values[value].nbytes for value in graph.saved)
    fits: dict[Source, bool] = defaultdict(lambda: True)
    for split, room in zip(splits, rooms, strict=True):
        needed = split.extent.whole_bytes + _INPUT_COPIES * split.extent.input_bytes
        needed += 0 if split.repeats else dear_bytes(split.extent.widest_bytes, saved_bytes)
        keeps = 2 * split.extent.widest_bytes > kept_bytes > 0
        for source in split.sources:
            fits[source] &= needed + keeps * kept_bytes <= room and (outputs_fit or not keeps)

    # A byte of chunk is a byte of activations to recompute. This is roughly what that costs.
    seconds_per_byte = sum(op.seconds for op in graph.ops) / max(1, saved_bytes) / 2
    chosen: list[int | None] = []
    for split, room, free in zip(splits, rooms, spare, strict=True):
        extent = split.extent
        best_bytes = math.sqrt(
            extent.rows * extent.chunk_seconds * extent.row_bytes / seconds_per_byte
        )
        nbytes = max(min(best_bytes, _CHUNK_SHARE * room), _CHUNK_SHARE * free)
        whole = all(fits[source] for source in split.sources)
        chosen.append(None if whole else extent.rows_within(nbytes))
    return chosen


def _rooms(
    planner: Planner, splits: Sequence[Split], budget_bytes: int, smallest: bool
) -> list[int]:
    """The bytes that each region's chunk could take under the smallest or the fastest plan."""
    trial = planner.smallest if smallest else planner.keep_all
    timeline, profile = trial.plan.timeline, trial.price.profile
    stage_ops = np.array([stage.op for stage in planner.graph.stages] or [-1])
    in_stage = np.isin(timeline.kinds, (StepKind.NODE, StepKind.TAIL))
    ops = np.where(in_stage, stage_ops[timeline.indices * in_stage], timeline.indices)
    highest = np.zeros(len(planner.graph.ops), dtype=np.int64)
    running = timeline.kinds != StepKind.TURN
    np.maximum.at(highest, ops[running], profile[running])
    # Sizes are estimated from above, so only half of the present chunk surely comes free.
    return [budget_bytes - int(highest[split.op]) + split.chunk_bytes // 2 for split in splits]
