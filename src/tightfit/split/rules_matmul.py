"""Matmuls. One that widens its rows may begin a region, and one that narrows them ends it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .extend import RULES, End, aligned, extended, functions, require
from .leaves import Leaf
from .nodes import Call, Node
from .product import UNREAD, batched_product, product

WIDENING = 1.5


class Factors(NamedTuple):
    left: Any
    right: Any
    bias: Any = None
    transposed: bool = False


def _linear(input: Any, weight: Any, bias: Any = None) -> Factors:
    return Factors(input, weight, bias, transposed=True)


def _addmm(input: Any, mat1: Any, mat2: Any) -> Factors:
    return Factors(mat1, mat2, input)


def _baddbmm(input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Factors:
    return Factors(batch1, batch2)


def _matmul(input: Any, other: Any) -> Factors:
    return Factors(input, other)


_READERS: dict[str, Callable[..., Factors]] = {
    "linear": _linear,
    "addmm": _addmm,
    "baddbmm": _baddbmm,
    "matmul __matmul__ mm bmm": _matmul,
}
MATMULS = {func: read for names, read in _READERS.items() for func in functions(names.split())}


def factors_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Factors | None:
    try:
        return MATMULS[func](*args, **kwargs)
    except TypeError:  # Rarer options, such as out= or alpha=.
        return None


def widened_elements(factors: Factors) -> int:
    """The elements of the result, if it is clearly larger than the rows that it is made from."""
    left, right = factors.left.shape, factors.right.shape
    if len(left) < 2 or len(right) < 2:
        return 0
    if len(right) == 2:
        columns = right[not factors.transposed]
        return math.prod(left[:-1]) * columns if columns >= WIDENING * left[-1] else 0
    result = max(math.prod(left[:-2]), math.prod(right[:-2])) * left[-2] * right[-1]
    return result if result >= WIDENING * (math.prod(left) + math.prod(right)) else 0


def _by_weight(call: Call, factors: Factors) -> Node:
    left, weight, bias, transposed = factors
    require(isinstance(weight, Leaf) and not isinstance(bias, Node))
    inner, columns = weight.shape[::-1] if transposed else weight.shape
    require(left.shape[-1] == inner and (bias is None or bias.shape == (columns,)))
    dtypes = {operand.dtype for operand in (left, weight, bias) if operand is not None}
    if call.autocast:
        dtypes = {
            d if d is torch.float64 or not d.is_floating_point else call.autocast for d in dtypes
        }
    dtype = dtypes.pop()
    require(dtype.is_floating_point and dtype.itemsize > 1 and not dtypes)
    lead = left.lead if isinstance(left, Node) else left.shape[:-1]
    require(0 < len(lead) < len(left.shape))
    chunk = call.to(product, aligned(left, lead, len(left.shape)), weight, bias, transposed)
    return Node(call, chunk, lead, (*left.shape[len(lead) : -1], columns), dtype)


def _by_batch(call: Call, factors: Factors) -> Node:
    left, right = factors.left.shape, factors.right.shape
    require(len(left) == len(right) and not factors.transposed and factors.bias is None)
    lead = tuple(map(max, left[:-2], right[:-2]))
    chunk = call
    if len(call.items()) == 2 and len(call.args) == 2:
        chunk = call.to(batched_product, *call.args, UNREAD)
    chunk = chunk.mapped(lambda item: aligned(item, lead, len(left)))
    node: Node = extended(call, chunk, lead, dense=True)
    return node


def matmul(call: Call) -> Node | End:
    factors = factors_of(call.func, call.args, call.kwargs)
    require(factors and min(len(factors.left.shape), len(factors.right.shape)) >= 2)
    assert factors is not None
    node = (_by_weight if len(factors.right.shape) == 2 else _by_batch)(call, factors)
    if not node.parents:
        return node
    require(node.row_bytes < node.widest_row_bytes)
    return End([node])


RULES.update(dict.fromkeys(MATMULS, matmul))


def weight_of(factors: Factors) -> Tensor | None:
    """The matrix that all rows share, if there is one."""
    right = factors.right
    return right if isinstance(right, Tensor) and right.ndim == 2 else None
