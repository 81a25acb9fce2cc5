"""Counts the bytes that recorded calls have on the device, as they come and go."""

import weakref
from functools import partial

from .._torch import Storage


class Ledger:
    """An entry lasts as long as its storage, whoever holds that: the model, its caller or us."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self._entries: dict[int, tuple[weakref.ref[object], int]] = {}

    def __contains__(self, owner: object) -> bool:
        return id(owner) in self._entries

    def track(self, storage: Storage) -> None:
        self.charge(storage, storage.nbytes())

    def charge(self, owner: object, nbytes: int) -> None:
        key = id(owner)
        if key in self._entries:
            self._settle(key)
        self._entries[key] = weakref.ref(owner, partial(self._settle, key)), nbytes
        self.live_bytes += nbytes

    def absorb(self, other: "Ledger") -> None:
        for reference, nbytes in list(other._entries.values()):
            if (owner := reference()) is not None:
                self.charge(owner, nbytes)

    def forget(self, storage: Storage) -> None:
        if id(storage) in self._entries:
            self._settle(id(storage))

    def _settle(self, key: int, _: object = None) -> None:
        nbytes = self._entries.pop(key)[1]
        self.live_bytes -= nbytes
