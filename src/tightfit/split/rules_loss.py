"""Losses, as a loss for each row and then a sum."""

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .extend import RULES, End, aligned, extended, require, row_by_row
from .leaves import Leaf
from .nodes import Call, Node
from .region import wide_dtype

_signature = cache(inspect.signature)


def _named(call: Call) -> tuple[dict[str, Any], str]:
    """The arguments of the unreduced loss by name, and the reduction."""
    named = dict(_signature(call.func).bind(*call.args, **call.kwargs).arguments)
    require(named.pop("size_average", None) is None and named.pop("reduce", None) is None)
    reduction = named.get("reduction", "mean")
    return named | {"reduction": "none"}, reduction


def _reduced(node: Node, divisor: Callable[[], Tensor | int]) -> End:
    def finish(total: Tensor) -> Tensor:
        count = divisor()
        if isinstance(count, int):
            return (total / count).to(node.dtype)
        # With every row masked, eager gives NaN and gradients of zero.
        nothing = count == 0
        mean = total / count.masked_fill(nothing, 1)
        return mean.masked_fill(nothing, math.nan).to(node.dtype)

    return End(total=node, finish=finish)


def _elementwise_loss(call: Call) -> Node | End:
    named, reduction = _named(call)
    require(named["input"].shape == named["target"].shape)
    # A weighted mean divides by the weights in some of these losses, and not in others.
    require(named.get("weight") is None or call.func is F.binary_cross_entropy_with_logits)
    node: Node = row_by_row(call.to(call.func, **named))
    if reduction == "none":
        return node
    divisors = {"sum": 1, "mean": math.prod(node.shape)}
    if call.func is F.kl_div:
        divisors["batchmean"] = node.shape[0]
    require(reduction in divisors)
    return _reduced(node, lambda: divisors[reduction])


def _by_class(
    func: Callable[..., Tensor], scores: Tensor, target: Tensor, **options: Any
) -> Tensor:
    flat = target.flatten(0, -2) if target.is_floating_point() else target.flatten()
    return func(scores.flatten(0, -2), flat, **options).view(scores.shape[:-1])


def _class_loss(call: Call) -> Node | End:
    named, reduction = _named(call)
    whole = call.to(call.func, **named)
    scores, target = named.pop("input"), named.pop("target")
    require(isinstance(scores, Node) and reduction in ("none", "sum", "mean"))
    turned = scores.chunk is None
    scores = scores.parents[0] if turned else scores
    require(len(scores.trail) == 1 and len(scores.lead) >= 1 and turned == (len(scores.lead) > 1))
    soft = not turned and target.shape == scores.shape
    require(soft or (isinstance(target, Leaf) and target.shape == scores.lead))
    rows = aligned(target, scores.lead, len(target.shape))
    weight, ignored = named.get("weight"), named.get("ignore_index", -100)
    require(not isinstance(weight, Node))
    # Autocast computes these losses in float32.
    inner_row_bytes = scores.trail[0] * 4 if call.autocast else 0
    chunk = call.to(_by_class, call.func, scores, rows, **named)
    node: Node = extended(whole, chunk, scores.lead, inner_row_bytes=inner_row_bytes, dense=True)

    def divisor() -> Tensor | int:
        if reduction == "sum" or soft:
            return 1 if reduction == "sum" else node.rows
        labels: Tensor = target.read()
        counted: Tensor = labels != ignored
        if weight is None:
            return counted.sum()
        weights: Tensor = weight.read()[(labels * counted).long()]
        return (weights * counted).sum(dtype=wide_dtype(weights.dtype))

    return node if reduction == "none" else _reduced(node, divisor)


RULES.update(dict.fromkeys((F.cross_entropy, F.nll_loss), _class_loss))
RULES.update(
    dict.fromkeys(
        (
            F.kl_div,
            F.mse_loss,
            F.l1_loss,
            F.smooth_l1_loss,
            F.huber_loss,
            F.binary_cross_entropy_with_logits,
        ),
        _elementwise_loss,
    )
)
