"""What there is to choose in a flow, with equal blocks choosing alike.

A *layer* is a matrix that is only multiplied with or looked up in. A *region* is all that flows
from some layers' outputs until it reaches the next layers. In a transformer, the residual stream
is one region, and the insides of attention, of the MLP and of the loss are three more.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from ..split.extend import RULES
from ..split.rules_matmul import MATMULS, WIDENING
from .flow import Flow, Step, returned

OUTSIDE = 0
"""The region of what no layer's output reaches."""


class LayerStep(NamedTuple):
    weight: int
    """Like everywhere in the search, the first weight of its class."""
    source: int
    target: int
    """The regions of its input and of its output."""


@dataclass
class Region:
    steps: list[int] = field(default_factory=list)
    """In order, with those of the layers that begin it."""
    splits: bool = False
    """It can be evaluated in chunks."""
    repeats: bool = False
    """It ends in a layer, so in chunks its forward would run twice."""
    crosses: bool = False
    """It passes from one unit to another, and FSDP2 needs whole tensors there."""


class Structure:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        divisible = _divisible(flow)
        self.classes = _classes(flow, divisible)
        """The units that share their choices. The root comes first, and alone."""
        self.first_of: dict[int, int] = {}
        """For each weight, the one in its place in the first unit of its class."""
        for units in self.classes:
            for unit in units:
                pairs = zip(flow.units[unit].weights, flow.units[units[0]].weights, strict=True)
                self.first_of.update(pairs)
        self.layer_weights = sorted({self.first_of[weight] for weight in divisible})
        self.regions = [Region()]
        self.region_of_step: list[int] = []
        self.layers: dict[int, LayerStep] = {}
        """By step."""
        self.outputs: dict[tuple[int, bool], int] = {}
        """The region that each weight's products go to, and that of its lookups."""
        self._connect(divisible)
        for region in self.regions[1:]:
            region.splits = all(self._can_split(index) for index in region.steps)
        for layer in self.layers.values():
            self.regions[layer.source].repeats = True
        self._find_crossings()

    def _find_crossings(self) -> None:
        made_in: dict[int, tuple[int, int]] = {}
        places = zip(self.region_of_step, self.flow.unit_of_step, strict=True)
        for step, (region, unit) in zip(self.flow.steps, places, strict=True):
            for source, then in filter(None, map(made_in.get, step.reads)):
                self.regions[source].crosses |= then != unit
            pairs = zip(step.makes, step.kind.results, strict=True)
            made_in.update((tensor, (region, unit)) for tensor, result in pairs if result.shape)

    def _connect(self, divisible: set[int]) -> None:
        outputs: DisjointSet[tuple[int, bool]] = DisjointSet()
        came_from: dict[int, tuple[int, bool]] = {}
        belongs: list[tuple[int, bool] | None] = []
        inputs: dict[int, tuple[int, bool] | None] = {}
        for index, step in enumerate(self.flow.steps):
            if (use := step.kind.layer) and step.reads[use.weight] in divisible:
                inputs[index] = came_from.get(step.reads[use.input])
                found = [(self.first_of[step.reads[use.weight]], use.looks_up)]
                outputs.add(found[0])
            else:
                found = [came_from[tensor] for tensor in step.reads if tensor in came_from]
            belongs.append(found[0] if found else None)
            for other in found[1:]:
                outputs.merge(found[0], other)
            for tensor, result in zip(step.makes, step.kind.results, strict=True):
                if found and result.shape:  # A scalar is whole, so it ties no regions together.
                    came_from[tensor] = found[0]
        for members in outputs.subsets():
            self.outputs.update(dict.fromkeys(members, len(self.regions)))
            self.regions.append(Region())
        for index, output in enumerate(belongs):
            region = self.outputs[output] if output else OUTSIDE
            self.region_of_step.append(region)
            self.regions[region].steps.append(index)
            if output and index in inputs:
                source = inputs[index]
                number = self.outputs[source] if source else OUTSIDE
                self.layers[index] = LayerStep(output[0], number, region)

    def _can_split(self, index: int) -> bool:
        kind = self.flow.steps[index].kind
        if index in self.layers and kind.layer:
            rows, columns = kind.operands[kind.layer.input].shape, kind.results[0].shape
            return not kind.layer.looks_up and columns[-1] >= WIDENING * rows[-1]
        func = kind.call.func
        by_rule = func in RULES and func not in MATMULS and not kind.custom
        return by_rule or func is returned or not kind.results


def _divisible(flow: Flow) -> set[int]:
    uses: Counter[int] = Counter()
    as_layer: Counter[int] = Counter()
    for step in flow.steps:
        uses.update(step.reads)
        if step.kind.layer:
            as_layer[step.reads[step.kind.layer.weight]] += 1
    return {n for n in range(len(flow.weights)) if 0 < as_layer[n] == uses[n]}


def _classes(flow: Flow, divisible: set[int]) -> list[list[int]]:
    def outline(step: Step) -> Hashable:
        return step.kind.call.func, tuple(result.shape for result in step.kind.results)

    classes: defaultdict[Hashable, list[int]] = defaultdict(list)
    for number, unit in enumerate(flow.units[1:], 1):
        steps = tuple(outline(flow.steps[index]) for index in unit.steps)
        weights = tuple((flow.weights[n]._replace(name=""), n in divisible) for n in unit.weights)
        # A stack of single layers has to be able to alternate between columns and rows.
        alternates = len(divisible.intersection(unit.weights)) == 1
        classes[steps, weights, alternates and number % 2].append(number)
    return [[0], *classes.values()]
