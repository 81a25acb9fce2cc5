"""Solvers that write checkpoint annotations. They propose, and the simulator prices."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

from ..errors import BudgetError
from ..options import parse_budget
from ..plan import Planner, Trial
from ..plan.blocks import blocks_of_trial, trial_of_blocks
from ..plan.chen import chen_runs
from ..plan.rotor import as_chain, rotor_schedules
from ..plan.segments import Segments
from ..runtime.limits import resolve_limit
from ..runtime.needs import STEPPING_PLACE, Need, peak_place
from .annotations import DEEPEST, write_checkpoints
from .costs import Costs
from .stages import boundaries, linearise

_SMALLEST_TRIED = 6
_NEIGHBOURS_TRIED = 3
"""Rotor's own model of memory orders its schedules only roughly."""
_PLANNER_TARGETS = (1.0, 0.9, 0.75, 0.5)
"""Shares of the room to plan for. Regions are coarser than a plan, and may need more or less."""


@dataclass(frozen=True)
class Solution:
    """What the simulator predicts for the annotations that a solver has written."""

    peak_bytes: int
    """With the weights, the gradients and the optimizer's state."""
    plain_peak_bytes: int
    recompute_share: float
    """The time that recompute takes, over that of one forward pass."""
    regions: int


class _Candidate(NamedTuple):
    spans: Sequence[range]
    """The operators of each region."""
    trial: Trial

    @property
    def peak_bytes(self) -> int:
        return self.trial.price.peak_bytes


_Proposer = Callable[[Costs, float], Iterable[_Candidate | None]]


def chen(costs: Costs, budget: int | float | str = "min") -> Solution:
    """Annotate the module by Chen's square-root heuristic. It aims at memory, not at a budget.

    Raises:
        BudgetError: Its result does not fit. The annotations are left as they were.
    """
    return _solve(costs, budget, _chen, aims_at_memory=True)


def rotor(costs: Costs, budget: int | float | str) -> Solution:
    """Annotate the module with Rotor's fastest nested checkpoints that fit the budget.

    Raises:
        BudgetError: None fit. The annotations are left as they were.
    """
    return _solve(costs, budget, _rotor)


def plan(costs: Costs, budget: int | float | str) -> Solution:
    """As ``rotor``, with tightfit's planner too, whose regions also reach inside a stage."""
    return _solve(costs, budget, lambda *problem: [*_rotor(*problem), *_planned(*problem)])


def _solve(
    costs: Costs, budget: object, propose: _Proposer, aims_at_memory: bool = False
) -> Solution:
    if not isinstance(costs, Costs):
        raise TypeError(
            f"Expected the module's costs, not {type(costs).__name__}. "
            "Pass tightfit.fx.profile(module, example)."
        )
    if tuple(costs.module.graph.nodes) != costs.nodes:
        raise ValueError("The graph has changed since it was profiled. Profile it again.")
    graph, limit = (
        costs.graph,
        resolve_limit(parse_budget(budget), costs.device, costs.weight_bytes),
    )
    usable = limit.usable_bytes(len(graph.ops), measured=True)
    plain = _priced(costs, [])
    assert plain is not None
    # A target of nothing asks for the smallest.
    target = 0 if limit.minimal else usable
    proposed = list(filter(None, propose(costs, target))) if graph.stages else []
    candidates = (proposed or [plain]) if aims_at_memory else [plain, *proposed]

    best = min(candidates, key=lambda candidate: candidate.peak_bytes)
    need = Need(best.peak_bytes, peak_place(graph, best.trial))
    if (need := max(need, Need(costs.stepping_bytes, STEPPING_PLACE))).nbytes > usable:
        assert limit.budget_bytes is not None
        remedy = "Raise the budget, shrink the batch, or use tightfit.apply, which can go lower."
        minimum = limit.budget_for(need.nbytes, len(graph.ops))
        raise BudgetError(limit.budget_bytes, minimum, need.place, remedy)
    most_bytes = best.peak_bytes if limit.minimal or aims_at_memory else usable
    fitting = (candidate for candidate in candidates if candidate.peak_bytes <= most_bytes)
    best = min(fitting, key=lambda candidate: candidate.trial.price.seconds)

    positions = boundaries(costs) | {len(graph.ops): len(costs.nodes) - 1}
    write_checkpoints(
        costs.nodes, [range(positions[s.start], positions[s.stop]) for s in best.spans]
    )
    forward_seconds = sum(op.seconds for op in graph.ops) or math.inf
    return Solution(
        max(best.peak_bytes, costs.stepping_bytes),
        max(plain.peak_bytes, costs.stepping_bytes),
        best.trial.price.recompute_seconds / forward_seconds,
        len(best.spans),
    )


def _priced(costs: Costs, spans: Sequence[range]) -> _Candidate | None:
    trial = trial_of_blocks(costs.graph, spans)
    return _Candidate(spans, trial) if trial else None


def _spans(stages: Segments, runs: Iterable[range]) -> list[range]:
    return [range(stages.starts[run.start], stages.starts[run.stop]) for run in runs]


def _chen(costs: Costs, target_bytes: float) -> list[_Candidate | None]:
    stages = linearise(costs)
    chain = as_chain(stages, [op.seconds for op in costs.graph.ops])
    return [_priced(costs, _spans(stages, runs)) for runs in chen_runs(chain)]


def _rotor(costs: Costs, target_bytes: float) -> list[_Candidate | None]:
    stages = linearise(costs)
    schedules = rotor_schedules(stages, [op.seconds for op in costs.graph.ops])
    family = [_spans(stages, s.checkpoints) for s in schedules if s.depth <= DEEPEST]
    return _searched(costs, family, target_bytes)


def _planned(costs: Costs, target_bytes: float) -> list[_Candidate | None]:
    graph, found = costs.graph, []
    planner, base = Planner(graph), graph.backward_base_bytes
    for share in _PLANNER_TARGETS if target_bytes else ():
        trial = planner.plan(int(base + share * (target_bytes - base))) or planner.smallest
        spans = blocks_of_trial(graph, trial, boundaries(costs))
        # The last regions are the first to go, since their values are held for the shortest time.
        family = [spans[:count] for count in range(len(spans), 0, -1)]
        found += _searched(costs, family, target_bytes, smallest=False)
    return found


def _searched(
    costs: Costs, family: Sequence[Sequence[range]], target_bytes: float, smallest: bool = True
) -> list[_Candidate | None]:
    """Price the members, listed from small to fast, that come nearest to the target."""
    tried: set[int] = set()

    @cache
    def member(number: int) -> _Candidate | None:
        tried.add(number)
        return _priced(costs, family[number])

    def too_large(number: int) -> bool:
        return (candidate := member(number)) is not None and candidate.peak_bytes > target_bytes

    numbers = range(len(family))
    edge = bisect_left(numbers, True, key=too_large) if target_bytes else 0
    tried.update(numbers[edge : edge + _NEIGHBOURS_TRIED])
    if smallest and not (edge and member(edge - 1)):
        list(islice(filter(None, map(member, numbers)), _SMALLEST_TRIED))
    return [member(number) for number in sorted(tried)]
