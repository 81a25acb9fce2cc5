"""One way through the model: a trace, the plans made for it, and what its backward has shown."""

import gc
import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..graph import SMALLEST_TRANSFER_BYTES, Graph, Link, SplitChoices, StepKind
from ..plan import Planner, Trial, revised_chunks
from ..record.trace import Trace
from ..units import format_bytes, format_seconds
from .program import Program

logger = logging.getLogger("tightfit")

_PROGRAMS_PER_ROUTE = 6
_REUSE_SHARE = 0.02
"""A plan is reused while the memory around it is within this share of what it was made for."""
_WORTH_RESIZING = 1.3
_MIN_SLACK = 0.01
"""With budget="min", a plan this much above the smallest one may be taken if it is faster."""


class Need(NamedTuple):
    nbytes: int
    place: str


class Situation(NamedTuple):
    """What surrounds a call, as far as it changes the best plan."""

    forward_base_bytes: int
    backward_base_bytes: int
    accumulating: bool
    restart_at: int | None = None
    """The stage from which backward has to go on with only the roots."""
    offloaded: Mapping[int, int] = {}


class Route:
    def __init__(self, trace: Trace, exact: bool, choices: SplitChoices) -> None:
        self.trace = trace
        self.choices = choices
        self.revisable = False
        """Its splits were chosen on the way, and nobody has looked at them since."""
        self.has_accumulated = False
        self.exact = exact
        """False if part of it ran under another route's plan, which hid when values die."""
        self.measured = False
        self.extras: deque[int] = deque([0], maxlen=4)
        """What recent backward passes found live beyond the footprint, such as kept outputs."""
        self.clears_gradients_late = False
        """The user calls ``zero_grad`` between forward and backward."""
        self._programs: deque[tuple[Situation, Program | None]] = deque(maxlen=_PROGRAMS_PER_ROUTE)
        self._forward_needs: dict[bool, Need] = {}

    def mark_measured(self) -> None:
        self.measured = True
        self._programs.clear()

    def program(
        self, situation: Situation, links: tuple[Link, ...], usable_bytes: float
    ) -> Program | None:
        """The fastest program that fits, if any does."""
        for earlier, program in self._programs:
            if _serves(earlier, program, situation, usable_bytes):
                return program
        began = time.perf_counter()
        with _collector_paused():
            program = self._plan(situation, links, usable_bytes)
        if program:
            program.planning_seconds = time.perf_counter() - began
        self._programs.appendleft((situation, program))
        return program

    def revised_choices(
        self, situation: Situation, links: tuple[Link, ...], usable_bytes: float
    ) -> SplitChoices | None:
        """Better splits than this route's, if there are any that are worth another first step."""
        self.revisable = False
        choices, planner = self.choices, Planner(self._graph(situation, links))
        with _collector_paused():
            target = self._target(planner, usable_bytes)
            if planner.smallest.price.peak_bytes > target:
                return None
            rows = revised_chunks(planner, choices.splits, target, sum(choices.outputs.values()))
        pairs = zip(choices.splits, rows, strict=True)
        if any(new is None or new > _WORTH_RESIZING * old.chunk_rows for old, new in pairs):
            return choices.with_chunks(rows)
        return None

    @cached_property
    def plain_bytes(self) -> int:
        """The peak of keeping everything, beside the weights' gradients. Read it once measured."""
        return Planner(self.trace.graph(accumulating=True)).keep_all.price.peak_bytes

    def keep_all(self, situation: Situation) -> Program:
        graph = self._graph(situation, ())
        return Program(graph, Planner(graph).keep_all, situation.accumulating)

    def backward_need(self, situation: Situation, links: tuple[Link, ...]) -> Need:
        """The least that a restart needs, in this process or in a fresh one."""
        graph = self._graph(situation, links, pessimistic=True)
        smallest = Planner(graph).smallest
        return Need(smallest.price.peak_bytes, peak_place(graph, smallest))

    def forward_need(self, can_offload: bool) -> Need:
        """The least that forward needs above its base: what it takes holding only the roots."""
        if can_offload not in self._forward_needs:
            graph = self.trace.graph(accumulating=False)
            profile = np.array([op.live_bytes + op.workspace_bytes for op in graph.ops] + [0])
            profile[-1] = graph.turn_bytes
            change = np.zeros(len(profile) + 2, dtype=np.int64)
            for root in graph.roots:
                value = graph.values[root]
                change[value.freed + 1] += value.nbytes
                if can_offload and value.nbytes >= SMALLEST_TRANSFER_BYTES:
                    change[value.freed + 2] -= value.nbytes
            profile += np.cumsum(change)[: len(profile)]
            worst = int(profile.argmax())
            place = _op_place(graph, worst) if worst < len(graph.ops) else _TURN_PLACE
            self._forward_needs[can_offload] = Need(int(profile[worst]), place)
        return self._forward_needs[can_offload]

    def _plan(
        self, situation: Situation, links: tuple[Link, ...], usable_bytes: float
    ) -> Program | None:
        # The reported minimum comes from the pessimistic graph, so that one is the last resort.
        for pessimistic in (False, True) if situation.restart_at is not None else (False,):
            graph = self._graph(situation, links, pessimistic)
            planner = Planner(graph)
            if trial := planner.plan(self._target(planner, usable_bytes)):
                logger.info(
                    "Planned %s: peak %s, %s of recompute, %d values offloaded",
                    "a backward from scratch" if graph.restart else "a step",
                    format_bytes(trial.price.peak_bytes),
                    format_seconds(trial.price.recompute_seconds),
                    len(trial.plan.offloads),
                )
                return Program(graph, trial, situation.accumulating)
        return None

    def _target(self, planner: Planner, usable_bytes: float) -> int:
        graph = planner.graph
        if math.isinf(usable_bytes):
            smallest = planner.smallest.price.peak_bytes
            return smallest + int(_MIN_SLACK * (smallest - graph.backward_base_bytes))
        if self.measured:
            return int(usable_bytes)
        # Backward's temporaries are still estimates, so leave room to be wrong where there is any.
        usable = int(usable_bytes)
        slack = 2 * max((value.nbytes for value in graph.values), default=0)
        if planner.keep_all.price.peak_bytes > usable - slack:
            slack = min(slack, max(0, usable - planner.smallest.price.peak_bytes) // 2)
        return usable - slack

    def _graph(
        self, situation: Situation, links: tuple[Link, ...], pessimistic: bool = False
    ) -> Graph:
        graph = self.trace.graph(situation.accumulating, pessimistic)
        stages = graph.stages
        if first := situation.restart_at:
            entry = stages[first].entry_bytes
            passed = (
                replace(stage, uses=(), entry_bytes=entry, node_bytes=entry, tail_bytes=entry)
                for stage in stages[:first]
            )
            stages = (*passed, *stages[first:])
        return replace(
            graph,
            stages=stages,
            forward_base_bytes=situation.forward_base_bytes,
            backward_base_bytes=situation.backward_base_bytes,
            links=links,
            restart=situation.restart_at is not None,
            offloaded=situation.offloaded,
        )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes millions of tuples and no cycles, and collecting would double its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _without_bases(situation: Situation) -> Situation:
    return situation._replace(forward_base_bytes=0, backward_base_bytes=0)


def _serves(then: Situation, program: Program | None, now: Situation, usable_bytes: float) -> bool:
    """Whether the answer for an earlier situation, a program or none, holds for this one."""
    if _without_bases(now) != _without_bases(then):
        return False
    gain = max(
        then.forward_base_bytes - now.forward_base_bytes,
        then.backward_base_bytes - now.backward_base_bytes,
    )
    if program is None:
        return gain <= 0
    near = gain <= _REUSE_SHARE * program.price.peak_bytes or program.keeps_all
    peak = max(
        now.forward_base_bytes + program.forward_bytes,
        now.backward_base_bytes + program.backward_bytes[0],
    )
    return near and peak <= usable_bytes


_TURN_PLACE = "the model's outputs and the loss computed from them"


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
