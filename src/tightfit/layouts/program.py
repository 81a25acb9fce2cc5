"""One scheme's choices as a mixed-integer program, under one peak.

Each region has one option, each layer one dimension, and each class of blocks a count for every
level. The products of those are linear again through variables whose sums are the factors.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .levels import Level, LevelCost, Levels, Scheme
from .linear import Linear, Sum, total
from .loads import Load, Loads
from .machine import Machine
from .menu import Choice
from .optimizer import OptimizerCosts

T = TypeVar("T")

_HIDING_SHARE = {True: 0.9, False: 0.6}
"""Of compute, with FSDP2 and with DDP, which has only backward to hide in."""
_TIE_BREAK = 1e-3


class PlanCost(NamedTuple):
    """A plan for the activations."""

    peak_bytes: float
    extra_seconds: float


class Solved(NamedTuple):
    seconds: float
    peak_bytes: float
    scheme: Scheme
    choice: Choice
    levels: tuple[Mapping[Level, int], ...]
    """For each class of units."""
    extra_seconds: float
    stepping: bool
    """The peak is in the optimizer's step."""
    gap: float
    """What the solver may have left of the figure that it minimised."""


class Program:
    """With a ``choice`` and its ``frontier`` it gives a price, and without them a bound."""

    def __init__(
        self,
        loads: Loads,
        scheme: Scheme,
        machine: Machine,
        optimizer: OptimizerCosts,
        tolerance: float,
        choice: Choice | None = None,
    ) -> None:
        self._tolerance = tolerance
        self._loads, self._scheme, self._machine = loads, scheme, machine
        self.linear = Linear()
        menu, self._structure = loads.menu, loads.menu.structure
        options, dims = menu.options, list(menu.dims.values())
        if choice:
            options, dims = [[option] for option in choice.regions], [[dim] for dim in choice.dims]
        self._regions = [self._one_of(own) for own in options]
        for region, picks in zip(self._structure.regions, self._regions, strict=True):
            if region.crosses and scheme.uses_fsdp:
                self.linear.equal(total(x for option, x in picks.items() if option.split), 0)
        self._dims = dict(zip(menu.dims, map(self._one_of, dims), strict=True))
        self._chosen: list[tuple[Sum, Load]] = []
        self._factors: list[list[tuple[Sum, Load]]] = []
        self._place_layers()

        flow = self._structure.flow
        weight_bytes = max(1, sum(math.prod(w.shape) * w.itemsize for w in flow.weights))
        self._unit_bytes = weight_bytes / (scheme.mesh.shard * scheme.mesh.tensor)
        self._unit_seconds = sum(max(load.seconds for _, load in f) for f in self._factors) or 1.0
        self._peak = self.linear.amount(self._unit_bytes)
        self._compute = total(x * load.seconds for x, load in self._chosen)
        self._extra = total([])
        self.counts: list[dict[Level, Sum]] = []
        self._place_weights(optimizer)

    def _one_of(self, options: Iterable[T]) -> dict[T, Sum]:
        picks = {option: self.linear.count() for option in options}
        self.linear.equal(total(picks.values()), 1)
        return picks

    def _marginal(self, pairs: Iterable[tuple[T, Sum]], sums: Mapping[T, Sum]) -> None:
        parts = defaultdict(list)
        for key, amount in pairs:
            parts[key].append(amount)
        for key, expected in sums.items():
            self.linear.equal(total(parts[key]), expected)

    def _place_layers(self) -> None:
        linear, loads, entries = self.linear, self._loads, []
        for picks, table in zip(self._regions, loads.regions, strict=True):
            self._factors.append([(x, table[option]) for option, x in picks.items()])
        for layer, by_entry in loads.joints:
            sides: Sequence[Mapping[Any, Sum]] = (
                self._regions[layer.source],
                self._dims[layer.weight],
                self._regions[layer.target],
            )
            possible = (e for e in by_entry if all(map(operator.contains, sides, e)))
            entries.append({entry: linear.amount() for entry in possible})
            for at, side in enumerate(sides):
                self._marginal(((entry[at], y) for entry, y in entries[-1].items()), side)
            self._factors.append([(y, by_entry[entry]) for entry, y in entries[-1].items()])
        self._factors = list(filter(None, self._factors))
        self._chosen = [pair for factor in self._factors for pair in factor]
        for load, needs in loads.shared:
            self._chosen.append((paid := linear.amount(), load))
            for joint, own in needs:
                linear.at_most(total(entries[joint].get(entry, 0) for entry in own), paid)

    def _place_weights(self, optimizer: OptimizerCosts) -> None:
        linear, flow = self.linear, self._structure.flow
        levels = Levels(self._scheme, self._machine, optimizer)
        costs, largest = [], linear.amount(self._unit_bytes)
        for number, units in enumerate(self._structure.classes):
            root, size = not number, len(units)
            counts = {
                level: linear.count(size) for level in self._scheme.levels(self._machine, root)
            }
            linear.equal(total(counts.values()), size)
            self.counts.append(counts)
            costs += [(n, levels.of_unit(level, root)) for level, n in counts.items()]
            any_whole = linear.count()
            linear.at_most(counts[Level.REPLICATED], any_whole * size)
            for weight in flow.units[units[0]].weights:
                dims = self._dims.get(weight, {None: total([1])})
                amounts = {(dim, level): linear.amount() for dim in dims for level in counts}
                self._marginal(((k[1], m) for k, m in amounts.items()), counts)
                self._marginal(
                    ((k[0], m) for k, m in amounts.items()), {d: x * size for d, x in dims.items()}
                )
                for (dim, level), amount in amounts.items():
                    cost = levels.of_weight(flow.weights[weight], dim, level, root)
                    costs.append((amount, cost))
                    used = dims[dim] + any_whole - 1 if level is Level.REPLICATED else dims[dim]
                    if optimizer.largest_bytes:
                        linear.at_most(used * cost.stepped_bytes, largest)

        def summed(part: Callable[[LevelCost], float]) -> Sum:
            return total(amount * part(cost) for amount, cost in costs)

        self._link, self._local = (
            summed(lambda c: c.link_seconds),
            summed(lambda c: c.local_seconds),
        )
        resting, stepped = summed(lambda c: c.resting_bytes), summed(lambda c: c.stepped_bytes)
        resting += flow.buffer_bytes + flow.tape.outside_bytes * self._loads.growth
        self._base = resting + summed(lambda c: c.lasting_bytes)
        self._stepping = (
            resting + stepped * optimizer.every_bytes + largest * optimizer.largest_bytes
        )
        linear.at_most(self._stepping, self._peak)

    def use(self, frontier: Sequence[PlanCost]) -> None:
        picks = self._one_of(frontier)
        self._extra = total(x * point.extra_seconds for point, x in picks.items())
        self._activations = total(x * point.peak_bytes for point, x in picks.items())
        self.linear.at_most(self._base + self._activations, self._peak)

    def relax(self, droppable: bool, timed: bool) -> None:
        """Let any part of the saved bytes be recomputed or offloaded, each at its least cost."""
        linear, by_rate = self.linear, defaultdict(list)
        for x, load in self._chosen:
            for rate, nbytes in load.held.items():
                by_rate[rate if timed or math.isinf(rate) else 0.0].append(x * nbytes)
        held, extra = [], []
        for rate, parts in sorted(by_rate.items()):
            held.append(total(parts))
            if droppable and math.isfinite(rate):
                dropped = linear.amount(self._unit_bytes)
                linear.at_most(dropped, held[-1])
                held.append(dropped * -1)
                extra.append(dropped * rate)
        forward = total(x * load.forward_seconds for x, load in self._chosen)
        for link in self._machine.links if droppable else ():
            away = linear.amount(self._unit_bytes)
            linear.at_most(away, link.capacity_bytes)
            held.append(away * -1)
            if timed:
                stall = linear.amount(self._unit_seconds)
                linear.at_most(away * (1 / link.out_bytes_per_second), forward + stall)
                extra += [stall, away * (2 * link.tax_seconds_per_byte)]
        self._extra, self._activations = total(extra), total(held)
        linear.at_most(self._base + self._activations, self._peak)
        for factor in self._factors:
            widest = total(x * load.widest_bytes for x, load in factor)
            linear.at_most(self._base + widest * 2, self._peak)

    def exclude(self, choice: Choice, with_any_dims: bool) -> None:
        picks = [own[option] for own, option in zip(self._regions, choice.regions, strict=True)]
        if not with_any_dims:
            picks += [own[dim] for own, dim in zip(self._dims.values(), choice.dims, strict=True)]
        self.linear.at_most(total(picks), len(picks) - 1)

    def fastest(self, usable_bytes: float) -> Solved | None:
        linear, fsdp = self.linear, self._scheme.uses_fsdp
        hidden = 0.0 if fsdp and self._machine.device.type == "cpu" else self._machine.hidden
        exposed = linear.amount(self._unit_seconds)
        linear.at_most(self._link * (1 - hidden), exposed)
        linear.at_most(self._link - self._compute * _HIDING_SHARE[fsdp], exposed)
        linear.at_most(self._peak, usable_bytes)
        seconds = self._compute + self._local + exposed + self._extra
        unit = self._unit_seconds * _TIE_BREAK
        # The peak would otherwise be any figure that fits.
        return self._solve(
            seconds + self._peak * (_TIE_BREAK**2 * unit / self._unit_bytes), unit, seconds
        )

    def smallest(self) -> Solved | None:
        """It reads no seconds, so another run finds the same."""
        others = total(
            x * (load.moved_bytes + load.widest_bytes + sum(load.held.values()))
            for x, load in self._chosen
        )
        objective = self._peak + others * _TIE_BREAK
        return self._solve(objective, self._unit_bytes * _TIE_BREAK, total([math.inf]))

    def _solve(self, objective: Sum, unit: float, seconds: Sum) -> Solved | None:
        solution = self.linear.minimize(objective, unit, self._tolerance)
        if solution is None:
            return None

        def picked(picks: Mapping[T, Sum]) -> T:
            return max(picks, key=lambda option: solution[picks[option]])

        choice = Choice(tuple(map(picked, self._regions)), tuple(map(picked, self._dims.values())))
        counts = tuple({level: round(solution[n]) for level, n in c.items()} for c in self.counts)
        training, stepping = solution[self._base + self._activations], solution[self._stepping]
        return Solved(
            solution[seconds],
            max(training, stepping),
            self._scheme,
            choice,
            counts,
            solution[self._extra],
            stepping > training,
            solution.gap,
        )
