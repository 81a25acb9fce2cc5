"""The matmuls of a chunk, without the work that plain autograd would waste on them.

A weight's gradient is added up in place, and not made anew for every chunk. A region's last
matmul is not computed when backward runs the region again, since only its gradients are wanted.
"""

from typing import Any

import torch
from torch import Tensor

from .nodes import autocast_dtype
from .region import wide_dtype


class _Unread:
    def __bool__(self) -> bool:
        return False


UNREAD = _Unread()
"""An argument that a pass replaces with whether it has no use for the step's values."""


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
            turned = is_column_major(self.weight)
            self.gradient = ((right.T @ left.T).T if turned else left @ right).to(wide)
        elif left.dtype == wide:
            self.gradient.addmm_(left, right)
        else:
            self.gradient.add_(torch.mm(left, right))


def is_column_major(tensor: Tensor) -> bool:
    """Autograd's matmul gives such a factor a gradient of the same layout.

    Some backward functions count on that, as that of torch's differentiable all-gather does.
    """
    return tensor.ndim == 2 and tensor.stride() == (1, len(tensor))


def times(
    rows: Tensor,
    factor: Factor,
    bias: Tensor | None,
    transposed: bool,
    anchor: Tensor,
    unread: bool,
) -> Tensor:
    """``anchor`` makes autograd visit the product. With ``unread``, only gradients are wanted."""
    rows = _autocast(rows)
    bias = None if bias is None else bias.to(rows.dtype)
    wanted = anchor if factor.wants_gradient else None
    given = rows.flatten(0, -2), bias, wanted, factor, transposed, unread
    result: Tensor = _Product.apply(*given)  # type: ignore[no-untyped-call]
    return result


def batched_product(left: Tensor, right: Tensor, unread: object) -> Tensor:
    if not unread:
        return left @ right
    result: Tensor = _UnreadProduct.apply(_autocast(left), _autocast(right))  # type: ignore[no-untyped-call]
    return result


def _autocast(tensor: Tensor) -> Tensor:
    dtype = None if tensor.dtype is torch.float64 else autocast_dtype(tensor.device)
    return tensor.to(dtype or tensor.dtype)


class _UnreadProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return left.new_empty(()).expand(*left.shape[:-1], right.shape[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        for_left = gradient @ right.mT if ctx.needs_input_grad[0] else None
        return for_left, left.mT @ gradient if ctx.needs_input_grad[1] else None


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
