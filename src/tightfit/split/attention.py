"""``scaled_dot_product_attention`` where torch has no fused kernel, and makes all the scores."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .dropout import draw_mask
from .extend import aligned, require
from .leaves import Leaf
from .nodes import ByRow, Call, Node, autocast_dtype
from .product import UNREAD, batched_product
from .region import wide_dtype


class Attention(NamedTuple):
    """The arguments of ``scaled_dot_product_attention``."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:-1], self.key.shape[-2])

    @property
    def scores_dtype(self) -> torch.dtype:
        return wide_dtype(self.query.dtype)

    def is_regular(self) -> bool:
        query, key, value, mask = self[:4]
        if not (query.ndim == key.ndim == value.ndim >= 3 and 0 <= self.dropout_p < 1):
            return False
        heads = query.shape[-3] % max(1, key.shape[-3]) if self.enable_gqa else 1
        return (
            query.shape[:-3] == key.shape[:-3]
            and key.shape[:-1] == value.shape[:-1]
            and query.shape[-1] == key.shape[-1]
            and (query.shape[-3] == key.shape[-3] or heads == 0)
            and not (self.is_causal and mask is not None)
            and not (query.is_cuda and torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
        )

    def is_unfused(self) -> bool:
        with _torch.unrecorded():
            cast = self._cast()
            return _torch.attention_is_unfused(
                *cast[:6], scale=self.scale, enable_gqa=self.enable_gqa
            )

    def _cast(self) -> "Attention":
        """As autocast would hand the arguments on."""
        dtype = autocast_dtype(self.query.device)
        if dtype is None or self.query.dtype is torch.float64:
            return self
        query, key, value = (_as_if_cast(tensor, dtype) for tensor in self[:3])
        mask = self.attn_mask
        mask = mask if mask is None or mask.dtype is torch.bool else _as_if_cast(mask, dtype)
        return self._replace(query=query, key=key, value=value, attn_mask=mask)


def _as_if_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Enough of a cast for choosing a kernel."""
    if tensor.dtype == dtype:
        return tensor
    row = tensor.new_empty(tensor.shape[-1], dtype=dtype, requires_grad=tensor.requires_grad)
    return row.expand(tensor.shape)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    kept: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float,
    dtype: torch.dtype,
    unread: object,
) -> Tensor:
    """Whatever can be is done to the small tensors, since each pass over the scores counts."""
    query, key, value = (t.to(dtype).to(wide_dtype(dtype)) for t in (query, key, value))
    scores = (query * scale) @ key.mT
    hidden = None
    if is_causal:
        scores = scores.add_(scores.new_full(scores.shape[-2:], -math.inf).triu_(1))
    elif mask is not None:
        scores = scores.add_(
            torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
        )
        # A query that may see nothing gets zeros, where softmax would give NaN.
        hidden = scores.detach().amax(-1, keepdim=True) == -math.inf
        scores.detach()[..., :1].masked_fill_(hidden, 0)
    weights = scores.softmax(-1)
    del scores
    if kept is not None:
        weights, value = weights * kept.view(torch.uint8), value / (1 - p)
    result = batched_product(weights, value, unread)
    return (result if hidden is None else result.masked_fill(hidden, 0)).to(dtype)


def attention_node(call: Call, given: Attention, for_real: bool) -> Node:
    """Without ``for_real`` it runs nothing and draws nothing, and serves only to be sized."""
    query, key, value, mask, p = given[:5]
    shape, dtype = given.scores_shape, query.dtype
    if call.autocast and dtype is not torch.float64:
        dtype = call.autocast
    else:
        require(key.dtype == value.dtype == dtype)
    if (groups := query.shape[-3] // key.shape[-3]) > 1:
        # With the heads in two dimensions, keys and values broadcast within their group.
        lead = (*key.shape[:-2], groups)
    else:
        lead = shape[:-2]

    def by_row(tensor: Tensor | None) -> ByRow | Leaf | None:
        if tensor is None:
            return None
        if tensor.ndim == 2 or groups == 1:
            operand: ByRow | Leaf = aligned(Leaf(tensor), lead, len(shape))
            return operand
        *front, heads, rows, columns = (1,) * (len(shape) - tensor.ndim) + tensor.shape
        require(all(size in (1, wanted) for size, wanted in zip(front, lead, strict=False)))
        pair = lead[-2:] if heads == shape[-3] else (heads, 1)
        return ByRow(Leaf(tensor), (*front, *pair, rows, columns), lead)

    kept = None
    if p and for_real:
        kept = draw_mask(list(shape), p, wide_dtype(dtype), call.device)
    elif p:
        with _torch.unrecorded():
            kept = torch.empty((), dtype=torch.bool, device=call.device).expand(shape)
    scale = query.shape[-1] ** -0.5 if given.scale is None else given.scale
    operands = [by_row(tensor) for tensor in (query, key, value, mask, kept)]
    chunk = Call(
        _attend,
        (*operands, p, given.is_causal, scale, dtype, UNREAD),
        {},
        call.device,
        call.grad,
        None,
    )
    inner_row_bytes = math.prod(shape[-2:]) * wide_dtype(dtype).itemsize
    trail = (shape[-2], value.shape[-1])
    return Node(call, chunk, lead, trail, dtype, inner_row_bytes=inner_row_bytes)
