"""Counts the bytes that recorded calls have on the device, as they come and go."""

import weakref

from .._torch import Storage


class Ledger:
    """An entry lasts as long as its storage, whoever holds that: the model, its caller or us."""

    def __init__(self) -> None:
        self._total = 0
        self._entries: dict[int, tuple[weakref.ref[object], int]] = {}
        self._keys: dict[int, int] = {}
        """By the ``id`` of an entry's reference."""
        self._dead: list[weakref.ref[object]] = []
        """A death only appends here. Python code that ran then would swallow a Ctrl-C."""

    @property
    def live_bytes(self) -> int:
        self._bury()
        return self._total

    def __contains__(self, owner: object) -> bool:
        self._bury()
        return id(owner) in self._entries

    def track(self, storage: Storage) -> None:
        self.charge(storage, storage.nbytes())

    def charge(self, owner: object, nbytes: int) -> None:
        self.forget(owner)
        reference = weakref.ref(owner, self._dead.append)
        self._entries[id(owner)] = reference, nbytes
        self._keys[id(reference)] = id(owner)
        self._total += nbytes

    def forget(self, owner: object) -> None:
        self._bury()
        self._settle(id(owner))

    def absorb(self, other: "Ledger") -> None:
        for reference, nbytes in list(other._entries.values()):
            if (owner := reference()) is not None:
                self.charge(owner, nbytes)

    def audit(self) -> None:
        """Count afresh, in case a Ctrl-C has cut an update short."""
        entries = [(reference(), nbytes) for reference, nbytes in self._entries.values()]
        self._total, self._entries, self._keys = 0, {}, {}
        for owner, nbytes in entries:
            if owner is not None:
                self.charge(owner, nbytes)

    def _bury(self) -> None:
        while self._dead:
            self._settle(self._keys.get(id(self._dead.pop())))

    def _settle(self, key: int | None) -> None:
        if key in self._entries:
            reference, nbytes = self._entries.pop(key)
            self._keys.pop(id(reference), None)
            self._total -= nbytes
