"""Functions that compute on each rank's part without the others."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..split import extend
from ..split.extend import require
from ..split.rules_elementwise import elementwise as split_elementwise
from ..split.uses import name_of, written_by
from .calls import RULES, Call, like, rule_for
from .cuts import Cut
from .group import Move
from .tensor import Sharded, local_part, part, shared


def broadcast(call: Call, inner_dims: int = 0, draws: bool = False) -> Tensor:
    """For a function that mixes only the last ``inner_dims``. Its largest operand leads."""
    tensors = call.tensors()
    divided = [tensor for tensor in tensors if isinstance(tensor, Sharded) and tensor.cut]
    require(divided and all(tensor.ndim >= inner_dims for tensor in divided))
    lead = max(divided, key=lambda tensor: tensor.numel())
    assert lead.cut is not None
    group, back, groups = lead.group, lead.ndim - lead.cut.dim, lead.cut.groups
    require(back > inner_dims and all(t is lead for t in written_by(*call)))

    def operand(tensor: Tensor) -> Tensor:
        if tensor.ndim < back or tensor.shape[-back] == 1:
            return shared(tensor, group)
        # Attention may have fewer heads of keys than of queries.
        cut = Cut(tensor.ndim - back, groups)
        require(tensor.shape[-back] == lead.shape[-back] or (inner_dims and groups == 1))
        require(cut.fits(tensor.shape, group.size))
        return part(tensor, cut, group)

    with group.drawing_apart(lead.device) if draws else nullcontext():
        result = call.run(operand)
    require(isinstance(result, Tensor))
    return like(lead, result, Cut(result.ndim - back, groups))


_ELEMENTWISE = (func for func, rule in extend.RULES.items() if rule is split_elementwise)
RULES.update(dict.fromkeys(map(name_of, _ELEMENTWISE), broadcast))


@rule_for("where")
def where(call: Call) -> Tensor:
    require(len(call.args) + len(call.kwargs) == 3)
    return broadcast(call)


@rule_for("max min")
def extreme(call: Call) -> Tensor:
    require(len(call.tensors()) == 2)
    return broadcast(call)


@rule_for("dropout")
def dropout(call: Call) -> Tensor:
    draws = call.argument(1, "p", 0.5) and call.argument(2, "training", call.kwargs.get("train"))
    return broadcast(call, draws=bool(draws))


@rule_for("matmul __matmul__ bmm baddbmm")
def batched_product(call: Call) -> Tensor:
    require(all(tensor.ndim >= 2 for tensor in call.tensors()))
    return broadcast(call, inner_dims=2)


@rule_for("scaled_dot_product_attention")
def attention(call: Call) -> Tensor:
    return broadcast(call, inner_dims=2, draws=bool(call.argument(4, "dropout_p")))


@rule_for("layer_norm rms_norm")
def norm(call: Call) -> Tensor:
    call.subject()
    return broadcast(call, inner_dims=len(call.argument(1, "normalized_shape")))


@rule_for("to type type_as float double half bfloat16 contiguous detach zeros_like ones_like")
def convert(call: Call) -> Any:
    subject, result = call.argument(0, "input"), call.run(local_part)
    if not (isinstance(subject, Sharded) and subject.cut and isinstance(result, Tensor)):
        return result
    require(result.device == subject.device)
    return like(subject, result, subject.cut)


def _dims(tensor: Tensor, dim: Any) -> list[int]:
    dims = dim if isinstance(dim, tuple | list) else [dim]
    require(dims and all(type(d) is int for d in dims))
    return [d % tensor.ndim for d in dims]


def along(call: Call, position: int = 1) -> Tensor:
    tensor, cut = call.subject()
    dims = _dims(tensor, call.argument(position, "dim"))
    require(cut.dim not in dims)
    result = call.run(local_part)
    dropped = sum(dim < cut.dim for dim in dims) * (result.ndim < tensor.ndim)
    return like(tensor, result, cut._replace(dim=cut.dim - dropped))


rule_for("softmax log_softmax cumsum logsumexp amax amin var std")(along)
rule_for("normalize")(partial(along, position=2))


@rule_for("sum mean")
def total(call: Call) -> Tensor:
    tensor, _ = call.subject()
    if len(call.args) + len(call.kwargs) > 1:
        return along(call)
    summed = tensor.group.move(call.run(local_part), None, Move.SUM, Move.NOTHING)
    return summed / tensor.group.size if name_of(call.func) == "mean" else summed


@rule_for("cat concat stack")
def join(call: Call) -> Tensor:
    lead = next(tensor for tensor in call.tensors() if isinstance(tensor, Sharded))
    stacks, cut = call.func is torch.stack, lead.cut
    dim = call.argument(1, "dim", call.kwargs.get("axis", 0)) % (lead.ndim + stacks)
    require(cut and (stacks or dim != cut.dim))
    assert cut is not None
    # A cache of keys starts as an empty vector, which cat ignores.
    result = call.run(lambda t: t if t.shape == (0,) else part(t, cut, lead.group))
    return like(lead, result, cut._replace(dim=cut.dim + (stacks and dim <= cut.dim)))
