"""Where a manual block's values wait for backward, and how the dropped ones come back.

Nothing here counts uses. Handles own their slots, an empty slot owns what refills it, and that owns
the slots of its inputs. So each value goes when the last node that could need it does::

    handle -> slot -> refill -> slot (a block's input) -> refill (the block around it) -> ...
"""

import math
import weakref
from collections.abc import Callable, Mapping, Set
from contextlib import nullcontext, suppress
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from ..errors import OffloadError
from ..graph import Block
from ..record.replay import rebuild, replaying
from ..record.tape import Tape
from ..record.weights import checksum_of, sample_of, storage_of_weight
from ..runtime.handles import Handle
from ..runtime.recording import current_recording
from ..transfer import Parcel, Store


class Guard(NamedTuple):
    """Tells whether a tensor that its owner can still write has been written."""

    watch: Tensor
    version: int

    @property
    def holds(self) -> bool:
        return _torch.version(self.watch) == self.version


class Lender(Protocol):
    def reach(self, node_number: int) -> None:
        """Backward has come to this node."""

    def lend(self, slot: "Slot") -> None:
        """Empty the slot again once backward is past it."""

    def expect_false(self, changed: Tensor) -> None:
        """Raise if what a block was recomputed from had changed."""


class Slot:
    def __init__(self, lender: Lender, nbytes: int, storage: Storage | None = None) -> None:
        self.lender, self.nbytes, self.storage = lender, nbytes, storage
        self.refill: Refill | None = None
        self.parcel: Parcel | None = None
        self.outbound = False
        """It has been handed in to be offloaded."""
        self.readers: list[weakref.ref[Refill]] = []
        """A refill lives for as long as it may still run."""
        self.first_node, self.last_node = math.inf, -math.inf
        """The range of the nodes that need it."""
        self._original: weakref.ref[Storage] | None = None

    def needed_by(self, first_node: float, last_node: float) -> None:
        self.first_node = min(self.first_node, first_node)
        self.last_node = max(self.last_node, last_node)

    def send(self, store: Store) -> None:
        assert self.storage is not None
        self.parcel = store.offload(self.storage)
        self.parcel.let_go_when_sent()
        self._original, self.storage = weakref.ref(self.storage), None

    def prefetch(self) -> None:
        if self.storage is None and self.parcel and self._original:
            # Someone else may have held on to it all along.
            original = self._original()
            intact = original is not None and original.nbytes() == self.nbytes
            self.storage = original if intact else self.parcel.fetch()
            self.lender.lend(self)

    def empty(self) -> None:
        if self.parcel:
            with suppress(OffloadError):  # The next use reports it.
                self.parcel.wait()
        if self.parcel or self.refill:
            self.storage = None

    def contents(self) -> Storage:
        self.prefetch()
        if self.storage is None:
            assert self.refill is not None
            self.refill.run()
        storage = self.storage
        assert storage is not None
        if self.parcel and self._original and storage is not self._original():
            self.parcel.wait()
        if storage.nbytes() != self.nbytes:
            raise RuntimeError(
                "A tensor that a checkpointed or offloaded block needs for backward has been "
                "freed or resized since forward. Leave the block's inputs alone until backward."
            )
        return storage

    def storage_for(self, handle: Handle) -> Storage:
        # A model may differentiate inside a forward that is being recorded.
        with _torch.unrecorded() if current_recording() else nullcontext():
            self.lender.reach(handle.save.node_number)
            storage = self.contents()
            read_again = any(reader() for reader in self.readers)
            if read_again and _torch.may_overwrite_saved(_torch.running_node()):
                storage = storage.clone()
        _torch.disarm(storage)
        return storage


class Refill:
    """Recomputes one block: all that it saves, and the inputs of the blocks within it."""

    def __init__(
        self, tape: Tape, block: Block, guards: Mapping[int, Guard], lender: Lender
    ) -> None:
        """``guards`` has one for each value that is read in place and is no weight."""
        self.tape = tape
        self.inputs: dict[int, Slot] = {}
        self.outputs: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
        self._guards, self._lender = guards, lender
        self._context = tape.ops[block.first_op].context
        self._spent = False
        self._sampled: list[int] = []
        self._summed: list[int] = []
        self._samples: Tensor | None = None

    def sample(self, in_place: Mapping[int, Storage], data: Set[int]) -> None:
        """Versions miss writes through ``.data``, numpy and fused optimizers. Bytes do not.

        ``data`` has the inputs that a loader may refill in part, so all of their bytes count.
        """
        self._sampled = [value for value, storage in in_place.items() if storage.nbytes()]
        self._summed = [value for value in self._sampled if value in data]
        if self._sampled:
            self._samples = self._fingerprint(in_place.__getitem__)

    def _fingerprint(self, storage_of: Callable[[int], Storage]) -> Tensor:
        samples = [sample_of(storage_of(value)) for value in self._sampled]
        return torch.cat(samples + [checksum_of(storage_of(value)) for value in self._summed])

    def run(self) -> None:
        tape, outputs = self.tape, dict(self.outputs)
        if self._spent:
            raise RuntimeError("Recomputing this block has failed before. Run forward again.")
        for value in self.inputs:
            if self.inputs[value].refill:  # The outer block runs first, outside this one's context.
                self.inputs[value].contents()
        wanted = {v for v, slot in outputs.items() if slot.storage is None and not slot.parcel}
        sources = self.inputs | {v: slot for v, slot in outputs.items() if v not in wanted}
        self._check(sources)
        # If no other backward can come, each input goes after its last read.
        self._spent = _torch.backward_id() >= 0 and not _torch.retains_graph()
        self.inputs = {} if self._spent else self.inputs
        made: dict[int, Storage] = {}

        def take(value: int) -> Storage:
            made[value] = sources.pop(value).contents()
            return made[value]

        with self._context.entered() if self._context else nullcontext(), replaying(tape):
            rebuild(tape, wanted, made, take, set(sources))
        for value, slot in outputs.items():
            if value in wanted:
                slot.storage = made[value]
                self._lender.lend(slot)
            if self._spent and slot.refill is self:
                slot.refill = None

    def _check(self, sources: Mapping[int, Slot]) -> None:
        if not all(guard.holds for value, guard in self._guards.items() if value in sources):
            raise RuntimeError(
                "A tensor that a checkpointed block is recomputed from has been modified by an "
                "inplace operation since forward. Make that operation out of place, as in "
                "x = x + block(x)."
            )
        if self._samples is not None:
            with _torch.unrecorded(), _torch.as_recorded():
                now = self._fingerprint(self._in_place)
                self._lender.expect_false((now != self._samples).any())

    def _in_place(self, value: int) -> Storage:
        slot = self.inputs.get(value)
        return slot.contents() if slot else storage_of_weight(self.tape.values[value])
