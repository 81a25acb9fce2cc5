"""One gradient buffer for an embedding that is also a head, or is looked up twice.

Autograd would make a full-size gradient for each use, and a third for their sum. Here a lookup
also returns an alias of the weight for the next use. That use's gradient then arrives at the
lookup's own node, which adds its few rows in place and passes the buffer on.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from ..record.routines import Routine

look_up = Routine("look_up", lambda weight, ids: F.embedding(ids, weight))


class Ties:
    """The latest alias of each weight in one forward. Each has one reader, so nothing shares the
    buffer that comes back."""

    def __init__(self) -> None:
        self._aliases: dict[int, Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._aliases)

    def look_up(self, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        padding = None if padding is None else padding % len(weight)
        rows: Tensor
        rows, self._aliases[id(weight)] = _Lookup.apply(self.take(weight), ids, padding)  # type: ignore[no-untyped-call]
        return rows

    def take(self, matrix: Tensor) -> Tensor:
        """What a matmul should read in place of ``matrix``: a weight, or its transpose."""
        base = _torch.base_of(matrix)
        turned = base is not matrix and matrix.requires_grad and matrix.is_set_to(base.T)
        alias = self._aliases.pop(id(base if turned else matrix), None)
        if alias is None:
            return matrix
        alias.grad_fn.allocated_bytes -= alias.nbytes  # type: ignore[union-attr]
        return alias.T if turned else alias

    def clear(self) -> None:
        self._aliases.clear()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, ids: Tensor, padding: int | None
    ) -> tuple[Tensor, Tensor]:
        rows = look_up(weight, ids)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding, ctx.reads_only = weight.shape, padding, True
        ctx.allocated_bytes = weight.nbytes + 2 * rows.nbytes + 4 * ids.nbytes
        return rows, weight.detach()

    @staticmethod
    @_torch.hidden_from_dynamo
    def backward(
        ctx: Any, for_rows: Tensor | None, later: Tensor | None
    ) -> tuple[Tensor | None, None, None]:
        (ids,) = ctx.saved_tensors
        if for_rows is None:
            return later, None, None
        dense = torch.ops.aten.embedding_dense_backward
        if later is None or torch.is_grad_enabled() or not _torch.has_storage(for_rows):
            own = dense(
                for_rows, ids, ctx.shape[0], -1 if ctx.padding is None else ctx.padding, False
            )
            return own if later is None else later + own, None, None
        # Summing each token's rows first keeps the order of eager's sums.
        tokens, positions = ids.unique(return_inverse=True)
        sums = dense(for_rows, positions, len(tokens), -1, False)
        if ctx.padding is not None:
            sums.masked_fill_((tokens == ctx.padding)[:, None], 0)
        return later.index_add_(0, tokens, sums), None, None
