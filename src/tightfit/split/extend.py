"""What every rule uses to add a node to an expression."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .leaves import Leaf
from .nodes import ByRow, Call, Node, UnsupportedError


class End(NamedTuple):
    """A result that is to be computed now: ``finish`` of the sum of ``total``, or of ``nodes``."""

    nodes: Sequence[Node] = ()
    total: Node | None = None
    finish: Callable[..., Any] = lambda tensor: tensor


Rule = Callable[[Call], Any]
"""Returns an ``End``, a node, or a tuple of nodes."""

RULES: dict[Callable[..., Any], Rule] = {}


def functions(names: Iterable[str]) -> list[Callable[..., Any]]:
    """Every public spelling of these operations."""
    spaces = (torch, Tensor, F, torch.special)
    found = (getattr(space, name, None) for name in names for space in spaces)
    return [func for func in found if callable(func) and not inspect.isclass(func)]


def rule_for(names: str | Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        listed = names.split() if isinstance(names, str) else names
        RULES.update(dict.fromkeys(functions(listed), rule))
        return rule

    return register


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def subject(call: Call) -> Node:
    """The first argument, which has to be deferred, with its rows in front."""
    node = call.argument(0, "input")
    require(isinstance(node, Node) and node.lead and node.chunk)
    assert isinstance(node, Node)
    return node


def aligned(operand: Any, lead: tuple[int, ...], ndim: int) -> Any:
    """The operand as a chunk reads it, when it broadcasts against ``ndim`` dimensions."""
    if isinstance(operand, Node):
        require(operand.chunk and operand.lead == lead and len(operand.shape) == ndim)
    if not isinstance(operand, Leaf):
        return operand
    shape = operand.shape
    if len(shape) <= ndim - len(lead):
        return operand
    require(len(shape) <= ndim)
    shape = (1,) * (ndim - len(shape)) + shape
    require(all(size in (1, wanted) for size, wanted in zip(shape, lead, strict=False)))
    return ByRow(operand, shape, lead)


def extended(whole: Call, chunk: Call, lead: tuple[int, ...], **fields: Any) -> Any:
    """The node, or tuple of nodes, for a call. A chunk of no rows shows its type and shape."""
    samples: dict[Node, Tensor] = {}

    def sample(item: Any) -> Any:
        if isinstance(item, Leaf):
            return item.tensor.detach()
        if not isinstance(item, Node | ByRow):
            return item
        dtype = item.dtype if isinstance(item, Node) else item.leaf.tensor.dtype
        shape = (0, *[1] * (len(item.lead) - 1), *item.shape[len(item.lead) :])
        empty = torch.empty(shape, dtype=dtype, device=chunk.device)
        return samples.setdefault(item, empty) if isinstance(item, Node) else empty

    try:
        with _torch.unrecorded():
            results = chunk.run(sample, grad=False)
    except Exception as error:  # The whole call will raise it properly, if it is a real error.
        raise UnsupportedError from error

    def node_for(result: Any, pick: int | None) -> Node:
        require(isinstance(result, Tensor) and result.ndim and not len(result))
        view = any(result.untyped_storage() is s.untyped_storage() for s in samples.values())
        trail = tuple(result.shape[len(chunk_lead) :])
        require(0 not in trail and not result.is_complex())
        picked = replace(whole, pick=pick), replace(chunk, pick=pick)
        return Node(*picked, lead, trail, result.dtype, **{"view": view, "dense": False, **fields})

    chunk_lead = next(i.lead for i in chunk.items() if isinstance(i, Node | ByRow))
    if isinstance(results, tuple):
        return type(results)([node_for(result, pick) for pick, result in enumerate(results)])
    return node_for(results, None)


def row_by_row(call: Call, chunk: Call | None = None, **fields: Any) -> Any:
    """Extend by a call whose operands broadcast against each other."""
    chunk = chunk or call
    nodes = [item for item in chunk.items() if isinstance(item, Node)]
    require(nodes and nodes[0].lead)
    lead, ndim = nodes[0].lead, len(nodes[0].shape)
    return extended(call, chunk.mapped(lambda item: aligned(item, lead, ndim)), lead, **fields)
