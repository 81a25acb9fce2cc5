"""A finished tape without its tensors: what later calls are matched with, and graphs made from."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from torch.nn import Parameter

from .._torch import Operator
from .._torch_compile import NODE_NAME
from ..graph import Graph, Op, Pin, Stage, Value
from .backward import Backward, BackwardNode
from .compiled import Compiled
from .gradients import node_bytes
from .measure import Cost
from .operators import facts_of
from .replay import inputs_of
from .tape import Cell, Origin, Save, Tape, TapeOp
from .windows import windows_around

_REPLAY_SECONDS = 25e-6
"""The host's time for rebuilding an operator's arguments."""
_SAVED_PER_WORKING = 4
_RECOMPUTING = (
    "A compiled graph recomputes much of itself at once. Leave out activation_memory_budget, and "
    "any checkpointing inside it."
)


class Signature(NamedTuple):
    """What two calls' operators must have in common for one plan to serve both.

    Scalars and views may differ, since replays take them from their own call's tape.
    """

    func: Operator
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    values: int
    """How many values exist afterwards, which exposes any difference in raw writes."""
    new_bytes: int

    def covers(self, other: "Signature") -> bool:
        return self[:-1] == other[:-1] and self.new_bytes >= other.new_bytes


def signature(tape: Tape, op: TapeOp) -> Signature:
    """The signature of the operator that was recorded last."""
    return Signature(op.func, op.reads, op.makes, len(tape.values), op.new_bytes)


def ending(tape: Tape, saves: Sequence[Save], escaped: Sequence[Cell]) -> object:
    """What two calls must have in common beside their operators."""
    # Only the order of nodes counts. Numbers also go to nodes that never join the graph.
    rank = {number: at for at, number in enumerate(sorted({save.node_number for save in saves}))}
    return (
        len(tape.values),
        tuple((save.cell.value, rank[save.node_number]) for save in saves),
        tuple(cell.value for cell in escaped),
        tuple((n, v.pin, v.born, v.store) for n, v in enumerate(tape.values) if v.pin),
        tuple((n, bool(v.whole)) for n, v in enumerate(tape.values) if v.confined),
        tuple(window.layout.sizes for window in tape.windows if window.layout.unit is not None),
    )


class Trace:
    def __init__(
        self,
        tape: Tape,
        signatures: list[Signature],
        ending: object,
        saves: Sequence[Save],
        backward: Backward,
    ) -> None:
        self.signatures = signatures
        self.ending = ending
        self.origins: list[Origin] = [op.origin for op in tape.ops if op.origin]
        self.backward = backward
        self.outside_bytes = tape.outside_bytes
        self.values, live_bytes = _values(tape, {save.cell.value for save in saves})
        self.output_bytes = live_bytes.pop()
        """What the model's caller can still reach when forward returns."""
        gathered_bytes = _gathered_bytes(tape)
        self.saved_bytes = sum(self.values[v].nbytes for v in {save.cell.value for save in saves})
        self.pinned = any(value.pin for value in self.values)
        makes = [self._without_roots(op.makes) for op in tape.ops]
        self._ops = [
            Op(
                name=facts_of(op.func).name,
                reads=self._reads(inputs_of(tape, index), bool(makes[index])),
                makes=makes[index],
                seconds=0.0,
                live_bytes=live + gathered_bytes[index],
                overwrites=op.overwrites if makes[index] else None,
                heavy=facts_of(op.func).heavy,
                module=origin.module,
                source=origin.source,
            )
            for index, (op, live, origin) in enumerate(
                zip(tape.ops, live_bytes, self.origins, strict=True)
            )
        ]
        replay_inputs = (value for op in self._ops for value in op.reads)
        roots = {value for value in replay_inputs if self.values[value].producer is None}
        self.needed = frozenset(roots | {save.cell.value for save in saves})
        """The values that a call keeping everything holds."""
        by_products = self.output_bytes - sum(seed.nbytes for seed in backward.seeds)
        self.has_by_products = bool(saves) and by_products > max(live_bytes, default=0) / 100
        self.predictable = backward.visible and not any(op.dynamic for op in tape.ops)
        """Whether the arguments alone seem to decide its size, and its outputs can be followed."""
        self.is_compiled = any(node.name == NODE_NAME for node in backward.nodes)
        self.obstacles = [
            *dict.fromkeys(filter(None, (facts_of(op.func).obstacle for op in tape.ops)))
        ]
        graphs = (op.new_bytes for op in tape.ops if facts_of(op.func).compiled)
        self.largest_graph_bytes = max(graphs, default=0)
        self._node_numbers = [op.node_number for op in tape.ops]
        staged = [node for node in backward.nodes if node.uses]
        self.stage_ops = [self._op_of(node.number) for node in staged]
        self.stage_windows = [windows_around(backward.windows, node.number) for node in staged]
        stage_of = {id(save): stage for stage, node in enumerate(staged) for save in node.saves}
        self.stage_of_save = [stage_of.get(id(save)) for save in saves]
        self.stage_of_node = {node.number: stage for stage, node in enumerate(staged)}
        for node in backward.nodes:
            last = max([node.number, *(save.node_number for save in node.saves)])
            node.saves = []
            if node.custom:  # Its forward's operators all come after its own number.
                first, end = (bisect_right(self._node_numbers, n) for n in (node.number, last + 1))
                before = live_bytes[first] - tape.ops[first].new_bytes if first < end else 0
                node.working_bytes = max(live_bytes[first:end], default=0) - before
                for index in range(first, end):
                    if isinstance(func := tape.ops[index].func, Compiled):
                        node.working_bytes = self._graph_working_bytes(index, func, tape)

    def _graph_working_bytes(self, index: int, func: Compiled, tape: Tape) -> int:
        """A graph's backward works from what it has saved, and rebuilds what it has not."""
        op, workspace = tape.ops[index], self.workspace_bytes(index)
        inputs = (self.values[value].nbytes for value in op.reads)
        rebuilt = func.contents.library_calls * max(workspace // 4, *inputs, 0) - op.new_bytes
        if rebuilt > op.new_bytes and _RECOMPUTING not in self.obstacles:
            self.obstacles.append(_RECOMPUTING)
        return op.new_bytes // _SAVED_PER_WORKING + workspace + max(0, rebuilt)

    def _reads(self, inputs: list[int], replayable: bool) -> tuple[int, ...]:
        """Forward holds an operator's roots before it turns out that it will never be replayed."""
        return tuple(v for v in inputs if replayable or self.values[v].producer is None)

    def _without_roots(self, makes: tuple[int, ...]) -> tuple[int, ...]:
        """An operator that is replayed for one result also makes those that a pin has stored.

        The plan throws those away, so they stand as values of their own that nothing reads.
        """
        roots = [value for value in makes if self.values[value].producer is None]
        if not roots or len(roots) == len(makes):
            return () if roots else makes
        sibling = next(self.values[value] for value in makes if value not in roots)
        spare = {value: len(self.values) + at for at, value in enumerate(roots)}
        self.values += [
            Value(self.values[value].nbytes, sibling.born, sibling.born, sibling.producer, False)
            for value in roots
        ]
        return tuple(spare.get(value, value) for value in makes)

    @cached_property
    def places(self) -> dict[object, list[int]]:
        """The operators by kind and source line, with and without their module."""
        places: dict[object, list[int]] = {}
        for index, (module, source, _) in enumerate(self.origins):
            func = self.signatures[index].func
            for key in ((func, source, module), (func, source)):
                places.setdefault(key, []).append(index)
        return places

    @cached_property
    def node_costs(self) -> dict[tuple[str, int], Cost]:
        """By a node's name and its operator. Of several views' nodes, the largest counts."""
        nodes = sorted(self.backward.nodes, key=lambda node: sum(node.sizes))
        return {(node.name, self._op_of(node.number)): node.cost for node in nodes}

    @cached_property
    def largest(self) -> dict[object, Cost]:
        """The cost of the largest operator, or node, of each kind and source line."""
        pairs = zip(self.signatures, self.origins, strict=True)
        costs = [((known.func, origin.source), origin.cost) for known, origin in pairs]
        if self.origins:
            costs += [((n, self.origins[op].source), c) for (n, op), c in self.node_costs.items()]
        return dict(sorted(costs, key=lambda pair: sum(pair[1].sizes)))

    @cached_property
    def weight_nodes(self) -> list[BackwardNode]:
        """The nodes at which gradients for weights alone branch off from those for the inputs."""
        to_inputs: set[int] = set()
        found = []
        for node in reversed(self.backward.nodes):
            ways = {
                edge.target in to_inputs or (edge.target < 0 and not edge.to_parameter)
                for edge in node.edges
            }
            if True in ways:
                to_inputs.add(node.number)
                found += [node] * (False in ways)
        return found

    @property
    def parked_bytes(self) -> int:
        """What a zero-bubble pipeline keeps of their gradients."""
        return sum(sum(node.incoming_bytes) for node in self.weight_nodes)

    def _op_of(self, node_number: int) -> int:
        return min(bisect_right(self._node_numbers, node_number), len(self._node_numbers) - 1)

    def workspace_bytes(self, index: int) -> int:
        cost, known = self.origins[index].cost, self.signatures[index]
        new_bytes = known.new_bytes
        measured = None if cost.peak_bytes is None else max(0, cost.peak_bytes - new_bytes)
        if measured is not None and not (cost.loose and facts_of(known.func).routine):
            return measured
        # Memory cannot be measured under the user's own profiler either.
        facts = facts_of(known.func)
        estimate = new_bytes // 2 if facts.compiled else 2 * new_bytes
        if facts.routine:  # Its chunk, and a half-precision cast of its inputs.
            estimate = max(estimate, sum(cost.sizes[-2:-1]) + sum(cost.sizes[:-2]) // 2)
        return estimate if measured is None else min(measured, estimate)

    def graph(self, accumulating: bool, pessimistic: bool = False) -> Graph:
        """The graph as measured so far, with no bases and no links."""
        ops = [
            replace(
                op,
                seconds=_REPLAY_SECONDS + _known(origin.cost.seconds),
                workspace_bytes=self.workspace_bytes(index),
            )
            for index, (op, origin) in enumerate(zip(self._ops, self.origins, strict=True))
        ]
        first_read = {v: index for index, op in reversed(list(enumerate(ops))) for v in op.reads}
        turn_bytes = self.output_bytes + self.backward.loss_bytes
        stages: list[Stage] = []
        all_bytes = node_bytes(self.backward, self.values, accumulating, pessimistic)
        for node, (entry, peak, after, fixed) in zip(self.backward.nodes, all_bytes, strict=True):
            seconds = _known(node.cost.seconds)
            if node.uses:
                op = self.stage_ops[len(stages)]
                if node.custom:  # It gets private copies of what later stages' replays may need.
                    shared = (v for v in node.uses if first_read.get(v, op) < op)
                    peak += sum(self.values[value].nbytes for value in shared)
                stages.append(Stage(node.name, op, node.uses, seconds, entry, peak, after, fixed))
            elif stages:
                last = stages[-1]
                tail = max(last.tail_bytes, peak, after)
                fixed, seconds = max(last.fixed_bytes, fixed), last.seconds + seconds
                stages[-1] = replace(last, seconds=seconds, tail_bytes=tail, fixed_bytes=fixed)
            else:
                turn_bytes = max(turn_bytes, self.output_bytes + max(peak, after))
        return Graph(tuple(ops), tuple(self.values), tuple(stages), turn_bytes)


def _known(seconds: float) -> float:
    return seconds if math.isfinite(seconds) else 0.0


def _gathered_bytes(tape: Tape) -> list[int]:
    """What FSDP2 has beside each operator, or has had since the one before."""
    nbytes: list[int] = []
    level = peak = 0
    for op, on_the_way, after in [*tape.gathers, (len(tape.ops), 0, 0)]:
        if op > len(nbytes):
            nbytes += [peak, *[level] * (op - len(nbytes) - 1)]
            peak = 0
        level, peak = after, max(peak, on_the_way, after)
    return nbytes


def _values(tape: Tape, saved: set[int]) -> tuple[list[Value], list[int]]:
    """The tape's values, and the bytes that the model holds at each operator and at the turn."""
    turn = len(tape.ops)
    change = [0] * (turn + 2)
    freed = {}
    for cell in tape.cells:
        last_op = turn if cell.last_op is None or cell.pinned is not None else cell.last_op
        freed[cell.value] = last_op = max(last_op, tape.values[cell.value].born)
        change[cell.first_op] += cell.nbytes
        change[last_op + 1] -= cell.nbytes
    values: list[Value] = []
    for number, contents in enumerate(tape.values):
        if contents.weight is not None:
            # A large input is read in place too.
            fixed = contents.guard is not None and isinstance(contents.guard[0], Parameter)
            values.append(Value(0, contents.born, contents.born, fixed=fixed))
            continue
        is_root = contents.producer is None
        if contents.freed is None:
            # What escapes can be written unseen, unless autograd forbids that by saving it.
            last_op = freed[number]
            storable = last_op < turn or number in saved
        else:
            last_op, storable = contents.freed, False
            if contents.copied and last_op < contents.born:
                change[contents.born] += contents.nbytes
                change[contents.born + 1] -= contents.nbytes
        last_op = max(last_op, contents.born)
        fixed = False
        if contents.producer is not None:
            op = tape.ops[contents.producer]
            known = [tape.values[value].nbytes for value in op.reads if values[value].fixed]
            # A routine also returns its weights' gradients.
            gradient = facts_of(op.func).routine and contents.nbytes in known
            fixed = gradient or 0 < len(known) == len(op.reads)
        storable = is_root or (storable and contents.pin is not Pin.RECOMPUTE)
        known_as = contents.nbytes, contents.born, last_op, contents.producer
        pin = contents.pin
        if contents.whole:  # Each rank's slice has to be at hand when they all gather.
            pin, (whole_bytes, sliced_at) = Pin.KEEP, contents.whole
            change[last_op + 1] += whole_bytes - contents.nbytes
            change[max(sliced_at, last_op) + 1] -= whole_bytes - contents.nbytes
        values.append(Value(*known_as, storable, fixed, pin, contents.store, contents.confined))
    return values, list(accumulate(change[:-1]))
