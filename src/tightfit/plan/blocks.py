"""Checkpointed blocks as a plan, so that the simulator can price them, and a plan as blocks."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..graph import Block, Graph, StepKind
from .schedule import FORWARD, NEVER, Choices, Scheduler, TooManyReplaysError, Trial


def trial_of_blocks(graph: Graph, spans: Iterable[range]) -> Trial | None:
    """What checkpoints around these operators do, unless they replay too much to be of use.

    A plan replays each value when it is needed. A block replays all of its values when the first
    one is, so that stage is made to use them all.
    """
    whole = Block(0)
    owners, tops = [whole] * len(graph.ops), dict[Block, range]()
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        parent, block = owners[span.start], Block(span.start)
        parent.children.append(block)
        owners[span.start : span.stop] = [block] * len(span)
        tops |= {block: span} if parent is whole else {}
    needed_at: dict[int, int] = {}
    for number, stage in reversed(list(enumerate(graph.stages))):
        owners[stage.op].wanted.update(stage.uses)
        needed_at |= dict.fromkeys(stage.uses, number)
    whole.connect(graph.ops, graph.values)

    # Forward holds all that an outermost block reads, before it can know what is needed.
    read = {
        value
        for span in tops.values()
        for op in graph.ops[span.start : span.stop]
        for value in op.reads
        if graph.values[value].born < span.start and graph.values[value].storable
    }
    hold_from = dict.fromkeys(whole.wanted | read, FORWARD)
    blocks, supplied = list(whole.outside_in())[1:], set(hold_from)
    for block in blocks:
        block.wanted -= supplied
        supplied |= block.wanted
    uses = [set(stage.uses) for stage in graph.stages]
    for block in reversed(blocks):
        if stages := [needed_at[value] for value in block.wanted if value in needed_at]:
            first = min(stages)
            uses[first] |= block.wanted | block.inputs
            hold_from |= dict.fromkeys(block.wanted, first)
            needed_at |= {v: min(first, needed_at.get(v, first)) for v in block.inputs}
    for stage_uses in uses[:1]:
        stage_uses |= read - needed_at.keys()

    stages_ = (
        replace(stage, uses=tuple(new)) for stage, new in zip(graph.stages, uses, strict=True)
    )
    choices = Choices([hold_from.get(value, NEVER) for value in range(len(graph.values))])
    try:
        return Scheduler(replace(graph, stages=tuple(stages_))).trial(choices)
    except TooManyReplaysError:
        return None


def blocks_of_trial(graph: Graph, trial: Trial, boundaries: Collection[int]) -> list[range]:
    """The smallest blocks that drop all that the trial drops, and begin at the given operators."""
    timeline = trial.plan.timeline
    replayed = set(timeline.indices[timeline.kinds == StepKind.REPLAY].tolist())
    dropped = {life.value for life in trial.reads if life.start > timeline.turn}
    dropped |= {number for number, value in enumerate(graph.values) if not value.storable}
    last_needs = {value: index for index in sorted(replayed) for value in graph.ops[index].reads}
    for stage in graph.stages:
        last_needs |= {value: max(stage.op, last_needs.get(value, 0)) for value in stage.uses}
    change = np.zeros(len(graph.ops) + 1, dtype=int)
    for value in dropped & last_needs.keys():
        change[min(graph.values[value].born, last_needs[value]) + 1] += 1
        change[last_needs[value] + 1] -= 1
    crossing = np.cumsum(change)
    edges = sorted({0, len(graph.ops), *(op for op in boundaries if not crossing[op])})
    spans = (range(*pair) for pair in pairwise(edges))
    return [span for span in spans if not replayed.isdisjoint(span)]
