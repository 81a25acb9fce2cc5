"""The least memory that a step needs, and words for where it needs that."""

from typing import NamedTuple

import numpy as np

from ..graph import SMALLEST_TRANSFER_BYTES, Graph, Pin, StepKind
from ..plan import Trial
from .program import Program

STEPPING_PLACE = "the optimizer's step"
_TURN_PLACE = "the model's outputs and the loss computed from them"


class Need(NamedTuple):
    nbytes: int
    place: str


def least_forward(graph: Graph, can_offload: bool) -> Need:
    """The least that forward needs above its base: what it takes holding only the roots."""
    profile = np.array([op.live_bytes + op.workspace_bytes for op in graph.ops] + [0])
    profile[-1] = graph.turn_bytes
    change = np.zeros(len(profile) + 2, dtype=np.int64)
    for root in graph.roots:
        value = graph.values[root]
        change[value.freed + 1] += value.nbytes
        leaves = value.pin is Pin.OFFLOAD if value.pin else can_offload
        if leaves and value.nbytes >= SMALLEST_TRANSFER_BYTES:
            change[value.freed + 2] -= value.nbytes
    profile += np.cumsum(change)[: len(profile)]
    worst = int(profile.argmax())
    place = _op_place(graph, worst) if worst < len(graph.ops) else _TURN_PLACE
    return Need(int(profile[worst]), place)


def _op_place(graph: Graph, index: int) -> str:
    op = graph.ops[index]
    details = ", ".join(part for part in (op.name, op.source) if part)
    return f"{op.module or 'the model itself'} ({details})"


def peak_place(graph: Graph, trial: Trial | Program) -> str:
    timeline, step = trial.plan.timeline, int(trial.price.profile.argmax())
    kind, index = timeline.kinds[step], int(timeline.indices[step])
    if kind == StepKind.TURN:
        return _TURN_PLACE
    if kind == StepKind.FORWARD:
        return _op_place(graph, index)
    if kind == StepKind.REPLAY:
        return f"the recompute of {_op_place(graph, index)}"
    return f"the backward of {_op_place(graph, graph.stages[index].op)}"
