"""Lengths, routings and branches that change from step to step."""

import copy
import gc
import random

import pytest
import torch
import transformers as hf
from torch import nn

import tightfit
from helpers import WIDTH, Net, allocator_peak, assert_same_training, batch, minimum_bytes, site_of
from test_models import SIZES
from tightfit.graph import scaled
from tightfit.runtime import atlas

pytestmark = pytest.mark.sampled

LONGEST = 2048


def of_rows(rows):
    def step(model):
        loss = model(batch(rows))
        loss.backward()
        return loss

    return step


def in_turn(steps):
    """One step that does each of `steps` in turn, for each model on its own."""

    def step(model):
        model.turn = getattr(model, "turn", -1) + 1
        return steps[model.turn % len(steps)](model)

    return step


def half_of_plain(model, step):
    return allocator_peak(copy.deepcopy(model), step) // 2


def calls(model):
    return tightfit.report(model).calls_by_mode


def assert_within(model, steps, budget):
    for step in steps:
        model.zero_grad()
        assert allocator_peak(model, step) <= budget


@pytest.mark.parametrize("store", ["none", "disk", "host"])
@pytest.mark.parametrize("seed", range(2))
def test_random_lengths_are_exact_planned_and_within_budget(seed, store, request):
    if store == "host":
        request.getfixturevalue("late_host")
    chance, model = random.Random(seed), Net(depth=6)
    steps = [of_rows(chance.randint(LONGEST // 3, LONGEST)) for _ in range(32)]
    budget = half_of_plain(model, of_rows(LONGEST))
    assert_same_training(model, in_turn(steps[:20]), 20, budget=budget, offload=store == "disk")
    assert calls(model)["cautious"] <= 3
    if store != "host":  # Its pinned pool is in the same allocator here.
        assert_within(model, steps[20:], budget)


def test_random_lengths_in_the_least_memory(tightest):
    steps = [of_rows(rows) for rows in (1000, 1000, 900, 1300, 700, 1250)]
    assert calls(assert_same_training(Net(), in_turn(steps), 6, **tightest))["planned"] >= 4


def test_a_slightly_shorter_batch_runs_the_same_code():
    model = Net(depth=6)
    tightfit.apply(model, half_of_plain(model, of_rows(LONGEST)), split=False)
    codes = []
    for rows in (LONGEST, LONGEST, LONGEST - 1, LONGEST - 200):
        model.zero_grad()
        of_rows(rows)(model)
        codes.append(tightfit.report(model).code)
    assert codes[1] is codes[2] is codes[3]


def test_a_batch_four_times_longer_late_in_the_run():
    model = Net(depth=8)
    budget = minimum_bytes(model, of_rows(4 * LONGEST)) * 11 // 10
    tightfit.apply(model, budget)
    for rows in range(LONGEST - 100, LONGEST, 10):
        model.zero_grad()
        of_rows(rows)(model)
    assert_within(model, [of_rows(4 * LONGEST), of_rows(LONGEST), of_rows(4 * LONGEST)], budget)


def test_attention_that_grows_with_the_square_of_the_length():
    torch.manual_seed(0)
    config = hf.LlamaConfig(vocab_size=200, attn_implementation="eager", use_cache=False, **SIZES)
    model = hf.LlamaForCausalLM(config)

    def of_length(length):
        ids = torch.randint(200, (2, length))
        return lambda model: model(input_ids=ids, labels=ids).loss.backward()

    budget = minimum_bytes(model, of_length(400)) * 11 // 10
    tightfit.apply(model, budget)
    for length in (130, 130, 200, 260, 260):
        model.zero_grad()
        of_length(length)(model)
    assert_within(model, map(of_length, (300, 400, 170)), budget)


def test_the_scaled_graph_predicts_the_real_one():
    graphs = []
    for rows in (1000, 1500):
        model = tightfit.apply(Net(), "min", split=False)
        with torch.autocast("cpu"):
            loss = model(batch(rows))
        loss.backward()
        graphs.append(site_of(model).outcome.route.trace.graph(accumulating=False))
    sizes = [[v.nbytes for v in graph.values] for graph in (scaled(graphs[0], 1.5), graphs[1])]
    assert sizes[0] == pytest.approx(sizes[1], abs=4)


def test_the_plans_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(atlas, "_MOST_ROUTES", 3)
    model = tightfit.apply(Net(depth=1), "min")
    gc.collect()
    for power in range(12):
        of_rows(round(10 * 1.3**power))(model)
    assert len(model.forward.controller.atlases["forward"]) == 3


class Experts(nn.Module):
    """Skips the experts that get no rows. Which those are changes with every call."""

    def __init__(self, count=6):
        super().__init__()
        self.router = nn.Linear(WIDTH, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(count)
        )

    def forward(self, hidden):
        scores = self.router(hidden) - 100 * (torch.rand(len(self.experts)) < 0.3)
        weights, chosen = scores.softmax(-1).topk(2)
        weights = weights.clone()
        weights /= weights.sum(-1, keepdim=True)
        result = hidden.clone()
        for number in chosen.unique().tolist():
            rows, slot = torch.where(chosen == number)
            part = self.experts[number](hidden[rows]) * weights[rows, slot, None]
            result.index_add_(0, rows, part)
        return result


@pytest.mark.parametrize(("offload", "split"), [(False, False), (True, False), (False, True)])
def test_a_mixture_of_experts_is_on_a_plan(offload, split):
    torch.manual_seed(0)
    model, step = Net(lambda net, h: net.experts(h), experts=Experts()), of_rows(1024)
    budget = half_of_plain(model, step)
    assert_same_training(model, step, 20, budget=budget, offload=offload, split=split)
    assert calls(model)["planned"] >= 18
    assert site_of(model).outcome.route.trace.backward.complete
    assert len(model.forward.controller.atlases["forward"]) <= 2
    assert_within(model, [step] * 4, budget)


def test_layers_that_are_skipped_at_random():
    def middle(net, hidden):
        return hidden.tanh().sin() if torch.rand(()) < 0.5 else hidden

    model, step = Net(middle, depth=8), of_rows(1024)
    budget = half_of_plain(model, step)
    assert calls(assert_same_training(model, step, 12, budget=budget))["planned"] >= 10
    assert_within(model, [step] * 4, budget)


def test_a_branch_that_stays_gets_a_program_of_its_own():
    model, step = Net(lambda net, h: h.tanh() if net.on else h, on=False), of_rows(1024)
    tightfit.apply(model, half_of_plain(model, step), split=False)
    codes = []
    for number in range(9):
        model.on = number >= 2
        model.zero_grad()
        step(model)
        codes.append(tightfit.report(model).code)
    assert codes[-1] is codes[-2] and calls(model)["cautious"] == 1


def test_a_call_after_one_that_did_nothing():
    class Skipped(Net):
        def forward(self, hidden):
            return super().forward(hidden) if self.turn % 2 else hidden[0, 0]

    def step(model):
        x = batch().requires_grad_()
        model(x).backward()
        return x.grad

    assert_same_training(Skipped(), in_turn([step]), 4, budget="min")
