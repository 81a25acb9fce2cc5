"""The graph that a backward with ``create_graph=True`` builds, as for a gradient penalty.

It saves two kinds of tensor. Forward's values can be rebuilt, and the second backward asks for
them in forward's order, so one more pass serves them all. Gradients can only be offloaded.

The second backward then sends a gradient to each of those forward values. These wait inside
autograd, out of reach, until the call's own nodes run again.

On CUDA the new nodes are numbered by another thread, so some of the call's own may run before them.
"""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from ..graph import SMALLEST_TRANSFER_BYTES
from ..record.tape import Contents, Tape
from ..record.tensors import View, is_plain, watch_of
from .handles import Kept, check_version, unpack
from .holdings import Holdings
from .site import Site


class Builder(Protocol):
    def make_way(self) -> None:
        """Give memory up, if the budget needs it."""

    def rebuild(
        self, value: int, known: dict[int, Storage], keeps: Callable[[int], bool]
    ) -> Storage: ...


class NewGraph:
    def __init__(self, site: Site, forward: Tape, weights: set[int]) -> None:
        """``weights`` has the ``id`` of each weight's storage."""
        self._site, self._forward, self._weights = site, forward, weights
        self._holdings = Holdings(Tape(), site.ledger, site.stores)
        site.holdings.add(self._holdings)
        site.pool.new_graphs.add(self)
        self._unpacked: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._saved_again: set[int] = set()
        """Gradients that a third derivative saves too. Gradients will wait for those as well."""
        self._by_storage: weakref.WeakKeyDictionary[Storage, weakref.ref[_Stored]] = (
            weakref.WeakKeyDictionary()
        )
        self._served: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self._by_origin: weakref.WeakValueDictionary[int, _Stored] = weakref.WeakValueDictionary()
        self._origins: list[int | None] = []
        """For each saved storage in order, the forward value that it is, if any."""
        self._frontier: dict[int, Storage] = {}
        self._gradients: dict[int, _Gradient] = {}

    def follow(self, builder: Builder, value: int | None, storage: Storage) -> None:
        """The running node gets this storage, perhaps a forward value. Take what it saves."""
        if value is not None:
            self._served[storage] = value
        _torch.hook_running_node(partial(self.pack, builder), unpack)

    def pack(self, builder: Builder, tensor: Tensor) -> "_Saved | Kept":
        with _torch.unrecorded():
            followed = is_plain(tensor) and tensor.device == self._site.device
            if not followed or id(storage := tensor.untyped_storage()) in self._weights:
                return Kept(tensor)
            origin, reference = self._served.get(storage), self._by_storage.get(storage)
            stored = reference() if reference else None
            if origin is not None:
                stored = self._by_origin.get(origin)
            if stored is None or (origin is None and stored.version != _torch.version(tensor)):
                stored = self._add(storage, origin, _torch.version(tensor))
            if origin is None and storage in self._unpacked:
                self._saved_again.add(stored.value)
            saved = _Saved(self, builder, stored, tensor)
            builder.make_way()
        return saved

    def unpack(self, stored: "_Stored", builder: Builder, has_gradient: bool) -> Storage:
        if in_backward := _torch.backward_id() >= 0:
            self._site.pool.latest_backward_id = _torch.backward_id()
            if has_gradient and self._waits(stored.value) and stored.value not in self._gradients:
                self._gradients[stored.value] = gradient = _Gradient()
                self._site.ledger.charge(gradient, self._holdings.tape.values[stored.value].nbytes)
        builder.make_way()
        storage = self._storage_of(stored, builder)
        if in_backward and torch.is_grad_enabled():
            self._unpacked.add(storage)
            self._by_storage[storage] = weakref.ref(stored)
            self.follow(builder, stored.origin, storage)
        return storage

    def _waits(self, value: int) -> bool:
        return self._origins[value] is not None or value in self._saved_again

    def _storage_of(self, stored: "_Stored", builder: Builder) -> Storage:
        origin, holdings = stored.origin, self._holdings
        if origin is None or holdings.has(stored.value):
            return holdings.recover(stored.value)

        born = self._forward.values[origin].born
        held = ((v, holdings.held.get(e.value)) for v, e in self._by_origin.items())
        known = self._frontier | {value: storage for value, storage in held if storage is not None}

        def keeps(value: int) -> bool:
            return self._last_reads.get(value, -1) > born or value in self._by_origin

        storage = builder.rebuild(origin, known, keeps)
        self._frontier = {v: s for v, s in known.items() if self._last_reads.get(v, -1) > born}
        for value, other in self._by_origin.items():
            if value in known and not holdings.has(other.value):
                holdings.hold(other.value, known[value])
        return storage

    def shed(self, most_live_bytes: float) -> None:
        """Offload or drop what is needed last, until the ledger is this low."""
        holdings, ledger = self._holdings, self._site.ledger
        for value in sorted(holdings.held) if ledger.live_bytes > most_live_bytes else ():
            if not holdings.evict(value) and self._origins[value] is not None:
                holdings.discard(value)
            if ledger.live_bytes <= most_live_bytes:
                break

    def forget_frontier(self) -> None:
        self._frontier.clear()

    def forget_gradients(self) -> None:
        self._gradients.clear()

    @property
    def needs_forward(self) -> bool:
        """Whether a node that has yet to run has saved one of forward's values."""
        return bool(self._by_origin)

    @property
    def held_bytes(self) -> int:
        return self._holdings.held_bytes

    @property
    def saved_bytes(self) -> int:
        return sum(value.nbytes for value in self._holdings.tape.values)

    def fixed_bytes(self) -> list[int]:
        """For each saved storage, what it takes if nothing is held that need not be."""
        values, stores = self._holdings.tape.values, self._site.stores
        return [
            0
            if origin is not None or (stores and value.nbytes >= SMALLEST_TRANSFER_BYTES)
            else value.nbytes
            for value, origin in zip(values, self._origins, strict=True)
        ]

    def least_bytes(self) -> int:
        """The least peak of the second backward, as saved gradients go and waiting ones come."""
        fixed = self.fixed_bytes()
        values = self._holdings.tape.values
        changes = (
            self._waits(v) * values[v].nbytes - fixed[v] for v in reversed(range(len(fixed)))
        )
        return max(accumulate(changes, initial=sum(fixed)))

    def _add(self, storage: Storage, origin: int | None, version: int) -> "_Stored":
        holdings = self._holdings
        stored = _Stored(
            holdings, holdings.tape.add_value(Contents(storage.nbytes(), 0)), origin, version
        )
        self._origins.append(origin)
        self._by_storage[storage] = weakref.ref(stored)
        if origin is not None:
            self._by_origin[origin] = stored
        holdings.allocated(storage)
        holdings.hold(stored.value, storage)
        holdings.let_go(stored.value)
        return stored

    @cached_property
    def _last_reads(self) -> dict[int, int]:
        return self._forward.last_reads()


class _Gradient:
    """Stands in the ledger for one that waits inside autograd."""


class _Stored:
    """One saved storage. It is held for as long as a node has it saved."""

    def __init__(self, holdings: Holdings, value: int, origin: int | None, version: int) -> None:
        self._holdings, self.value, self.origin, self.version = holdings, value, origin, version

    def __del__(self) -> None:
        self._holdings.discard(self.value)


class _Saved:
    def __init__(self, graph: NewGraph, builder: Builder, stored: _Stored, tensor: Tensor) -> None:
        self._graph, self._builder, self._stored = graph, builder, stored
        self._view, self._has_gradient = View.of(tensor), tensor.requires_grad
        self._watch, self._version = watch_of(tensor), _torch.version(tensor)

    def unpack(self) -> Tensor:
        check_version(self._watch, self._version, self._view.size)
        with _torch.unrecorded():
            storage = self._graph.unpack(self._stored, self._builder, self._has_gradient)
            if _torch.may_overwrite_saved(_torch.running_node()):
                storage = storage.clone()  # A replay or another node may still read it.
            _torch.disarm(storage)
            return self._view.on(storage)
