"""Predicts the bytes of gradients and temporaries through backward.

Which gradients are live between nodes follows from the autograd graph. What a node allocates
while it runs is measured in the first backward, and estimated from above until then.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..graph import Value
from .backward import Backward, BackwardNode, Edge
from .operators import names
from .windows import Gathering

# These pass their gradient on as a view, unless it has to be summed or made contiguous.
_RESHAPES = names("ReshapeAlias UnsafeView View")
_RESTRIDES = names("Cat Permute Stack T Transpose")
_PASSES_ON = (
    _RESHAPES | _RESTRIDES | names("Add Alias Clone Expand Squeeze Unsqueeze _ToTorchTensor")
)

# Temporaries beside a node's results, as multiples of the largest tensor that it touches.
_DEFAULT_TEMPORARIES = 3
_WORKING_COPIES = 1.7
"""A custom Function that works in tiles makes each again in backward, and then its gradient."""
_MATMULS = names("Addmm Bmm Mm")
_NEEDS_CONTIGUOUS = names("Embedding LogSoftmax NativeLayerNorm SafeSoftmax Softmax")
_NO_TEMPORARIES = names("""
    AdaptiveAvgPool2D AvgPool2D Gelu LeakyRelu MaxPool2DWithIndices NativeDropout Neg NllLoss
    Relu Select Sigmoid Silu Slice Split SplitWithSizes Sum Tanh ToCopy Unbind
""")
_TEMPORARIES = {
    **dict.fromkeys(_NO_TEMPORARIES, 0),
    **dict.fromkeys(names("Mean NativeBatchNorm ScaledDotProductFlashAttentionForCpu"), 1),
    **dict.fromkeys(names("Gather Logsumexp"), 1),
    **dict.fromkeys(names("Pow Where"), 2),
}
_MAKES_CONTIGUOUS = _MATMULS | _NEEDS_CONTIGUOUS | _RESHAPES | names("NllLoss Select Slice")


class NodeBytes(NamedTuple):
    entry: int
    peak: int
    after: int
    """The peak while its results are added to other gradients, its saved values gone."""
    fixed: int
    """The most of those bytes that are the weights' gradients."""


@dataclass(slots=True)
class _Buffer:
    nbytes: int
    strided: bool = False
    """It may not be contiguous."""
    users: int = 0


def node_bytes(
    backward: Backward, values: Sequence[Value], accumulating: bool, pessimistic: bool
) -> list[NodeBytes]:
    """The gradient bytes around each node.

    With ``accumulating``, the weights' gradients exist already and are not counted here.
    With ``pessimistic``, a measurement counts only where it exceeds the estimate.
    """
    waiting: dict[tuple[int, int], _Buffer] = {}
    unsent = Counter(edge.target for node in backward.nodes for edge in node.edges)
    live = 0
    gathering = Gathering(backward.windows, accumulating)

    def take(buffer: _Buffer) -> None:
        nonlocal live
        live += 0 if buffer.users else buffer.nbytes
        buffer.users += 1

    def drop(buffer: _Buffer) -> None:
        nonlocal live
        buffer.users -= 1
        live -= 0 if buffer.users else buffer.nbytes

    def deliver(edge: Edge, buffer: _Buffer) -> int:
        key, peak = (edge.target, edge.slot), live
        if key in waiting:
            total = _Buffer(edge.nbytes, buffer.strided or waiting[key].strided)
            take(total)
            peak = live
            drop(buffer)
            drop(waiting[key])
            buffer = total
        waiting[key] = buffer
        unsent[edge.target] -= 1
        peak += gathering.nbytes
        if edge.unit is not None and not unsent[edge.target]:
            gathering.receive(edge.unit, edge.nbytes)
            drop(waiting.pop(key))
        elif edge.to_weight and accumulating and not unsent[edge.target]:
            drop(waiting.pop(key))
        return peak

    for edge in backward.seeds:
        take(seed := _Buffer(edge.nbytes, strided=True))
        deliver(edge, seed)

    result: list[NodeBytes] = []
    weights: set[int] = set()
    weight_bytes = 0

    def gather_for(number: float) -> int:
        """What is gathered or reduced between two nodes counts for the one that has run."""
        peak = gathering.advance(number)
        if result and live + peak > result[-1].after:
            result[-1] = result[-1]._replace(after=live + peak, fixed=weight_bytes + peak)
        return 0 if result else live + peak

    for node in backward.nodes:
        first_gather = gather_for(node.number)
        slots = [(node.number, slot) for slot in range(len(node.incoming_bytes))]
        incoming = [waiting.pop(slot) for slot in slots if slot in waiting]
        if not incoming:
            incoming = [_Buffer(sum(node.incoming_bytes))]
            take(incoming[0])
        entry = live + gathering.nbytes
        kind = re.sub(r"Backward\d*$", "", node.name)
        strided = any(buffer.strided for buffer in incoming)
        allocated = _estimate(node, kind, values, strided)
        declared = node.cost.loose and node.allocated_bytes is not None
        if node.cost.peak_bytes is not None and not declared:
            allocated = max(node.cost.peak_bytes, allocated if pessimistic else 0)

        outgoing = [
            incoming[0] if _passes_on(node, kind, edge) else _Buffer(edge.nbytes)
            for edge in node.edges
        ]
        for buffer in outgoing:
            buffer.strided = (
                kind in _RESTRIDES or kind == "Sum" or (strided and kind not in _MAKES_CONTIGUOUS)
            )
            take(buffer)
        for buffer in incoming:
            drop(buffer)
        after = max([live + gathering.nbytes, *map(deliver, node.edges, outgoing)])
        passing = 0
        for edge in node.edges:
            if edge.to_weight and (accumulating or edge.target in weights or edge.unit is not None):
                passing += edge.nbytes
            elif edge.to_weight:
                weights.add(edge.target)
                weight_bytes += edge.nbytes
        fixed = weight_bytes + passing + gathering.nbytes
        result.append(NodeBytes(entry, max(first_gather, entry + allocated), after, fixed))
    gather_for(-math.inf)
    return result


def _passes_on(node: BackwardNode, kind: str, edge: Edge) -> bool:
    if kind in ("Cat", "Stack"):
        return not edge.to_weight
    return kind in _PASSES_ON and edge.nbytes == node.incoming_bytes[0]


def _estimate(node: BackwardNode, kind: str, values: Sequence[Value], strided: bool) -> int:
    if node.allocated_bytes is not None:
        return node.allocated_bytes
    incoming = sum(node.incoming_bytes)
    sizes = [edge.nbytes for edge in node.edges]
    if kind in _PASSES_ON:
        summed = sum(edge.nbytes for edge in node.edges if not _passes_on(node, kind, edge))
        return summed + incoming * (strided and kind in _RESHAPES)
    if kind in _MATMULS or kind in _NEEDS_CONTIGUOUS:
        return sum(sizes) + incoming * (strided or kind in _MATMULS)
    if kind == "Mul":  # A broadcast factor's gradient is made at full size, and then summed.
        return sum(size if size == incoming else size + incoming for size in sizes)
    if kind == "Convolution":  # Its kernel copies each operand and result to a layout of its own.
        return (
            incoming + sum(sizes) + 2 * max(sum(sizes), *(values[v].nbytes for v in node.uses), 0)
        )
    largest = max([*node.incoming_bytes, *sizes, *(values[v].nbytes for v in node.uses)], default=0)
    temporaries = _TEMPORARIES.get(kind, _DEFAULT_TEMPORARIES) * largest
    return sum(sizes) + max(temporaries, round(_WORKING_COPIES * node.working_bytes))
