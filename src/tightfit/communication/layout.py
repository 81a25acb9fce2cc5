"""Where each weight's shard lies in FSDP2's buffer and in what is sent. Plain arithmetic.

FSDP2's buffer has a row for each rank, in which the shards follow each other. A row that is sent is

    | codes of all blocks | their scales | exact shards |

Each quantised shard starts a new block. Neighbours are merged where that needs no padding, so a
unit takes a few copies however many weights it has.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .quantize import BLOCK, SCALE

_QUANTIZABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ALIGNMENT = 16


class Shard(NamedTuple):
    elements: int
    dtype: torch.dtype
    quantized: bool
    present: bool = True
    """False for a weight that has no gradient this time. It still has a place in the residual."""

    @staticmethod
    def of(
        shape: Sequence[int], elements: int, dtype: torch.dtype, present: bool = True
    ) -> "Shard":
        """Vectors, such as norms and biases, stay exact, as do shards smaller than a block."""
        matrix = sum(size > 1 for size in shape) > 1
        return Shard(
            elements, dtype, matrix and elements >= BLOCK and dtype in _QUANTIZABLE, present
        )


class Span(NamedTuple):
    """Bytes of a row of FSDP2's buffer, and the bytes of zeros that fill their last block."""

    start: int
    nbytes: int
    padding: int = 0


@dataclass
class Piece:
    """Blocks that are quantised in one go."""

    dtype: torch.dtype
    first: int
    home: int
    """Its first block in the residual, which does not move when other weights are absent."""
    blocks: int = 0
    spans: list[Span] = field(default_factory=list)

    @property
    def sent(self) -> slice:
        return slice(self.first, self.first + self.blocks)

    @property
    def kept(self) -> slice:
        return slice(self.home, self.home + self.blocks)


class Layout:
    def __init__(self, shards: tuple[Shard, ...], bits: int, widening: int) -> None:
        self.bits, self.code_bytes = bits, BLOCK * bits // 8
        self.exact: list[Span] = []
        self._quantized: list[tuple[Shard, int, int]] = []
        self._pieces: dict[int, list[Piece]] = {}
        self.row_bytes = self.blocks = self.residual_blocks = 0
        for shard in shards:
            nbytes = shard.elements * shard.dtype.itemsize * shard.present
            blocks = math.ceil(shard.elements / BLOCK) * shard.quantized
            if nbytes and shard.quantized:
                self._quantized.append((shard, self.row_bytes, self.residual_blocks))
                self.blocks += blocks
            elif nbytes:
                _extend(self.exact, Span(self.row_bytes, nbytes))
            self.row_bytes += nbytes
            self.residual_blocks += blocks
        self.exact_bytes = widening * sum(span.nbytes for span in self.exact)
        self.scales_start = self.blocks * self.code_bytes
        self.exact_start = _aligned(self.scales_start + self.blocks * SCALE.itemsize)
        self.sent_bytes = _aligned(self.exact_start + self.exact_bytes)

    def pieces(self, rows: int, values: int) -> list[Piece]:
        """Pieces of at most ``values`` over all ``rows``, or else of one block for each row."""
        most = max(1, values // (rows * BLOCK))
        if most not in self._pieces:
            self._pieces[most] = self._cut(most)
        return self._pieces[most]

    def _cut(self, most: int) -> list[Piece]:
        pieces: list[Piece] = []
        first = 0
        for shard, start, home in self._quantized:
            size = shard.dtype.itemsize
            stop = start + shard.elements * size
            while start < stop:
                last = pieces[-1] if pieces else None
                if (
                    not last
                    or last.blocks == most
                    or (last.dtype, last.kept.stop) != (shard.dtype, home)
                ):
                    pieces.append(last := Piece(shard.dtype, first, home))
                nbytes = min(stop - start, (most - last.blocks) * BLOCK * size)
                blocks = math.ceil(nbytes / (BLOCK * size))
                _extend(last.spans, Span(start, nbytes, blocks * BLOCK * size - nbytes))
                last.blocks += blocks
                start, first, home = start + nbytes, first + blocks, home + blocks
        return pieces


@functools.lru_cache(maxsize=1024)
def layout_of(shards: tuple[Shard, ...], bits: int, widening: int = 1) -> Layout:
    """Exact shards are sent in ``widening`` times their bytes. Equal units share a layout."""
    return Layout(shards, bits, widening)


def _extend(spans: list[Span], span: Span) -> None:
    if spans and not spans[-1].padding and spans[-1].start + spans[-1].nbytes == span.start:
        last = spans.pop()
        span = Span(last.start, last.nbytes + span.nbytes, span.padding)
    spans.append(span)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
