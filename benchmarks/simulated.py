"""What the simulator predicts for the rows of ``gpu.py`` on a described H100. Nothing is run."""

from functools import partial

import torch

import tightfit
from tightfit.layouts.batches import Example
from tightfit.layouts.finding import Wishes, schemes_for, traced
from tightfit.layouts.machine import Machine
from tightfit.layouts.menu import Choice
from tightfit.layouts.optimizer import optimizer_costs
from tightfit.layouts.search import Search
from tightfit.plan.segments import module_blocks
from tightfit.runtime.limits import Limit

from .gpu import CUT, FULL, GIB, llama

_ONE_GPU = tightfit.Cluster(ranks=1, host_bytes_per_second=5e10)


class Step:
    """Each figure is a total peak and its seconds."""

    def __init__(self, rows, length):
        with torch.device("meta"):
            model = llama(FULL)
        ids, machine = (
            torch.zeros(rows, length, dtype=torch.long),
            Machine.described(_ONE_GPU, True),
        )
        wishes = Wishes(True, True, False, 0, None, None)
        flow = traced(model, Example.of({"input_ids": ids, "labels": ids}), machine, wishes)
        costs = optimizer_costs(partial(torch.optim.AdamW, fused=True), machine, live=False)
        self._search = Search(flow, rows, machine, costs, split=True, activations=True)
        [self._scheme], self._ops = schemes_for(machine, rows, wishes), len(flow.tape.ops)

    def by_hand(self, chunked_loss, blocks=0, selective=False):
        search = self._search
        menu, loss = search.loads(1).menu, search.structure.region_of_step[-1]
        regions = (
            own[-1 if chunked_loss and n == loss else 0] for n, own in enumerate(menu.options)
        )
        choice = Choice(tuple(regions), (None,) * len(menu.dims))
        planner = search.planner_for(self._scheme, choice)
        kept = search.price(self._scheme, choice, 2**50)
        own = planner.scheduler.trial(module_blocks(planner.graph)[0].checkpoint(blocks, selective))
        return (
            kept.peak_bytes + own.price.peak_bytes - planner.keep_all.price.peak_bytes,
            kept.seconds + own.price.recompute_seconds,
        )

    def seconds_within(self, nbytes):
        usable = Limit(int(nbytes), on_cuda=True).usable_bytes(self._ops, measured=True)
        return self._search.fastest([self._scheme], usable).priced[0].seconds

    def least_budget(self):
        peak = self._search.smallest([self._scheme]).peak_bytes
        return Limit(None, on_cuda=True).budget_for(int(peak), self._ops)


def rows():
    step, depth = Step(FULL.rows, FULL.length), FULL.config["num_hidden_layers"]
    peak, plain = step.by_hand(chunked_loss=False)
    found = f"{step.seconds_within((1 - CUT) * peak) / plain - 1:+.1%} time"
    yield f"Peak cut by {CUT:.0%}", found, f"plain: {plain:.3f} s, {peak / GIB:.2f} GiB", "+7%"

    (high, plain), (low, _) = step.by_hand(True), step.by_hand(True, depth)
    budget = (high + low) / 2
    mixes = (step.by_hand(True, n, selective) for n in range(depth + 1) for selective in (0, 1))
    best = min(seconds for nbytes, seconds in mixes if nbytes <= budget)
    found = f"{step.seconds_within(budget) / plain - 1:+.1%} time in {budget / GIB:.2f} GiB"
    yield "Midway", found, f"best mix: {best / plain - 1:+.1%}", "half of that"

    short = 2**16
    steps = [Step(1, length) for length in (short, 2 * short)]

    def longest(needs):
        low, high = map(needs, steps)
        return int(short * (1 + (FULL.long_bytes - low) / (high - low)))

    ours, peer = longest(Step.least_budget), longest(lambda own: own.by_hand(True, depth)[0])
    yield "Longest sequence in 40 GiB", f"{ours / peer:.2f} times", f"{peer:,} tokens", "2 times"
