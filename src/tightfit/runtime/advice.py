"""Chooses what a call starts from: a route's program, its rescaled plan, or better splits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..graph import Link, SplitChoices
from ..plan import Trial
from .footprint import Footprint
from .program import Program
from .route import Route, Situation
from .site import Site

_VARYING_MARGIN = 0.02
"""The share of the room that is left free for a route whose sizes move with the data."""


class Advice(NamedTuple):
    route: Route
    plan: Trial | Program
    situation: Situation
    links: tuple[Link, ...]
    growth: float
    """The call's size over that of the route's, as far as the arguments show it."""
    program: Program | None
    """The plan, if the call is expected to match it operator for operator."""


@dataclass
class Adviser:
    """It serves one call."""

    site: Site
    footprint: Footprint
    share: float
    """As in ``Situation``."""
    route: Route
    growth: float
    covered: bool
    """The route's own sizes bound the call's, so nothing needs rescaling."""
    in_flight: Sequence[Route]
    """In a pipeline, those of the most micro-batches that have been live together."""

    def better_splits(self) -> SplitChoices | None:
        route = self.route
        if not (route.family.revisable and route.measured and self.growth <= 1):
            return None
        situation = self._situation(route.family.has_accumulated or self._accumulates(), 1.0)
        situation = situation._replace(share=1.0)
        usable = self.site.limit.usable_bytes(len(route.trace.signatures), measured=False)
        return route.revised_choices(situation, self.site.links(), usable, self.growth)

    def advice(self) -> Advice | None:
        site, route = self.site, self.route
        follows = self.covered and not route.varies
        usable = site.limit.usable_bytes(len(route.trace.signatures), route.measured)
        base = self.footprint.base_bytes(route.trace.outside_bytes)
        half_the_room = (usable - base) / 2
        if route.varies and not site.limit.minimal:
            usable -= _VARYING_MARGIN * (usable - base)
        if len(self.in_flight) > 1 and math.isfinite(usable):
            situation = self._in_turn(self._situation(True, self._scale()), usable)
            if advice := self._attempt(situation, usable, follows):
                return advice
        # Calls that wait for their backward may keep up to half of the room.
        advice = None
        if site.held_bytes() <= half_the_room:
            advice = self._attempt(None, usable, follows)
        if advice is None and site.holdings:
            site.give_up()
            advice = self._attempt(None, usable, follows)
        return advice

    def _scale(self) -> float:
        return 1.0 if self.covered else self.growth

    def _in_turn(self, now: Situation, usable: float) -> Situation:
        """A pipeline's oldest call goes back first, beside all later ones. So all hold alike."""
        held, count = self.site.held_bytes(), len(self.in_flight)
        # The stages on one rank have to agree on what is left for each.
        routes = {self.route, *self.in_flight}
        more = max(max(route.extras) for route in routes) - max(self.route.extras)
        backward = now.backward_base_bytes - held + more
        working = max(route.least_backward.nbytes for route in routes) * max(1.0, self.growth)
        each = max(0, int(usable - backward - working) // count)
        others = max(held, (count - 1) * each)
        share = each / max(1.0, usable - backward - others)
        forward = max(now.forward_base_bytes - held, backward) + others
        return Situation(forward, backward + others, True, math.floor(100 * share) / 100)

    def _attempt(self, given: Situation | None, usable: float, follows: bool) -> Advice | None:
        site, route, links = self.site, self.route, self.site.links()
        situation = given or self._situation(self._accumulates(), self._scale())
        if not self.covered:
            trial = route.rescaled(self.growth, situation, links, usable)
            return Advice(route, trial, situation, links, self.growth, None) if trial else None
        program = route.program(situation, links, usable)
        if program is None or not site.has_room(program):
            return None
        return Advice(route, program, situation, links, self.growth, program if follows else None)

    def _situation(self, accumulating: bool, growth: float) -> Situation:
        site, footprint, route = self.site, self.footprint, self.route
        outside = round(route.trace.outside_bytes * growth)
        extras = round(max(route.extras) * max(1.0, growth))
        return Situation(
            footprint.base_bytes(outside) + footprint.gradient_bytes + site.ledger.live_bytes,
            footprint.base_bytes(outside, accumulating) + extras + site.held_bytes(),
            accumulating,
            self.share,
        )

    def _accumulates(self) -> bool:
        """A later call's backward comes first, and leaves its gradients."""
        route = self.route
        existing = self.footprint.gradient_bytes > 0 and not route.family.clears_gradients_late
        return existing or self.share < 1 or not route.trace.backward.complete
