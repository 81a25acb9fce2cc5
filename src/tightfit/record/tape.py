"""The tape: everything that one forward call needs in order to be replayed."""

import weakref
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from .._torch import Operator, Storage
from ..graph import Block, Pin
from .contexts import RecomputeContext
from .measure import Cost
from .state import RandomState, Settings, current_settings
from .tensors import View
from .windows import Window


@dataclass(frozen=True)
class Destination:
    """Where a manual offload goes. By default, to pinned memory on CUDA and the disk on a CPU."""

    disk: Path | None = None
    host_limit: int | Fraction | None = None


@dataclass(slots=True)
class Contents:
    """What a storage holds between two writes. It becomes a ``graph.Value``."""

    nbytes: int
    born: int
    producer: int | None = None
    freed: int | None = None
    """Set when it is overwritten or copied. Otherwise it is freed with its storage."""
    copied: bool = False
    """It is a root that replays read, so what is held is a private copy."""
    settled: bool = True
    """False for a root that nothing has read or saved yet. A raw write may still be filling it,
    so it is replaced by a new value when it is first looked at."""
    blank: bool = False
    """Uninitialised memory."""
    weight: Storage | None = None
    """For a weight or an input that replays read in place: its storage."""
    guard: tuple[Tensor, int] | None = None
    """For the same: a tensor that counts writes to it, and the count when it was read."""
    pin: Pin | None = None
    pinned_at: int | None = None
    """The operator from which a pin has held it."""
    destination: Destination = Destination()
    store: str = ""
    """The name of the store that stands for that destination."""
    confined: bool = False
    """It can be read or rebuilt only within a window that has closed. See ``windows.py``."""
    whole: tuple[int, int] | None = None
    """If ``nbytes`` is only this rank's slice: its whole size, and when it was sliced."""

    @property
    def stored(self) -> bool:
        """Whether a pin forbids recomputing it."""
        return self.pin is Pin.KEEP or self.pin is Pin.OFFLOAD


@dataclass(slots=True)
class Cell:
    """One storage that forward made."""

    storage: "weakref.ref[Storage]"
    tensor: "weakref.ref[Tensor]"
    """The result that it came with."""
    nbytes: int
    first_op: int
    value: int = -1
    """Its latest contents."""
    last_op: int | None = None
    """The last operator during which the model held it; None while it still does."""
    armed_at: int = -1
    saved: bool = False
    watched: bool = False
    pointed_at: bool = False
    """A custom Function has taken its pointer, and may use that again between its operators."""
    exposed: bool = False
    """Code that we cannot see may use it at any time, so it is neither dropped nor moved."""
    pinned: Storage | None = None
    """The storage itself, if it is both saved and exposed."""
    in_flight: bool = False
    """It is exposed only until the collective that fills it has been waited for."""


class Input(NamedTuple):
    """A tensor argument of a recorded operator."""

    value: int
    view: View


class Origin(NamedTuple):
    """Where an operator comes from, and what it costs."""

    module: str
    source: str
    cost: Cost


@dataclass(slots=True)
class TapeOp:
    func: Operator
    node_number: int
    reads: tuple[int, ...] = ()
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    overwrites: int | None = None
    makes: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    """The position of each of ``makes`` among the operator's tensor results."""
    new_bytes: int = 0
    dynamic: bool = False
    """Its data decides a size, here or in the Python that receives its result."""
    random: RandomState | None = None
    grad_enabled: bool = False
    origin: Origin | None = None
    context: RecomputeContext | None = None


@dataclass(slots=True)
class Save:
    """A tensor that autograd saved. It means its storage's last contents, as it does in eager."""

    cell: Cell
    view: View
    node_number: int
    watch: Tensor
    """An empty tensor that shares the saved tensor's count of writes."""
    version: int
    custom: bool = False
    """A custom Function saved it. One that it called may have taken the latest node number."""
    block: Block | None = None
    """The innermost checkpointed block that it was saved in."""


@dataclass
class Tape:
    ops: list[TapeOp] = field(default_factory=list)
    values: list[Contents] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    latest: dict[int, Storage] = field(default_factory=dict)
    """The results of the operator that just ran, for as long as a plan may ask to keep them."""
    weights: dict[int, Contents] = field(default_factory=dict)
    """Once forward has ended, the values read in place, by the ``id`` of their storage."""
    settings: Settings = field(default_factory=current_settings)
    saved_bytes: int = 0
    """What autograd has saved so far of the things that forward made."""
    outside_bytes: int = 0
    """Inputs and other tensors that forward uses but did not make, weights aside."""
    outside: dict[int, int] = field(default_factory=dict)
    """The same bytes by the ``id`` of each storage."""
    windows: list[Window] = field(default_factory=list)
    """In the order in which they closed."""
    gathered_bytes: int = 0
    """The weights and buffers that FSDP2 has on the device just now, beyond the footprint."""
    gathers: list[tuple[int, int, int]] = field(default_factory=list)
    """For each change of that: the next operator, the peak on the way, and the new figure."""
    local_bytes: dict[int, list[int]] = field(default_factory=dict)
    """By the number of each node that makes DTensors: the sizes of this rank's parts."""

    def add_value(self, contents: Contents) -> int:
        self.values.append(contents)
        return len(self.values) - 1

    def last_reads(self) -> dict[int, int]:
        """The last operator that reads each value."""
        return {value: index for index, op in enumerate(self.ops) for value in op.reads}

    def confine(self, first_op: int, sources: set[int]) -> None:
        """Confine all that has been computed from these values since that operator."""
        reached = set(sources)
        for op in self.ops[first_op:]:
            if not reached.isdisjoint(op.reads):
                reached.update(op.makes)
        for value in reached:
            self.values[value].confined = self.values[value].weight is None
