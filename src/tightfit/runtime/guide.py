"""Carries one route's plan over to a call with other sizes or other operators.

Each operator of the call is paired with one of the route's, by module, source line and kind. Its
results are held, dropped or offloaded as that one's are, and its cost is scaled from that one's.
A wrong pairing costs time only, since backward is planned from what the call really did.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from ..graph import Graph
from ..plan import FORWARD, NEVER, RECOMPUTE, Choices
from ..record.backward import BackwardNode
from ..record.measure import Cost
from ..record.tape import Tape, TapeOp
from .advice import Advice

_MOST_GROWTH = 2.5
"""Work whose operands have grown by more than this since it was measured is measured again."""


class Guide:
    """It serves one call."""

    def __init__(self, advice: Advice) -> None:
        self._choices = advice.plan.choices
        self._trace = advice.route.trace
        self._cursor = 0
        self._pairs: list[int] = []
        """For each operator so far, the route's operator, or else the one paired before it."""
        self._paired = False
        self._values: dict[int, int] = {}
        self._node_numbers: list[int] = []
        self._value_count = 0
        plan, links = advice.plan.plan, advice.links
        self._stored = {span.value for span in plan.spans if span.start < plan.timeline.turn}
        self._away = {copy.value: links[copy.link].name for copy in plan.offloads}
        forward = advice.plan.price.profile[: plan.timeline.turn + 1]
        self.forward_peak_bytes = int(forward.max())

    def take_over(self, tape: Tape, ops: int) -> None:
        """Go on from the route's own program, which has run this many operators."""
        self._cursor, self._pairs = ops, list(range(ops))
        self._node_numbers = [op.node_number for op in tape.ops[:ops]]
        self._value_count = self._trace.signatures[ops - 1].values if ops else 0
        self._values = {value: value for value in range(self._value_count)}

    def pair(self, op: TapeOp, module: str, source: str, operands: Sequence[int]) -> Cost | None:
        """Find the operator's counterpart, and return a measurement that holds for it."""
        trace = self._trace
        # An expert that the route passed over has no operators there, but its siblings have.
        places = trace.places.get((op.func, source, module)) or trace.places.get((op.func, source))
        self._node_numbers.append(op.node_number)
        self._paired = bool(places)
        if not places:
            self._pairs.append(max(0, self._cursor - 1))
            return None
        # With none ahead, a loop is going round more often than on the route.
        place = places[min(bisect_left(places, self._cursor), len(places) - 1)]
        self._pairs.append(place)
        self._cursor = place + 1
        return _fitting(trace.origins[place].cost, trace.largest.get((op.func, source)), operands)

    def decisions(self, tape: Tape) -> Iterator[tuple[int, str | None]]:
        """The latest operator's values that are to be stored, each with its store if it has one."""
        ours, self._value_count = range(self._value_count, len(tape.values)), len(tape.values)
        if not self._paired:
            return
        place, trace = self._pairs[-1], self._trace
        first = trace.signatures[place - 1].values if place else 0
        theirs = range(first, trace.signatures[place].values)
        # Results come last. What precedes them, such as a weight's first use, may differ.
        for value, known in zip(reversed(ours), reversed(theirs), strict=False):
            if (tape.values[value].producer is None) == (trace.values[known].producer is None):
                self._values[value] = known
                if known in self._stored:
                    yield value, self._away.get(known)

    def cost_of(self, node: BackwardNode) -> Cost | None:
        """A backward node's cost, scaled from its counterpart's."""
        if not (self._pairs and self._trace.origins):
            return None
        place = self._pairs[
            min(bisect_right(self._node_numbers, node.number), len(self._pairs) - 1)
        ]
        trace = self._trace
        largest = trace.largest.get((node.name, trace.origins[place].source))
        basis = _fitting(trace.node_costs.get((node.name, place)), largest, node.sizes)
        return basis.scaled(node.sizes) if basis else None

    def choices(self, graph: Graph, present: set[int], away: dict[int, int]) -> Choices:
        """The route's choices for the call's own graph, in which ``present`` is stored."""
        advised = self._choices.hold_from
        theirs = np.array(self._trace.stage_ops, dtype=int)
        ours = np.array([self._pairs[stage.op] for stage in graph.stages], dtype=int)
        stages = np.searchsorted(-np.minimum.accumulate(ours), -theirs).tolist()
        hold_from = [RECOMPUTE] * len(graph.values)
        for value, known in self._values.items():
            if (stage := advised[known]) > RECOMPUTE:
                hold_from[value] = stages[stage] if stage < len(stages) else NEVER
        for value in present:
            hold_from[value] = FORWARD
        return Choices(hold_from, away)


def _fitting(paired: Cost | None, largest: Cost | None, sizes: Sequence[int]) -> Cost | None:
    for cost in (paired, largest):
        basis = cost and (cost.basis or cost)
        if basis and basis.peak_bytes is not None and basis.growth(sizes) <= _MOST_GROWTH:
            return basis
    return None
