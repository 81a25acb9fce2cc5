"""Functions that only rearrange a tensor, or take a piece of it."""

from typing import Any

from torch import Tensor

from ..split.extend import require
from .calls import Call, like, rule_for
from .cuts import Cut
from .tensor import Sharded, local_part


@rule_for("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def reshape(call: Call) -> Tensor:
    (tensor, cut), result = call.subject(), call.on_shapes()
    new = cut.reshaped(tensor.shape, result.shape, tensor.group.size)
    require(new and result.dtype == tensor.dtype)
    assert new is not None
    return like(tensor, tensor.local.reshape(new.part_shape(result.shape, tensor.group.size)), new)


@rule_for("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def permute(call: Call) -> Tensor:
    tensor, cut = call.subject()
    marked = call.on_shapes(lambda t: [1 + (dim == cut.dim) for dim in range(t.ndim)])
    return like(tensor, call.run(local_part), cut._replace(dim=marked.shape.index(2)))


@rule_for("expand expand_as broadcast_to")
def expand(call: Call) -> Tensor:
    (tensor, cut), shape = call.subject(), call.on_shapes().shape
    cut = cut._replace(dim=cut.dim + len(shape) - tensor.ndim)
    return like(tensor, tensor.local.expand(cut.part_shape(shape, tensor.group.size)), cut)


@rule_for("repeat_interleave")
def repeat_each(call: Call) -> Tensor:
    tensor, cut = call.subject()
    require(isinstance(call.argument(1, "repeats"), int) and "output_size" not in call.kwargs)
    require(call.argument(2, "dim") is not None)
    return like(tensor, call.run(local_part), cut)


def _groups_in(tensor: Sharded, cut: Cut, length: int) -> int:
    """Only whole groups can be taken from the divided dimension."""
    groups, rest = divmod(length, tensor.shape[cut.dim] // cut.groups)
    require(not rest)
    return groups


@rule_for("__getitem__")
def index(call: Call) -> Tensor:
    (tensor, cut), given = call.subject(), call.args[1]
    items = list(given) if isinstance(given, tuple) else [given]
    require(all(type(item) in (int, slice, type(None), type(...)) for item in items))
    rest = [slice(None)] * (tensor.ndim - sum(type(item) in (int, slice) for item in items))
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = rest
    at = [n for n, item in enumerate(items) if item is not None][cut.dim]
    require(isinstance(items[at], slice))
    start, stop, step = items[at].indices(tensor.shape[cut.dim])
    require(step == 1 and start < stop)
    groups = _groups_in(tensor, cut, stop) - _groups_in(tensor, cut, start)
    items[at] = slice(start // tensor.group.size, stop // tensor.group.size)
    dim = sum(not isinstance(item, int) for item in items[:at])
    return like(tensor, tensor.local[tuple(items)], Cut(dim, groups))


@rule_for("split chunk split_with_sizes")
def split(call: Call) -> Any:
    tensor, cut = call.subject()
    if call.argument(2, "dim", 0) % tensor.ndim != cut.dim:
        return tuple(like(tensor, piece, cut) for piece in call.run(local_part))
    lengths = [piece.shape[cut.dim] for piece in call.on_shapes()]
    require(all(lengths))
    cuts = [Cut(cut.dim, _groups_in(tensor, cut, length)) for length in lengths]
    pieces = tensor.local.split([length // tensor.group.size for length in lengths], cut.dim)
    return tuple(like(tensor, *pair) for pair in zip(pieces, cuts, strict=True))


@rule_for("unbind select narrow")
def take(call: Call) -> Any:
    tensor, cut = call.subject()
    dim = call.argument(1, "dim", 0) % tensor.ndim
    require(dim != cut.dim and len(call.tensors()) == 1)

    def wrapped(piece: Tensor) -> Tensor:
        dropped = piece.ndim < tensor.ndim and dim < cut.dim
        return like(tensor, piece, cut._replace(dim=cut.dim - dropped))

    result = call.run(local_part)
    return tuple(map(wrapped, result)) if isinstance(result, tuple) else wrapped(result)
