"""The all-gather of weights: in int8 (qwZ), and from within the node for backward (hpZ).

    own shard -> [quantise] -> along the rail -> within the node -> [decode] -> all shards
                                              ^
                    backward starts here, from what forward has kept

The owner of a shard decodes it like everyone else, so all ranks compute with the same weights.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._torch_fsdp import Unit
from .collective import ROUNDING_BYTES, Collective
from .layout import Layout, Shard, layout_of
from .network import Network, undisturbed
from .payload import Payload, piece_bytes, put, take


class NodeCopy:
    """This rank's slice of its node's copy of a unit, from the latest forward to its backward.

    Whether there is one decides which collectives run. It therefore follows only from the order of
    forward and backward calls, which FSDP2 already needs to be the same on all ranks.
    """

    def __init__(self) -> None:
        self.rows: Tensor | None = None
        self._forwards = 0
        """Those that may still ask for it."""
        self._fresh = self._read = False

    def replace(self, rows: Tensor | None) -> None:
        # Counting anew forgets the forwards that never had a backward.
        if self._read:
            self._forwards, self._read = 0, False
        self.rows, self._fresh = rows, True

    def after_forward(self) -> None:
        """FSDP2 gathers under ``no_grad``, so only now is it known whether a backward can come."""
        if self._fresh:
            self._fresh = False
            self._forwards += torch.is_grad_enabled()
            if not self._forwards:
                self.rows = None

    def read(self) -> Tensor | None:
        rows = self.rows
        if rows is not None and rows.device.type != "cpu":
            # An explicit unshard() gathers on another stream than backward does.
            rows.record_stream(torch.accelerator.current_stream(rows.device))
        return rows

    def after_backward(self, resharding: bool) -> None:
        self._forwards, self._read = self._forwards - 1, True
        # A unit that stays whole runs its next forward with no gather, on these same weights.
        if self._forwards <= 0 and resharding:
            self.rows = None


class Gather(Collective):
    def __init__(
        self, unit: Unit, network: Network, replaced: object, quantized: bool, node_local: bool
    ) -> None:
        super().__init__(unit, network, replaced)
        self._quantized, self._node_local = quantized, node_local and network.rail.size > 1
        self._copy = copy = NodeCopy()
        if self._node_local:
            hook = _torch.never_compiled(lambda *_: copy.after_forward())
            self._undo += [module.register_forward_hook(hook).remove for module in unit.modules]

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: "dist.ProcessGroup",
        async_op: bool = False,
    ) -> None:
        """It returns no work to wait for, since FSDP2 also waits for the stream."""
        with undisturbed():
            network = self._network
            if not self._quantized:
                out = output_tensor.view(torch.uint8).view(network.size, -1)
                rail = self._rail(input_tensor, None, group)
                if network.reorders:
                    network.by_shard(network.node.gather(rail, group), out)
                else:
                    network.node.gather(rail, group, out)
                return
            layout = self._layout()
            out = self._rows(output_tensor, layout)
            rows = network.node.gather(self._rail(input_tensor, layout, group), group)
            rows = network.by_shard(rows)
            payload = Payload(layout, rows)
            for piece in payload.pieces:
                put(out, piece.spans, payload.read(piece))
            if layout.exact:
                put(out, layout.exact, payload.exact)

    def _rail(self, shard: Tensor, layout: Layout | None, group: "dist.ProcessGroup") -> Tensor:
        """The rows of this rank's rail, which are its share of what the node needs."""
        # A checkpoint around the unit gathers in backward too, but as for a forward.
        in_backward = self._unit.in_backward or _torch.backward_id() >= 0
        if in_backward:
            kept = self._copy.read()
            if self._unit.in_backward:
                self._copy.after_backward(self._unit.reshards_after_backward)
            if kept is not None:
                return kept
        else:
            self._copy.replace(None)
        row = shard.view(1, -1)
        row = row.view(torch.uint8) if layout is None else _encoded(row, layout)
        if layout is None and self._network.rail.size == 1:
            row = row.clone()  # It lies inside the output, though perhaps not where it will go.
        rows = self._network.rail.gather(row, group)
        if not in_backward and self._keeps:
            self._copy.replace(rows)
        return rows

    @property
    def _keeps(self) -> bool:
        return self._node_local and self._unit.reshards_after_forward

    def _layout(self) -> Layout:
        # Read for each call, since a model may be cast after it is sharded.
        shards = (
            Shard.of(weight.parameter.shape, weight.shard_elements, weight.gather_dtype)
            for weight in self._unit.weights
        )
        return layout_of(tuple(shards), 8)

    def working_bytes(self, nbytes: int) -> int:
        network, layout = self._network, self._layout()
        # gloo gathers into a buffer of its own, and reordering takes another.
        if not self._quantized:
            rail = math.ceil(nbytes / network.node.size)
            return rail + (1 + network.reorders) * nbytes + ROUNDING_BYTES
        device = self._unit.device
        rows = 1 + network.rail.size + (2 + network.reorders) * network.size
        pieces = max(piece_bytes(layout, count, device) for count in (1, network.size))
        growth = max(1, nbytes / max(1, layout.row_bytes * network.size))
        return math.ceil(growth * rows * layout.sent_bytes) + pieces + ROUNDING_BYTES

    @property
    def lasting_bytes(self) -> int:
        if not self._keeps:
            return 0
        layout = self._layout()
        row_bytes = layout.sent_bytes if self._quantized else layout.row_bytes
        return max(self.held_bytes, self._network.rail.size * row_bytes)

    @property
    def held_bytes(self) -> int:
        return 0 if self._copy.rows is None else self._copy.rows.nbytes


def _encoded(row: Tensor, layout: Layout) -> Tensor:
    payload = Payload.empty(layout, 1, row.device)
    for piece in payload.pieces:
        payload.write(piece, take(row, piece.spans, piece.dtype))
    if layout.exact:
        payload.exact.copy_(take(row, layout.exact, torch.uint8))
    return payload.rows
