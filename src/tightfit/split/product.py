"""A chunk times a weight matrix, with the weight's gradient added up in place.

Plain autograd would make a weight-sized gradient for every chunk, and then add it.
"""

from typing import Any

import torch
from torch import Tensor

from .region import wide_dtype


def product(rows: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """What a step calls. ``Factor`` takes its place whenever the weight is used again and again."""
    return torch.nn.functional.linear(rows, weight if transposed else weight.T, bias)


class Factor:
    """One weight matrix, for the length of one pass over the chunks."""

    def __init__(self, weight: Tensor, wants_gradient: bool) -> None:
        self.weight = weight.detach()
        self.gradient: Tensor | None = None
        self.wants_gradient = wants_gradient
        self._casts: dict[torch.dtype, Tensor] = {}

    def cast(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._casts:
            self._casts[dtype] = self.weight.to(dtype)
        return self._casts[dtype]

    def add_gradient(self, left: Tensor, right: Tensor) -> None:
        wide = wide_dtype(self.weight.dtype)
        if self.gradient is None:
            self.gradient = torch.mm(left, right).to(wide)
        elif left.dtype == wide:
            self.gradient.addmm_(left, right)
        else:
            self.gradient.add_(torch.mm(left, right))


def times(
    rows: Tensor,
    factor: Factor,
    bias: Tensor | None,
    transposed: bool,
    anchor: Tensor,
    unread: bool,
) -> Tensor:
    """``anchor`` makes autograd visit the product. With ``unread``, only gradients are wanted."""
    device = rows.device.type
    if torch.is_autocast_enabled(device) and rows.dtype != torch.float64:
        rows = rows.to(torch.get_autocast_dtype(device))
    bias = None if bias is None else bias.to(rows.dtype)
    wanted = anchor if factor.wants_gradient else None
    given = rows.flatten(0, -2), bias, wanted, factor, transposed, unread
    result: Tensor = _Product.apply(*given)  # type: ignore[no-untyped-call]
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        bias: Tensor | None,
        anchor: Tensor | None,
        factor: Factor,
        transposed: bool,
        unread: bool,
    ) -> Tensor:
        weight = factor.cast(rows.dtype)
        ctx.factor, ctx.transposed, ctx.matrix = (
            factor,
            transposed,
            weight.T if transposed else weight,
        )
        ctx.save_for_backward(rows if factor.wants_gradient else None)
        if unread:
            return rows.new_empty(()).expand(len(rows), ctx.matrix.shape[1])
        return torch.mm(rows, ctx.matrix) if bias is None else torch.addmm(bias, rows, ctx.matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        if rows is not None:
            ctx.factor.add_gradient(*((gradient.T, rows) if ctx.transposed else (rows.T, gradient)))
        for_rows = torch.mm(gradient, ctx.matrix.T) if ctx.needs_input_grad[0] else None
        for_bias = gradient.sum(0) if ctx.needs_input_grad[1] else None
        return for_rows, for_bias, None, None, None, None
