"""What the models that take part in one training step share.

Models come to share a pool when one is called while another's graph waits for its backward, as a
generator's does for a discriminator. Models that never meet stay out of each other's budgets.
"""

import threading
import weakref
from collections import deque
from typing import Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from .holdings import Holdings
from .ledger import Ledger

_MOST_SHARES = 8


class Member(Protocol):
    pool: "Pool"
    model: "weakref.ref[nn.Module]"
    optimizers: "weakref.WeakSet[Optimizer]"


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
        self.latest_backward_id = -1
        self._waiting: weakref.WeakSet[object] = weakref.WeakSet()
        self._crowds = deque([0], maxlen=3)
        """For this step and the recent ones, the most calls that were live together."""

    def enter(self) -> float:
        """Begin a call. Returns the share of the room that it may hold when forward ends.

        That is less than all if, going by the recent steps, more calls will come before backward.
        """
        for other in list(_pools.waiting):
            if other is not self and other.device == self.device and other._waiting:
                self._absorb(other)
        if not self._waiting:
            self._crowds.append(0)
        position = len(self._waiting) + 1
        self._crowds[-1] = max(self._crowds[-1], position)
        crowd = max(self._crowds)
        return 1.0 if position == crowd else 1 / 2 / min(crowd - 1, _MOST_SHARES)

    def wait(self, call: object) -> None:
        """The call waits for its backward, until ``stop_waiting`` or its death."""
        self._waiting.add(call)
        _pools.waiting.add(self)

    def stop_waiting(self, call: object) -> None:
        self._waiting.discard(call)

    def _absorb(self, other: "Pool") -> None:
        self.ledger.absorb(other.ledger)
        for holdings in other.holdings:
            holdings.ledger = self.ledger
        for member in other.members:
            member.pool = self
        self.holdings |= other.holdings
        self.members |= other.members
        self._waiting |= other._waiting
        _pools.waiting.discard(other)
