"""From a model to a layout: which meshes to try, and what the search's result means."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from torch import nn

from ..errors import BudgetError
from ..runtime.limits import Limit
from ..runtime.needs import STEPPING_PLACE
from ..sharded import Axis, Placement
from .batches import Example, slice_of
from .flow import Flow
from .graphs import estimate_steps
from .layout import Candidate, Layout, PlacedWeight
from .levels import Level, Mesh, Scheme
from .machine import Machine
from .program import Solved
from .search import Result, Search
from .tracing import flow_of

_USUAL_TENSOR_RANKS = 8


@dataclass(frozen=True)
class Wishes:
    """What the user allows the search."""

    split: bool
    activations: bool
    quantize_weights: bool
    quantize_gradients: int
    tensor_ranks: int | None
    mp_policy: Any


def schemes_for(machine: Machine, rows: int, wishes: Wishes) -> list[Scheme]:
    """Each group lies within a node, or has whole nodes."""
    ranks, node = machine.ranks, machine.node_size
    sizes = [n for n in range(1, ranks + 1) if not ranks % n and not (node % n and n % node)]
    tensors = [size for size in sizes if not rows % (ranks // size)]
    if wishes.tensor_ranks is None:
        tensors = [n for n in tensors if n <= max(2 * node, _USUAL_TENSOR_RANKS)] or tensors[:1]
    elif wishes.tensor_ranks in tensors:
        tensors = [wishes.tensor_ranks]
    else:
        raise ValueError(
            f"tensor_ranks={wishes.tensor_ranks} is not possible for a batch of {rows} rows on "
            f"{ranks} ranks in nodes of {node}. The example is the batch of all ranks together. "
            f"Give it more rows, or pass one of {', '.join(map(str, tensors))}."
        )
    meshes = [Mesh(ranks // n, n // t, t) for t in tensors for n in sizes if not n % t]
    quantizers = dict.fromkeys([(False, 0), (wishes.quantize_weights, wishes.quantize_gradients)])
    return [
        Scheme(mesh, *quantizer, wishes.mp_policy is not None)
        for mesh in meshes
        for quantizer in quantizers
        if mesh.shard > 1 or not any(quantizer)
    ]


def traced(model: nn.Module, example: Example, machine: Machine, wishes: Wishes) -> Flow:
    """On the smallest batch that a rank can get. Larger ones are multiples of it."""
    rows = slice_of(example, 0, math.gcd(machine.ranks // (wishes.tensor_ranks or 1), example.rows))
    flow = flow_of(model, rows, machine.device, machine.speeds, wishes.mp_policy)
    estimate_steps(flow)
    return flow


def best_layout(
    search: Search, schemes: list[Scheme], limit: Limit, simulated: bool, obstacle: str | None
) -> Layout:
    ops = len(search.structure.flow.tape.ops)
    usable = limit.usable_bytes(ops, measured=False)
    result = Result([], {}) if limit.minimal else search.fastest(schemes, usable)
    if not result.priced:
        least = search.smallest(schemes)
        needed = math.ceil(1.001 * least.peak_bytes)
        if needed > usable:
            assert limit.budget_bytes is not None
            place = STEPPING_PLACE if least.stepping else "forward and backward"
            remedy = "Raise the budget, shrink the batch, add ranks, or allow offloading."
            remedy += f" {obstacle}" if obstacle else ""
            minimum = limit.budget_for(needed, ops)
            raise BudgetError(
                limit.budget_bytes, minimum, f"{place} on {least.scheme.mesh}", remedy
            )
        best = search.price(least.scheme, least.choice, needed if limit.minimal else usable)
        assert best is not None
        result = Result([best], result.bounds)
    return _layout(search, result, simulated)


def _layout(search: Search, result: Result, simulated: bool) -> Layout:
    best, flow = result.priced[0], search.structure.flow
    levels: dict[int, Level] = {}
    for units, counts in zip(search.structure.classes, best.levels, strict=True):
        # The last blocks wait least for their backward, so they are the ones that stay whole.
        ordered = chain.from_iterable(repeat(*pair) for pair in reversed(list(counts.items())))
        levels |= dict(zip(units, ordered, strict=True))
    placements = search.loads(best.scheme.mesh.tensor).menu.placements(best.choice)
    made = dict(_made_dims(flow))
    sharded = set(levels.values()) != {Level.REPLICATED}
    return Layout(
        mesh=best.scheme.mesh,
        node_size=search.machine.node_size,
        levels={unit.name: levels[number] for number, unit in enumerate(flow.units)},
        layers={
            name: PlacedWeight(own, _kind(own, *made[name])) for name, own in placements.items()
        },
        quantize_weights=best.scheme.quantize_weights and sharded,
        quantize_gradients=best.scheme.quantize_gradients * sharded,
        shapes={weight.name: weight.shape for weight in flow.weights},
        skips_weights=flow.skips_weights,
        step_seconds=best.seconds,
        activation_seconds=best.extra_seconds,
        least_seconds=min([best.seconds, *result.bounds.values()]),
        peak_bytes=round(best.peak_bytes),
        simulated=simulated,
        runners_up=_runners_up(result),
    )


def _made_dims(flow: Flow) -> Iterator[tuple[str, tuple[int, bool]]]:
    """Each matrix's dimension that its output's features come from, and if it is looked up in."""
    for step in reversed(flow.steps):
        if (use := step.kind.layer) and (weight := step.reads[use.weight]) < len(flow.weights):
            yield flow.weights[weight].name, (use.out_dim, use.looks_up)


def _kind(placement: Placement, out_dim: int, looks_up: bool) -> str:
    if placement.dim is None:
        form = placement.form(looks_up)
        return "sequence" if form.axis is Axis.TOKENS else "replicated"
    return "column" if placement.dim == out_dim else "vocabulary" if looks_up else "row"


def _runners_up(result: Result) -> tuple[Candidate, ...]:
    def candidate(scheme: Scheme, solved: Solved | None) -> Candidate:
        if solved:
            return Candidate(
                scheme.mesh, scheme.quantized, solved.seconds, round(solved.peak_bytes)
            )
        return Candidate(scheme.mesh, scheme.quantized, result.bounds[scheme], None)

    priced = {solved.scheme: solved for solved in result.priced}
    others = (scheme for scheme in result.bounds if scheme != result.priced[0].scheme)
    found = (candidate(scheme, priced.get(scheme)) for scheme in others)
    return tuple(sorted(found, key=lambda own: own.step_seconds))
