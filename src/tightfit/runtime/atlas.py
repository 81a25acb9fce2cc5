"""The routes that a model has taken, and which of them a new call can use."""

import math
from collections import deque

from ..record.trace import Signature
from .arguments import Arguments
from .route import Route

_MOST_ROUTES = 32
_COVERED_RATIO = 1.2
"""A route's own program serves smaller calls, down to this ratio of sizes."""
_GUIDED_RATIO = 1.6
"""What was measured and split at one size holds this far to either side."""
_RIVAL_CALLS = 3
_REPEATS = 4
"""A shape that comes this often among the recent ones gets a route of its own."""


class Atlas:
    def __init__(self) -> None:
        self._routes: list[Route] = []
        """The most recently used first."""
        self._recent: deque[object] = deque(maxlen=4 * _REPEATS)

    def __len__(self) -> int:
        return len(self._routes)

    @property
    def latest(self) -> Route:
        return self._routes[0]

    def of_kind(self, arguments: Arguments) -> list[Route]:
        return [route for route in self._routes if route.arguments.kind == arguments.kind]

    def covering(self, arguments: Arguments, routes: list[Route]) -> Route | None:
        """The smallest route that is at least as large in every dimension, and not by much."""
        self._recent.append(arguments.shapes)
        most = 1.0 if self._recent.count(arguments.shapes) >= _REPEATS else _COVERED_RATIO
        ratios = {
            route: route.arguments.ratios_over(arguments)[1]
            for route in routes
            if arguments.within(route.arguments) and not route.family.superseded
        }
        best = min(ratios, key=ratios.__getitem__, default=None)
        return best if best and ratios[best] <= most else None

    def nearest(self, arguments: Arguments, routes: list[Route]) -> Route | None:
        """The route whose plan needs the least rescaling, if any is near enough."""

        def distance(other: Arguments) -> float:
            low, high = arguments.ratios_over(other)
            return max(high, 1 / low) if low else math.inf

        usable = (route for route in routes if route.measured and not route.family.superseded)
        near = (r for r in usable if distance(r.family.measured_at) <= _GUIDED_RATIO)
        return min(near, key=lambda route: distance(route.arguments), default=None)

    def use(self, route: Route) -> None:
        route.family.successor = None
        self._routes = [route, *(r for r in self._routes if r is not route)][:_MOST_ROUTES]

    def note_departure(self, route: Route, taken: Route) -> None:
        """A call left the route that covered it. If calls keep going its way, that takes over."""
        digest = _digest(taken, sizes=False)
        if digest == _digest(route, sizes=False):
            ours, theirs = route.trace.signatures, taken.trace.signatures
            if all(map(Signature.covers, ours, theirs)):
                route.varies = False
                self.use(route)
                return
            digest = _digest(taken, sizes=True)
        count = 1 + (route.rival[1] if route.rival[0] == digest else 0)
        route.varies, route.rival = True, (digest, count)
        self.use(route)
        if count >= _RIVAL_CALLS:
            taken.varies = False
            self.use(taken)


def _digest(route: Route, sizes: bool) -> int:
    signatures = route.trace.signatures
    return hash((route.trace.ending, *(s if sizes else s[:-1] for s in signatures)))
