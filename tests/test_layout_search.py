"""The search for a layout, and layouts as files. None of it needs a process group."""

import copy
import json
import math
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn

import tightfit
from spread import built, cpus, search_for
from tightfit.layouts.finding import Wishes, schemes_for
from tightfit.layouts.levels import Level
from tightfit.layouts.machine import Machine
from tightfit.layouts.menu import Choice
from tightfit.layouts.program import PlanCost, Program
from tightfit.sharded import Axis, Cut

MIB = 2**20
VERSION_1 = Path(__file__).with_name("data") / "layout-1.json"


def enumerated(search, schemes, usable_bytes):
    """The least seconds over every scheme, placement and plan. The solver only fills in levels."""
    best = math.inf
    for scheme in schemes:
        menu = search.loads(scheme.mesh.tensor).menu
        for choice in map(
            Choice._make, product(product(*menu.options), product(*menu.dims.values()))
        ):
            dims = dict(zip(menu.dims, choice.dims, strict=True))
            layers = search.structure.layers.items()
            regions = choice.regions
            if all(menu.of_layer(n, regions[a], dims[w], regions[b]) for n, (w, a, b) in layers):
                solved = search.price(scheme, choice, usable_bytes)
                best = min(best, solved.seconds if solved else math.inf)
    return best


@pytest.mark.parametrize(("rows", "speed"), [(2, 1e8), (16, 1e10)])
def test_the_search_equals_exhaustive_enumeration(rows, speed):
    model, batch = built("mlp", width=128, depth=1, rows=rows, length=64)
    search, schemes = search_for(model, batch, cpus(2, speed), torch.optim.AdamW)
    search.most_prices, search.tolerance = math.inf, 1e-7
    least, answers = search.smallest(schemes).peak_bytes, set()
    for usable in (1.02 * least, 1.3 * least, 10 * least):
        best = search.fastest(schemes, usable).priced[0]
        assert best.seconds == pytest.approx(enumerated(search, schemes, usable), rel=1e-5)
        answers.add(round(best.seconds, 9))
    assert len(answers) > 1


def test_levels_equal_exhaustive_enumeration():
    model, batch = built("llama", depth=3)
    cluster = cpus(4, 1e9, node_size=2, network_bytes_per_second=1e7)
    search, schemes = search_for(model, batch, cluster, torch.optim.AdamW, tensor_ranks=1)
    scheme, loads = schemes[-1], search.loads(1)
    choice = Choice(tuple(own[0] for own in loads.menu.options), (None,) * len(loads.menu.dims))

    def solved(usable_bytes, counts=None):
        program = Program(loads, scheme, search.machine, search.optimizer, 1e-7, choice)
        program.use([PlanCost(0, 0)])
        for own, given in zip(program.counts, counts or (), strict=False):
            for level, count in given.items():
                program.linear.equal(own[level], count)
        return program.fastest(usable_bytes)

    every = [
        solved(1e12, [{root: 1}, {level: blocks.count(level) for level in Level}])
        for root in (Level.REPLICATED, Level.GATHERED)
        for blocks in product(Level, repeat=3)
        if list(blocks) == sorted(blocks)
    ]
    for limit in sorted(1.0001 * own.peak_bytes for own in every)[::4]:
        expected = min(own.seconds for own in every if own.peak_bytes <= limit)
        assert solved(limit).seconds == pytest.approx(expected, rel=1e-6)


def kinds(layout, *ends):
    return [{own.kind for name, own in layout.layers.items() if end in name} for end in ends]


def test_it_finds_megatrons_layout_where_weights_outweigh_activations():
    model, batch = built("llama", width=512, rows=2)
    layout = tightfit.find_layout(model, batch, "1GiB", cpus(2, 1e8))
    assert layout.mesh == (1, 1, 2)
    assert kinds(layout, "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj") == [{"column"}] * 5
    assert kinds(layout, "o_proj", "down_proj") == [{"row"}] * 2


def test_placements_come_from_the_flow_and_not_from_names():
    class Misnamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.down_proj = nn.Parameter(torch.randn(512, 2048))
            self.up_proj = nn.Linear(2048, 512)

        def forward(self, rows):
            return self.up_proj((rows @ self.down_proj).tanh())

    layout = tightfit.find_layout(Misnamed(), (torch.randn(8, 512),), "1GiB", cpus(2, 1e8))
    assert kinds(layout, "down_proj", "up_proj") == [{"column"}, {"row"}]


def test_a_fused_projection_is_divided_into_whole_heads():
    model, batch = built("gpt2", length=512)
    layout = tightfit.find_layout(model, batch, "1GiB", cpus(2, 1e9), tensor_ranks=2)
    search, _ = search_for(model, batch, cpus(2), tensor_ranks=2)
    forms = {option.form for own in search.loads(2).menu.options for option in own}
    assert {form.groups for form in forms if form.axis is Axis.FEATURES} == {1, 3}
    assert layout.mesh == (1, 1, 2)


def test_only_the_joint_search_fits_some_budgets_and_it_is_faster_at_others():
    model, batch = built("llama", width=256, depth=4, rows=4, length=256)

    def found(budget, **options):
        cluster = cpus(2, 1e7)
        return tightfit.find_layout(model, batch, budget, cluster, tensor_ranks=1, **options)

    with pytest.raises(tightfit.BudgetError) as caught:
        found(1, search_activations=False)
    budget = caught.value.minimum_bytes
    assert found(budget).step_seconds < 0.9 * found(budget, search_activations=False).step_seconds
    assert found(budget * 3 // 4).peak_bytes < budget * 3 // 4


def test_quantised_communication_is_used_only_when_allowed_and_worth_it():
    model, batch = built("llama", width=256)

    def found(speed, **options):
        layout = tightfit.find_layout(
            model, batch, "1GiB", cpus(2, speed), tensor_ranks=1, **options
        )
        return layout.quantize_weights, layout.quantize_gradients

    allowed = {"quantize_weights": True, "quantize_gradients": 8}
    assert (found(1e7), found(1e7, **allowed)) == ((False, 0), (True, 8))
    assert found(1e12, **allowed) == (False, 0)


@pytest.mark.parametrize(("ranks", "node"), [(8, 8), (24, 8), (12, 3), (512, 8)])
def test_groups_respect_nodes(ranks, node):
    machine = Machine.described(tightfit.Cluster(ranks=ranks, node_size=node), True)
    schemes = schemes_for(machine, ranks, Wishes(True, True, False, 0, None, None))
    assert {(ranks, 1, 1), (1, ranks, 1), (ranks // node, 1, node)} <= {s.mesh for s in schemes}
    for mesh, *_ in schemes:
        assert math.prod(mesh) == ranks
        assert all(node % n == 0 or n % node == 0 for n in (mesh[2], mesh[1] * mesh[2]))


@pytest.mark.parametrize("seed", range(20))
def test_a_reshaped_cut_leaves_each_element_on_its_rank(seed):
    factors = torch.tensor([2, 2, 2, 3, 3, 1])
    generator = torch.Generator().manual_seed(seed)

    def shape():
        return [
            int(part.prod()) for part in factors[torch.randperm(6, generator=generator)].chunk(3)
        ]

    def owners(shape, cut):
        along = torch.arange(shape[cut.dim]) // (shape[cut.dim] // cut.groups // 2) % 2
        return along.view([-1 if dim == cut.dim else 1 for dim in range(3)]).expand(shape).flatten()

    old, new = shape(), shape()
    cuts = [Cut(*pair) for pair in product(range(3), range(1, 10))]
    for cut in (cut for cut in cuts if cut.fits(old, 2)):
        same = [c for c in cuts if c.fits(new, 2) and owners(new, c).equal(owners(old, cut))]
        if found := cut.reshaped(old, new, 2):
            assert found in same
        else:
            assert not same


def test_searching_leaves_the_model_and_the_random_state_alone():
    class Caching(nn.Sequential):
        def forward(self, rows):
            self.latest = super().forward(rows)
            self.seen.append(self.latest)
            return self.latest

    model = Caching(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    model.seen, batch = [], (torch.randn(8, 8),)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tightfit.find_layout(model, batch, "1GiB", cpus(2))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.seen, model.training, hasattr(model, "latest")) == ([], False, False)
    assert torch.get_rng_state().equal(random)


def test_a_meta_model_too_large_for_this_machine_is_planned():
    with torch.device("meta"):
        model, _ = built("llama", width=16384, depth=4, words=65536)
    ids = torch.zeros(64, 4096, dtype=torch.long)
    cluster = tightfit.Cluster(ranks=64)
    layout = tightfit.find_layout(model, {"input_ids": ids, "labels": ids}, "60GiB", cluster)
    assert layout.simulated and layout.peak_bytes < 60 * 2**30 and "simulated" in str(layout)
    assert all(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": "llama"}, TypeError, "torch.nn.Module"),
        ({"example": 3}, TypeError, "dict of keyword arguments"),
        ({"example": {}}, ValueError, "no rows"),
        ({"budget": "90%"}, ValueError, "not here"),
        ({"budget": 1000}, tightfit.BudgetError, "smallest plan needs"),
        ({"cluster": {"ranks": 2}}, TypeError, "tightfit.Cluster"),
        ({"tensor_ranks": 3}, ValueError, "pass one of 1, 2"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.ones(1))])}, TypeError, "afterwards"),
        ({"optimizer": list}, TypeError, "made a list"),
        ({"search_activations": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_name_the_cause(change, error, words):
    model, batch = built("mlp")
    arguments = {"model": model, "example": batch, "budget": "1GiB", "cluster": cpus(2)}
    with pytest.raises(error, match=words):
        tightfit.find_layout(**arguments | change)


@pytest.mark.parametrize(
    "figures",
    [{"ranks": 0}, {"ranks": 2.5}, {"ranks": 12}, {"ranks": 8, "flops_per_second": math.nan}],
)
def test_a_bad_cluster_is_refused(figures):
    with pytest.raises(ValueError, match=r"not valid|do not fill"):
        tightfit.Cluster(**figures)


def test_a_layout_prints_with_its_runners_up_and_survives_a_file(tmp_path):
    layout = tightfit.find_layout(*built("llama", width=512, rows=2), "1GiB", cpus(2, 1e8))
    for words in (
        "1 x 1 x 2",
        "model.layers.[0-1].mlp.down_proj.weight",
        "runners-up",
        "2 x 1 x 1",
    ):
        assert words in str(layout)
    layout.save(tmp_path / "layout.json")
    assert tightfit.Layout.load(tmp_path / "layout.json") == layout
    assert [path.name for path in tmp_path.iterdir()] == ["layout.json"]


def test_version_1_opens_whole(tmp_path):
    layout = tightfit.Layout.load(VERSION_1)
    layout.require_made_for(built("mlp")[0], 4)
    layout.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())


@pytest.mark.parametrize(
    ("sizes", "ranks", "words"),
    [
        ({}, 2, "4 ranks, and this job has 2"),
        ({"width": 32}, 4, r"0.weight was \(256, 64\) there, and is \(128, 32\) here"),
        ({"depth": 3}, 4, "6.weight was missing there"),
    ],
)
def test_a_layout_for_another_job_is_refused_with_the_reason(sizes, ranks, words):
    with pytest.raises(ValueError, match=words):
        tightfit.Layout.load(VERSION_1).require_made_for(built("mlp", **sizes)[0], ranks)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "Upgrade tightfit"),
        ({"format": "other"}, "not a layout"),
        ({"mesh": {"replicate": 1, "shard": 2}}, "'tensor' is missing"),
        ({"mesh": {"replicate": 1, "shard": 2, "tensor": 3}, "node_size": 3}, "cannot be divided"),
        ({"levels": {"": "zero-9"}}, "zero-9"),
        ({"peak_bytes": "much"}, "not a valid int"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, change, words):
    (path := tmp_path / "layout.json").write_text(
        json.dumps(json.loads(VERSION_1.read_text()) | change)
    )
    with pytest.raises(ValueError, match=words):
        tightfit.Layout.load(path)


def test_models_that_cannot_be_followed_are_refused():
    class Listed(nn.Linear):
        def forward(self, rows):
            return super().forward(rows) + self.others[0]

    listed, batch = Listed(8, 8), (torch.randn(4, 8),)
    listed.others = [listed.bias]
    compiled = torch.compile(nn.Linear(8, 8), backend="eager")
    for model, words in ((listed, "reads bias through a reference"), (compiled, "Compile after")):
        with pytest.raises(ValueError, match=words):
            tightfit.find_layout(model, batch, "1GiB", cpus(2))
