"""Answers one call's questions about splitting: as its route did, or from the room there is."""

import sys
import warnings
from collections.abc import Sequence

from .. import _torch
from .._torch import Storage
from ..errors import BudgetError
from ..graph import Extent, Source, Split, SplitChoices
from ..plan import dear_bytes
from ..record.marks import Marking
from ..record.origin import user_stack_level
from ..units import format_bytes
from .accounts import Accounts
from .footprint import Footprint, Weights
from .holdings import Holdings
from .needs import Need
from .route import Route
from .site import Site

_SMALLEST_BYTES = 64 * 1024
_REGION_COPIES = 12
"""Hardly any region needs more than this many times the tensor that it begins with."""
_UNSPLIT_COPIES = 3
"""A gated MLP whose gate stays whole also holds its activation and their gradient."""
_OUTPUT_COPIES = 4
_SURROUNDING_COPIES = 8
"""Room for the checkpoints and gradients around a region, in the sizes of its inputs."""
_ROUNDING = 1.01
_OPS_PER_WEIGHT = 4
"""The reserve grows with the operators, and early regions must not take the room of later ones."""
_BLIND_SHARE = 0.25
"""The part of the room that a chunk takes while the rest of the model is still unknown."""


def refusal(site: Site, route: Route, footprint: Footprint, need: Need) -> BudgetError:
    """The error for a need, with what a first step in that much room may hold beyond it.

    Such a step leaves more regions whole and takes larger chunks, so the search finds another plan.
    """
    room = need.nbytes - footprint.base_bytes(route.trace.outside_bytes, accumulating=True)
    room -= footprint.communication.passing
    # These bytes are room too, so they let still larger tensors stay whole.
    largest_whole = max(0, room) // (_REGION_COPIES - _UNSPLIT_COPIES)
    nbytes = need.nbytes + _UNSPLIT_COPIES * min(route.choices.widest_bytes, largest_whole)
    trace, hints = route.trace, list(route.trace.obstacles)
    if 2 * trace.largest_graph_bytes > trace.saved_bytes:
        hints.append(
            "One compiled graph makes most of the activations at once. Compile it part by part. "
            "tightfit does so only with split=True, and for repeated blocks in a list."
        )
    return site.budget_error(need._replace(nbytes=nbytes), len(trace.signatures), hints)


class Splitting:
    def __init__(
        self,
        site: Site,
        weights: Weights,
        accounts: Accounts,
        holdings: Holdings,
        given: SplitChoices | None,
        growth: float,
    ) -> None:
        self.made = SplitChoices()
        self.given = given
        """What to repeat. A region that it lacks, or that has outgrown it, goes by the room."""
        self._growth = _ROUNDING * max(1.0, growth)
        self._advised: set[Source] = set()
        self._waiting: dict[tuple[Source, ...], list[Split]] = {}
        for split in reversed(given.splits if given else []):
            self._waiting.setdefault(split.sources, []).append(split)
        self._site, self._weights = site, weights
        self._forward: tuple[Accounts, Holdings] | None = accounts, holdings
        self._ops = 0
        self.marking: Marking | None = None

    def close(self) -> None:
        assert self._forward is not None
        self._ops, self._forward = len(self._forward[1].tape.ops), None
        self.marking = None

    def defers(self, source: Source, nbytes: int) -> bool:
        # A region's tensors never exist whole, so they could be neither kept nor offloaded.
        if self.marking and any(mark.pins_saves for mark in self.marking.marks):
            return False
        given = self.given.deferred if self.given else set()
        return self._decide(source, nbytes, _REGION_COPIES, given, self.made.deferred)

    def ties(self, source: Source, nbytes: int) -> bool:
        given = self.given.tied if self.given else set()
        tied = self._decide(source, nbytes, _OUTPUT_COPIES, given, self.made.tied)
        self._site.split_epsilon = max(self._site.split_epsilon, tied * sys.float_info.epsilon)
        return tied

    def chunk_rows(self, sources: Sequence[Source], extent: Extent, repeats: bool) -> int | None:
        if self._forward is None:
            return self._rows_after_forward(extent)
        if repeats and self.marking and any(mark.pins_matmuls for mark in self.marking.marks):
            return None
        rows: int | None
        if self.given and (expected := self._waiting.get(tuple(sources))):
            rows = extent.rows_within(expected.pop().chunk_bytes)
        elif (given := self._given_for(sources)) and not any(
            sources[0] in split.sources for split in given.splits
        ):
            rows = None
        else:
            spare = self._spare_bytes() - _SURROUNDING_COPIES * extent.input_bytes
            rows = extent.rows_within(_BLIND_SHARE * (spare - extent.fixed_bytes))
            # The caller may keep one more copy of the widest tensor, as of logits.
            needed = extent.whole_bytes + extent.widest_bytes
            needed += 0 if repeats else self._dear_bytes(extent.widest_bytes)
            if needed <= spare or rows == extent.rows:
                rows = None
        return rows

    def splits(
        self,
        sources: Sequence[Source],
        extent: Extent,
        chunk_rows: int,
        repeats: bool,
        epsilon: float,
    ) -> None:
        self._site.split_epsilon = max(self._site.split_epsilon, epsilon)
        if self._forward is not None:
            op = len(self._forward[1].tape.ops)
            self.made.splits.append(Split(tuple(sources), op, extent, chunk_rows, repeats))

    def stays_deferred(self, sources: Sequence[Source], nbytes: int, already_split: bool) -> bool:
        if already_split or not sources or (self.given and sources[0] in self.given.outputs):
            stays = True
        elif self._given_for(sources):
            stays = False
        else:
            assert self._forward is not None
            stepping = nbytes + self._forward[0].footprint.optimizer_step_bytes
            stays = max(_OUTPUT_COPIES * nbytes, stepping) > self._spare_bytes()
        if stays:
            self.made.outputs.update(dict.fromkeys(sources, 0) | dict.fromkeys(sources[:1], nbytes))
        return stays

    def make_room(self, nbytes: int, cause: str) -> None:
        # Inside forward, the recorder sees the operators and keeps to the budget by itself.
        if self._forward is None and self._freed(nbytes) < nbytes and not self._site.limit.minimal:
            warnings.warn(
                f"{cause}() needs a whole tensor of {format_bytes(nbytes)} that tightfit had left "
                "uncomputed, which goes over the budget. Reduce or slice the tensor first, or pass "
                "split=False so that plans count it.",
                stacklevel=user_stack_level(),
            )

    def hand_over(self, storage: Storage) -> None:
        self._site.ledger.forget(storage)

    def _decide(
        self, source: Source, nbytes: int, copies: int, given: set[Source], made: set[Source]
    ) -> bool:
        self.made.sizes[source] = nbytes
        if self.given and nbytes <= self._growth * self.given.sizes.get(source, 0):
            self._advised.add(source)
            chosen = source in given
        else:
            needed = copies * nbytes + self._dear_bytes(nbytes)
            large = nbytes >= _SMALLEST_BYTES and needed > self._spare_bytes()
            chosen = large or source in given
        if chosen:
            made.add(source)
        return chosen

    def _dear_bytes(self, nbytes: int) -> int:
        assert self._forward is not None
        return dear_bytes(nbytes, self._forward[1].tape.saved_bytes)

    def _given_for(self, sources: Sequence[Source]) -> SplitChoices | None:
        return self.given if sources and sources[0] in self._advised else None

    def _spare_bytes(self) -> float:
        """The room in backward, if every gradient exists and nothing is stored."""
        assert self._forward is not None
        site, (accounts, holdings) = self._site, self._forward
        if site.limit.minimal:
            return 0
        base = accounts.footprint.base_bytes(holdings.tape.outside_bytes, accumulating=True)
        base += accounts.footprint.communication.passing
        needed = base + site.ledger.live_bytes - site.held_bytes()
        ops = max(len(holdings.tape.ops), _OPS_PER_WEIGHT * len(self._weights.parameters))
        return site.limit.usable_bytes(ops, measured=False) - needed

    def _rows_after_forward(self, extent: Extent) -> int:
        if self._site.limit.minimal:
            return extent.rows_within(0)
        free = self._freed(extent.chunked_bytes(extent.least_rows))
        return extent.rows_within(2 * _BLIND_SHARE * (free - extent.fixed_bytes))

    def _freed(self, nbytes: int) -> float:
        """The free bytes, after dropping stored activations if ``nbytes`` would not fit."""
        if self._free_bytes() < nbytes:
            self._site.give_up()
        return self._free_bytes()

    def _free_bytes(self) -> float:
        site = self._site
        footprint = site.footprint(self._weights)
        # In a backward that has been through the model, gradients may wait unseen in autograd.
        unseen = site.pool.latest_backward_id == _torch.backward_id() >= 0
        base = footprint.base_bytes(0, accumulating=unseen or footprint.gradient_bytes > 0)
        usable = site.limit.usable_bytes(self._ops, measured=True)
        return usable - base - site.ledger.live_bytes
