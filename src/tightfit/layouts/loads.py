"""What each option costs, as tables that are linear in the choices.

Seconds are exact. Memory is a bound from below: what forward saves, by the least that dropping it
can cost. The planner gives the real figure for the few choices that come into question.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from ..sharded import Move
from .graphs import Graphs, communicates
from .machine import Machine
from .menu import Effect, Menu, Option, chunk_share
from .rehearsal import Moved
from .structure import LayerStep

_RATE_STEP = 1.2
_SPLIT_OVERHEAD = 0.05
"""What smaller matmuls and more calls add to a region's seconds."""
_MOVE_PASSES = 2
"""Through memory, to slice or rearrange what moves."""


@dataclass
class Load:
    seconds: float = 0.0
    forward_seconds: float = 0.0
    held: defaultdict[float, float] = field(default_factory=lambda: defaultdict(float))
    widest_bytes: float = 0.0
    moved_bytes: float = 0.0


class Entry(NamedTuple):
    """The choices around one layer."""

    source: Option
    dim: int | None
    target: Option


class Joint(NamedTuple):
    """Equal steps of one layer, in all the blocks that share it."""

    layer: LayerStep
    loads: dict[Entry, Load]


class SharedMove(NamedTuple):
    """It is paid once, if any of the joints that read one tensor needs it."""

    load: Load
    needs: list[tuple[int, list[Entry]]]


class Loads:
    def __init__(self, menu: Menu, graphs: Graphs, machine: Machine, growth: float) -> None:
        """``growth`` is a rank's batch over the one that was traced."""
        self.menu, self.growth, self._machine = menu, growth, machine
        self._structure, self._steps = menu.structure, menu.structure.flow.steps
        self._graphs = graphs
        self.regions = [
            {option: self._of_region(number, option) for option in options}
            for number, options in enumerate(menu.options)
        ]
        self.joints: list[Joint] = []
        self.shared: list[SharedMove] = []
        self._join()

    def _of_region(self, region: int, option: Option) -> Load:
        load, seen = Load(), set()
        firsts: dict[Hashable, tuple[int, Effect]] = {}
        equal: Counter[Hashable] = Counter()
        for index in self._structure.regions[region].steps:
            if index not in self._structure.layers:
                step, effect = self._steps[index], self.menu.of_step(index, option)
                equal[key := (step.kind, self._graphs.held[index], effect.work)] += 1
                firsts.setdefault(key, (index, effect))
                for move in effect.outcome.moves:
                    tensor = None if move.operand is None else step.reads[move.operand]
                    if not move.shared_as or (tensor, move.shared_as) not in seen:
                        seen.add((tensor, move.shared_as))
                        self._add_move(load, index, move, 1)
        for alike, (index, effect) in firsts.items():
            self._add_work(load, index, effect, equal[alike])
        return load

    def _join(self) -> None:
        menu, members, readers = self.menu, defaultdict(list), defaultdict(list)
        for index, layer in self._structure.layers.items():
            cuts = tuple(menu.input_cut(index, o.form) for o in menu.options[layer.source])
            members[layer, self._steps[index].kind, self._graphs.held[index], cuts].append(index)
        moves: list[defaultdict[tuple[int, Moved], list[Entry]]] = []
        for (layer, kind, *_), indices in members.items():
            assert kind.layer is not None
            first, loads = indices[0], {}
            moves.append(defaultdict(list))
            choices = (
                menu.options[layer.source],
                menu.dims[layer.weight],
                menu.options[layer.target],
            )
            for entry in map(Entry._make, product(*choices)):
                consistent = layer.source != layer.target or entry.source == entry.target
                if consistent and (effect := menu.of_layer(first, *entry)):
                    loads[entry] = Load()
                    self._add_work(loads[entry], first, effect, len(indices))
                    for move in effect.outcome.moves:
                        if move.shared_as and move.operand == kind.layer.input:
                            moves[-1][first, move].append(entry)
                        else:
                            self._add_move(loads[entry], first, move, len(indices))
            for index in indices:
                readers[self._steps[index].reads[kind.layer.input]].append(len(self.joints))
            self.joints.append(Joint(layer, loads))
        for joints, count in Counter(tuple(sorted(set(own))) for own in readers.values()).items():
            shared: dict[object, SharedMove] = {}
            for joint in joints:
                for (index, move), entries in moves[joint].items():
                    if (key := move._replace(operand=None)) not in shared:
                        shared[key] = SharedMove(Load(), [])
                        self._add_move(shared[key].load, index, move, count)
                    shared[key].needs.append((joint, entries))
            self.shared += shared.values()

    def _add_work(self, load: Load, index: int, effect: Effect, count: int) -> None:
        step, graphs = self._steps[index], self._graphs
        forward = step.kind.forward_seconds * effect.work * self.growth * count
        seconds = forward + step.kind.backward_seconds * effect.work * self.growth * count
        size, held = effect.size * self.growth, graphs.held[index]
        if effect.split:
            seconds = (seconds + effect.repeats * forward) * (1 + _SPLIT_OVERHEAD)
            size, held = size * chunk_share(step, self.growth), ()
        if index in self._structure.layers and communicates(effect.outcome.moves, None):
            held = ((math.inf, graphs.needed_result_bytes[index]),)
        load.seconds += seconds
        load.forward_seconds += forward
        load.widest_bytes = max(load.widest_bytes, size * graphs.widest_bytes[index])
        for rate, nbytes in held:
            load.held[_rounded_down(rate)] += nbytes * size * count

    def _add_move(self, load: Load, index: int, move: Moved, count: int) -> None:
        step, machine, ranks = self._steps[index], self._machine, self.menu.ranks
        fixed = move.operand is not None and step.kind.operands[move.operand].is_weight
        nbytes = move.nbytes * (1 if fixed else self.growth)
        forward, backward = (
            machine.seconds(way, nbytes, ranks)
            + (way is not Move.NOTHING) * _MOVE_PASSES * nbytes / machine.speeds.bytes_per_second
            for way in move[:2]
        )
        load.seconds += (forward + backward) * count
        load.forward_seconds += forward * count
        load.moved_bytes += nbytes * count
        value = None if move.operand is None else step.values[move.operand]
        if move.forward is Move.GATHER and move.shared_as and value in self._graphs.saved:
            load.held[math.inf] += nbytes * (1 - 1 / ranks) * count


def _rounded_down(rate: float) -> float:
    if not 0 < rate < math.inf:
        return rate
    return float(_RATE_STEP ** math.floor(math.log(rate, _RATE_STEP)))
