"""What an FSDP2 unit allocates, worked out from its weights and its collectives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch.distributed as dist

from .._torch_fsdp import Unit
from ..record.tensors import size_of
from ..record.windows import WindowSizes


class SizedCollective(ABC):
    """A custom collective that says what it needs, as those of zeropp do."""

    @abstractmethod
    def working_bytes(self, nbytes: int) -> int:
        """The most that a call allocates beside FSDP2's buffers, if all ranks' rows take this."""

    @property
    @abstractmethod
    def lasting_bytes(self) -> int:
        """The most that it keeps between calls."""

    @property
    @abstractmethod
    def held_bytes(self) -> int:
        """What it keeps now."""


class UnitSizes:
    def __init__(self, unit: Unit, outermost: bool) -> None:
        self.unit, group, weights = unit, unit.process_group, unit.weights
        self._ranks = ranks = group.size() if group else 1
        self.outermost, self._collectives = outermost, unit.collectives
        self._sized = [c for c in self._collectives if isinstance(c, SizedCollective)]
        self._gloo = group is not None and (
            unit.device.type == "cpu" or dist.get_backend(group) == "gloo"
        )
        self.resident = not unit.reshards_after_forward or (outermost and unit.undecided)
        """It stays gathered from forward to backward, so the footprint counts it."""
        self.whole_bytes = ranks * sum(w.shard_elements * w.gather_dtype.itemsize for w in weights)
        self.buffer_bytes = self.whole_bytes if ranks > 1 else 0
        trained = [weight for weight in weights if weight.parameter.requires_grad]
        self.gradient_bytes = ranks * sum(
            w.shard_elements * max(w.gather_dtype.itemsize, w.reduce_dtype.itemsize)
            for w in trained
        )
        self._reduction = ranks * sum(w.shard_elements * w.reduce_dtype.itemsize for w in trained)
        self._reduced = sum(w.shard_elements * w.parameter.itemsize for w in trained)
        self._casts = any(w.reduce_dtype != w.parameter.dtype for w in trained)
        copied = (w.gather_dtype != w.parameter.dtype or w.extended for w in weights)
        self._offloaded = any(w.parameter.device != unit.device for w in weights)
        self._input_bytes = self.whole_bytes // ranks if self._offloaded or any(copied) else 0

    @property
    def gathered_bytes(self) -> int:
        """Its whole weights, as far as the footprint does not count them."""
        return 0 if self.resident else self.whole_bytes

    @property
    def gather_bytes(self) -> int:
        """The peak of issuing its gather."""
        working = self._working_bytes(self._collectives[0], self.buffer_bytes)
        return self.buffer_bytes + max(self._input_bytes, working)

    @property
    def copy_out_bytes(self) -> int:
        """What copying its weights out of the buffer adds."""
        rearranged = self.whole_bytes if self.unit.rearranges else 0
        return self.gathered_bytes + rearranged + (self._input_bytes if self._ranks == 1 else 0)

    @property
    def lasting_bytes(self) -> int:
        """What it holds beside its shards through forward and backward, as its settings stand."""
        unit = self.unit
        nbytes = sum(collective.lasting_bytes for collective in self._sized)
        if self.resident or not unit.reshards_after_backward:
            nbytes += self.whole_bytes
        if ranks := unit.ranks_between_passes:
            nbytes += self.whole_bytes // ranks
        if not unit.reduces or unit.whole_gradients():
            nbytes += self.gradient_bytes
        if unit.is_hybrid and (self._casts or not unit.all_reduces):
            nbytes += self._reduction // self._ranks
        return nbytes

    @property
    def resting_bytes(self) -> int:
        """What it holds while the optimizer steps."""
        held = sum(collective.lasting_bytes for collective in self._sized)
        return held + (0 if self.unit.reshards_after_backward else self.whole_bytes)

    @property
    def present_bytes(self) -> int:
        """What it holds beside its shards right now."""
        unit = self.unit
        nbytes = sum(collective.held_bytes for collective in self._sized)
        nbytes += unit.is_gathered * self.whole_bytes + unit.is_prefetched * self.buffer_bytes
        return nbytes + sum(map(size_of, unit.whole_gradients()))

    @property
    def lagging_bytes(self) -> int:
        """gloo's thread lets go of a collective's buffer a moment after it has reported the end."""
        return self.buffer_bytes if self._gloo else 0

    def in_backward(self, prefetched: "Sequence[UnitSizes]") -> WindowSizes:
        buffers = sum(other.buffer_bytes for other in prefetched)
        working = max((other.gather_bytes - other.buffer_bytes for other in prefetched), default=0)
        own = 0 if self.resident else self.buffer_bytes + self.copy_out_bytes - self.whole_bytes
        own = max(own, self.gather_bytes - self.whole_bytes)
        output = self._reduction // self._ranks
        reducing = self._working_bytes(self._collectives[1], self._reduction)
        rearranged = self._reduction if self.unit.rearranges else 0
        return WindowSizes(
            gathered=self.gathered_bytes,
            gathering=max(own, buffers + working),
            prefetched=buffers,
            reduction=self._reduction,
            reducing=max(rearranged, output + max(reducing, self._casts * self._reduced)),
            reduced=0 if self._offloaded else self._reduced,
            freed=self.whole_bytes if self.resident else 0,
            buffers=self.unit.reduction_buffers,
        )

    def _working_bytes(self, collective: object, nbytes: int) -> int:
        if self._ranks == 1:
            return 0
        if isinstance(collective, SizedCollective):
            return collective.working_bytes(nbytes)
        # gloo gathers into a buffer of its own, and reduces a copy of the whole input.
        return nbytes if self._gloo else 0
