import random
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import tightfit
from benchmarks.graphs import rotor_matches
from graphs import UNIT, optimal_recompute_seconds, random_graph
from tightfit.graph import (
    Extent,
    Graph,
    Link,
    Op,
    Plan,
    Span,
    Split,
    Stage,
    Timeline,
    Transfer,
    Value,
    ancestry,
)
from tightfit.plan import InvalidPlanError, Planner, check, revised_chunks
from tightfit.plan.mincut import MinCut
from tightfit.plan.rotor import rotor_choices
from tightfit.plan.schedule import FORWARD, NEVER, Choices, Scheduler, TooManyReplaysError
from tightfit.plan.segments import module_blocks
from tightfit.plan.simulator import Simulator


def budgets(planner, count):
    low, high = planner.smallest.price.peak_bytes, planner.keep_all.price.peak_bytes
    return np.linspace(low, high, count).astype(int).tolist()


@pytest.mark.parametrize("seed", range(150))
def test_any_choices_give_a_valid_plan_whose_peak_the_checker_confirms(seed):
    rng = random.Random(seed)
    graph = random_graph(seed, rng.randint(1, 25), links=True)
    graph = replace(graph, links=(graph.links[1],) * 2)
    if graph.stages and seed % 2:
        offloaded = {root: 0 for root in graph.roots if rng.random() < 0.5}
        graph = replace(graph, restart=True, offloaded=offloaded)
    starts = [FORWARD, FORWARD, 0, 0, NEVER, rng.randrange(len(graph.stages) + 1)]
    choices = Choices(
        [rng.choice(starts) for _ in graph.values],
        {value: rng.randrange(2) for value in range(len(graph.values)) if rng.random() < 0.5},
        rng.choice([0, 12 * UNIT, 2**40]),
    )
    trial = Scheduler(graph).trial(choices)
    assert check(graph, trial.plan) == trial.price.peak_bytes


@pytest.mark.parametrize(
    ("seed", "links", "restart"), list(product(range(8), *[[False, True]] * 2))
)
def test_plans_fit_and_a_tighter_budget_never_gives_a_higher_peak(seed, links, restart):
    graph = replace(random_graph(seed, 40, links), restart=restart)
    planner = Planner(graph)
    peaks = []
    for budget in budgets(planner, 25):
        trial = planner.plan(budget)
        peaks.append(check(graph, trial.plan, budget))
    assert peaks == sorted(peaks)
    assert planner.plan(UNIT) is None


@pytest.mark.parametrize("seed", range(4))
def test_plans_are_deterministic(seed):
    graph = random_graph(seed, 60, links=True)
    budget = budgets(Planner(graph), 4)[1]
    first, second = (list(Planner(graph).plan(budget).plan.steps()) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("seed", range(6))
def test_the_smallest_peak_does_not_depend_on_measured_seconds(seed):
    graph, rng = random_graph(seed, 60, links=seed % 2), random.Random(seed)
    noisy = replace(graph, ops=tuple(replace(op, seconds=rng.random()) for op in graph.ops))
    assert Planner(graph).smallest.price.peak_bytes == Planner(noisy).smallest.price.peak_bytes


@pytest.mark.parametrize("seed", range(10))
def test_never_worse_than_block_selective_or_rotor_checkpointing(seed):
    graph = random_graph(seed, 60)
    planner, (blocks,) = Planner(graph), module_blocks(graph)
    peers = [blocks.checkpoint(n, s) for n in range(len(blocks) + 1) for s in (False, True)]
    peers += rotor_choices(blocks, [op.seconds for op in graph.ops])
    for choices in peers:
        try:
            peer = Scheduler(graph).trial(choices).price
        except TooManyReplaysError:
            continue
        assert planner.plan(peer.peak_bytes).price.seconds <= peer.seconds + 1e-12


def test_small_graphs_come_close_to_the_exact_optimum():
    gaps = []
    for seed in range(30):
        graph = random_graph(seed, 7, hazards=False)
        planner = Planner(graph)
        for budget in sorted(set(budgets(planner, 5))):
            price = planner.plan(budget).price
            best = optimal_recompute_seconds(graph, budget)
            gaps.append((price.recompute_seconds - best) / price.seconds)
    assert min(gaps) > -1e-9, "the planner beat the optimum, so the simulator undercounts"
    assert np.mean(np.array(gaps) < 1e-9) >= 0.9
    assert np.mean(gaps) < 0.01


@pytest.mark.parametrize("seed", range(10))
def test_min_cut_equals_brute_force(seed):
    graph, price = random_graph(seed, 8), 2e-9 * (1 + seed % 3)
    options = [n for n, v in enumerate(graph.values) if v.producer is not None and v.storable]

    def cost(stored):
        ops = ancestry(graph.ops, graph.values, graph.saved, stored)
        used = stored & {*graph.saved, *(value for op in ops for value in graph.ops[op].reads)}
        seconds = sum(graph.ops[op].seconds for op in ops)
        return seconds + price * sum(graph.values[value].nbytes for value in used)

    masks = product([False, True], repeat=len(options))
    best = min(cost({v for v, on in zip(options, mask, strict=True) if on}) for mask in masks)
    hold_from = MinCut(graph, ()).solve(price).hold_from
    assert cost({v for v in options if hold_from[v] == FORWARD}) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_rotor_equals_brute_force(seed):
    assert all(rotor_matches(seed, 2 + seed % 5))


def test_a_long_chain_is_recomputed_more_than_once_to_reach_its_minimum():
    size = 64
    values = tuple(Value(UNIT, n, min(n + 1, size - 1), n) for n in range(size))
    ops = tuple(Op("op", (n - 1,) if n else (), (n,), 1e-3, 2 * UNIT) for n in range(size))
    stages = tuple(Stage("Node", n, (n,), 1e-3, 0, 0, 0) for n in reversed(range(size)))
    smallest = Planner(Graph(ops, values, stages)).smallest.price
    assert smallest.peak_bytes <= 8 * UNIT  # Recomputing once needs about 2 * sqrt(64) values.
    assert smallest.recompute_seconds > size * 1e-3


def two_transfers():
    """Two values of a second's transfer each, made at 1 s and 2 s and read by the last stage."""
    values = (Value(100, 0, 0, 0), Value(100, 1, 1, 1))
    ops = (Op("a", (), (0,), 1.0, 100), Op("b", (), (1,), 1.0, 100))
    stages = (Stage("x", 1, (), 0.5, 0, 0, 0), Stage("y", 0, (0, 1), 1.0, 0, 0, 0))
    graph = Graph(ops, values, stages, links=(Link("slow", 100, 100, 200),) * 2)
    spans = [Span(0, 0, 1), Span(1, 1, 1), Span(0, 2, 5), Span(1, 2, 5)]
    offloads = [Transfer(0, 0, 0, 1), Transfer(1, 0, 1, 1)]
    prefetches = [Transfer(0, 0, 2, 4), Transfer(1, 0, 2, 4)]
    return graph, Plan(Timeline(graph, [[], []]), spans, offloads, prefetches)


def test_transfers_queue_per_link():
    graph, plan = two_transfers()
    # Out: the first copy hides and the second does not. In: two in a row behind 0.5 s of compute.
    assert Simulator(graph).price(plan).stall_seconds == pytest.approx(1.0 + 1.5)
    for copies in (plan.offloads, plan.prefetches):
        copies[1] = copies[1]._replace(link=1)
    assert Simulator(graph).price(plan).stall_seconds == pytest.approx(1.0 + 0.5)


def test_the_checker_rejects_broken_plans():
    graph, plan = two_transfers()
    assert check(graph, plan) == 200
    early = [*plan.spans[:3], Span(1, 2, 4)]
    sooner = [plan.prefetches[0], Transfer(1, 0, 2, 2)]
    late = [plan.prefetches[0], Transfer(1, 0, 2, 6)]
    small = replace(graph, links=(Link("small", 1, 1, 100),))
    roots = replace(graph, values=tuple(replace(v, producer=None) for v in graph.values))
    for arguments, problem in [
        ((graph, plan, 199), "over the budget"),
        ((graph, replace(plan, spans=early, prefetches=sooner)), "after its release"),
        ((graph, replace(plan, prefetches=late)), "before it arrives"),
        ((graph, replace(plan, offloads=plan.offloads[:1])), "cannot be prefetched"),
        ((small, plan), "over capacity"),
        ((roots, replace(plan, offloads=[])), "lost too early"),
    ]:
        with pytest.raises(InvalidPlanError, match=problem):
            check(*arguments)


@pytest.mark.parametrize("seed", range(10))
def test_chunks_grow_with_the_budget_until_the_region_runs_whole(seed):
    planner = Planner(random_graph(seed, 20))
    extent = Extent(512, 4, 3 * UNIT // 4, UNIT // 2, UNIT // 4, 0, UNIT, 1e-4)
    splits = [Split((0,), 10, extent, chunk_rows=4, repeats=True)]
    lowest = planner.smallest.price.peak_bytes
    ladder = range(lowest, lowest + 2 * extent.whole_bytes, extent.whole_bytes // 10)
    chosen = [revised_chunks(planner, splits, budget, 0)[0] for budget in ladder]
    chunks = chosen[: chosen.index(None)]
    assert chunks == sorted(chunks) and extent.least_rows <= chunks[0] < chunks[-1]
    assert not any(chosen[len(chunks) :])
    for budget, rows in zip(ladder, chunks, strict=False):
        assert (rows - extent.least_rows) * extent.row_bytes <= budget


def test_planning_and_code_generation_do_not_import_torch():
    script = (
        "import sys, types;"
        "package = sys.modules['tightfit'] = types.ModuleType('tightfit');"
        "package.__path__ = [sys.argv[1]];"
        "import tightfit.plan, tightfit.codegen;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, Path(tightfit.__file__).parent], check=True)
