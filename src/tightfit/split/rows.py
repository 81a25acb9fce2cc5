"""Reads some rows of a tensor with any strides, without a copy of the others."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

Rows = slice | Tensor
"""A run of rows, or their numbers."""


def coordinates(rows: Rows, lead: Sequence[int], device: torch.device) -> tuple[Tensor, ...]:
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, device=device)
    return tuple(rows // math.prod(lead[at + 1 :]) % size for at, size in enumerate(lead))


class RowReader:
    def __init__(self, tensor: Tensor, dims: int) -> None:
        """The tensor's first ``dims`` dimensions number its rows."""
        self._tensor, self._dims = tensor, dims
        with suppress(RuntimeError):  # As with attention heads, which are transposed.
            self._tensor, self._dims = (
                tensor.view(math.prod(tensor.shape[:dims]), *tensor.shape[dims:]),
                1,
            )

    def __getitem__(self, rows: Rows) -> Tensor:
        tensor, dims = self._tensor, self._dims
        if dims == 1:
            return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)
        if not isinstance(rows, slice) or rows.start == rows.stop:
            return tensor[coordinates(rows, tensor.shape[:dims], tensor.device)]
        # Indexing goes element by element, and is several times slower than copying blocks.
        blocks = _blocks(tensor, dims, rows.start, rows.stop)
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks)


def _blocks(tensor: Tensor, dims: int, start: int, stop: int) -> list[Tensor]:
    """The run as a ragged beginning, whole slices of the first dimension, and a ragged end."""
    if start >= stop:
        return []
    size = math.prod(tensor.shape[1:dims])
    first, last = -(-start // size), stop // size
    if dims > 1 and (at := start // size) == (stop - 1) // size:
        return _blocks(tensor[at], dims - 1, start - at * size, stop - at * size)
    middle = [tensor[first:last].flatten(0, dims - 1)] if first < last else []
    before, after = (start, first * size), (last * size, stop)
    return [*_blocks(tensor, dims, *before), *middle, *_blocks(tensor, dims, *after)]
