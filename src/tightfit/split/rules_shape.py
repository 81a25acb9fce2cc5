"""Operations that rearrange or select. Within the lead they only renumber the rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .extend import aligned, extended, require, rule_for, subject
from .leaves import Leaf
from .nodes import ByRow, Call, Node, UnsupportedError, mapped


def _on_meta(call: Call, like: Tensor) -> Tensor:
    def stand_in(item: Any) -> Any:
        if item is call.args[0]:
            return like
        return torch.empty(item.shape, device="meta") if isinstance(item, Node | Leaf) else item

    try:
        with _torch.unrecorded():
            result: Tensor = call.run(stand_in, grad=False)
    except Exception as error:  # The whole call will raise it properly.
        raise UnsupportedError from error
    return result


def _same(chunk: Tensor) -> Tensor:
    return chunk


def _row_numbers(node: Node) -> Tensor:
    return torch.arange(node.rows, device=node.whole.device).view(node.lead)


def _real(item: Any) -> Any:
    require(not isinstance(item, Node))
    return item.read() if isinstance(item, Leaf) else item


@rule_for("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def reshape(call: Call) -> Node:
    node = subject(call)
    require(call.args)
    with _torch.unrecorded():
        like = torch.empty(node.shape, dtype=node.dtype, device="meta")
    result = _on_meta(call, like)
    shape = tuple(result.shape)
    cuts = [at for at in range(1, len(shape) + 1) if math.prod(shape[:at]) == node.rows]
    require(cuts and result.dtype == node.dtype)
    cut = next((at for at in cuts if shape[at:] == node.trail), cuts[0])
    if call.func.__name__.endswith("_as"):
        call = call.to(Tensor.reshape, node, shape)
    chunk = call.to(_same, node)
    return Node(call, chunk, shape[:cut], shape[cut:], node.dtype, view=True, dense=node.dense)


@rule_for("permute transpose swapaxes swapdims movedim t")
def permute(call: Call) -> Node:
    node = subject(call)
    require(call.args)
    ndim, cut = len(node.shape), len(node.lead)
    with _torch.unrecorded():
        like = torch.empty([2 + dim for dim in range(ndim)], device="meta")
    order = [size - 2 for size in _on_meta(call, like).shape]
    shape = tuple(node.shape[dim] for dim in order)
    if max(order[:cut]) >= cut:
        # Cross-entropy takes its classes second, and can look through this.
        require(order == [0, ndim - 1, *range(1, ndim - 1)])
        return Node(call, None, (), shape, node.dtype, view=True, dense=False)
    index = Leaf(_row_numbers(node).permute(order[:cut])) if order[:cut] != [*range(cut)] else None
    chunk = call.to(Tensor.permute, node, (*range(cut), *order[cut:]))
    return Node(call, chunk, shape[:cut], shape[cut:], node.dtype, index, view=True, dense=False)


def moved(call: Call) -> Any:
    """A call that picks along a dimension of the lead. It does the same to the rows' numbers."""
    node = subject(call)
    numbers = _row_numbers(node).view(*node.lead, *[1] * len(node.trail))
    results = call.run(lambda item: numbers if item is node else _real(item))

    def node_for(result: Tensor, pick: int | None) -> Node:
        require(result.numel())
        lead = tuple(result.shape[: result.ndim - len(node.trail)])
        view = result.untyped_storage() is numbers.untyped_storage()
        chunk = call.to(_same, node)
        whole = replace(call, pick=pick)
        return Node(whole, chunk, lead, node.trail, node.dtype, Leaf(result), view, dense=False)

    if isinstance(results, tuple):
        return tuple(node_for(result, pick) for pick, result in enumerate(results))
    return node_for(results, None)


def _dims_taken(part: Any) -> int:
    if isinstance(part, Leaf) and part.tensor.dtype in (torch.bool, torch.uint8):
        return part.tensor.ndim
    return part is not None and part is not Ellipsis


def _as_tensor(part: Any, node: Node) -> Any:
    if type(part) is list and part and all(type(item) is int for item in part):
        return Leaf(torch.tensor(part, device=node.whole.device))
    return part


def _cut_key(node: Node, key: Any) -> tuple[list[Any], list[Any]]:
    """The parts of an index that act on the lead, and those that act on the trail."""
    parts: list[Any] = list(key) if type(key) is tuple else [key]
    parts = [_as_tensor(part, node) for part in parts]
    require(all(type(part) in (int, slice, Leaf, type(None), type(...)) for part in parts))
    ends = [end for p in parts if isinstance(p, slice) for end in (p.start, p.stop, p.step)]
    require(all(end is None or isinstance(end, int) for end in ends))
    if not any(part is Ellipsis for part in parts):
        parts.append(Ellipsis)
    at, missing = parts.index(Ellipsis), len(node.shape) - sum(map(_dims_taken, parts))
    require(missing >= 0 and parts.count(Ellipsis) == 1)
    parts[at : at + 1] = [slice(None)] * missing
    cut = taken = 0
    while taken < len(node.lead):
        taken, cut = taken + _dims_taken(parts[cut]), cut + 1
    require(taken == len(node.lead))
    return parts[:cut], parts[cut:]


def _within_rows(chunk: Tensor, lead_dims: int, key: Sequence[Any]) -> Tensor:
    return chunk[(*[slice(None)] * lead_dims, *key)]


def _one_per_row(chunk: Tensor, columns: Tensor) -> Tensor:
    columns = columns.reshape(-1, 1)
    columns = torch.where(columns < 0, columns + chunk.shape[-1], columns)
    return chunk.flatten(0, -2).gather(1, columns.long())


@rule_for("__getitem__")
def index(call: Call) -> Node:
    node = subject(call)
    front, back = _cut_key(node, call.args[1])
    advanced = any(isinstance(part, Leaf) for part in front)
    whole_lead = all(part == slice(None) for part in front)
    numbers = None if whole_lead else _row_numbers(node)[mapped(_real, tuple(front))]
    lead = node.lead if numbers is None else tuple(numbers.shape)
    require(math.prod(lead))
    rows = None if numbers is None else Leaf(numbers)
    if advanced and any(isinstance(part, Leaf) for part in back):
        # Such as logits[arange(n), labels].
        require(lead and len(back) == len(node.trail) == 1 and _dims_taken(back[0]) == 1)
        require(all(isinstance(part, Leaf) for part in front) and back[0].shape == lead)
        require(back[0].tensor.dtype in (torch.int32, torch.int64))
        require(back[0].tensor.device == call.device)
        columns = aligned(back[0], lead, len(lead))
        assert isinstance(columns, ByRow)
        return Node(call, call.to(_one_per_row, node, columns), lead, (), node.dtype, rows)
    # Beside a tensor, an int counts as one too, and may move dimensions to the front.
    require(not (advanced and any(isinstance(part, int) for part in back)))
    require(sum(isinstance(part, Leaf) for part in back) <= 1)
    chunk = call.to(_within_rows, node, len(node.lead), back)
    whole_trail = all(part == slice(None) for part in back)
    dense = node.dense and whole_trail and (advanced or whole_lead)
    view = not any(isinstance(part, Leaf) and part.shape for part in (*front, *back))
    result: Node = extended(call, chunk, lead, index=rows, view=view, dense=dense)
    return result
