"""What is on the device beside one call's own plan, and what the call needs at the least."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .. import _torch
from ..record.tape import Cell
from .footprint import Footprint, Weights
from .holdings import Holdings
from .needs import STEPPING_PLACE, Need
from .program import Program
from .route import Route, Situation
from .site import Site

_SUMMING_COPIES = 4
"""After a double backward's own nodes, in the largest activation: the input's gradients, and adding
the waiting gradients to those that flow."""


class Accounts:
    def __init__(
        self, site: Site, holdings: Holdings, weights: Weights, footprint: Footprint
    ) -> None:
        self.footprint = footprint
        """As last counted."""
        self.accumulating = False
        """The weights' gradients count as existing all through backward."""
        self.outputs_bytes = 0
        """What the caller still holds of the things that forward made."""
        self.copied_weight_bytes: Callable[[], int] = int
        """What an optimizer's step will copy, for the deferred outputs that the caller holds."""
        self.freed_weight_bytes: Callable[[], int] = int
        """The same for FSDP2, which frees them in backward."""
        self._site, self._holdings, self._weights = site, holdings, weights
        self._at_forward = footprint
        self._earlier_bytes = site.ledger.live_bytes - site.held_bytes()
        self.second_order_bytes = 0
        """Room for temporaries, while a graph that backward builds is around."""

    def forward_base_bytes(self) -> int:
        """Everything during forward that the ledger does not show."""
        footprint = self._at_forward
        return footprint.base_bytes(self._holdings.tape.outside_bytes) + footprint.gradient_bytes

    def backward_base_bytes(self, program: Program | None = None) -> int:
        """Everything during backward that neither the ledger nor a stage's bytes show."""
        accumulating = self.accumulating or (program is not None and program.accumulating)
        return self.footprint.base_bytes(self._holdings.tape.outside_bytes, accumulating)

    def foreign_bytes(self) -> int:
        """What the ledger shows beyond this call's plan. Outputs stay when the plan lets go."""
        others = self._site.held_bytes(excluding=self._holdings)
        unplanned = self._site.ledger.live_bytes - self._holdings.held_bytes
        return max(unplanned, self.outputs_bytes + others) + self.second_order_bytes

    def recount(self, route: Route, escaped: Sequence[Cell], follows_another: bool) -> None:
        """Take stock for backward. An earlier call's gradients wait unseen inside autograd."""
        trace = route.trace
        self.footprint = self._site.footprint(self._weights, self._holdings)
        # An allocator also reports the gradients that are in flight, which the plan counts itself.
        first = next((node for node in trace.backward.nodes if node.uses), None)
        flying = sum(first.incoming_bytes) if first else 0
        flying += follows_another * self.footprint.trainable_bytes
        other = self.footprint.other_bytes
        least = max(self._at_forward.other_bytes, self.footprint.communication.received)
        other = max(other - flying, min(other, least))
        self.footprint = replace(self.footprint, other_bytes=other)
        existing = self.footprint.gradient_bytes > 0
        self.accumulating = existing or follows_another or not trace.backward.complete
        storages = ((cell, cell.storage()) for cell in escaped)
        self.outputs_bytes = self.freed_weight_bytes() + sum(
            cell.nbytes for cell, s in storages if s is not None and _torch.has_tensors(s)
        )

    def allow_second_order(self, route: Route, building: bool) -> None:
        summing = _SUMMING_COPIES * route.largest_bytes
        self.second_order_bytes = route.second_order_bytes if building else summing

    def teach(self, route: Route, growth: float) -> None:
        """Tell the route what backward found, so that the next forward plans for it.

        ``growth`` is this call's size over the route's.
        """
        if self._at_forward.gradient_bytes:
            route.family.clears_gradients_late = not self.accumulating
        route.family.has_accumulated |= self.accumulating
        outside = self._holdings.tape.outside_bytes
        grown = self.footprint.base_bytes(outside) - self._at_forward.base_bytes(outside)
        others = self._site.held_bytes(excluding=self._holdings)
        extra = round(max(0, grown + self.foreign_bytes() - others) / growth)
        # In a pipeline it rises and falls within each step, and one plan serves the whole step.
        route.extras.append(max(extra, *route.extras) if self._weights.parallelism.stage else extra)

    def expected(self, route: Route, accumulating: bool) -> Situation:
        """The situation when forward has ended, with backward's as the route expects it."""
        others = self._site.held_bytes(excluding=self._holdings)
        backward = self.footprint.base_bytes(self._holdings.tape.outside_bytes, accumulating)
        return Situation(
            self.forward_base_bytes() + self._earlier_bytes + others,
            backward + max(route.extras) + others,
            accumulating,
        )

    def situation(self, restart_at: int | None) -> Situation:
        holdings, base = self._holdings, self.backward_base_bytes() + self.foreign_bytes()
        if restart_at is None:
            return Situation(
                self.forward_base_bytes() + self._earlier_bytes, base, self.accumulating
            )
        if holdings.keeps_roots:
            base += holdings.held_bytes
        return Situation(0, base, self.accumulating, 1.0, restart_at, holdings.offloaded())

    def second_order_need(self, route: Route) -> Need:
        """The least that a double backward needs. It may pass through several calls."""
        nbytes, place = route.least_backward
        nbytes += self.footprint.base_bytes(self._holdings.tape.outside_bytes, accumulating=True)
        nbytes += self._site.ledger.live_bytes + self.second_order_bytes
        nbytes += sum(g.least_bytes() - g.held_bytes for g in self._site.pool.new_graphs)
        return Need(nbytes, f"a double backward, near {place}")

    def need_outside_backward(self, route: Route, kept_outputs_bytes: int = 0) -> Need:
        """The least that forward and the optimizer's step need."""
        nbytes, place = route.forward_need(bool(self._site.stores))
        footprint, stepping = self.footprint, 0
        copied = self.copied_weight_bytes() if self._site.optimizers else 0
        kept_outputs_bytes += copied if kept_outputs_bytes else 0
        nbytes += self.forward_base_bytes() + max(self._earlier_bytes, kept_outputs_bytes)
        if footprint.optimizer_bytes or copied:
            stepping = footprint.base_bytes(self._holdings.tape.outside_bytes, accumulating=True)
            stepping += footprint.stepping_bytes + self.outputs_bytes + copied
        return max(Need(nbytes, place), Need(stepping, STEPPING_PLACE))
