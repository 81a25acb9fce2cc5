"""Predicts the bytes of gradients and temporaries through backward.

Which gradients are live between nodes follows from the autograd graph. What a node allocates
while it runs is measured in the first backward, and estimated from above until then.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..graph import Value
from .backward import Backward, BackwardNode, Edge

# These pass their gradient on as a view, unless it has to be summed or made contiguous.
_PASSES_ON = frozenset(
    """Add Alias AsStridedView Cat Clone Expand Permute ReshapeAlias Squeeze Stack T Transpose
    UnsafeView Unsqueeze View ConstantPadNdView""".split()
)

# Temporaries beside a node's results, as multiples of the largest tensor that it touches.
_DEFAULT_TEMPORARIES = 3.0
_TEMPORARIES = {
    **dict.fromkeys(_PASSES_ON, 0.0),
    **dict.fromkeys(
        """AdaptiveAvgPool2D AvgPool2D Embedding Gelu Index LeakyRelu LogSoftmax
        MaxPool2DWithIndices Mean NativeDropout NativeLayerNorm Neg NllLoss Relu SafeSoftmax Select
        Sigmoid Silu Slice Softmax Split SplitWithSizes Sum Tanh ToCopy Unbind""".split(),
        0.0,
    ),
}
# These make a contiguous copy of an oddly strided gradient, and nothing else.
_COPIES_GRADIENT = frozenset(["Addmm", "Mm", "Bmm"])


class NodeBytes(NamedTuple):
    entry: int
    peak: int
    after: int
    """The peak while its results are added to other gradients, its saved values gone."""


@dataclass(slots=True)
class _Buffer:
    nbytes: int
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
            total = _Buffer(edge.nbytes)
            take(total)
            peak = live
            drop(buffer)
            drop(waiting[key])
            buffer = total
        waiting[key] = buffer
        unsent[edge.target] -= 1
        if edge.to_weight and accumulating and not unsent[edge.target]:
            drop(waiting.pop(key))
        return peak

    for edge in backward.seeds:
        take(seed := _Buffer(edge.nbytes))
        deliver(edge, seed)

    result = []
    for node in backward.nodes:
        slots = [(node.number, slot) for slot in range(len(node.incoming_bytes))]
        incoming = [waiting.pop(slot) for slot in slots if slot in waiting]
        if not incoming:
            incoming = [_Buffer(sum(node.incoming_bytes))]
            take(incoming[0])
        entry = live
        kind = re.sub(r"Backward\d*$", "", node.name)
        allocated = _estimate(node, kind, values)
        if node.cost.peak_bytes is not None:
            allocated = max(node.cost.peak_bytes, allocated if pessimistic else 0)

        outgoing = [
            incoming[0] if _passes_on(node, kind, edge) else _Buffer(edge.nbytes)
            for edge in node.edges
        ]
        for buffer in outgoing:
            take(buffer)
        for buffer in incoming:
            drop(buffer)
        after = max([live, *map(deliver, node.edges, outgoing)])
        result.append(NodeBytes(entry, entry + allocated, after))
    return result


def _passes_on(node: BackwardNode, kind: str, edge: Edge) -> bool:
    if kind in ("Cat", "Stack"):
        return not edge.to_weight
    return kind in _PASSES_ON and edge.nbytes == node.incoming_bytes[0]


def _estimate(node: BackwardNode, kind: str, values: Sequence[Value]) -> int:
    incoming = sum(node.incoming_bytes)
    sizes = [edge.nbytes for edge in node.edges]
    saved = [values[value].nbytes for value in node.uses]
    if kind in _PASSES_ON:
        summed = sum(edge.nbytes for edge in node.edges if not _passes_on(node, kind, edge))
        return summed + (incoming if kind.endswith(("View", "ReshapeAlias")) else 0)
    if kind in _COPIES_GRADIENT:
        return sum(sizes) + incoming
    largest = max([*node.incoming_bytes, *sizes, *saved], default=0)
    return sum(sizes) + round(_TEMPORARIES.get(kind, _DEFAULT_TEMPORARIES) * largest)
