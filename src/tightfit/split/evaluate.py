"""A region as one autograd node, and as one operator on the tape."""

from collections.abc import Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..graph import Extent
from ..record.routines import Routine
from . import chunks
from .region import Region
from .scope import Scope


def _values(
    region: Region, _key: int, chunk_rows: int, inputs: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    for tensor in inputs:
        _torch.disarm(tensor.untyped_storage())  # Some backward kernels assert on an armed one.
    return chunks.values(region, chunk_rows, inputs, wanted)


in_chunks = Routine("in_chunks", _values)


class Job(NamedTuple):
    region: Region
    extent: Extent
    chunk_rows: int
    scope: Scope


def evaluate(job: Job, inputs: Sequence[Tensor], at_once: bool) -> tuple[Tensor, ...]:
    """The region's outputs. With ``at_once``, the first is a scalar that will get a gradient."""
    wanted = [at_once and tensor.requires_grad for tensor in inputs]
    results: tuple[Tensor, ...] = _Split.apply(job, wanted, *inputs)  # type: ignore[no-untyped-call]
    return results


class _Split(torch.autograd.Function):
    """Forward takes the ``wanted`` gradients of the first output, and backward only scales them.

    Any other gradient takes another pass over the chunks.
    """

    @staticmethod
    def forward(ctx: Any, job: Job, wanted: list[bool], *inputs: Tensor) -> tuple[Tensor, ...]:
        region = job.region
        results = in_chunks(region, region.key, job.chunk_rows, list(inputs), wanted)
        outputs, ready = results[: len(region.outputs)], results[len(region.outputs) :]
        ctx.job, ctx.wanted, ctx.planned = job, wanted, job.scope.hooks is not None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *ready)
        ctx.reads_only = not ready
        ctx.allocated_bytes = job.extent.chunked_bytes(job.chunk_rows)
        if ready and len(outputs) == 1:
            pairs = zip(compress(inputs, wanted), ready, strict=True)
            ctx.allocated_bytes = sum(t.nbytes for t, total in pairs if t.dtype != total.dtype)
        return tuple(outputs)

    @staticmethod
    @_torch.hidden_from_dynamo
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        region, extent, chunk_rows, scope = ctx.job
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs, ready = saved[: len(needed)], saved[len(needed) :]
        totals: list[Tensor | None] = [None] * len(inputs)
        if ready and seeds[0] is not None and not torch.is_grad_enabled():
            reusable = not _torch.retains_graph() and _torch.has_storage(seeds[0])
            for at, total in zip(compress(count(), ctx.wanted), ready, strict=True):
                if reusable:
                    scope.policy.hand_over(total.untyped_storage())
                totals[at] = total.mul_(seeds[0]) if reusable else total * seeds[0]
            seeds = (None, *seeds[1:])
        if any(seed is not None for seed in seeds):
            if not ctx.planned:  # Another forward may have taken the room since.
                chunk_rows = scope.policy.chunk_rows((), extent, repeats=False)
            more = chunks.gradients(region, chunk_rows, inputs, needed, seeds)
            totals = [
                total if extra is None else extra if total is None else total.add_(extra)
                for total, extra in zip(totals, more, strict=True)
            ]
        return None, None, *totals
