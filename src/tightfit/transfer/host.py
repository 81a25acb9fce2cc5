"""Offload from an accelerator to pinned host memory, with a stream for each direction.

::

    compute   make x --e1-------------wait e2-- free x ... allocate x' --e3------wait e4-- read x'
    outward            wait e1-- copy --e2
    inward                                                    wait e2, e3-- copy --e4

The host never blocks. The caching allocator reuses a block in the order of the stream that
allocated it, so making that stream wait before the free is enough. ``record_stream`` would also
be safe, but would free at a time that no plan can predict.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch import Storage
from ..errors import OffloadError
from ..record.tensors import as_bytes
from .store import PAGE_BYTES, Parcel, Store
from .streams import Stream, Streams

_LARGEST_SLAB_BYTES = 2**27


class HostStore(Store):
    """A pool of pinned slabs that grows on demand up to a limit, and is reused every step."""

    name = "host"
    remedy = "Raise host_limit, or pass offload=True to add the disk."

    def __init__(self, streams: Streams, limit_bytes: int, ranks: int = 1) -> None:
        # torch rounds pinned allocations up to a power of two, so only such sizes waste nothing.
        power = 1 << max(limit_bytes // 16, PAGE_BYTES).bit_length() - 1
        self._slab_bytes = min(_LARGEST_SLAB_BYTES, power)
        super().__init__(streams.device, limit_bytes - limit_bytes % self._slab_bytes, ranks)
        self.streams = streams
        self.outward, self.inward = streams.create(), streams.create()
        self.slabs: list[Tensor] = []
        self.pages_returned = False

    def offload(self, storage: Storage) -> Parcel:
        return _HostParcel(self, storage)

    def chunks(self, pieces: list[range], data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs of equally long slices: one of the pool, one of ``data``."""
        done = 0
        for piece in pieces:
            position = piece.start
            while position < piece.stop and done < len(data):
                slab, offset = divmod(position, self._slab_bytes)
                size = min(piece.stop - position, self._slab_bytes - offset, len(data) - done)
                yield self._slab(slab)[offset : offset + size], data[done : done + size]
                position, done = position + size, done + size

    def _slab(self, number: int) -> Tensor:
        try:
            while len(self.slabs) <= number:
                self.slabs.append(self.streams.pinned(self._slab_bytes))
        except RuntimeError as error:
            raise OffloadError(
                f"Pinning host memory failed: {error}. Lower host_limit, or pass offload=False."
            ) from error
        return self.slabs[number]

    def _drain(self) -> None:
        self.streams.current().synchronize()


class _HostParcel(Parcel):
    def __init__(self, store: HostStore, storage: Storage) -> None:
        self._store = store
        self._nbytes = storage.nbytes()
        self._flight: tuple[list[Storage], Stream, Any] | None = None
        """The device buffer of the running copy, the stream that owns it, and the copy's end."""
        self._pieces: list[range] = []
        self._pieces = store.reserve(self._nbytes)
        chunks = list(store.chunks(self._pieces, as_bytes(storage)))
        if store.pages_returned:
            # The pages' last owner may still be being read from them.
            store.pages_returned = False
            store.outward.wait_event(store.inward.record_event())
        self._written = self._copy(storage, chunks, store.outward)

    def wait(self) -> None:
        if self._flight:
            _, owner, done = self._flight
            owner.wait_event(done)
            if (current := self._store.streams.current()) != owner:
                current.wait_event(done)
            self._flight = None

    def let_go_when_sent(self) -> None:
        if self._flight:
            self._store.streams.when_idle(self._store.outward, self._flight[0].clear)

    def fetch(self) -> Storage:
        store = self._store
        self.wait()
        data = torch.empty(self._nbytes, dtype=torch.uint8, device=store.device)
        store.inward.wait_event(self._written)
        chunks = [(part, pool) for pool, part in store.chunks(self._pieces, data)]
        self._copy(data.untyped_storage(), chunks, store.inward)
        return data.untyped_storage()

    def _copy(self, storage: Storage, chunks: list[tuple[Tensor, Tensor]], lane: Stream) -> Any:
        streams = self._store.streams
        owner = streams.current()
        # Outward, this waits for the data. Inward, it waits for the block's previous user.
        lane.wait_event(owner.record_event())
        try:
            for target, source in chunks:
                streams.copy(target, source, lane)
        finally:
            done = lane.record_event()
            self._flight = [storage], owner, done
        return done

    def __del__(self) -> None:
        self.wait()
        self._store.space.give_back(self._pieces)
        self._store.pages_returned = True
