"""The storages that one call holds, and the operations that generated code does on them."""

import weakref
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from functools import partial

from torch import Tensor

from .. import _torch
from .._torch import Operator, Storage
from ..errors import OffloadError
from ..graph import SMALLEST_TRANSFER_BYTES, Link, Pin, Plan, ancestry
from ..record.measure import Probe
from ..record.replay import rebuild, replay
from ..record.tape import Tape
from ..transfer import Parcel, Store
from .ledger import Ledger


class Served:
    """The part of a saved-tensor handle that generated code fills in."""

    __slots__ = ("__weakref__", "storage")

    def __init__(self) -> None:
        self.storage: Storage | None = None


class Holdings:
    """Roots stay recoverable at all times, so any other value can be dropped at any time."""

    def __init__(
        self, tape: Tape, ledger: Ledger, stores: Sequence[Store], requested: Sequence[Store] = ()
    ) -> None:
        """The ``requested`` stores take only pinned values."""
        self.tape = tape
        self.held: dict[int, Storage] = {}
        self.held_bytes = 0
        self.keeps_saved = False
        """Hold whatever autograd saves, as eager does."""
        self.keeps_roots = False
        """Ignore the plan's releases of roots, because a later backward may need them."""
        self.intact = True
        """Nothing has been given up that the call's plan, or keeping everything, would hold."""
        self.handles: list[list[tuple[int, weakref.ref[Served]]]] = []
        """Each stage's handles, with their values."""
        self.probe: Probe | None = None
        self.replay_peak_bytes = 0
        self.ledger = ledger
        self._stores, self._requested = stores, requested
        self._parcels: dict[int, tuple[int, Parcel]] = {}
        self._spare_roots: dict[int, Storage] = {}
        self._idle_roots: list[int] = []

    # What generated code calls.

    def keep(self, value: int) -> None:
        """Hold a result of the forward operator that just ran."""
        self.hold(value, self.tape.latest[value])

    def hold(self, value: int, storage: Storage) -> None:
        if value not in self.held:
            self.held_bytes += self.tape.values[value].nbytes
        self.held[value] = storage

    def offload(self, value: int, store_name: str) -> None:
        stores = [*self._stores, *self._requested]
        link = next(n for n, store in enumerate(stores) if store.name == store_name)
        if value in self.held and value not in self._parcels:
            self._parcels[value] = link, stores[link].offload(self.held[value])

    def prefetch(self, value: int) -> None:
        storage = self._parcels[value][1].fetch()
        self.ledger.track(storage)
        self.hold(value, storage)

    def wait(self, value: int) -> None:
        if value in self._parcels:
            self._parcels[value][1].wait()

    def release(self, value: int) -> None:
        self.wait(value)
        if value in self.held:
            storage = self.held.pop(value)
            self.held_bytes -= self.tape.values[value].nbytes
            if self.keeps_roots and self._is_root(value) and value not in self._parcels:
                self._spare_roots[value] = storage

    def replay(self, index: int, func: Operator, *given: Storage) -> list[Storage]:
        op = self.tape.ops[index]
        work = partial(replay, self.tape, index, func, given)
        results = self.probe.measure(op.origin.cost, work) if self.probe and op.origin else work()
        allocated = op.origin.cost.peak_bytes if op.origin else None
        peak = self.ledger.live_bytes + (allocated or op.new_bytes)
        self.replay_peak_bytes = max(self.replay_peak_bytes, peak)
        for storage in results:
            self.ledger.track(storage)
        return results

    def serve(self, stage: int) -> None:
        """Give a stage's values to its handles, which autograd frees when the node is done."""
        for value, reference in self.handles[stage]:
            if (handle := reference()) is not None:
                # A restart holds nothing for the stages that backward has passed over.
                handle.storage = self.held.get(value)

    # What the recorder tells us.

    def allocated(self, storage: Storage) -> None:
        self.ledger.track(storage)

    def counts(self, storage: Storage) -> bool:
        return storage in self.ledger

    def saved(self, value: int, storage: Storage) -> None:
        if (self.keeps_saved or self._is_root(value)) and not self.has(value):
            self.hold(value, storage)

    def preserve(self, value: int, data: Tensor) -> None:
        self.wait(value)
        if value in self.held or value not in self._parcels:
            self.hold(value, data.clone().untyped_storage())
            self.ledger.track(self.held[value])
            self._idle_roots.append(value)

    def overwritten(self, value: int) -> None:
        self.discard(value)

    def let_go(self, value: int) -> None:
        if self._is_root(value):
            self._idle_roots.append(value)

    # What partitioning does.

    def shrink(self, value: int, emptied: Storage, part: Storage | None) -> None:
        """Only ``part`` of the root is on the device, until ``emptied`` is filled again."""
        self.discard(value)
        contents = self.tape.values[value]
        contents.whole, contents.nbytes = (contents.nbytes, len(self.tape.ops)), 0
        if part is not None:
            contents.nbytes = part.nbytes()
            self.ledger.track(part)
        self.hold(value, emptied)

    # What happens off the plan.

    def give_up(self) -> None:
        """Drop all that can be recomputed."""
        self.intact = self.keeps_saved = False
        for value, storage in self._spare_roots.items():
            self.hold(value, storage)
        self._spare_roots.clear()
        for value in self.held.keys() | self._parcels.keys():
            if not self._is_root(value):
                self.discard(value)

    def evict_roots(self, only_idle: bool) -> None:
        """Offload the roots that are worth it, and wait for the copies."""
        values, self._idle_roots = self._idle_roots if only_idle else list(self.held), []
        for value in values:
            if value in self.held and self._is_root(value):
                self.evict(value)

    def release_offloaded(self, most_live_bytes: float) -> None:
        """Let go of values that have a copy, oldest first, until the ledger is low enough."""
        if self.ledger.live_bytes > most_live_bytes:
            for value in [value for value in self._parcels if value in self.held]:
                self.release(value)
                if self.ledger.live_bytes <= most_live_bytes:
                    break

    def shed(self, most_live_bytes: float) -> None:
        """In forward, offload idle values, or drop those quickest to rebuild, to get this low."""
        if self.ledger.live_bytes <= most_live_bytes:
            return
        tape, (present, _) = self.tape, self.stored()

        def operators_per_byte(value: int) -> float:
            chain = ancestry(tape.ops, tape.values, [value], present - {value})
            return len(chain) / max(1, tape.values[value].nbytes)

        idle = [value for value, storage in self.held.items() if not _torch.has_tensors(storage)]
        for value in sorted(idle, key=operators_per_byte):
            if not self.evict(value) and not self._is_root(value):
                self.discard(value)
            if self.ledger.live_bytes <= most_live_bytes:
                break

    def stored(self) -> tuple[set[int], dict[int, int]]:
        """The values that are held or in a store, and the link of each of the latter."""
        away = {value: link for value, (link, _) in self._parcels.items()}
        return self.held.keys() | away.keys(), away

    def settle(self, plan: Plan, links: Sequence[Link]) -> None:
        """Hold and store just what the plan's own forward would have left."""
        turn = plan.timeline.turn
        fetched = {(copy.value, copy.start) for copy in plan.prefetches}
        held = {
            v for v, start, end in plan.spans if start <= turn <= end and (v, start) not in fetched
        }
        away = {copy.value: copy.link for copy in plan.offloads if copy.start < turn}
        self.retain(held | away.keys())
        for value, link in away.items():
            self.offload(value, links[link].name)
        for value in away.keys() - held:
            self.release(value)
        for value in held & self.offloaded().keys():
            self.prefetch(value)
            self.wait(value)

    def offloaded(self) -> dict[int, int]:
        """The link of each value that is only in a store."""
        return {value: link for value, (link, _) in self._parcels.items() if value not in self.held}

    def retain(self, values: Set[int]) -> None:
        for value in (self.held.keys() | self._parcels.keys()) - values:
            self.discard(value)

    def needs(self, value: int) -> bool:
        """Whether the storage that a handle was served will be used again."""
        return value in self.held or value in self._spare_roots

    def recover(
        self,
        wanted: int,
        known: dict[int, Storage] | None = None,
        keeps: Callable[[int], bool] = lambda _: False,
    ) -> Storage:
        """Rebuild one value on demand, holding no more than its own chain needs.

        ``known`` has more values to start from, and is left with those that ``keeps`` asks for.
        """
        made = {} if known is None else known
        present = self.held.keys() | self._parcels.keys() | made.keys()
        rebuild(self.tape, [wanted], made, self._stored, present, keeps, self.replay)
        return made[wanted] if wanted in made else self._stored(wanted)

    def send(self, value: int) -> None:
        """Start offloading a held value, if it is worth it and a store that it may use has room."""
        contents = self.tape.values[value]
        if contents.pin is Pin.KEEP or contents.whole or contents.nbytes < SMALLEST_TRANSFER_BYTES:
            return
        stores = [*self._stores, *(self._requested if contents.pin else ())]
        if roomy := [store.name for store in stores if store.plannable_bytes() >= contents.nbytes]:
            self.offload(value, contents.store if contents.store in roomy else roomy[0])

    def evict(self, value: int) -> bool:
        """Move a held value to a store and wait, if ``send`` can."""
        self.send(value)
        if value in self._parcels:
            self.release(value)
        return value in self._parcels

    def _stored(self, value: int) -> Storage:
        if self.tape.values[value].whole and not self.held.get(value, self._spare_roots.get(value)):
            raise RuntimeError(
                "A partitioned activation can be read only in its block's backward, where all "
                "ranks gather it. Leave out partition_activations=True."
            )
        if value in self._spare_roots:
            return self._spare_roots[value]
        if value in self.held:
            self.wait(value)
            return self.held[value]
        storage = self._parcels[value][1].fetch()
        self.ledger.track(storage)
        self.wait(value)
        return storage

    def _is_root(self, value: int) -> bool:
        contents = self.tape.values[value]
        return contents.producer is None or contents.stored

    def has(self, value: int) -> bool:
        return value in self.held or value in self._parcels

    def discard(self, value: int) -> None:
        with suppress(OffloadError):  # Nobody will read this copy.
            self.wait(value)
        self._parcels.pop(value, None)
        if self.held.pop(value, None) is not None:
            self.held_bytes -= self.tape.values[value].nbytes
