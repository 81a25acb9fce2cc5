"""Operations along dimensions: softmax, reductions, gathers, norms and cuts."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .extend import RULES, End, extended, functions, require, row_by_row, rule_for, subject
from .leaves import Leaf
from .nodes import Call, Node
from .region import wide_dtype
from .rules_elementwise import elementwise
from .rules_shape import moved


def _dims(node: Node, dim: Any) -> list[int]:
    dims: Sequence[Any] = dim if isinstance(dim, tuple | list) else [dim]
    ndim = len(node.shape)
    require(dims and all(type(d) is int and -ndim <= d < ndim for d in dims))
    return [d % ndim for d in dims]


def _in_trail(node: Node, dim: Any) -> bool:
    return min(_dims(node, dim)) >= len(node.lead)


def _along(call: Call, position: int, default: int | None = None, dense: bool = False) -> Any:
    node = subject(call)
    require(_in_trail(node, call.argument(position, "dim", default)))
    return row_by_row(call, dense=dense)


def _cut(call: Call, position: int) -> Any:
    node = subject(call)
    if _in_trail(node, call.argument(position, "dim", 0)):
        return extended(call, call, node.lead)
    return moved(call)


def _gather(call: Call, index_position: int, dim_position: int, index_name: str) -> Any:
    node, index = subject(call), call.argument(index_position, index_name)
    require(isinstance(index, Node | Leaf) and index.shape[: len(node.lead)] == node.lead)
    require(not call.kwargs.get("sparse_grad"))
    return _along(call, dim_position)


for _names, _rule in {
    "softmax log_softmax": partial(_along, position=1, dense=True),
    "logsumexp argmax argmin var std cumsum prod": partial(_along, position=1),
    "sort argsort glu": partial(_along, position=1, default=-1),
    "topk": partial(_along, position=2, default=-1),
    "chunk split tensor_split": partial(_cut, position=2),
    "unbind narrow select index_select": partial(_cut, position=1),
    "gather": partial(_gather, index_position=2, dim_position=1, index_name="index"),
    "take_along_dim": partial(_gather, index_position=1, dim_position=2, index_name="indices"),
}.items():
    RULES.update(dict.fromkeys(functions(_names.split()), _rule))


@rule_for("layer_norm rms_norm")
def norm(call: Call) -> Any:
    node, normalized = subject(call), call.argument(1, "normalized_shape")
    require(isinstance(normalized, tuple | list) and len(normalized) <= len(node.trail))
    return row_by_row(call, dense=node.dense)


@rule_for("cat concat")
def cat(call: Call) -> Any:
    parts = call.argument(0, "tensors")
    node = next(part for part in parts if isinstance(part, Node))
    require(node.lead and _in_trail(node, call.argument(1, "dim", 0)))
    require(all(part.shape[: len(node.lead)] == node.lead for part in parts))
    return row_by_row(call)


@rule_for("sum mean")
def summed(call: Call) -> Any:
    node, dim = subject(call), call.argument(1, "dim")
    if dim is not None and _in_trail(node, dim):
        return row_by_row(call)
    dims = range(len(node.shape)) if dim is None else _dims(node, dim)
    require(node.dtype.is_floating_point and not call.argument(2, "keepdim"))
    dtype = call.kwargs.get("dtype") or node.dtype
    if call.autocast and call.device.type == "cuda" and call.func.__name__ == "sum":
        dtype = call.kwargs.get("dtype") or wide_dtype(dtype)
    count = math.prod(node.shape[d] for d in dims) if call.func.__name__ == "mean" else 1
    if len(dims) == len(node.shape):
        return End(total=node, finish=lambda total: (total / count).to(dtype))
    trail = tuple(range(len(node.lead), len(node.shape)))
    require(trail and set(trail) <= set(dims))
    rows = row_by_row(call.to(torch.sum, node, trail, dtype=wide_dtype(node.dtype)))
    others = [d for d in dims if d not in trail]
    return End([rows], finish=lambda sums: (sums.sum(others) / count).to(dtype))


@rule_for("max min amax amin any all")
def extreme(call: Call) -> Any:
    node, dim = subject(call), call.argument(1, "dim", call.kwargs.get("other"))
    if isinstance(dim, Node | Leaf):
        return elementwise(call)
    if dim is not None:
        return _along(call, 1)
    require(node.trail and len(call.items()) == 1)
    name = {"max": "amax", "min": "amin"}.get(call.func.__name__, call.func.__name__)
    trail = tuple(range(len(node.lead), len(node.shape)))
    return End([row_by_row(call.to(getattr(Tensor, name), node, trail))], finish=call.func)
