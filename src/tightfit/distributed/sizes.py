"""What an FSDP2 unit allocates, worked out from its weights and its collectives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(eq=False)
class Buffers:
    """A unit as plain numbers, so that one can be priced before it exists."""

    ranks: int
    whole_bytes: int
    reduction_bytes: int
    reduced_bytes: int
    """This rank's part of the gradients."""
    resident: bool
    """It stays gathered from forward to backward, so the footprint counts it."""
    gloo: bool
    rearranges: bool = False
    reductions: int = 1
    casts: bool = False
    offloaded: bool = False
    input_bytes: int = 0
    collectives: Sequence[object] = (None, None)

    @property
    def buffer_bytes(self) -> int:
        return self.whole_bytes if self.ranks > 1 else 0

    @property
    def gathered_bytes(self) -> int:
        """Its whole weights, as far as the footprint does not count them."""
        return 0 if self.resident else self.whole_bytes

    @property
    def gather_bytes(self) -> int:
        """The peak of issuing its gather."""
        working = self._working_bytes(self.collectives[0], self.buffer_bytes)
        return self.buffer_bytes + max(self.input_bytes, working)

    @property
    def copy_out_bytes(self) -> int:
        """What copying its weights out of the buffer adds."""
        rearranged = self.whole_bytes if self.rearranges else 0
        return self.gathered_bytes + rearranged + (self.input_bytes if self.ranks == 1 else 0)

    @property
    def lagging_bytes(self) -> int:
        """gloo's thread lets go of a collective's buffer a moment after it has reported the end."""
        return self.buffer_bytes if self.gloo else 0

    def in_backward(self, prefetched: "Sequence[Buffers]") -> WindowSizes:
        buffers = sum(other.buffer_bytes for other in prefetched)
        working = max((other.gather_bytes - other.buffer_bytes for other in prefetched), default=0)
        own = 0 if self.resident else self.buffer_bytes + self.copy_out_bytes - self.whole_bytes
        own = max(own, self.gather_bytes - self.whole_bytes)
        output = self.reduction_bytes // self.ranks
        reducing = self._working_bytes(self.collectives[1], self.reduction_bytes)
        rearranged = self.reduction_bytes if self.rearranges else 0
        return WindowSizes(
            gathered=self.gathered_bytes,
            gathering=max(own, buffers + working),
            prefetched=buffers,
            reduction=self.reduction_bytes,
            reducing=max(rearranged, output + max(reducing, self.casts * self.reduced_bytes)),
            reduced=0 if self.offloaded else self.reduced_bytes,
            freed=self.whole_bytes if self.resident else 0,
            buffers=self.reductions,
        )

    def _working_bytes(self, collective: object, nbytes: int) -> int:
        if self.ranks == 1:
            return 0
        if isinstance(collective, SizedCollective):
            return collective.working_bytes(nbytes)
        # gloo gathers into a buffer of its own, and reduces a copy of the whole input.
        return nbytes if self.gloo else 0


class UnitSizes(Buffers):
    def __init__(self, unit: Unit, outermost: bool) -> None:
        self.unit, self.outermost = unit, outermost
        group, weights = unit.process_group, unit.weights
        ranks = group.size() if group else 1
        trained = [weight for weight in weights if weight.parameter.requires_grad]
        whole_bytes = ranks * sum(w.shard_elements * w.gather_dtype.itemsize for w in weights)
        copied = (w.gather_dtype != w.parameter.dtype or w.extended for w in weights)
        offloaded = any(w.parameter.device != unit.device for w in weights)
        on_cpu = unit.device.type == "cpu"
        super().__init__(
            ranks,
            whole_bytes,
            reduction_bytes=ranks
            * sum(w.shard_elements * w.reduce_dtype.itemsize for w in trained),
            reduced_bytes=sum(w.shard_elements * w.parameter.itemsize for w in trained),
            resident=not unit.reshards_after_forward or (outermost and unit.undecided),
            gloo=group is not None and (on_cpu or dist.get_backend(group) == "gloo"),
            rearranges=unit.rearranges,
            reductions=unit.reduction_buffers,
            casts=any(w.reduce_dtype != w.parameter.dtype for w in trained),
            offloaded=offloaded,
            input_bytes=whole_bytes // ranks if offloaded or any(copied) else 0,
            collectives=unit.collectives,
        )
        self._sized = [c for c in self.collectives if isinstance(c, SizedCollective)]
        self.gradient_bytes = ranks * sum(
            w.shard_elements * max(w.gather_dtype.itemsize, w.reduce_dtype.itemsize)
            for w in trained
        )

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
        if unit.is_hybrid and (self.casts or not unit.all_reduces):
            nbytes += self.reduction_bytes // self.ranks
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
