"""What all calls of one model on one device share."""

import os
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer

from .._torch import Storage
from ..distributed import alarm
from ..distributed.parallelism import Callers
from ..errors import BudgetError
from ..graph import Link
from ..options import Options
from ..record.measure import Stopwatch
from ..record.tape import Destination
from ..record.weights import switch_to_copy
from ..transfer import DiskStore, Store
from .footprint import Footprint, Weights
from .holdings import Holdings
from .ledger import Ledger
from .limits import Limit, resolve_limit
from .needs import STEPPING_PLACE, Need
from .pool import Pool
from .program import Program
from .route import Route
from .stores import open_stores, store_for
from .tally import Tally

_AUTO_SECONDS = 2.0
_AUTO_SHARE = 0.05
"""How often free memory is read, and by how much it has to change for new plans to be worth it."""


@dataclass(frozen=True)
class Outcome:
    """How the latest step went."""

    route: Route
    footprint: Footprint
    program: Program | None = None
    """None, like the fields below, if the step was not recorded."""
    peak_bytes: int | None = None
    """The ledger's high-water mark."""
    stopwatch: Stopwatch | None = None

    @property
    def mode(self) -> Literal["planned", "cautious", "plain"]:
        if self.program is None:
            return "plain"
        return "cautious" if self.program.graph.restart else "planned"


class Site:
    def __init__(
        self,
        options: Options,
        device: torch.device,
        model: nn.Module,
        optimizers: "weakref.WeakSet[Optimizer]",
    ) -> None:
        self.device = device
        self.process = os.getpid()
        self.model, self.optimizers = weakref.ref(model), optimizers
        self.callers = Callers()
        """Those of the latest call."""
        self.pool = Pool(device, self)
        self.stores = open_stores(options, device)
        self.requested: list[Store] = []
        """The stores that only the user's own offloads asked for."""
        self.links()  # Probes the stores now, and not in the first step.
        self.outcome: Outcome | None = None
        self.tally = Tally()
        self.split_epsilon = 0.0
        """The rounding of the coarsest type that a region has been split in."""
        self._budget, self._resolved_at = options.budget, time.monotonic()
        own_bytes = self.footprint(Weights(model)).weight_bytes
        self.limit: Limit = resolve_limit(options.budget, device, own_bytes)

    @property
    def ledger(self) -> Ledger:
        return self.pool.ledger

    @property
    def holdings(self) -> "weakref.WeakSet[Holdings]":
        return self.pool.holdings

    def follow_free_memory(self, footprint: Footprint) -> None:
        """Keep ``"auto"`` in step with what the rest of the machine takes and frees."""
        if self._budget != "auto" or self.holdings:
            return
        if time.monotonic() - self._resolved_at >= _AUTO_SECONDS:
            self._resolved_at = time.monotonic()
            own_bytes = footprint.base_bytes(0) + footprint.gradient_bytes + self.ledger.live_bytes
            limit = resolve_limit("auto", self.device, own_bytes)
            assert limit.budget_bytes is not None and self.limit.budget_bytes is not None
            ratio = limit.budget_bytes / max(1, self.limit.budget_bytes)
            # On a GPU, what others take comes out of the reserve for fragmentation.
            if not 1 - _AUTO_SHARE / (10 if limit.on_cuda else 1) <= ratio <= 1 + _AUTO_SHARE:
                self.limit = limit

    def publish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.tally.calls[outcome.mode] += 1

    def footprint(self, weights: Weights, own: Holdings | None = None) -> Footprint:
        """That of all the models in the pool. ``weights`` are this one's."""
        inputs: Counter[int] = Counter()
        for holdings in self.holdings:
            inputs |= Counter(holdings.tape.outside)
        waiting = inputs.total() - (own.tape.outside_bytes if own else 0)
        members = list(self.pool.members)
        models = ((member.model(), member.callers) for member in members if member is not self)
        others = [Weights(model, callers) for model, callers in models if model is not None]
        optimizers = {optimizer for member in members for optimizer in member.optimizers}
        return weights.beside(others).footprint(
            self.device, optimizers, self.ledger.live_bytes, waiting
        )

    def request(self, destination: Destination) -> str:
        """Make sure that there is a store for the destination, and return its name."""
        if destination.disk is None and self.stores:
            return self.stores[0].name
        if destination.disk and any(isinstance(store, DiskStore) for store in self.stores):
            return DiskStore.name
        store = store_for(destination, self.device)
        if all(store.name != other.name for other in (*self.stores, *self.requested)):
            self.requested.append(store)
        return store.name

    def links(self) -> tuple[Link, ...]:
        """The stores as the planner sees them, with the room that they have now."""
        return tuple(
            replace(
                store.link,
                capacity_bytes=min(store.link.capacity_bytes, store.plannable_bytes()),
                on_request=store in self.requested,
            )
            for store in (*self.stores, *self.requested)
        )

    def has_room(self, program: Program) -> bool:
        needs = zip((*self.stores, *self.requested), program.link_bytes, strict=False)
        return all(nbytes <= store.plannable_bytes() for store, nbytes in needs)

    def held_bytes(self, excluding: Holdings | None = None) -> int:
        return sum(holdings.held_bytes for holdings in self.holdings if holdings is not excluding)

    def give_up(self, all_roots: bool = False, sparing: Holdings | None = None) -> None:
        """Make every live call drop all that it can, and offload the roots that only it holds."""
        for holdings in list(self.holdings):
            if holdings is not sparing:
                holdings.give_up()
                holdings.evict_roots(only_idle=not all_roots)

    def before_outside_write(self, storage: Storage) -> None:
        """A forward is about to write a weight, which earlier calls' replays may still read."""
        copy = switch_to_copy((holdings.tape for holdings in self.holdings), storage)
        if copy is not None:
            self.ledger.track(copy)

    def budget_error(self, need: Need, ops: int, hints: Sequence[str]) -> BudgetError:
        assert self.limit.budget_bytes is not None
        has_disk = any(isinstance(store, DiskStore) for store in self.stores)
        remedy = (
            "Raise the budget or shrink the batch."
            if has_disk
            else "Raise the budget, shrink the batch, or pass offload=True."
        )
        if need.place == STEPPING_PLACE:
            remedy = (
                "Raise the budget, pass fused=True to the optimizer so that it needs no "
                "temporaries, choose one with less state, or train fewer weights."
            )
        models = {member.model() for member in self.pool.members} - {None, self.model()}
        if models:
            names = ", ".join(sorted(type(model).__name__ for model in models))
            remedy += f" It also covers the models that have shared a step with this: {names}."
        # A little more, so that a loss kept from the previous step does not tip it over.
        minimum = self.limit.budget_for(need.nbytes + need.nbytes // 1000 + 4096, ops)
        alarm.note_error()
        return BudgetError(self.limit.budget_bytes, minimum, need.place, " ".join([remedy, *hints]))
