"""Turns deferred tensors into real ones: in chunks where the result is small, or else whole."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..graph import Extent, Source
from .bypassed import Bypassed
from .deferred import become, wrappers_of
from .evaluate import Job, evaluate
from .leaves import wake_for
from .nodes import Node, ancestors, closure
from .region import build
from .scope import Scope
from .sizes import extent_of
from .whole import computed


def sources_of(nodes: Sequence[Node], scope: Scope) -> list[Source]:
    """The calls by which the policy knows a region."""
    return [node.source for node in nodes if node.scope is scope and node.source is not None]


def sized(nodes: Sequence[Node], total: Node | None = None) -> Extent:
    return extent_of(*build(nodes, total))


def chunked(
    nodes: Sequence[Node], total: Node | None = None, chunk_rows: int | None = None
) -> list[Tensor] | None:
    """The sum of ``total``, if any, and the nodes' values. None if the policy wants them whole."""
    ends = [*filter(None, [total]), *nodes]
    scope, members = ends[0].scope, ancestors(ends)
    region, inputs = build(nodes, total)
    extent = extent_of(region, inputs)
    sources = sources_of(members, scope)
    differentiable = any(node.requires_grad for node in ends)
    # Without the loss scale, which only backward knows, float16 gradients would underflow.
    at_once = total is not None and total.requires_grad and torch.float16 not in region.dtypes
    repeats = differentiable and not at_once
    chunk_rows = chunk_rows or scope.policy.chunk_rows(sources, extent, repeats)
    if chunk_rows is None:
        return None
    epsilon = max((torch.finfo(t).eps for t in region.dtypes if t.is_floating_point), default=0.0)
    scope.policy.splits(sources, extent, chunk_rows, repeats, epsilon)
    between = [*filter(None, [total]), *(parent for node in nodes for parent in node.parents)]
    for member in ancestors(between):
        member.bypassed |= differentiable
    with scope.as_in_forward(), torch.set_grad_enabled(differentiable):
        results = list(evaluate(Job(region, extent, chunk_rows, scope), inputs, at_once))
        wake_for(results, {leaf for node in ends for leaf in node.leaves})
        for at, node in enumerate(ends):
            if node is not total and not node.shape:
                results[at] = results[at].squeeze(0)
            if results[at].requires_grad and not node.requires_grad:
                results[at] = results[at].detach()
    return results


def total_of(total: Node) -> Tensor | None:
    """The sum. The narrow tensors on the way to it become real in the same pass."""
    family = _narrow_family(total) if total.narrow else []
    waists = _waists_for(family)
    if any(waist.rows != total.rows for waist in waists):
        family, waists = [], []
    results = chunked(waists, total)
    if results:
        _make_real(family, dict(zip(waists, results[1:], strict=True)))
    return results[0] if results else None


def realise(node: Node, cause: str) -> None:
    """Make the node's tensor real, along with all that could alias it or share its work."""
    if node.narrow:
        family = _narrow_family(node)
        waists = _waists_for(family)
        results = chunked(waists) if len({waist.rows for waist in waists}) == 1 else None
        if results:
            _make_real(family, dict(zip(waists, results, strict=True)))
            return
    make_whole([node], cause)


def make_whole(nodes: Sequence[Node], cause: str) -> None:
    family = closure(nodes, lambda node: iter((*node.parents, *node.children)))
    nbytes = sum(node.rows * node.row_bytes for node in family if not node.view)
    nodes[0].scope.policy.make_room(nbytes, cause)
    _make_real(family, {})


def _narrow_family(node: Node) -> list[Node]:
    def neighbours(member: Node) -> Iterator[Node]:
        yield from (child for child in member.children if child.narrow and not child.is_waist)
        if not member.is_waist:
            yield from member.parents
            return
        # Reductions of the same tensor can share a pass.
        siblings = (child for parent in member.parents for child in parent.children)
        yield from (s for s in siblings if s.is_waist and s.rows == member.rows)

    return closure([node], neighbours)


def _waists_for(family: Sequence[Node]) -> list[Node]:
    alive = [node for node in family if wrappers_of(node)]
    needed = closure(alive, lambda node: iter(() if node.is_waist else node.parents))
    return [node for node in needed if node.is_waist]


def _make_real(family: Sequence[Node], known: Mapping[Node, Tensor]) -> None:
    alive = {node: wrappers for node in family if (wrappers := wrappers_of(node))}

    def adopt(node: Node, value: Tensor) -> Tensor:
        wrappers = alive.get(node, [])
        wake_for([value], node.leaves)
        for other in wrappers[1:]:
            become(other, value.view_as(value) if other.requires_grad else value.detach())
        value = become(wrappers[0], value) if wrappers else value
        for wrapper in wrappers:
            if node.bypassed and wrapper.requires_grad:
                wrapper.__class__ = Bypassed  # type: ignore[assignment]
        return value

    if alive:
        with family[0].scope.as_in_forward():
            for _ in computed(list(alive), known, adopt=adopt):
                del _
