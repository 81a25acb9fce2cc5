"""Stretches of forward whose replays need something that all ranks gather together.

An FSDP2 unit's weights are whole only from the start of its backward to its reduction::

    forward    gather | unit 1 | free    gather | unit 2 | free
    backward   gather | unit 2 | reduce  gather | unit 1 | reduce

No rank may gather at another time, since the others would not join it. So what is computed from a
unit's weights is *confined* to its window, and goes on as a root if anything outside uses it.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class WindowSizes(NamedTuple):
    """In bytes."""

    gathered: int
    """What it holds all through the window."""
    gathering: int = 0
    """The most that it has beside that while the window opens."""
    prefetched: int = 0
    """The buffers of later windows that it holds, until the next one opens."""
    reduction: int = 0
    """The buffer that its gradients are copied into."""
    reducing: int = 0
    """The most that it has beside that once they are gone."""
    reduced: int = 0
    """This rank's part of its gradients."""
    freed: int = 0
    """What the footprint counts for it, but is gone before the reduction."""
    buffers: int = 1
    """How many reductions' buffers are kept at once."""


class WindowLayout(NamedTuple):
    """A window as plain data."""

    nodes: range
    """The numbers of the nodes that were made in it."""
    sizes: WindowSizes
    unit: int | None = None
    """Equal for windows whose gradients are summed, and reduced together."""
    lasts: bool = False
    """No input has a gradient, so it closes only when backward ends."""


@dataclass
class Window:
    layout: WindowLayout
    is_open: Callable[[], bool]
    open: Callable[[], None]
    """It may be called early, once backward has reached a node in the window."""
    weights: Sequence[Tensor] = ()


def windows_around(layouts: Sequence[WindowLayout], node: int) -> tuple[int, ...]:
    """Outermost first."""
    return tuple(at for at in reversed(range(len(layouts))) if node in layouts[at].nodes)


class Gathering:
    """Follows the windows' memory through backward, which runs nodes from the highest down."""

    def __init__(self, layouts: Sequence[WindowLayout], accumulating: bool) -> None:
        self.nbytes = 0
        self._accumulating = accumulating
        self._coming = list(layouts)
        self._open: list[WindowLayout] = []
        self._prefetched = 0
        self._gradients: Counter[object] = Counter()
        self._reductions: deque[int] = deque()
        self._reduced: set[object] = set()

    def receive(self, unit: object, nbytes: int) -> None:
        self._gradients[unit] += nbytes
        self.nbytes += nbytes

    def advance(self, node: float) -> int:
        """Open and close what lies before this node, and return the peak on the way."""
        peak = self.nbytes
        while self._coming or self._open:
            # The windows that last are closed outermost first.
            closing = max(self._open, key=_end_of, default=None)
            opens_at = self._coming[-1].nodes.stop if self._coming else -float("inf")
            if closing and _end_of(closing) >= opens_at:
                if _end_of(closing) <= node and node != -float("inf"):
                    break
                peak = max(peak, self._close(closing))
            elif opens_at > node:
                peak = max(peak, self._begin(self._coming.pop()))
            else:
                break
        return peak

    def _begin(self, layout: WindowLayout) -> int:
        sizes = layout.sizes
        self._open.append(layout)
        self.nbytes += sizes.gathered
        if layout.unit is None:
            return self.nbytes + sizes.gathering
        peak = self.nbytes + max(sizes.gathering, self._prefetched) - self._prefetched
        self.nbytes += sizes.prefetched - self._prefetched
        self._prefetched = sizes.prefetched
        return peak

    def _close(self, layout: WindowLayout) -> int:
        sizes = layout.sizes
        self._open.remove(layout)
        self.nbytes -= sizes.gathered
        gradients = self._gradients.pop(layout.unit, 0)
        if not gradients:
            return self.nbytes
        while len(self._reductions) >= sizes.buffers:
            self.nbytes -= self._reductions.popleft()
        self._reductions.append(sizes.reduction)
        self.nbytes += sizes.reduction - gradients
        peak = self.nbytes + max(gradients, sizes.reducing) - sizes.freed
        if not (self._accumulating or layout.unit in self._reduced):
            self._reduced.add(layout.unit)
            self.nbytes += sizes.reduced
        return peak


def _end_of(layout: WindowLayout) -> float:
    return -float("inf") if layout.lasts else layout.nodes.start
