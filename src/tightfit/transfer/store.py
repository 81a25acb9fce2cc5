"""The interface that every offload back end has."""

import time
from abc import ABC, abstractmethod
from bisect import insort
from collections.abc import Callable
from functools import cached_property
from statistics import median

import torch

from .._torch import Storage
from ..errors import OffloadError
from ..graph import SMALLEST_TRANSFER_BYTES, Link
from ..units import format_bytes

PAGE_BYTES = 4096
_PROBE_BYTES = {"cpu": 4 * 2**20, "cuda": 32 * 2**20}
"""A copy must take far longer than the Python around it."""
_PROBE_COPIES = 7


class Parcel(ABC):
    """A copy of one storage in a store.

    The parcel keeps each buffer alive until the copy that uses it is known to be over, and
    gives its space back when it dies. So no caller can free memory under a running copy.
    """

    @abstractmethod
    def wait(self) -> None:
        """Order all later compute after the copy in flight, in whichever direction."""

    @abstractmethod
    def let_go_when_sent(self) -> None:
        """Free the original as soon as its copy out is over, even if nobody waits for that."""

    @abstractmethod
    def fetch(self) -> Storage:
        """Start copying back. The result may be read after ``wait``."""


class Space:
    """Hands out whole pages of a range. A request may be met in pieces, so nothing fragments."""

    def __init__(self, nbytes: int) -> None:
        self.free_bytes = nbytes - nbytes % PAGE_BYTES
        self._free = [(0, self.free_bytes)]
        self._returned: list[list[range]] = []

    def take(self, nbytes: int) -> list[range] | None:
        """The lowest free pages, so that the range in use stays as short as it can."""
        wanted = -(-nbytes // PAGE_BYTES) * PAGE_BYTES
        if wanted > self.available_bytes():
            return None
        self.free_bytes -= wanted
        pieces: list[range] = []
        while wanted:
            start, stop = self._free.pop(0)
            end = min(stop, start + wanted)
            if end < stop:
                self._free.insert(0, (end, stop))
            wanted -= end - start
            if pieces and pieces[-1].stop == start:
                start = pieces.pop().start
            pieces.append(range(start, end))
        return pieces

    def give_back(self, pieces: list[range]) -> None:
        # This runs in finalizers, on any thread and possibly in the middle of `take`.
        self._returned.append(pieces)

    def available_bytes(self) -> int:
        while self._returned:
            for piece in self._returned.pop():
                insort(self._free, (piece.start, piece.stop))
                self.free_bytes += len(piece)
        return self.free_bytes


class Store(ABC):
    name: str
    remedy: str
    """What the user can do when it is full."""

    def __init__(self, device: torch.device, capacity_bytes: int, ranks: int) -> None:
        """That many ``ranks`` use the same link, and they all offload at the same time."""
        self.device = device
        self._ranks = ranks
        self.capacity_bytes = capacity_bytes
        self.space = Space(capacity_bytes)

    @abstractmethod
    def offload(self, storage: Storage) -> Parcel:
        """Start copying the storage out. It may be freed or written after the parcel's ``wait``."""

    @abstractmethod
    def _drain(self) -> None:
        """Block until the device has caught up with all waits."""

    def _tax_seconds(self) -> float:
        """The time that transfers have taken from compute so far."""
        return 0.0

    def plannable_bytes(self) -> int:
        """The bytes of values that surely fit, although each is padded to whole pages."""
        padded = SMALLEST_TRANSFER_BYTES + 2 * PAGE_BYTES
        return self.space.available_bytes() * SMALLEST_TRANSFER_BYTES // padded

    def reserve(self, nbytes: int) -> list[range]:
        pieces = self.space.take(nbytes)
        if pieces is None:
            raise OffloadError(
                f"Offloading needs more than the {format_bytes(self.capacity_bytes)} of "
                f"{self.name} space that it may use. {self.remedy}"
            )
        return pieces

    @cached_property
    def link(self) -> Link:
        """The store as the planner sees it, measured with a few copies on first use."""
        nbytes = min(_PROBE_BYTES[self.device.type], self.capacity_bytes // (2 * _PROBE_COPIES))
        if nbytes < PAGE_BYTES:
            return Link(self.name, 1.0, 1.0, 0)
        self._round_trip(nbytes)  # Allocates, and starts threads.
        latency = min(self._round_trip(PAGE_BYTES)[:2])
        out_seconds, in_seconds, tax_seconds = self._round_trip(nbytes)
        speeds = nbytes / out_seconds / self._ranks, nbytes / in_seconds / self._ranks
        return Link(self.name, *speeds, self.plannable_bytes(), latency, tax_seconds / nbytes)

    def _round_trip(self, nbytes: int) -> tuple[float, float, float]:
        """The median seconds of one copy in each direction, and the least tax on a copy."""
        storage = torch.ones(nbytes, dtype=torch.uint8, device=self.device).untyped_storage()
        parcels: list[Parcel] = []

        def timed(start: Callable[[], object]) -> float:
            self._drain()
            began = time.perf_counter()
            start()
            parcels[-1].wait()
            self._drain()
            return time.perf_counter() - began

        out, back, taxes = [], [], []
        for _ in range(_PROBE_COPIES):
            taxed = self._tax_seconds()
            out.append(timed(lambda: parcels.append(self.offload(storage))))
            back.append(timed(parcels[-1].fetch))
            taxes.append((self._tax_seconds() - taxed) / 2)
        # A probe's noise only ever adds, and a tax taken too high turns plans away from the link.
        return median(out), median(back), min(taxes)
