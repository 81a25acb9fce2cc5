"""The options of every region and layer for one size of tensor-parallel group."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from ..sharded import WHOLE, Axis, Cut, Form, Move, Placement
from .flow import Step
from .rehearsal import Outcome, Rehearsal
from .structure import OUTSIDE, Region, Structure

_MOST_GROUPS = 4
"""How many projections one matrix is taken to fuse at the most."""
_CHUNKS = 16
_LEAST_CHUNK_ROWS = 48


class Option(NamedTuple):
    """For a region."""

    form: Form = WHOLE
    split: bool = False


class Choice(NamedTuple):
    regions: tuple[Option, ...]
    dims: tuple[int | None, ...]
    """For each of ``Structure.layer_weights``."""


class Effect(NamedTuple):
    """What a choice does to one step."""

    outcome: Outcome
    work: float
    """This rank's share of its seconds."""
    size: float
    """Its share of the results."""
    weight: float = 1.0
    split: bool = False
    repeats: bool = False
    """Its forward runs twice."""


class _Walk(NamedTuple):
    """A region in one form."""

    cuts: dict[int, Cut]
    outcomes: dict[int, Outcome]

    @property
    def moves(self) -> int:
        return sum(len(outcome.moves) for outcome in self.outcomes.values())


class Menu:
    def __init__(self, structure: Structure, ranks: int, split: bool) -> None:
        self.structure, self.ranks = structure, ranks
        flow = structure.flow
        self._rehearsal = Rehearsal(ranks, flow.autocast)
        self._walks = [dict(self._forms(region)) for region in structure.regions]
        self.options = [
            [
                Option(form, chunked)
                for (form, walk), chunked in product(walks.items(), (False, True))
                if not chunked or (split and region.splits and self._stays_divided(walk))
            ]
            for region, walks in zip(structure.regions, self._walks, strict=True)
        ]
        self.dims: dict[int, list[int | None]] = {}
        for weight in structure.layer_weights:
            shape = flow.weights[weight].shape
            self.dims[weight] = [
                None,
                *(d for d in (0, 1) if ranks > 1 and Cut(d).fits(shape, ranks)),
            ]

    def _forms(self, region: Region) -> Iterator[tuple[Form, _Walk]]:
        forms = [WHOLE]
        if self.ranks > 1 and region is not self.structure.regions[OUTSIDE]:
            forms += [Form(Axis.TOKENS), *(Form(Axis.FEATURES, n + 1) for n in range(_MOST_GROUPS))]
        fewest = None
        for form in forms:
            if form.groups > 1 and fewest == 0:
                return
            walk = self._walk(region, form)
            if walk and (form.groups == 1 or fewest is None or walk.moves < fewest):
                fewest = walk.moves if form.axis is Axis.FEATURES else None
                yield form, walk

    def _walk(self, region: Region, form: Form) -> _Walk | None:
        walk = _Walk({}, {})
        copied: set[int | None] = set()
        for index in region.steps:
            step = self.structure.flow.steps[index]
            if index in self.structure.layers:
                cuts = (form.cut_for(step.kind.results[0].shape, self.ranks),)
                if form != WHOLE and cuts == (None,):
                    return None
            else:
                outcome = self._rehearsal.outcome(step.kind, tuple(map(walk.cuts.get, step.reads)))
                if outcome is None or len(outcome.cuts) != len(step.makes):
                    return None
                # A view of a gathered copy and the tensor itself would miss each other's writes.
                if any(step.values[at] in copied for at in step.kind.written):
                    return None
                gathered = (at for at in step.views if step.reads[at] in walk.cuts)
                copied.update(() if outcome.divided else (step.values[at] for at in gathered))
                walk.outcomes[index], cuts = outcome, outcome.cuts  # type: ignore[assignment]
            walk.cuts.update(
                (tensor, cut) for tensor, cut in zip(step.makes, cuts, strict=True) if cut
            )
        return walk

    def _stays_divided(self, walk: _Walk) -> bool:
        moves = (move for outcome in walk.outcomes.values() for move in outcome.moves)
        return not any(move.forward is Move.GATHER and move.operand is not None for move in moves)

    def input_cut(self, index: int, source: Form) -> Cut | None:
        step, layer = self.structure.flow.steps[index], self.structure.layers[index]
        assert step.kind.layer is not None
        return self._walks[layer.source][source].cuts.get(step.reads[step.kind.layer.input])

    def of_step(self, index: int, option: Option) -> Effect:
        outcome = self._walks[self.structure.region_of_step[index]][option.form].outcomes[index]
        share = 1 / self.ranks if outcome.divided else 1.0
        return Effect(outcome, share, share, 1.0, option.split, self._repeats(index, option))

    def of_layer(
        self, index: int, source: Option, dim: int | None, target: Option
    ) -> Effect | None:
        step = self.structure.flow.steps[index]
        outcome: Outcome | None = Outcome((None,))
        if self.ranks > 1 and (use := step.kind.layer):
            cut = self.input_cut(index, source.form)
            cuts = tuple(cut if at == use.input else None for at in range(len(step.reads)))
            placement = Placement(dim, target.form, target.form)
            outcome = self._rehearsal.outcome(step.kind, cuts, placement)
        if outcome is None or _breaks_split(step, outcome, source, target):
            return None
        shares = (outcome.divided, any(outcome.cuts), dim is not None)
        work, size, weight = (1 / self.ranks if divided else 1.0 for divided in shares)
        return Effect(outcome, work, size, weight, target.split, self._repeats(index, target))

    def _repeats(self, index: int, option: Option) -> bool:
        """Only a loss that ends on this rank can take its gradients in the same pass."""
        region = self.structure.regions[self.structure.region_of_step[index]]
        return option.split and (region.repeats or option.form.axis is Axis.FEATURES)

    def dims_of(self, choice: Choice) -> dict[int, int | None]:
        return dict(zip(self.dims, choice.dims, strict=True))

    def effects(self, choice: Choice) -> list[Effect]:
        """For each step."""
        structure, effects = self.structure, []
        dims = self.dims_of(choice)
        for index, region in enumerate(structure.region_of_step):
            if layer := structure.layers.get(index):
                source, target = choice.regions[layer.source], choice.regions[region]
                effect = self.of_layer(index, source, dims[layer.weight], target)
                assert effect is not None
                effects.append(effect)
            else:
                effects.append(self.of_step(index, choice.regions[region]))
        return effects

    def placements(self, choice: Choice) -> Mapping[str, Placement]:
        structure = self.structure
        dims = self.dims_of(choice)

        def placement(weight: int) -> Placement:
            regions = (structure.outputs.get((weight, use), OUTSIDE) for use in (False, True))
            return Placement(dims[weight], *(choice.regions[region].form for region in regions))

        firsts = (
            (info.name, structure.first_of[n]) for n, info in enumerate(structure.flow.weights)
        )
        return {
            name: placement(first) for name, first in firsts if first in dims and self.ranks > 1
        }


def chunk_share(step: Step, growth: float) -> float:
    """The part of a split region's tensors that exists at once."""
    tensors = (own for own in (*step.kind.operands, *step.kind.results) if not own.is_weight)
    rows = max((math.prod(tensor.shape[:-1]) for tensor in tensors), default=1) or 1
    return min(1.0, max(1 / _CHUNKS, _LEAST_CHUNK_ROWS / (rows * growth)))


def _breaks_split(step: Step, outcome: Outcome, source: Option, target: Option) -> bool:
    """A move needs its tensor whole, so a split region can neither begin nor end with one."""
    assert step.kind.layer is not None
    moved = {move.operand for move in outcome.moves}
    return (target.split and None in moved) or (source.split and step.kind.layer.input in moved)
