"""What the gather and the reduction have in common."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._torch_fsdp import Unit
from ..distributed.sizes import SizedCollective
from .layout import Layout
from .network import Network

ROUNDING_BYTES = 16 * 512
"""CUDA's allocator rounds each of a call's small temporaries up to 512 bytes."""


class Collective(SizedCollective):
    """One unit's custom collective. It has the methods of FSDP2's ``Comm``, but not its import."""

    def __init__(self, unit: Unit, network: Network, replaced: object) -> None:
        self._unit, self._network, self._replaced = unit, network, replaced
        self._undo: list[Callable[[], None]] = []

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def remove(self) -> object:
        """Takes its hooks off, and returns the collective that it replaced."""
        while self._undo:
            self._undo.pop()()
        return self._replaced

    def _rows(self, buffer: Tensor, layout: Layout) -> Tensor:
        expected = layout.row_bytes * self._network.size
        if buffer.nbytes != expected:
            raise RuntimeError(
                f"FSDP2 passed {buffer.nbytes} bytes for a {type(self._unit.modules[0]).__name__}, "
                f"where zeropp expects {expected}. Finish converting the weights before you call "
                "zeropp, so that it can check them."
            )
        return buffer.view(self._network.size, -1)
