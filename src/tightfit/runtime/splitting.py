"""Answers one call's questions about splitting: as its route did, or from the room there is."""

import warnings
from collections.abc import Sequence

from .. import _torch
from .._torch import Storage
from ..graph import Extent, Split, SplitChoices
from ..record.origin import user_stack_level
from ..units import format_bytes
from .accounts import Accounts
from .footprint import Weights
from .holdings import Holdings
from .site import Site

_SMALLEST_BYTES = 64 * 1024
_REGION_COPIES = 12
"""Hardly any region needs more than this many times the tensor that it begins with."""
_UNSPLIT_COPIES = 3
"""A gated MLP whose gate stays whole also holds its activation and their gradient."""
_OUTPUT_COPIES = 4
_SURROUNDING_COPIES = 8
"""Room for the checkpoints and gradients around a region, in the sizes of its inputs."""
_OPS_PER_WEIGHT = 4
"""The reserve grows with the operators, and early regions must not take the room of later ones."""
_BLIND_SHARE = 0.25
"""The part of the room that a chunk takes while the rest of the model is still unknown."""


def unsplit_bytes(choices: SplitChoices, room_bytes: int) -> int:
    """What a first step with this much room may hold beyond one that split as in ``choices``.

    It leaves more regions whole and takes larger chunks, so the search finds another plan.
    """
    widest = max((split.extent.widest_bytes for split in choices.splits), default=0)
    # These bytes are room too, so they let still larger tensors stay whole.
    return _UNSPLIT_COPIES * min(widest, max(0, room_bytes) // (_REGION_COPIES - _UNSPLIT_COPIES))


class Splitting:
    def __init__(
        self,
        site: Site,
        weights: Weights,
        accounts: Accounts,
        holdings: Holdings,
        given: SplitChoices | None,
    ) -> None:
        self.made = SplitChoices()
        self.given = given
        """What to repeat. None, or a call that turns out different, decides as it goes."""
        self._site, self._weights = site, weights
        self._forward: tuple[Accounts, Holdings] | None = accounts, holdings
        self._ops = 0

    def close(self) -> None:
        assert self._forward is not None
        self._ops, self._forward = len(self._forward[1].tape.ops), None

    def defers(self, source: int, nbytes: int) -> bool:
        if given := self._given_for(source, nbytes):
            deferred = source in given.deferred
        else:
            deferred = nbytes >= _SMALLEST_BYTES and _REGION_COPIES * nbytes > self._spare_bytes()
        if deferred:
            self.made.deferred.add(source)
        return deferred

    def ties(self, source: int, nbytes: int) -> bool:
        if given := self._given_for(source, nbytes):
            tied = source in given.tied
        else:
            tied = nbytes >= _SMALLEST_BYTES and _OUTPUT_COPIES * nbytes > self._spare_bytes()
        if tied:
            self.made.tied.add(source)
        return tied

    def chunk_rows(self, sources: Sequence[int], extent: Extent) -> int | None:
        if self._forward is None:
            return self._rows_after_forward(extent)
        rows: int | None
        position = len(self.made.splits)
        expected = self.given.splits[position : position + 1] if self.given else []
        if expected and expected[0].sources == tuple(sources) and expected[0].extent == extent:
            rows = expected[0].chunk_rows
        elif self.given and sources and not any(sources[0] in s.sources for s in self.given.splits):
            rows = None
        else:
            spare = self._spare_bytes() - _SURROUNDING_COPIES * extent.input_bytes
            rows = extent.rows_within(_BLIND_SHARE * (spare - extent.fixed_bytes))
            # The caller may keep one more copy of the widest tensor, as of logits.
            if extent.whole_bytes + extent.widest_bytes <= spare or rows == extent.rows:
                rows = None
        return rows

    def splits(
        self, sources: Sequence[int], extent: Extent, chunk_rows: int, repeats: bool
    ) -> None:
        if self._forward is not None:
            op = len(self._forward[1].tape.ops)
            self.made.splits.append(Split(tuple(sources), op, extent, chunk_rows, repeats))

    def stays_deferred(self, sources: Sequence[int], nbytes: int, already_split: bool) -> bool:
        if already_split or not sources:
            stays = True
        elif self.given:
            stays = sources[0] in self.given.outputs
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

    def _given_for(self, source: int, nbytes: int) -> SplitChoices | None:
        self.made.sizes[source] = nbytes
        if self.given and self.given.sizes.get(source, nbytes) != nbytes:
            self.given = None
        return self.given

    def _spare_bytes(self) -> float:
        """The room in backward, if every gradient exists and nothing is stored."""
        assert self._forward is not None
        site, (accounts, holdings) = self._site, self._forward
        if site.limit.minimal:
            return 0
        base = accounts.footprint.base_bytes(holdings.tape.outside_bytes, accumulating=True)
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
        unseen = site.latest_backward_id == _torch.backward_id() >= 0
        base = footprint.base_bytes(0, accumulating=unseen or footprint.gradient_bytes > 0)
        usable = site.limit.usable_bytes(self._ops, measured=True)
        return usable - base - site.ledger.live_bytes
