"""The reduce-scatter of gradients as two all-to-alls of integer codes (qgZ).

    all shards -> quantise -> within the node -> sum, quantise -> along the rail -> sum -> own shard

Sums are taken in fp32 and never on codes, so a value is rounded twice however many ranks there are.
A hop with one rank is left out, with its rounding.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch_distributed import premultiplier
from .._torch_fsdp import Unit, before_reduction
from .collective import ROUNDING_BYTES, Collective
from .layout import Layout, Shard, layout_of
from .network import Network, undisturbed
from .payload import Payload, piece_bytes, put, take
from .quantize import BLOCK


class Reduce(Collective):
    def __init__(
        self, unit: Unit, network: Network, replaced: object, bits: int, feedback: bool
    ) -> None:
        super().__init__(unit, network, replaced)
        self._bits, self._feedback = bits, feedback
        self._two_hops = network.node.size > 1 and network.rail.size > 1
        self._present: Sequence[bool] = ()
        self.residuals: dict[tuple[bool, ...], list[Tensor]] = {}
        """By which weights they are for. Only the latest are kept."""
        self._undo.append(before_reduction(unit, self.expect))

    def expect(self, present: Sequence[bool]) -> None:
        """Which of the unit's weights the next call's buffer holds."""
        self._present = present

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: "dist.ProcessGroup",
        op: Any,
        async_op: bool = False,
    ) -> None:
        with undisturbed():
            network, factor = self._network, _factor(op, self._network.size)
            weights = list(zip(self._unit.weights, self._present, strict=True))
            placed = [present or weight.parameter.requires_grad for weight, present in weights]
            layout = self._layout(input_tensor.dtype, placed, self._present)
            first, second = self._residuals_of(layout, placed, input_tensor.device)
            wide = _wide(input_tensor.dtype)
            # One name throughout, so that each buffer is freed as soon as the next is filled.
            rows = _encoded(self._rows(input_tensor, layout), layout, wide, first)
            rows = network.by_rail(rows)
            if self._two_hops:
                rows = network.node.exchange(rows, group)
                rows = _summed(Payload(layout, rows), network.node.size, wide, second)
            rows = (network.rail if network.rail.size > 1 else network.node).exchange(rows, group)
            _finish(Payload(layout, rows), factor, wide, output_tensor.view(1, -1))

    def _layout(
        self, dtype: torch.dtype, placed: Sequence[bool], present: Sequence[bool]
    ) -> Layout:
        shards = (
            Shard.of(weight.parameter.shape, weight.shard_elements, dtype, here)
            for weight, has_place, here in zip(self._unit.weights, placed, present, strict=True)
            if has_place
        )
        return layout_of(tuple(shards), self._bits, _wide(dtype).itemsize // dtype.itemsize)

    def _full_layout(self) -> Layout:
        """That of a backward which reaches every trainable weight."""
        weights = self._unit.weights
        trainable = [weight.parameter.requires_grad for weight in weights]
        dtypes = (weight.reduce_dtype for weight in weights if weight.parameter.requires_grad)
        return self._layout(next(dtypes, torch.float32), trainable, trainable)

    @property
    def _rounded_rows(self) -> list[int]:
        """How many rows this rank quantises before each hop."""
        return [self._network.size, self._network.rail.size][: 1 + self._two_hops]

    def _residuals_of(
        self, layout: Layout, placed: list[bool], device: torch.device
    ) -> list[Tensor | None]:
        key = tuple(placed)
        if self._feedback and key not in self.residuals:
            self.residuals.clear()
            self.residuals[key] = [
                torch.zeros(rows, layout.residual_blocks, BLOCK, dtype=torch.int8, device=device)
                for rows in self._rounded_rows
            ]
        return [*self.residuals.get(key, ()), None, None][:2]

    def working_bytes(self, nbytes: int) -> int:
        network, layout = self._network, self._full_layout()
        # gloo may still hold a hop's buffers for a moment after it has ended.
        rows = 2 * sum(self._rounded_rows)
        pieces = max(piece_bytes(layout, count, self._unit.device) for count in self._rounded_rows)
        growth = max(1, nbytes / max(1, layout.row_bytes * network.size))
        buffers = rows * layout.sent_bytes + network.size * layout.exact_bytes
        return math.ceil(growth * buffers) + pieces + ROUNDING_BYTES

    @property
    def lasting_bytes(self) -> int:
        blocks = self._feedback * sum(self._rounded_rows) * self._full_layout().residual_blocks
        return max(self.held_bytes, blocks * BLOCK)

    @property
    def held_bytes(self) -> int:
        return sum(residual.nbytes for kept in self.residuals.values() for residual in kept)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """What exact shards travel and are summed in, so that the first hop's sum is not rounded."""
    return torch.promote_types(dtype, torch.float32)


def _factor(op: Any, size: int) -> float:
    if op == dist.ReduceOp.AVG:
        return 1 / size
    if op == dist.ReduceOp.SUM:
        return 1.0
    if (factor := premultiplier(op)) is None:
        raise ValueError(f"Quantised gradients can be summed or averaged, but {op} was asked for.")
    return factor


def _encoded(rows: Tensor, layout: Layout, wide: torch.dtype, residual: Tensor | None) -> Tensor:
    sent = Payload.empty(layout, len(rows), rows.device)
    for piece in sent.pieces:
        sent.write(piece, take(rows, piece.spans, piece.dtype), residual)
    if layout.exact:
        sent.exact.view(wide).copy_(take(rows, layout.exact, rows.dtype))
    return sent.rows


def _summed(received: Payload, senders: int, wide: torch.dtype, residual: Tensor | None) -> Tensor:
    layout = received.layout
    sent = Payload.empty(layout, len(received.rows) // senders, received.rows.device)
    for piece in received.pieces:
        sent.write(piece, received.read_sum(piece, senders), residual)
    if layout.exact:
        sent.exact.view(wide).copy_(received.exact.view(wide).unflatten(0, (senders, -1)).sum(0))
    return sent.rows


def _finish(received: Payload, factor: float, wide: torch.dtype, out: Tensor) -> None:
    for piece in received.pieces:
        put(
            out,
            piece.spans,
            received.read_sum(piece, len(received.rows)).mul_(factor).to(out.dtype),
        )
    if received.layout.exact:
        total = received.exact.view(wide).sum(0, keepdim=True)
        put(out, received.layout.exact, total.mul_(factor).to(out.dtype))
