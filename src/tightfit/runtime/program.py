"""A checked plan, compiled from its generated source."""

import linecache
import weakref
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import torch

from .. import split
from ..codegen import generate
from ..graph import Graph, StepKind
from ..plan import Trial, check
from ..record import compiled
from ..record.routines import NAMESPACE
from .holdings import Holdings

_serial_numbers = count(1)


class Program:
    def __init__(self, graph: Graph, trial: Trial, accumulating: bool) -> None:
        self.graph, self.plan, self.price = graph, trial.plan, trial.price
        self.choices = trial.choices
        self.accumulating = accumulating
        """Whether it counts on the weights' gradients existing already."""
        self.planning_seconds = 0.0
        check(graph, self.plan, self.price.peak_bytes)
        self.code, namespace = _execute(generate(graph, self.plan))
        weakref.finalize(self, linecache.cache.pop, namespace["__file__"], None)
        self.forward: Callable[[Holdings], Iterator[int | None]] = namespace["forward"]
        self.stages: list[Callable[[Holdings], None]] = [
            namespace[f"stage_{number}"] for number in range(len(graph.stages))
        ]

        profile, timeline = self.price.profile, self.plan.timeline
        self.forward_bytes = int(profile[: timeline.turn + 1].max()) - graph.forward_base_bytes
        """The peak of forward, above its base."""
        still_to_come = np.maximum.accumulate(profile[::-1])[::-1] - graph.backward_base_bytes
        starts = [timeline.turn + 1, *(node + 2 for node in timeline.nodes)]
        self.backward_bytes: list[int] = [*np.append(still_to_come, 0)[starts].tolist()]
        """The peak from each stage on, above backward's base."""
        replaying = timeline.stages[timeline.kinds == StepKind.REPLAY]
        self.replaying_stages = frozenset(np.maximum(replaying, 0).tolist())
        self.link_bytes = [0] * len(graph.links)
        for copy in self.plan.offloads:
            self.link_bytes[copy.link] += graph.values[copy.value].nbytes

    @property
    def keeps_all(self) -> bool:
        return not (self.price.recompute_seconds or self.plan.offloads)


def _execute(blocks: list[str]) -> tuple[str, dict[str, Any]]:
    """Run the source under a name that tracebacks and debuggers can show lines for."""
    code = "\n\n\n".join(blocks) + "\n"
    filename = f"<tightfit plan {next(_serial_numbers)}>"
    linecache.cache[filename] = len(code), None, code.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"__file__": filename, "aten": torch.ops.aten}
    namespace |= {NAMESPACE: split, compiled.NAMESPACE: compiled}
    line = 1
    for block in blocks:
        # One function at a time, since compiling them together takes many megabytes.
        defined: dict[str, Any] = {}
        exec(compile(block, filename, "exec"), namespace, defined)
        for function in filter(callable, defined.values()):
            function.__code__ = function.__code__.replace(co_firstlineno=line)
        namespace.update(defined)
        line += block.count("\n") + 3
    return code, namespace
