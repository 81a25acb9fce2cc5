"""Finds the fastest layout within a budget, by bounding and pricing.

The program of a scheme gives its best choice, with seconds that nothing in the scheme can beat.
The planner then prices that choice's activations, the choice is excluded, and the program gives the
next. When no bound is below the best price, that price is the optimum. Pricing takes long on a
large model, so the number of prices is limited, and the result says how much may be left to gain.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ..distributed.sizes import Buffers
from ..plan import Planner, Trial
from .flow import Flow
from .graphs import Graphs
from .levels import Scheme, Sizes
from .loads import Loads
from .machine import Machine
from .menu import Choice, Menu
from .optimizer import OptimizerCosts
from .program import PlanCost, Program, Solved
from .structure import Structure

_PRICED_OPS = 4000
_PRICES = range(2, 9)
_SOLVES_PER_PRICE = 3


class Result(NamedTuple):
    priced: list[Solved]
    """The best of each scheme, best first."""
    bounds: dict[Scheme, float]
    """For the choices of each scheme that were not priced. Infinite if none can fit."""


class _Activations:
    """One choice's plans, each made when it is first needed."""

    def __init__(self, planner: Planner, buffer_bytes: int) -> None:
        self.planner, self._buffer_bytes = planner, buffer_bytes
        graph = planner.graph
        self._plain_seconds = sum(op.seconds for op in graph.ops) + sum(
            s.seconds for s in graph.stages
        )
        self.keep_all = self._point(planner.keep_all)
        self.searched = False
        """Whether the planner has had to look beyond keeping everything."""

    def _point(self, trial: Trial) -> PlanCost:
        return self._beside(trial.price.peak_bytes, trial.price.seconds)

    def _beside(self, peak_bytes: int, seconds: float) -> PlanCost:
        return PlanCost(peak_bytes + self._buffer_bytes, max(0.0, seconds - self._plain_seconds))

    @cached_property
    def smallest(self) -> PlanCost:
        self.searched = True
        return self._point(self.planner.smallest)

    @cached_property
    def frontier(self) -> list[PlanCost]:
        return [self._beside(*point[:2]) for point in self.planner.frontier]


@dataclass
class _Branch:
    scheme: Scheme
    bound: Solved | None
    scouts: bool
    """It skips choices that differ only in their layers, whose prices are mostly alike."""
    excluded: list[Choice] = field(default_factory=list)


class Search:
    def __init__(
        self,
        flow: Flow,
        rows: int,
        machine: Machine,
        optimizer: OptimizerCosts,
        split: bool,
        activations: bool,
    ) -> None:
        """``rows`` is the batch of all ranks together."""
        self.structure, self._graphs = Structure(flow), Graphs(flow)
        self._flow, self._rows, self.machine, self.optimizer = flow, rows, machine, optimizer
        self._split, self._activations = split and activations, activations
        self.tolerance = 1e-3
        """A gain of less than this share is not looked for."""
        self._loads: dict[int, Loads] = {}
        self._plans: dict[object, _Activations] = {}
        self.most_prices: float = min(
            max(_PRICED_OPS // len(flow.tape.ops), _PRICES[0]), _PRICES[-1]
        )

    def loads(self, tensor: int) -> Loads:
        if tensor not in self._loads:
            growth = self._rows * tensor / self.machine.ranks / self._flow.rows
            menu = Menu(self.structure, tensor, self._split)
            self._loads[tensor] = Loads(menu, self._graphs, self.machine, growth)
        return self._loads[tensor]

    def fastest(self, schemes: Sequence[Scheme], usable_bytes: float) -> Result:
        def solve(program: Program) -> Solved | None:
            return program.fastest(usable_bytes)

        def price(bound: Solved) -> Solved | None:
            return self.price(bound.scheme, bound.choice, usable_bytes, bound.seconds)

        return self._best(schemes, solve, price, timed=True)

    def smallest(self, schemes: Sequence[Scheme]) -> Solved:
        def price(bound: Solved) -> Solved | None:
            plans = self._plans_for(bound.scheme, bound.choice)
            program = self._program(bound.scheme, bound.choice)
            program.use([plans.smallest if self._activations else plans.keep_all])
            return program.smallest()

        return self._best(schemes, Program.smallest, price, timed=False).priced[0]

    def price(
        self, scheme: Scheme, choice: Choice, usable_bytes: float, bound_seconds: float = 0.0
    ) -> Solved | None:
        """The choice with its best levels and plan."""

        def using(frontier: Sequence[PlanCost]) -> Solved | None:
            program = self._program(scheme, choice)
            program.use(frontier)
            return program.fastest(usable_bytes)

        plans = self._plans_for(scheme, choice)
        kept = using([plans.keep_all])
        if not self._activations or (kept and kept.seconds * (1 - self.tolerance) <= bound_seconds):
            return kept
        return using(plans.frontier) if using([plans.smallest]) else kept

    def _best(
        self,
        schemes: Sequence[Scheme],
        solve: Callable[[Program], Solved | None],
        price: Callable[[Solved], Solved | None],
        timed: bool,
    ) -> Result:
        def figure(solved: Solved | None) -> float:
            return math.inf if solved is None else solved.seconds if timed else solved.peak_bytes

        def bounded(scheme: Scheme, excluded: Iterable[Choice], scouts: bool) -> Solved | None:
            program = self._program(scheme)
            program.relax(self._activations, timed)
            for choice in excluded:
                program.exclude(choice, with_any_dims=scouts)
            return solve(program)

        def urgency(branch: _Branch) -> tuple[bool, bool, float]:
            """Each size of tensor-parallel group gets a turn before any gets a second."""
            return not branch.scouts, turns[branch.scheme.mesh.tensor] > 0, figure(branch.bound)

        firsts = {scheme: bounded(scheme, (), False) for scheme in schemes}
        branches = [_Branch(*pair, scouts) for pair in firsts.items() for scouts in (True, False)]
        priced: dict[Scheme, Solved] = {}
        seen: set[object] = set()
        turns: Counter[int] = Counter()
        searches = 0
        while turns.total() < _SOLVES_PER_PRICE * self.most_prices:
            best = min(map(figure, priced.values()), default=math.inf)
            spent = searches >= self.most_prices
            candidates = [
                branch
                for branch in branches
                if branch.bound and figure(branch.bound) < best * (1 - self.tolerance)
                if not spent or _key(branch.scheme, branch.bound.choice) in seen
            ]
            if not candidates:
                break
            branch = min(candidates, key=urgency)
            assert branch.bound is not None
            scheme, choice = branch.scheme, branch.bound.choice
            turns[scheme.mesh.tensor] += 1
            solved = price(branch.bound)
            if (key := _key(scheme, choice)) not in seen:
                seen.add(key)
                searches += self._plans[key].searched or not timed
            if solved and figure(solved) < figure(priced.get(scheme)):
                priced[scheme] = solved
            branch.excluded.append(choice)
            branch.bound = bounded(scheme, branch.excluded, branch.scouts)
        exact = ((branch.scheme, branch.bound) for branch in branches if not branch.scouts)
        bounds = {scheme: figure(bound) - (bound.gap if bound else 0) for scheme, bound in exact}
        return Result(sorted(priced.values(), key=figure), bounds)

    def _program(self, scheme: Scheme, choice: Choice | None = None) -> Program:
        loads = self.loads(scheme.mesh.tensor)
        return Program(loads, scheme, self.machine, self.optimizer, self.tolerance, choice)

    def planner_for(self, scheme: Scheme, choice: Choice) -> Planner:
        return self._plans_for(scheme, choice).planner

    def _plans_for(self, scheme: Scheme, choice: Choice) -> _Activations:
        if (key := _key(scheme, choice)) not in self._plans:
            loads = self.loads(scheme.mesh.tensor)
            units = self._units(scheme, choice) if scheme.uses_fsdp else None
            graph = self._graphs.graph(loads.menu.effects(choice), loads.growth, units)
            lagging = max((unit.lagging_bytes for unit in (units or [])[1:]), default=0)
            planner = Planner(replace(graph, links=self.machine.links))
            self._plans[key] = _Activations(planner, lagging)
        return self._plans[key]

    def _units(self, scheme: Scheme, choice: Choice) -> list[Buffers]:
        """With the buffers of the level and the group that need the most."""
        dims = self.loads(scheme.mesh.tensor).menu.dims_of(choice)
        # The quantiser's working memory is within what gloo's copies would take.
        copies = self.machine.device.type == "cpu" or scheme.quantized
        ranks, units = min(2, scheme.mesh.shard), []
        for number, unit in enumerate(self._flow.units):
            own = ((n, dims.get(self.structure.first_of[n])) for n in unit.weights)
            sizes = [Sizes.of(self._flow.weights[n], dim, scheme.mesh.tensor) for n, dim in own]
            whole = round(sum(size.compute for size in sizes))
            reduction = round(sum(size.reduction for size in sizes))
            units.append(Buffers(ranks, whole, reduction, 0, resident=not number, gloo=copies))
        return units


def _key(scheme: Scheme, choice: Choice) -> object:
    """Equal for schemes whose activations and buffers are."""
    return choice, scheme.mesh.tensor, scheme.mesh.shard > 1, scheme.uses_fsdp, scheme.quantized
