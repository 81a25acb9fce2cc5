"""Choices that differ from a plan's in a single value: local search for small graphs."""

from collections.abc import Iterator
from dataclasses import replace

from ..graph import Graph
from .schedule import FORWARD, Choices, Trial


def neighbours(graph: Graph, trial: Trial) -> Iterator[Choices]:
    """Hold one value from forward, or from one of the stages that read it."""
    stages = trial.plan.timeline.stages.tolist()
    hold_from = list(trial.choices.hold_from)
    for value, lives in trial.lives.items():
        if graph.values[value].producer is None:
            continue
        reading = {stages[step] for life in lives for step in trial.reads[life]}
        for start in sorted({FORWARD, *reading} - {stages[lives[0].start]}):
            changed = [*hold_from[:value], start, *hold_from[value + 1 :]]
            yield replace(trial.choices, hold_from=changed)
