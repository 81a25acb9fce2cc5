"""Moves values between FSDP2's buffers and the rows of bytes that are sent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import quantize
from .layout import Layout, Piece, Span
from .quantize import BLOCK, SCALE


def take(buffer: Tensor, spans: Sequence[Span], dtype: torch.dtype) -> Tensor:
    """Spans of each row, padded and side by side. ``buffer`` is raw bytes if dtypes are mixed."""
    size, parts = buffer.itemsize, []
    padding = max(span.padding for span in spans) // size
    zeros = buffer.new_zeros(len(buffer), padding)
    for span in spans:
        parts.append(buffer[:, span.start // size : (span.start + span.nbytes) // size])
        if span.padding:
            parts.append(zeros[:, : span.padding // size])
    return torch.cat(parts, 1).view(dtype)


def put(buffer: Tensor, spans: Sequence[Span], values: Tensor) -> None:
    """The reverse of ``take``."""
    size, at = buffer.itemsize, 0
    values = values.view(buffer.dtype)
    for span in spans:
        start, length = span.start // size, span.nbytes // size
        buffer[:, start : start + length] = values[:, at : at + length]
        at += length + span.padding // size


def piece_bytes(layout: Layout, rows: int, device: torch.device) -> int:
    """The most that the work on one piece allocates."""
    pieces = layout.pieces(rows, quantize.piece_values(device))
    wide = 2 if any(piece.dtype == torch.float64 for piece in pieces) else 1
    blocks = max((piece.blocks for piece in pieces), default=0)
    return rows * blocks * BLOCK * quantize.TEMPORARY_BYTES * wide


class Payload:
    """Named views of ``[rows, layout.sent_bytes]`` bytes."""

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        self.layout, self.rows = layout, rows
        codes = rows[:, : layout.scales_start].view(torch.int8)
        self._codes = codes.unflatten(1, (layout.blocks, layout.code_bytes))
        self._scales = rows[:, layout.scales_start : layout.exact_start].view(SCALE)
        self.exact = rows[:, layout.exact_start : layout.exact_start + layout.exact_bytes]

    @staticmethod
    def empty(layout: Layout, rows: int, device: torch.device) -> "Payload":
        return Payload(
            layout, torch.empty(rows, layout.sent_bytes, dtype=torch.uint8, device=device)
        )

    @property
    def pieces(self) -> list[Piece]:
        return self.layout.pieces(len(self.rows), quantize.piece_values(self.rows.device))

    def write(self, piece: Piece, values: Tensor, residual: Tensor | None = None) -> None:
        """Quantises a piece of every row. ``residual`` is the whole unit's, and is updated."""
        rows = len(self.rows)
        before = None if residual is None else residual[:, piece.kept].contiguous().view(-1, BLOCK)
        codes, scales, after = quantize.encode(values.view(-1, BLOCK), self.layout.bits, before)
        self._codes[:, piece.sent] = codes.view(rows, piece.blocks, -1)
        self._scales[:, piece.sent] = scales.view(rows, -1)
        if residual is not None and after is not None:
            residual[:, piece.kept] = after.view(rows, -1, BLOCK)

    def read(self, piece: Piece) -> Tensor:
        codes, scales = self._of(piece)
        values = quantize.decode(codes.flatten(0, 1), scales.flatten(), piece.dtype)
        return values.view(len(self.rows), -1)

    def read_sum(self, piece: Piece, senders: int) -> Tensor:
        """In fp32. The rows lie sender by sender, and the result has those of one."""
        codes, scales = self._of(piece)
        codes, scales = codes.view(senders, -1, self.layout.code_bytes), scales.view(senders, -1)
        return quantize.decode_sum(codes, scales).view(len(self.rows) // senders, -1)

    def _of(self, piece: Piece) -> tuple[Tensor, Tensor]:
        # Always a copy, so that compiled code meets one alignment and one set of strides.
        codes, scales = self._codes[:, piece.sent], self._scales[:, piece.sent]
        dense = torch.contiguous_format
        return codes.clone(memory_format=dense), scales.clone(memory_format=dense)
