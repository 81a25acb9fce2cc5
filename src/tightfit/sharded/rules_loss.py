"""Cross-entropy on logits that are divided by rows or by classes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..split import Deferred
from ..split.extend import require
from ..split.nodes import autocast_dtype
from ..split.region import wide_dtype
from .calls import Call, rule_for
from .cuts import Cut
from .group import Group, Move
from .tensor import Sharded, part, whole


def own_indices(indices: Tensor, count: int, group: Group) -> tuple[Tensor, Tensor]:
    """Indices into this rank's ``count`` entries, and which of them are really another rank's."""
    # No rank would otherwise notice one that lies outside every rank's entries.
    indices.new_empty(1).expand(count * group.size).index_select(0, indices.flatten())
    own = indices - group.rank * count
    foreign = (own < 0) | (own >= count)
    return own.masked_fill(foreign, 0), foreign


@rule_for("cross_entropy")
def cross_entropy(call: Call) -> Tensor:
    (logits, cut), target, options = call.subject(), call.argument(1, "target"), call.kwargs
    require(logits.ndim == 2 and not target.is_floating_point() and len(call.args) <= 2)
    require(all(options.get(name) is None for name in ("weight", "size_average", "reduce")))
    require(target.shape == logits.shape[:1])
    reduction, ignore_index = options.get("reduction", "mean"), options.get("ignore_index", -100)
    target, group = whole(target), logits.group
    ignored = target == ignore_index
    dtype = wide_dtype(logits.dtype) if autocast_dtype(logits.device) else logits.dtype
    if cut.dim == 0:
        given: dict[str, Any] = options | {"reduction": "none" if reduction == "none" else "sum"}
        losses = F.cross_entropy(logits.local, part(target, cut, group), **given)
        if reduction == "none":
            return Sharded.of(losses, cut, group)
        losses = group.move(losses.to(wide_dtype(dtype)), None, Move.SUM, Move.NOTHING)
    else:
        require(cut.groups == 1 and not options.get("label_smoothing"))
        losses = _by_classes(logits, target.masked_fill(ignored, 0)).masked_fill(ignored, 0)
    if reduction == "none":
        return losses.to(dtype)
    return (losses.sum() / (~ignored).sum() if reduction == "mean" else losses.sum()).to(dtype)


def _by_classes(logits: Sharded, target: Tensor) -> Tensor:
    """Only two numbers for each row leave a rank, so the logits can also be split in chunks."""
    local = logits.local.to(wide_dtype(logits.dtype))
    own, foreign = own_indices(target, local.shape[1], logits.group)
    if isinstance(local, Deferred):
        pair = _total_and_pick(local, own[:, None])
    else:
        pair = _TotalAndPick.apply(local, own[:, None])  # type: ignore[no-untyped-call]
    pair = pair.masked_fill(torch.stack([torch.zeros_like(foreign), foreign], 1), 0)
    pairs = logits.group.move(pair, Cut(1), Move.GATHER, Move.SLICE)
    totals, picks = pairs.unflatten(1, (-1, 2)).unbind(2)
    losses: Tensor = totals.logsumexp(1) - picks.sum(1)
    return losses


def _total_and_pick(logits: Tensor, classes: Tensor) -> Tensor:
    return torch.cat([logits.logsumexp(1, keepdim=True), logits.gather(1, classes)], 1)


class _TotalAndPick(torch.autograd.Function):
    """Its backward makes one tensor of the logits' size, where autograd's would make five."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        pair = _total_and_pick(logits, classes)
        ctx.save_for_backward(logits, classes, pair)
        ctx.reads_only, ctx.allocated_bytes = True, logits.nbytes + 2 * pair.nbytes
        return pair

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, classes, pair = ctx.saved_tensors
        shares = (logits - pair[:, :1]).exp_()
        # A graph of this backward has saved the exponentials.
        shares = shares * gradient[:, :1] if shares.requires_grad else shares.mul_(gradient[:, :1])
        return shares.scatter_add_(1, classes, gradient[:, 1:]), None
