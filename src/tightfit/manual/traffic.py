"""Times the transfers of all the manual blocks that one thread runs on one device.

Transfers run a *window* of bytes behind forward and ahead of backward. It is as large as one block,
so the previous offloaded block arrives while the current one computes, however many blocks without
offloading lie between them::

    forward   | block 0 | block 1 | plain | block 3 | loss
    out            0 0 0   1 1 1
    backward                                            | block 3 | plain | block 1 | block 0
    in                                                    1 1 1             0 0 0

What backward needs first, as block 3's above, stays where it is.
"""

import heapq
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from ..record.weights import sample_of, switch_to_copy
from ..transfer import Store
from .slots import Guard, Refill, Slot

_LARGEST_WINDOW_SHARE = 1 / 4
"""Of a step's offloaded bytes. It keeps the window small where one block is the whole model."""
_END_SHARE = 1 / 8
"""Of a step's nodes: backward reaches these too soon for a round trip to be worth it."""


@dataclass
class _Step:
    """What has been handed in between two backward passes."""

    first_node: int
    sent: list[tuple[int, int]] = field(default_factory=list)
    """The node number and the bytes of each slot."""
    total_bytes: int = 0
    block_bytes: int = 0
    largest_block_bytes: int = 0
    largest_bytes: int = 0

    def add(self, nbytes: int) -> None:
        self.sent.append((_torch.sequence_number(), nbytes))
        self.total_bytes += nbytes
        self.block_bytes += nbytes
        self.largest_block_bytes = max(self.largest_block_bytes, self.block_bytes)
        self.largest_bytes = max(self.largest_bytes, nbytes)

    @property
    def share_bytes(self) -> float:
        return min(self.largest_block_bytes, _LARGEST_WINDOW_SHARE * self.total_bytes)

    @property
    def window_bytes(self) -> float:
        return max(2 * self.largest_bytes, self.share_bytes)

    def ending(self, end_node: int) -> range:
        """The positions of the slots that backward asked for almost at once."""
        late = end_node - _END_SHARE * (end_node - self.first_node)
        sizes = (nbytes for node, nbytes in reversed(self.sent) if node >= late)
        staying = sum(nbytes <= self.share_bytes for nbytes in accumulate(sizes))
        return range(len(self.sent) - staying, len(self.sent))


class _Shared(NamedTuple):
    slot: weakref.ref[Slot]
    guard: Guard
    sample: Tensor


class _Window:
    """Slots whose transfers may be under way, oldest first. It keeps none of them alive."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.slots: deque[tuple[weakref.ref[Slot], int, float]] = deque()

    def push(self, slot: Slot) -> None:
        self.slots.append((weakref.ref(slot), slot.nbytes, slot.last_node))
        self.nbytes += slot.nbytes

    def pop(self) -> Slot | None:
        reference, nbytes, _ = self.slots.popleft()
        self.nbytes -= nbytes
        return reference()


class Traffic:
    def __init__(self) -> None:
        self._step = self._previous = _Step(0)
        self._step_is_over = True
        self._staying = range(0)
        self._withheld: list[tuple[weakref.ref[Slot], Store]] = []
        self._away: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._leaving, self._arriving = _Window(), _Window()
        self._due: list[weakref.ref[Slot]] = []
        """In backward, the slots that have yet to be fetched, with the next one last."""
        self._lent: list[tuple[float, int, weakref.ref[Slot]]] = []
        self._serial_numbers = count()
        self._backward_id = -1
        self._changes: list[Tensor] = []
        self._refills: weakref.WeakSet[Refill] = weakref.WeakSet()
        self._weights: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._shared: weakref.WeakKeyDictionary[Storage, _Shared] = weakref.WeakKeyDictionary()

    def begin_block(self) -> None:
        if self._step_is_over or (self._step.sent and not (self._away or self._withholds())):
            self._send_withheld()  # Their backward has not come, as in a pipeline.
            node = _torch.sequence_number()
            self._previous, self._step = self._step, _Step(node)
            self._staying, self._step_is_over = self._previous.ending(node), False
        self._step.block_bytes = 0

    def offload(self, slot: Slot, store: Store) -> None:
        if slot.outbound:
            return
        position, slot.outbound = len(self._step.sent), True
        self._step.add(slot.nbytes)
        self._withheld.append((weakref.ref(slot), store))
        if position not in self._staying:
            self._send_withheld()

    def share(self, storage: Storage, slot: Slot, guard: Guard) -> None:
        """Later blocks may take this slot for the storage, so that it is held or moved once."""
        self._shared[storage] = _Shared(weakref.ref(slot), guard, sample_of(storage).clone())

    def shared(self, storage: Storage) -> Slot | None:
        entry = self._shared.get(storage)
        slot = entry.slot() if entry and entry.guard.holds else None
        if entry and slot and slot.parcel:  # Its copy may be from before a write through `.data`.
            changed = (sample_of(storage) != entry.sample).any()
            if changed.is_cpu:
                return None if changed else slot
            self._changes.append(changed)
        return slot

    def lend(self, slot: Slot) -> None:
        entry = -slot.first_node, next(self._serial_numbers), weakref.ref(slot)
        heapq.heappush(self._lent, entry)

    def expect_false(self, changed: Tensor) -> None:
        self._changes.append(changed)
        # On an accelerator, reading it now would stall the host in every block.
        if changed.is_cpu or _torch.backward_id() < 0:
            self._check_changes()

    def reads_weights(self, refill: Refill) -> None:
        self._refills.add(refill)
        self._weights.update(c.weight for c in refill.tape.weights.values() if c.weight is not None)

    def before_outside_write(self, storage: Storage) -> None:
        """A block is about to write a weight, which an earlier one may be recomputed from."""
        if storage in self._weights:
            switch_to_copy((refill.tape for refill in self._refills), storage)

    def reach(self, node_number: int) -> None:
        if (backward_id := _torch.backward_id()) < 0:
            return
        if backward_id != self._backward_id:
            self._begin_backward(backward_id)
        self._take_back(node_number)
        arriving, due = self._arriving, self._due
        while arriving.slots and arriving.slots[0][2] >= node_number:
            arriving.pop()
        while due:
            slot = due[-1]()
            if slot and slot.first_node <= node_number:
                ahead = slot.last_node < node_number
                if ahead and arriving.slots and arriving.nbytes + slot.nbytes > self._window_bytes:
                    break
                slot.prefetch()
                if ahead:
                    arriving.push(slot)
            due.pop()

    @property
    def _window_bytes(self) -> float:
        return max(self._step.window_bytes, self._previous.window_bytes)

    def _withholds(self) -> bool:
        return any(reference() for reference, _ in self._withheld)

    def _send_withheld(self) -> None:
        withheld, self._withheld = self._withheld, []
        for reference, store in withheld:
            if slot := reference():
                slot.send(store)
                self._away.add(slot)
                self._leaving.push(slot)
            # A slow link has to cost time, and not memory.
            while self._leaving.nbytes > self._window_bytes and self._leaving.slots:
                if (oldest := self._leaving.pop()) and oldest.parcel:
                    oldest.parcel.wait()

    def _begin_backward(self, backward_id: int) -> None:
        self._backward_id, self._step_is_over = backward_id, True
        self._due = list(map(weakref.ref, sorted(self._away, key=lambda slot: slot.last_node)))
        self._arriving = _Window()
        _torch.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._take_back(-1)
        self._check_changes()

    def _check_changes(self) -> None:
        changes, self._changes = self._changes, []
        if changes and torch.stack(changes).any():
            raise RuntimeError(
                "A weight or an input of a block has changed since forward, so the block cannot be "
                "recomputed or fetched, and these gradients are wrong. Call backward() before the "
                "optimizer step or the write."
            )

    def _take_back(self, node_number: int) -> None:
        """A retained graph keeps its handles, and they must not keep what they were served."""
        while self._lent and -self._lent[0][0] > node_number:
            if slot := heapq.heappop(self._lent)[2]():
                slot.empty()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.traffic: dict[torch.device, Traffic] = {}


_thread = _Thread()


def traffic_on(device: torch.device) -> Traffic:
    """That of the calling thread, since each thread numbers its nodes for itself."""
    if device not in _thread.traffic:
        _thread.traffic[device] = Traffic()
    return _thread.traffic[device]
