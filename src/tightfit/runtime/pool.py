"""What the models that take part in one training step share.

Models come to share a pool when one is called while another's graph waits for its backward, as a
generator's does for a discriminator. Models that never meet stay out of each other's budgets.
"""

import gc
import threading
import weakref
from collections import deque
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from ..distributed.parallelism import Callers
from .holdings import Holdings
from .ledger import Ledger
from .route import Route

_MOST_SHARES = 8
_REMEMBERED_STEPS = 4


class Member(Protocol):
    pool: "Pool"
    callers: Callers
    model: "weakref.ref[nn.Module]"
    optimizers: "weakref.WeakSet[Optimizer]"


class BuiltGraph(Protocol):
    """What a backward with ``create_graph=True`` has built."""

    @property
    def held_bytes(self) -> int: ...

    def least_bytes(self) -> int: ...

    def shed(self, most_live_bytes: float) -> None: ...


class _Pools(threading.local):
    """Another thread's calls may be running, so they cannot be asked to give memory up."""

    def __init__(self) -> None:
        self.waiting: weakref.WeakSet[Pool] = weakref.WeakSet()


_pools = _Pools()


class Pool:
    def __init__(self, device: torch.device, member: Member) -> None:
        self.device = device
        self.members = weakref.WeakSet([member])
        self.ledger = Ledger()
        self.holdings: weakref.WeakSet[Holdings] = weakref.WeakSet()
        """Those of every call whose backward may still come."""
        self.new_graphs: weakref.WeakSet[BuiltGraph] = weakref.WeakSet()
        self.latest_backward_id = -1
        self._waiting: weakref.WeakKeyDictionary[object, tuple[Route, float]] = (
            weakref.WeakKeyDictionary()
        )
        self._steps: deque[list[tuple[Route, float]]] = deque([[]], maxlen=_REMEMBERED_STEPS)
        """For this step and the recent ones: the most calls that were live together, each as its
        route and its size over the route's."""

    def enter(self) -> float:
        """Begin a call. Returns the share of the room that it may hold when forward ends.

        That is less than all if, going by the recent steps, more calls will come before backward.
        """
        for other in list(_pools.waiting):
            if other is not self and other.device == self.device and other._waiting:
                gc.collect()  # A graph that only a cycle keeps alive is no part of this step.
                if other._waiting:
                    self._absorb(other)
        if not self._waiting:
            self._steps.append([])
            self.ledger.audit()
        later = len(self.crowd()) - 1
        return 1.0 if len(self._waiting) >= later else 1 / 2 / min(later, _MOST_SHARES)

    def crowd(self) -> list[Route]:
        """Those of the most calls that have been live together in a recent step."""
        return [route for route, _ in max(reversed(self._steps), key=len)]

    def crowd_bytes(self) -> float:
        """What plain training would have held for all the live calls of a recent step."""
        crowds = (step for step in self._steps if len(step) > 1)
        return max((sum(r.saved_bytes * growth for r, growth in c) for c in crowds), default=0)

    def wait(self, call: object, route: Route, growth: float) -> None:
        """The call waits for its backward, until ``stop_waiting`` or its death."""
        self._waiting[call] = route, growth
        _pools.waiting.add(self)
        if len(self._waiting) >= len(self._steps[-1]):
            self._steps[-1] = list(self._waiting.values())

    def stop_waiting(self, call: object) -> None:
        self._waiting.pop(call, None)

    def _absorb(self, other: "Pool") -> None:
        self.ledger.absorb(other.ledger)
        for holdings in other.holdings:
            holdings.ledger = self.ledger
        for member in other.members:
            member.pool = self
        self.holdings |= other.holdings
        self.new_graphs |= other.new_graphs
        self.members |= other.members
        self._waiting.update(other._waiting)
        _pools.waiting.discard(other)
