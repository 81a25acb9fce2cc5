"""The memory that a region needs, for any size of chunk."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from .. import _torch
from ..graph import Extent
from .chunks import Pass, apart
from .product import product
from .region import Apply, Region, Take, output_bytes, wide_dtype

_FEWEST_PRODUCT_ROWS = 32
"""With fewer rows, a matmul spends most of its time reading the weight."""
_STEP_SECONDS = 1e-4
_BYTES_PER_SECOND = {"cpu": 1e10, "cuda": 1e12}
"""Rough figures for the host's work and for memory. They only steer the size of chunks."""


def extent_of(region: Region, inputs: Sequence[Tensor]) -> Extent:
    known = _memo(region.key, region.rows)
    if not known:
        known.append(_extent_of(region, inputs))
    return known[0]


@lru_cache(1024)
def _memo(key: int, rows: int) -> list[Extent]:
    return []


def _extent_of(region: Region, inputs: Sequence[Tensor]) -> Extent:
    calls = [step.call for step in region.steps if isinstance(step, Apply)]
    wholes = [inputs[number] for number in region.whole_inputs]
    by_row = [inputs[n] for n in {step.input for step in region.steps if isinstance(step, Take)}]
    weight_bytes = sum(tensor.nbytes for tensor in wholes)
    gradient_bytes = sum(
        t.numel() * wide_dtype(t.dtype).itemsize for t in inputs if t.requires_grad
    )
    # Outside full precision, a weight also has a cast, a chunk's gradient, or a rounded total.
    exact = all(t.dtype == wide_dtype(t.dtype) for t in wholes)
    spare_bytes = 0 if exact and not any(call.autocast for call in calls) else weight_bytes
    fixed_bytes = gradient_bytes + spare_bytes

    # Backward holds what was saved, and a node's incoming and outgoing gradient.
    widest = region.widest_row_bytes
    saved = _saved_row_bytes(region, inputs)
    row_bytes = max(saved, widest) + 2 * widest
    row_bytes += 2 * sum(
        math.prod(step.trail) * inputs[step.input].itemsize
        for step in region.steps
        if isinstance(step, Take)
    )
    # A chunk much smaller than what has to exist anyway saves little, and costs time.
    anyway = sum(t.nbytes for t in by_row if t.requires_grad) + fixed_bytes + output_bytes(region)
    products = any(call.func is product for call in calls)
    least_rows = max(anyway // 2 // row_bytes, _FEWEST_PRODUCT_ROWS if products else 1)
    bandwidth = _BYTES_PER_SECOND[calls[0].device.type]
    return Extent(
        region.rows,
        min(least_rows, region.rows),
        row_bytes,
        saved,
        widest,
        fixed_bytes,
        sum(tensor.nbytes for tensor in by_row if tensor.is_floating_point()),
        _STEP_SECONDS * len(region.steps) + 4 * weight_bytes / bandwidth,
    )


def _saved_row_bytes(region: Region, inputs: Sequence[Tensor]) -> int:
    """Run a chunk of no rows, and see what autograd saves."""
    saved: dict[_torch.Storage, int] = {}

    def note(tensor: Tensor) -> None:
        if tensor.ndim and not len(tensor):
            saved[tensor.untyped_storage()] = math.prod(tensor.shape[1:]) * tensor.itemsize

    with _torch.unrecorded(), apart(inputs[0].device):
        run = Pass(region, inputs, [tensor.requires_grad for tensor in inputs])
        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            run.forward(slice(0, 0))
    return sum(saved.values())
