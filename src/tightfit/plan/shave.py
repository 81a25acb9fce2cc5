"""Lowers the peak at the price of time: drops values that sit idle while memory is highest.

This is what reaches inside a block, and what replays a value more than once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..graph import Graph, Span
from .schedule import FORWARD, NEVER, Choices, Trial

_LONGEST_CHAIN = 120
"""A value that takes more operators than this to rebuild is left to Rotor."""


def static_work(graph: Graph) -> list[float]:
    """A stand-in for each operator's seconds: the bytes that it touches, weighted by kind.

    The smallest plan is searched with these, so that it is the same in every run, and a minimum
    that one run reports works in the next.
    """
    return [
        (4.0 if op.heavy else 1.0) * sum(graph.values[v].nbytes for v in (*op.reads, *op.makes))
        for op in graph.ops
    ]


@dataclass(slots=True)
class _Drop:
    value: int
    idle_from: int
    needed_at: int
    work: float
    rebuilt_from: set[int]
    prolonged: list[Span]
    """Values in ``rebuilt_from`` that would otherwise be gone by ``needed_at``."""
    chain_bytes: int


def shave(graph: Graph, trial: Trial, work: Sequence[float], target_bytes: int) -> Choices:
    """Choices that should peak nearer ``target_bytes`` than ``trial``'s do."""
    stages = trial.plan.timeline.stages.tolist()
    # Hold nothing earlier than now, so that a new chain of replays leaves nothing behind.
    hold_from = [NEVER] * len(graph.values)
    for value, lives in trial.lives.items():
        stage = stages[lives[0].start]
        hold_from[value] = stage if stage >= 0 else min(trial.choices.hold_from[value], FORWARD)

    excess = trial.price.profile - target_bytes
    hot_steps = np.concatenate([[0], np.cumsum(excess > 0)]).tolist()

    def heat(after: int, through: int) -> int:
        count: int = hot_steps[through + 1] - hot_steps[after + 1]
        return count

    ranked: list[tuple[float, int, _Drop]] = []
    for drop in _drops(graph, trial, work, stages, hot_steps):
        relief = graph.values[drop.value].nbytes * heat(drop.idle_from, drop.needed_at - 1)
        relief -= sum(graph.values[v].nbytes * heat(*steps) for v, *steps in drop.prolonged)
        if relief > 0:
            ranked.append((drop.work / relief, len(ranked), drop))

    dropped: set[int] = set()
    relied_on: set[int] = set()
    for _, _, drop in sorted(ranked):
        idle = excess[drop.idle_from + 1 : drop.needed_at]
        if drop.value in relied_on or drop.rebuilt_from & dropped or idle.max() <= 0:
            continue
        if excess[drop.needed_at - 1] + drop.chain_bytes > trial.price.peak_bytes - target_bytes:
            continue
        idle -= graph.values[drop.value].nbytes
        for value, start, end in drop.prolonged:
            if value not in relied_on:
                excess[start + 1 : end + 1] += graph.values[value].nbytes
        hold_from[drop.value] = stages[drop.needed_at]
        dropped.add(drop.value)
        relied_on |= drop.rebuilt_from
    return Choices(hold_from)


def _drops(
    graph: Graph, trial: Trial, work: Sequence[float], stages: list[int], hot_steps: list[int]
) -> list[_Drop]:
    """For each computed value, its first idle stretch that covers a step over the target."""
    drops = []
    worthwhile = (trial.price.peak_bytes - graph.backward_base_bytes) // 4096
    for number, (life, *_) in trial.lives.items():
        value = graph.values[number]
        if value.producer is None or value.nbytes < worthwhile:
            continue
        first = life.start if life.start > trial.plan.timeline.turn else value.freed
        for before, step in pairwise([max(first, life.start), *reversed(trial.reads[life])]):
            if stages[step] > stages[before] and hot_steps[step] > hot_steps[before + 1]:
                if drop := _rebuild(graph, trial, work, Span(number, before, step)):
                    drops.append(drop)
                break
    return drops


def _rebuild(graph: Graph, trial: Trial, work: Sequence[float], idle: Span) -> _Drop | None:
    drop = _Drop(idle.value, idle.start, idle.end, 0.0, set(), [], 0)
    ops: set[int] = set()
    pending = [idle.value]
    while pending:
        value = pending.pop()
        index = graph.values[value].producer
        lives = trial.lives.get(value)
        if value != idle.value and lives and (index is None or lives[0].start < idle.end):
            if value not in drop.rebuilt_from and lives[0].end < idle.end - 1:
                drop.prolonged.append(Span(value, lives[0].end, idle.end - 1))
            drop.rebuilt_from.add(value)
        elif index is not None and index not in ops:
            if len(ops) == _LONGEST_CHAIN:
                return None
            ops.add(index)
            op = graph.ops[index]
            pending += op.reads
            drop.work += work[index]
            drop.chain_bytes = max(drop.chain_bytes, op.workspace_bytes)
    return drop
