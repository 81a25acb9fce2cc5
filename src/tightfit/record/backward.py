"""Reads the autograd graph at the end of forward, to learn what backward will do."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._torch_distributed import is_dtensor, keeps_local_size
from .measure import Cost, cost_of
from .tape import Save, Tape
from .tensors import size_of
from .windows import WindowLayout

_LOSS_COPIES = 3
"""A loss computed outside the model gets room for this many copies of the largest output:
what cross-entropy needs, with its log-probabilities and two gradients."""
_SPARE_LOSS_SHARE = 0.1
"""A hand-written squared error needs up to twice that, which it gets within this share of
the activations."""


class Edge(NamedTuple):
    """A gradient that a node passes on."""

    target: int
    """A node's number. Weights and the graph before this call have negative numbers."""
    slot: int
    nbytes: int
    to_weight: bool
    """It ends in a leaf, which may also be an input."""
    to_parameter: bool
    unit: object
    """For a gathered weight, the unit that will reduce its gradient."""


@dataclass
class BackwardNode:
    name: str
    number: int
    incoming_bytes: tuple[int, ...]
    edges: list[Edge]
    custom: bool = False
    allocated_bytes: int | None = None
    """What it allocates at most, if it is one of our own and says so."""
    working_bytes: int = 0
    """The most that a custom Function's forward held of what it made."""
    saves: list[Save] = field(default_factory=list)
    uses: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    """As in ``Cost``."""
    cost: Cost = field(default_factory=Cost)


@dataclass
class Backward:
    nodes: list[BackwardNode]
    """In the order that autograd runs them."""
    seeds: list[Edge]
    """The gradients that arrive from the model's caller."""
    loss_bytes: int
    loss_kept_bytes: int
    """The part of that which the loss saves for its own backward."""
    visible: bool
    """The model returned a tensor with a gradient, in a container that we can look into."""
    complete: bool
    """The walk reached every node that saves something."""
    windows: Sequence[WindowLayout]


def read_backward(
    outputs: Sequence[Tensor],
    stashed: Sequence[Tensor],
    pending: Sequence[tuple[_torch.Node, int]],
    tape: Tape,
    saves: Sequence[Save],
    first_number: int,
    device: torch.device,
    scaled_cost: Callable[[BackwardNode], Cost | None] | None,
) -> tuple[Backward, list[_torch.Node | None]]:
    """Describe backward as plain data, and also return autograd's own nodes in its order.

    ``stashed`` has the results that outlive forward in any way, such as on an attribute.
    ``pending`` has the node of each deferred output, with the room that a loss on it needs.
    """
    walk = _Walk(first_number, tape)
    seeds, loss_bytes = [], 0
    # An output that a scalar output was computed from is a by-product, as logits are of a loss.
    scalars = [output for output in outputs if output.numel() == 1]
    walk.visit(output.grad_fn for output in scalars)
    others = [o for o in outputs if o.numel() != 1 and o.grad_fn not in walk.numbers]
    walk.visit(output.grad_fn for output in others)
    for deferred, nbytes in pending:
        links = [link for link in deferred.next_functions if link[0] is not None]
        seeds += [walk.edge(*link) for link in links]
        walk.visit(())
        loss_bytes = max(loss_bytes, nbytes)
    kept_bytes = loss_bytes
    for output in sorted(stashed, key=lambda tensor: -_torch.node_number(tensor.grad_fn)):
        if output.grad_fn not in walk.numbers:
            others.append(output)
            walk.visit([output.grad_fn])
    cell_bytes = {id(save.cell): save.cell.nbytes for save in saves}
    spare_bytes = round(_SPARE_LOSS_SHARE * sum(cell_bytes.values()))
    for output in (*scalars, *others):
        seeds.append(walk.edge(output.grad_fn, output.output_nr))
        nbytes = _LOSS_COPIES * seeds[-1].nbytes
        loss_bytes = max(loss_bytes, nbytes + min(nbytes, spare_bytes))
        kept_bytes += seeds[-1].nbytes * max(1, torch.float32.itemsize // output.itemsize)

    nodes = walk.nodes
    reached = sorted(nodes)
    for save in saves:
        number = save.node_number
        if number not in nodes:
            # A write to a view wraps its node in a later one. Any other unreached node belongs
            # to a branch that the model kept for itself, such as an auxiliary loss.
            at = bisect_left(reached, number)
            wrappers = [n for n in reached[at : at + 2] if nodes[n].name.endswith("CopySlices")]
            if wrappers and wrappers[0] - number <= 3:
                number = wrappers[0]
            elif save.custom and at and nodes[reached[at - 1]].custom:
                number = reached[at - 1]
            else:
                nodes[number] = BackwardNode("side branch", number, (save.cell.nbytes,), [])
        nodes[number].saves.append(save)
    for node in nodes.values():
        node.uses = tuple(dict.fromkeys(s.cell.value for s in node.saves if not s.cell.exposed))
        shapes = tuple(save.view.size for save in node.saves)
        sizes = tuple(edge.nbytes for edge in node.edges)
        saved = (math.prod(s.view.size) * s.view.dtype.itemsize for s in node.saves)
        node.sizes = (*node.incoming_bytes, *saved, *sizes, node.allocated_bytes or 0, sum(sizes))
        cost = scaled_cost(node) if scaled_cost else None
        node.cost = cost or cost_of((device, node.name, node.sizes, shapes))
        node.cost.sizes = node.sizes
    ordered = sorted(nodes.values(), key=lambda node: -node.number)
    live = {number: node for node, number in walk.numbers.items() if number >= 0}
    complete = len(nodes) == len(reached) and bool(seeds)
    windows = [window.layout for window in tape.windows]
    visible = bool(outputs or pending)
    backward = Backward(ordered, seeds, loss_bytes, kept_bytes, visible, complete, windows)
    return backward, [live.get(node.number) for node in ordered]


class _Walk:
    def __init__(self, first_number: int, tape: Tape) -> None:
        self._local_bytes = tape.local_bytes
        self._units = {id(weight): w.layout.unit for w in tape.windows for weight in w.weights}
        self.own_numbers = range(first_number, _torch.sequence_number())
        self.numbers: dict[_torch.Node, int] = {}
        self.nodes: dict[int, BackwardNode] = {}
        self._sizes: dict[int, list[int]] = {}
        self._pending: list[_torch.Node] = []

    def visit(self, roots: Iterable[_torch.Node]) -> None:
        for root in roots:
            self._number(root)
        while self._pending:
            node = self._pending.pop()
            number = self.numbers[node]
            edges = [self.edge(*link) for link in node.next_functions if link[0] is not None]
            sizes = tuple(self._sizes[number])
            self.nodes[number] = BackwardNode(
                node.name(),
                number,
                sizes,
                edges,
                _torch.may_overwrite_saved(node),
                getattr(node, "allocated_bytes", None),
            )

    def edge(self, target: _torch.Node, slot: int) -> Edge:
        number = self._number(target)
        weight = getattr(target, "variable", None)
        ends = weight is not None, isinstance(weight, torch.nn.Parameter)
        return Edge(number, slot, self._sizes[number][slot], *ends, self._units.get(id(weight)))

    def _number(self, node: _torch.Node) -> int:
        if node not in self.numbers:
            number = _torch.node_number(node)
            if number in self.own_numbers:
                self._pending.append(node)
            else:
                number = -1 - len(self.numbers)
            self.numbers[node] = number
            self._sizes[number] = self._gradient_bytes(node)
        return self.numbers[node]

    def _gradient_bytes(self, node: _torch.Node) -> list[int]:
        sizes = _torch.gradient_bytes(node)
        if hasattr(node, "variable") and is_dtensor(node.variable):
            return [size_of(node.variable)]
        if not self._local_bytes:
            return sizes
        if keeps_local_size(node) and (link := node.next_functions[0])[0] is not None:
            return [self._gradient_bytes(link[0])[link[1]]]
        local = self._local_bytes.get(_torch.node_number(node), sizes)
        return list(map(min, sizes, local)) if len(local) >= len(sizes) else sizes
