"""What a deferred tensor is: an expression that can be evaluated for any of its rows.

A tensor's leading dimensions, flattened, number its *rows*: tokens for logits, batch and head
for attention scores, samples for a convolution. A row of a node depends on one row of each
operand, and on whole weights.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import Source
from .leaves import Leaf

_serial_numbers = count()


class UnsupportedError(Exception):
    """This use is not row-wise, or not known to be."""


def mapped(change: Callable[[Any], Any], item: Any) -> Any:
    """Apply ``change`` to each thing in nested plain tuples, lists and dicts."""
    kind = type(item)
    if kind is tuple or kind is list:
        return kind([mapped(change, part) for part in item])
    if kind is dict:
        return {name: mapped(change, part) for name, part in item.items()}
    return change(item)


def flattened(item: Any) -> list[Any]:
    """Each thing that ``mapped`` would change."""
    found: list[Any] = []
    mapped(found.append, item)
    return found


def reachable(item: Any) -> list[Any]:
    """Each thing in which torch looks for tensors, named tuples and slices included."""
    if isinstance(item, tuple | list):
        return [part for inner in item for part in reachable(inner)]
    if isinstance(item, dict):
        return reachable(list(item.values()))
    return [item.start, item.stop, item.step] if isinstance(item, slice) else [item]


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


@dataclass(frozen=True, slots=True)
class Call:
    """A function with its arguments, in which something else stands for each tensor."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    grad: bool
    autocast: torch.dtype | None
    pick: int | None = None
    """Which of several results is meant."""

    def to(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> "Call":
        """Another function, under the same modes."""
        return replace(self, func=func, args=args, kwargs=kwargs)

    def mapped(self, change: Callable[[Any], Any]) -> "Call":
        return replace(self, args=mapped(change, self.args), kwargs=mapped(change, self.kwargs))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def items(self) -> list[Any]:
        return flattened((self.args, self.kwargs))

    def run(self, resolve: Callable[[Any], Any], grad: bool = True) -> Any:
        """All of its results, under the modes in which it was made."""
        with torch.set_grad_enabled(grad and self.grad), self._autocast():
            return self.func(*mapped(resolve, self.args), **mapped(resolve, self.kwargs))

    def picked(self, results: Any) -> Tensor:
        result: Tensor = results if self.pick is None else results[self.pick]
        return result

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.autocast == autocast_dtype(self.device):
            return nullcontext()
        return torch.autocast(self.device.type, self.autocast, self.autocast is not None, False)


class ByRow(NamedTuple):
    """A real operand that is read row by row. A bare ``Leaf`` is read whole."""

    leaf: Leaf
    shape: tuple[int, ...]
    """Its own shape, padded with ones so that its first dimensions broadcast to ``lead``."""
    lead: tuple[int, ...]


@dataclass(eq=False)
class Node:
    whole: Call
    """What the user called. Running it on whole tensors is exactly eager."""
    chunk: Call | None
    """The same for a chunk, in which each operand has the shape ``(rows, 1, ..., 1, *trail)``
    and its usual number of dimensions. None if the rows are no longer in front."""
    lead: tuple[int, ...]
    trail: tuple[int, ...]
    dtype: torch.dtype
    index: Leaf | None = None
    """For each of its rows, the row of its deferred operand, if that is not the same one."""
    view: bool = False
    """In eager it may share memory with its deferred operand."""
    dense: bool = True
    """In eager it is surely contiguous."""
    inner_row_bytes: int = 0
    """The widest tensor inside ``chunk``, if that is not its result."""
    source: Source | None = None
    """For a node that begins a region: its number among the call's possible beginnings."""
    scope: Any = None
    wrappers: "list[weakref.ref[Tensor]]" = field(default_factory=list)
    bypassed: bool = False
    """Some result has a gradient path that does not go through this tensor."""
    children: "weakref.WeakSet[Node]" = field(default_factory=weakref.WeakSet)
    serial: int = field(default_factory=lambda: next(_serial_numbers))

    def __post_init__(self) -> None:
        items = self.whole.items() + (self.chunk.items() if self.chunk else [])
        self.parents: list[Node] = list(dict.fromkeys(i for i in items if isinstance(i, Node)))
        own = [item.leaf if isinstance(item, ByRow) else item for item in (*items, self.index)]
        self.leaves: dict[Leaf, None] = {leaf: None for leaf in own if isinstance(leaf, Leaf)}
        tracked = (i.requires_grad for i in self.whole.items() if isinstance(i, Node | Leaf))
        self.requires_grad: bool = self.whole.grad and self.dtype.is_floating_point and any(tracked)
        self.depth: int = 1 + max((parent.depth for parent in self.parents), default=0)
        self.widest_row_bytes: int = max(self.row_bytes, self.inner_row_bytes)
        self.peak_bytes: int = self.rows * self.widest_row_bytes
        """The largest tensor on the way to it."""
        for parent in self.parents:
            parent.children.add(self)
            self.leaves |= parent.leaves
            self.scope = self.scope or parent.scope
            self.widest_row_bytes = max(self.widest_row_bytes, parent.widest_row_bytes)
            self.peak_bytes = max(self.peak_bytes, parent.peak_bytes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lead + self.trail

    @property
    def rows(self) -> int:
        return math.prod(self.lead)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.trail) * self.dtype.itemsize

    @property
    def narrow(self) -> bool:
        """A reduction has made its rows small. It stays deferred in case a scalar follows."""
        if self.view:
            return self.parents[0].narrow
        return 8 * self.row_bytes <= self.widest_row_bytes

    @property
    def is_waist(self) -> bool:
        """It is the first narrow node on some path."""
        return self.narrow and not (self.parents and all(p.narrow for p in self.parents))

    def aliases(self) -> list["Node"]:
        """The nodes that may share memory with it in eager, itself included."""
        base = self
        while base.view:
            base = base.parents[0]
        return closure([base], lambda node: (child for child in node.children if child.view))


def closure(start: Sequence[Node], neighbours: Callable[[Node], Iterator[Node]]) -> list[Node]:
    """All that can be reached, in the order in which it was made."""
    found, pending = set(start), list(start)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.serial)


def ancestors(nodes: Sequence[Node]) -> list[Node]:
    return closure(nodes, lambda node: iter(node.parents))
