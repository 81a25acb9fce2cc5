"""The step that one rank would record under a choice, made by resizing the traced one."""

import copy
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..distributed.sizes import Buffers
from ..graph import Graph
from ..record.backward import Backward, BackwardNode, Edge
from ..record.measure import Cost
from ..record.tape import Origin, Tape
from ..record.trace import Trace
from ..record.windows import WindowLayout, WindowSizes
from ..sharded import MOVE_COPIES, Move
from .flow import Flow, returned
from .menu import Effect, chunk_share
from .rehearsal import Moved

_ATTENTION_BACKWARD = 2.5
_LOSS_CHUNKS = 2
_LOSS_WEIGHT_COPIES = 2.5
"""A loss outside the model gets room for larger chunks, and for the head's gradient and copy."""


def communicates(moves: Iterable[Moved], operand: int | None) -> bool:
    local = Move.NOTHING, Move.SLICE
    return any(move.operand == operand and move.forward not in local for move in moves)


def estimate_steps(flow: Flow) -> None:
    """Give each kind the seconds that its operators' FLOPs and bytes suggest."""
    ends = [*(step.first_op for step in flow.steps[1:]), len(flow.tape.ops)]
    for step, end in zip(flow.steps, ends, strict=True):
        kind, ops = step.kind, flow.tape.ops[step.first_op : end]
        kind.forward_seconds = sum(op.origin.cost.seconds for op in ops if op.origin)
        gradients = sum(operand.requires_grad for operand in kind.operands)
        passes = 2 if kind.custom else min(gradients, 2 if kind.layer else _ATTENTION_BACKWARD)
        kind.backward_seconds = passes * kind.forward_seconds


class Graphs:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        tape, steps = flow.tape, flow.steps
        starts = [step.first_op for step in steps]
        self._step_of_op = [max(0, bisect_right(starts, op) - 1) for op in range(len(tape.ops))]
        self._step_of_op.append(len(steps) - 1)
        starts = [step.first_node for step in steps]
        nodes = flow.backward.nodes
        self._step_of_node = {n.number: max(0, bisect_right(starts, n.number) - 1) for n in nodes}
        self._op_seconds = self._spread_seconds()
        self._fixed_nodes = _fixed_nodes(flow.backward)
        self._fixed = [value.fixed for value in self._trace(tape, flow.backward).values]
        self.saved = {save.cell.value for save in flow.saves}
        ends = {op: unit.ops.stop for unit in flow.units[1:] for op in unit.ops}
        self._leaving = {
            value
            for value, op in tape.last_reads().items()
            if op >= ends.get(tape.values[value].born, math.inf)
            if tape.values[value].producer is not None
        }
        """What FSDP2 turns into roots."""
        self.held: list[tuple[tuple[float, int], ...]] = []
        """Each step's saved bytes, by the least seconds that recomputing one of them takes."""
        self.needed_result_bytes = [0] * len(steps)
        self.widest_bytes = [0] * len(steps)
        self._take_stock()

    def _spread_seconds(self) -> list[float]:
        estimates = [op.origin.cost.seconds if op.origin else 0.0 for op in self._flow.tape.ops]
        pairs = list(zip(estimates, self._step_of_op, strict=False))
        totals: defaultdict[int, float] = defaultdict(float)
        for seconds, step in pairs:
            totals[step] += seconds
        steps = self._flow.steps
        return [s and s / totals[step] * steps[step].kind.forward_seconds for s, step in pairs]

    def _take_stock(self) -> None:
        tape, needed = self._flow.tape, set(self.saved)
        for op in reversed(tape.ops):
            if any(value in needed and value not in self._leaving for value in op.makes):
                needed.update(op.reads)
        held: list[Counter[float]] = [Counter() for _ in self._flow.steps]
        for number, value in enumerate(tape.values):
            if value.weight is not None or self._fixed[number] or not value.nbytes:
                continue
            step = self._step_of_op[value.born]
            self.widest_bytes[step] = max(self.widest_bytes[step], value.nbytes)
            if number in self.saved and value.producer is None:
                held[step][math.inf] += value.nbytes
            elif number in self.saved and value.producer is not None:
                made = (v for v in tape.ops[value.producer].makes if v in self.saved)
                rate = self._op_seconds[value.producer] / sum(tape.values[v].nbytes for v in made)
                held[step][rate] += value.nbytes
            self.needed_result_bytes[step] = value.nbytes * (number in needed)
        self.held = [tuple(own.items()) for own in held]

    def graph(
        self, effects: Sequence[Effect], growth: float, units: Sequence[Buffers] | None
    ) -> Graph:
        """All gradients count as existing. ``units`` are those of FSDP2, if it is used."""
        flow = self._flow
        sizes = [
            growth * effect.size * (chunk_share(step, growth) if effect.split else 1)
            for step, effect in zip(flow.steps, effects, strict=True)
        ]
        tape, scales = self._tape(effects, sizes, growth, units)
        windowed = bool(units) or any(effect.weight < 1 for effect in effects)
        backward = self._backward(effects, sizes, growth, windowed)
        backward.loss_bytes = self._loss_bytes(effects, scales, growth)
        backward.windows = self._windows(units) if windowed else []
        return self._trace(tape, backward).graph(accumulating=True)

    def _loss_bytes(self, effects: Sequence[Effect], scales: Sequence[float], growth: float) -> int:
        flow, head_bytes, needs = self._flow, 0, []
        for step, effect in zip(flow.steps, effects, strict=True):
            if step.kind.layer:
                head_bytes = step.kind.operands[step.kind.layer.weight].nbytes
            elif step.kind.call.func is returned:
                scale = growth if step.values[0] is None else scales[step.values[0]]
                nbytes = scale * flow.backward.loss_bytes
                deferred = _LOSS_CHUNKS * nbytes + _LOSS_WEIGHT_COPIES * head_bytes
                needs.append(deferred if effect.split else nbytes)
        return round(max(needs, default=growth * flow.backward.loss_bytes))

    def _trace(self, tape: Tape, backward: Backward) -> Trace:
        signatures = [
            known._replace(new_bytes=op.new_bytes)
            for known, op in zip(self._flow.signatures, tape.ops, strict=True)
        ]
        backward = replace(backward, nodes=list(map(copy.copy, backward.nodes)))
        return Trace(tape, signatures, None, self._flow.saves, backward)

    def _tape(
        self,
        effects: Sequence[Effect],
        sizes: Sequence[float],
        growth: float,
        units: Sequence[Buffers] | None,
    ) -> tuple[Tape, list[float]]:
        flow, tape = self._flow, self._flow.tape
        steps = [self._step_of_op[value.born] for value in tape.values]
        scales = [
            effects[step].weight if fixed else sizes[step]
            for step, fixed in zip(steps, self._fixed, strict=False)
        ]
        roots = set(self._leaving if units else ())
        summed = set()
        for index, (step, effect) in enumerate(zip(flow.steps, effects, strict=True)):
            if step.kind.layer and communicates(effect.outcome.moves, None):
                summed.add(index)
            for at, value in enumerate(step.values if effect.outcome.moves else ()):
                if value is not None and communicates(effect.outcome.moves, at):
                    roots.add(value)
                    scales[value] = growth
        roots.update(n for n, step in enumerate(steps) if step in summed and not self._fixed[n])
        values = [
            replace(v, nbytes=round(v.nbytes * scale), producer=None if n in roots else v.producer)
            for n, (v, scale) in enumerate(zip(tape.values, scales, strict=True))
        ]
        cells = [replace(c, nbytes=round(c.nbytes * scales[c.value])) for c in tape.cells]
        ops = []
        for op, index, seconds in zip(tape.ops, self._step_of_op, self._op_seconds, strict=False):
            effect = effects[index]
            new_bytes = round(op.new_bytes * (scales[op.makes[0]] if op.makes else sizes[index]))
            # A split region's second forward is in its seconds already.
            seconds *= effect.work * growth * (not effect.split)
            peak_bytes = 2 * new_bytes + self._extra_bytes(index, effect, growth)
            origin = Origin(
                flow.units[flow.unit_of_step[index]].name, "", Cost(seconds, peak_bytes)
            )
            ops.append(replace(op, new_bytes=new_bytes, origin=origin))
        gathers = self._gathers(units) if units else []
        return replace(tape, ops=ops, values=values, cells=cells, gathers=gathers), scales

    def _extra_bytes(self, index: int, effect: Effect, growth: float) -> int:
        kind, nbytes = self._flow.steps[index].kind, 0.0
        for move in effect.outcome.moves:
            fixed = move.operand is not None and kind.operands[move.operand].is_weight
            nbytes = max(nbytes, MOVE_COPIES * move.nbytes * (1 if fixed else growth))
        if effect.split and kind.layer:  # Chunks add their weight's gradient up in full precision.
            weight = kind.operands[kind.layer.weight]
            copies = 1 if weight.dtype.itemsize >= 4 else 3
            nbytes += copies * weight.nbytes * effect.weight * weight.requires_grad
        return round(nbytes)

    def _backward(
        self, effects: Sequence[Effect], sizes: Sequence[float], growth: float, windowed: bool
    ) -> Backward:
        flow, step_of = self._flow, self._step_of_node
        nodes_in = Counter(step_of.values())

        def scale(number: int) -> float:
            step = step_of[number]
            return effects[step].weight if number in self._fixed_nodes else sizes[step]

        def resized(edge: Edge, step: int) -> Edge:
            outside = effects[step].weight if edge.to_parameter else growth
            nbytes = edge.nbytes * (scale(edge.target) if edge.target in step_of else outside)
            unit = flow.unit_of_step[step] if edge.to_parameter and windowed else None
            return edge._replace(nbytes=round(nbytes), unit=unit)

        nodes = []
        for node in flow.backward.nodes:
            step = step_of[node.number]
            effect, seconds = effects[step], flow.steps[step].kind.backward_seconds
            new = replace(
                node,
                incoming_bytes=tuple(round(n * scale(node.number)) for n in node.incoming_bytes),
                edges=[resized(edge, step) for edge in node.edges],
                cost=Cost(seconds * effect.work * growth / nodes_in[step]),
            )
            if effect.outcome.moves and node.number not in self._fixed_nodes:
                own = sum(new.incoming_bytes) + sum(edge.nbytes for edge in new.edges)
                new.allocated_bytes = own + self._extra_bytes(
                    step, effect._replace(split=False), growth
                )
            nodes.append(new)
        seeds = [resized(edge, len(effects) - 1) for edge in flow.backward.seeds]
        return replace(flow.backward, nodes=nodes, seeds=seeds)

    def _windows(self, units: Sequence[Buffers] | None) -> list[WindowLayout]:
        """Without FSDP2 too, a divided model's gradients wait for the end of their unit."""
        infos, windows = self._flow.units, []
        for number in (*range(1, len(infos)), 0):
            before = number - 1 if number else len(infos) - 1
            sizes = WindowSizes(0)
            if units:
                sizes = units[number].in_backward([units[before]] if before else [])
            windows.append(WindowLayout(infos[number].nodes, sizes, number, lasts=not number))
        return windows

    def _gathers(self, units: Sequence[Buffers]) -> list[tuple[int, int, int]]:
        """A gather's buffer lasts until the next unit has been copied out of its own."""
        root = units[0]
        gathers, kept = [(0, root.gather_bytes, root.buffer_bytes)], root.buffer_bytes
        for info, unit in zip(self._flow.units[1:], units[1:], strict=True):
            peak = max(kept + unit.gather_bytes, unit.buffer_bytes + unit.copy_out_bytes)
            kept = unit.buffer_bytes
            gathers += [
                (info.ops.start, peak, kept + unit.gathered_bytes),
                (info.ops.stop, 0, kept),
            ]
        return gathers


def _fixed_nodes(backward: Backward) -> set[int]:
    """Those that only cast or turn a weight."""
    fixed: set[int] = set()

    def is_fixed(node: BackwardNode) -> bool:
        to_weights = all(edge.to_parameter or edge.target in fixed for edge in node.edges)
        return bool(node.edges) and to_weights and not node.uses and "Embedding" not in node.name

    for node in reversed(backward.nodes):
        if is_fixed(node) and sum(node.incoming_bytes) <= 2 * node.edges[0].nbytes:
            fixed.add(node.number)
    return fixed
