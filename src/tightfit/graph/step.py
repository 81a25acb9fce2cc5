"""One forward call and its backward, as sizes, seconds and lifetimes."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Protocol

SMALLEST_TRANSFER_BYTES = 32 * 1024
"""Below this size, a transfer's own bookkeeping is about as large as what it frees."""


class Pin(StrEnum):
    """What the user has decided for a value."""

    KEEP = "keep"
    RECOMPUTE = "recompute"
    OFFLOAD = "offload"


@dataclass(frozen=True, slots=True)
class Value:
    """The contents of one storage between two writes. Views of it are not values."""

    nbytes: int
    born: int
    """The operator after which it exists."""
    freed: int
    """The last operator during which the model's own code holds it."""
    producer: int | None = None
    """The operator that can recompute it. A value without one is a *root*."""
    storable: bool = True
    """False if forward overwrites it, or lets it escape to code that might."""
    fixed: bool = False
    """Its size follows from the weights' alone, as that of a weight's cast does."""
    pin: Pin | None = None
    """A value that is pinned to be recomputed is not storable, and any other pinned is a root."""
    store: str = ""
    """The name of the link that it is pinned to, if there is room there."""
    confined: bool = False
    """Replaying it needs a gather, so it cannot be restored ahead of the stages that read it."""


@dataclass(frozen=True, slots=True)
class Op:
    """One forward operator."""

    name: str
    reads: tuple[int, ...]
    """Values that a replay needs, or that forward holds in case of one. Weights are left out."""
    makes: tuple[int, ...]
    """Values that a replay returns. Empty if the operator cannot be replayed."""
    seconds: float
    live_bytes: int
    """What the model's own code holds while the operator runs, its results included."""
    workspace_bytes: int = 0
    overwrites: int | None = None
    """The value that it changes in place."""
    heavy: bool = False
    """A matmul, convolution or attention: what selective checkpointing keeps."""
    module: str = ""
    source: str = ""


@dataclass(frozen=True, slots=True)
class Stage:
    """A backward node that reads saved values, with the nodes after it that read none.

    The byte counts are gradients and temporaries only. Saved values come on top.
    """

    name: str
    op: int
    """The forward operator that it differentiates."""
    uses: tuple[int, ...]
    seconds: float
    entry_bytes: int
    """Live when the node asks for its values, which is when recompute runs."""
    node_bytes: int
    """The peak while the node runs."""
    tail_bytes: int
    """The peak from the node's end to the next stage."""
    fixed_bytes: int = 0
    """The most of those that are the weights' gradients."""


@dataclass(frozen=True, slots=True)
class Link:
    """A place to offload to, with one queue in each direction."""

    name: str
    out_bytes_per_second: float
    in_bytes_per_second: float
    capacity_bytes: int
    latency_seconds: float = 0.0
    tax_seconds_per_byte: float = 0.0
    """What a transfer takes from compute even when nothing waits for it."""
    on_request: bool = False
    """Only pinned values may use it."""

    def out_seconds(self, nbytes: int) -> float:
        return self.latency_seconds + nbytes / self.out_bytes_per_second

    def in_seconds(self, nbytes: int) -> float:
        return self.latency_seconds + nbytes / self.in_bytes_per_second

    def tax_seconds(self, nbytes: int) -> float:
        return self.latency_seconds + nbytes * self.tax_seconds_per_byte


@dataclass(frozen=True)
class Graph:
    """A planning problem. Operators are in forward order and stages in backward order."""

    ops: tuple[Op, ...]
    values: tuple[Value, ...]
    stages: tuple[Stage, ...]
    turn_bytes: int = 0
    """The peak between forward and backward: the outputs, and a loss computed from them."""
    forward_base_bytes: int = 0
    """Weights, optimizer state and all else that stays put during forward."""
    backward_base_bytes: int = 0
    links: tuple[Link, ...] = ()
    restart: bool = False
    """Forward is over and left only the roots, so the plan is for backward alone."""
    offloaded: Mapping[int, int] = field(default_factory=dict)
    """On a restart, the link of each root that is already off the device."""

    @cached_property
    def saved(self) -> frozenset[int]:
        """The values that autograd saves."""
        return frozenset(value for stage in self.stages for value in stage.uses)

    @cached_property
    def roots(self) -> dict[int, int]:
        """The last stage that could need each root, or -1 if only forward could.

        A root outlives everything that can be recomputed from it, whatever the plan. That is
        what lets the runtime drop all other values at any moment.
        """
        until = {number: -1 for number, value in enumerate(self.values) if value.pin}
        for index, stage in enumerate(self.stages):
            until.update(dict.fromkeys(stage.uses, index))
        for op in reversed(self.ops):
            last = max((until.get(value, -1) for value in op.makes), default=-1)
            for value in op.reads:
                until[value] = max(until.get(value, -1), last)
        return {value: last for value, last in until.items() if self.values[value].producer is None}

    @cached_property
    def pinned_away(self) -> dict[int, int]:
        """The link of each value that every plan has to offload."""
        room = [link.capacity_bytes for link in self.links]
        away = {}
        for number in sorted(self.roots.keys() - self.offloaded.keys()) if self.links else ():
            value = self.values[number]
            if value.pin is Pin.OFFLOAD and value.nbytes >= SMALLEST_TRANSFER_BYTES:
                roomy = [link for link, free in enumerate(room) if free >= value.nbytes]
                if roomy:
                    away[number] = max(roomy, key=lambda link: self.links[link].name == value.store)
                    room[away[number]] -= value.nbytes
        return away

    def link_room(self) -> list[int]:
        """The bytes on each link that a solver may fill."""
        room = [0 if link.on_request else link.capacity_bytes for link in self.links]
        for value, link in self.pinned_away.items():
            room[link] -= self.values[value].nbytes
        return room

    def unpinned(self) -> "Graph":
        """The graph in which everything can be kept, as plain training does."""
        values = (
            replace(v, storable=v.storable or number in self.saved, pin=None) if v.pin else v
            for number, v in enumerate(self.values)
        )
        return replace(self, values=tuple(values))


class Made(Protocol):
    @property
    def producer(self) -> int | None: ...


class Reading(Protocol):
    @property
    def reads(self) -> tuple[int, ...]: ...


def ancestry(
    ops: Sequence[Reading],
    values: Sequence[Made],
    wanted: Iterable[int],
    present: Container[int] = (),
) -> list[int]:
    """The operators, in order, that rebuild ``wanted`` from roots and present values."""
    needed: set[int] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        op = values[value].producer
        if op is not None and op not in needed and value not in present:
            needed.add(op)
            pending += ops[op].reads
    return sorted(needed)
