"""Computes nodes as the user wrote them: eager's own calls, in eager's order."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .leaves import Leaf
from .nodes import Node, closure


def _operands(node: Node) -> list[Node]:
    return [item for item in node.whole.items() if isinstance(item, Node)]


def computed(
    wanted: Sequence[Node],
    known: Mapping[Node, Tensor],
    read: Callable[[Leaf], Tensor] = Leaf.read,
    adopt: Callable[[Node, Tensor], Tensor] = lambda _, value: value,
) -> Iterator[tuple[Node, Tensor]]:
    """Each node that ``wanted`` needs, with its value. A value is dropped after its last use."""
    nodes = closure(wanted, lambda node: iter(() if node in known else _operands(node)))
    uses = Counter(parent for node in nodes if node not in known for parent in _operands(node))
    values: dict[Node, Tensor] = {}

    def resolve(item: Any) -> Any:
        if isinstance(item, Node):
            return values[item]
        return read(item) if isinstance(item, Leaf) else item

    results: Any = None
    arguments = None
    for node in nodes:
        if node in known:
            value = known[node]
        else:
            # The results of one call follow each other, and share its arguments.
            if node.whole.pick is None or node.whole.args is not arguments:
                results, arguments = node.whole.run(resolve), node.whole.args
            value = node.whole.picked(results)
            if any(value is values[parent] for parent in _operands(node)):
                value = value.view_as(value)
            for parent in _operands(node):
                uses[parent] -= 1
                if not uses[parent]:
                    del values[parent]
        value = adopt(node, value)
        if uses[node]:
            values[node] = value
        yield node, value


def gradients_of(
    compute: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    seeds: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Differentiate ``compute`` from inside a backward, which may itself be building a graph."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep a gradient from also flowing into an input that another was computed from.
        views = [tensor.view_as(tensor) for tensor in inputs]
        results = compute(views)
    pairs = [
        (result, seed.reshape(result.shape))
        for result, seed in zip(results, seeds, strict=True)
        if seed is not None and result.requires_grad
    ]
    targets = [view for view, wants in zip(views, wanted, strict=True) if wants]
    outputs, given = [result for result, _ in pairs], [seed for _, seed in pairs]
    found = iter(
        torch.autograd.grad(outputs, targets, given, create_graph=again, allow_unused=True)
    )
    return [next(found) if wants else None for wants in wanted]
