"""``parallelize`` on real gloo ranks."""

import contextlib
import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy

import tightfit
from benchmarks import meter
from parallel import Language, local, tokens
from ranks import run_ranks
from spread import (
    MODELS,
    assert_trains_alike,
    built,
    compare,
    cpus,
    least_budget,
    loss_of,
    random_layout,
    trained_peak,
    whole,
)
from tightfit.layouts.levels import Level


def _forced(names):
    """Each model's meshes, under links, sizes and budgets that leave one sensible answer."""
    ranks, meshes = dist.get_world_size(), {}
    # Many tokens make tensor parallelism dear, and few make data parallelism dear.
    long, wide = {"width": 16, "length": 128, "words": 32}, {"width": 128, "length": 6}
    for name in names:
        free = {"cluster": cpus(ranks, 1e7, flops_per_second=1e8), "optimizer": None}
        data = compare(name, "1GiB", long, steps=1, **free)
        options = {"cluster": cpus(ranks, 1e7), "tensor_ranks": 1}
        sharded = compare(name, least_budget(name, wide, **options), wide, steps=2, **options)
        tensor = compare(name, "1GiB", wide, steps=2, cluster=cpus(ranks, 1e7))
        meshes[name] = [data.mesh, sharded.mesh, tensor.mesh]
    return meshes


@pytest.mark.thorough
def test_budgets_and_links_force_each_kind_of_answer_on_two_ranks():
    for meshes in run_ranks(_forced, 2, list(MODELS), seconds=280):
        assert meshes == {name: [(2, 1, 1), (1, 2, 1), (1, 1, 2)] for name in MODELS}


def _mixed(names):
    """A batch of two rows allows two data ranks at most, and nodes are far apart."""
    cluster = cpus(4, 1e10, node_size=2, network_bytes_per_second=1e6, flops_per_second=1e8)
    sizes = {"rows": 2, "length": 256, "width": 32}
    return [compare(name, "1GiB", sizes, steps=2, cluster=cluster).mesh for name in names]


def test_a_mixed_answer_on_four_ranks():
    for meshes in run_ranks(_mixed, 4, list(MODELS), seconds=280):
        assert [(mesh.data, mesh.tensor) for mesh in meshes] == [(2, 2)] * len(MODELS)


def _random(cases):
    for name, mesh, seed in cases:
        compare(name, "min", steps=2, layout=random_layout(*built(name), mesh, seed))


def test_any_placement_trains_alike():
    cases = [(name, (1, 1, 2), seed) for seed, name in enumerate(MODELS)]
    run_ranks(_random, 2, cases, seconds=280)


@pytest.mark.thorough
def test_any_levels_train_alike_on_four_ranks():
    meshes = (1, 4, 1), (1, 2, 2), (1, 1, 4), (2, 2, 1), (4, 1, 1)
    run_ranks(_random, 4, list(zip(MODELS, meshes, range(5), strict=True)), seconds=280)


def _peaks():
    meter.exact_allocator()
    sizes, pairs = {"width": 256, "words": 4096, "length": 256}, []
    for name, ranks in (("llama", 1), ("gpt2", 2)):
        options = {"cluster": cpus(2), "tensor_ranks": ranks}
        budget = least_budget(name, sizes, **options)
        trained_peak(name, sizes, budget, steps=1, **options)  # It loads the code.
        pairs.append((trained_peak(name, sizes, budget, **options)[1], budget))
    return pairs


@pytest.mark.thorough
def test_the_minimum_budget_works_and_holds_on_each_rank():
    for pairs in run_ranks(_peaks, 2, seconds=280):
        assert all(0.7 * budget < peak <= budget for peak, budget in pairs), pairs


class Loss(nn.Module):
    """Every Hugging Face import costs a rank seconds."""

    def __init__(self, **options):
        super().__init__()
        self.language = Language(**{"dropout": 0.0, "tied": True} | options)

    def forward(self, ids):
        return self.language(ids)


def step(model, layout, seed=0):
    output = model(layout.slice_of(tokens(seed, 32)))
    output["loss"].backward()
    return output


def gradients(model):
    return {name: whole(weight.grad) for name, weight in model.named_parameters()}


def _measured():
    torch.manual_seed(dist.get_rank())  # The weights have to come from rank 0.
    model, batch = Loss(), tokens(0, 32)
    torch.manual_seed(0)
    plain, random = Loss(), torch.get_rng_state()
    layout = tightfit.parallelize(model, (batch,), "200MiB")
    assert torch.get_rng_state().equal(random)
    for _ in range(2):  # Gradients accumulate.
        step(model, layout)
        plain(batch)["loss"].backward()
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)
    return layout, layout.data_rank, tightfit.report(model).budget_bytes


@pytest.mark.parametrize("ranks", [1, 2])
def test_all_ranks_get_one_layout_from_measured_speeds(ranks):
    results = run_ranks(_measured, ranks)
    for rank, (layout, data_rank, budget) in enumerate(results):
        assert layout == results[0][0] and not layout.simulated
        assert (data_rank, budget) == (rank // layout.mesh.tensor, 200 * 2**20)


def _errors():
    model, batch, rank = Loss(), (tokens(0, 32),), dist.get_rank()
    before = type(model), list(map(id, model.parameters()))
    call = partial(tightfit.parallelize, model, batch, cluster=cpus(2))
    with pytest.raises(tightfit.BudgetError, match="smallest plan needs"):
        call("1GiB" if rank else "100KiB")
    with pytest.raises(ValueError, match="not a number with a unit"):
        call("much" if rank else "1GiB")
    with pytest.raises(ValueError, match="differ in the tensor_ranks"):
        call("1GiB", tensor_ranks=1 + rank)
    with pytest.raises(ValueError, match="4 ranks, and this job has 2"):
        call("1GiB", layout=tightfit.find_layout(model, batch, "1GiB", cpus(4)))
    assert (type(model), list(map(id, model.parameters()))) == before
    call("1GiB", tensor_ranks=2)
    with pytest.raises(ValueError, match="different batches"):
        model(tokens(rank, 32))
    with pytest.raises(ValueError, match="already distributed"):
        call("1GiB")


def test_errors_come_on_every_rank_and_leave_the_model_untouched():
    run_ranks(_errors, 2)


def _dropout(seed):
    results = []
    for budget in ("1GiB", "min"):
        torch.manual_seed(0)
        model = Loss(dropout=0.3)
        layout = random_layout(model, (tokens(0, 32),), (1, 1, 2), seed)
        tightfit.parallelize(model, (tokens(0, 32),), budget, split=False, layout=layout)
        torch.manual_seed(dist.get_rank())
        loss = step(model, layout)["loss"].detach()
        results.append((loss, gradients(model)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return results[0]


@pytest.mark.parametrize("seed", range(2))
def test_ranks_with_different_seeds_agree_on_dropout(seed):
    torch.testing.assert_close(*run_ranks(_dropout, 2, seed), rtol=0, atol=0)


def _drifted():
    model = Loss()
    layout = tightfit.parallelize(model, (tokens(0, 32),), "1GiB", cluster=cpus(2), tensor_ranks=2)
    optimizer, weight = torch.optim.SGD(model.parameters()), model.language.norm.weight
    step(model, layout)
    local(weight.detach()).add_(1e-6 * dist.get_rank())
    for _ in range(50):
        optimizer.step()
    return local(weight.detach())


def test_replicated_weights_do_not_drift_apart():
    assert torch.equal(*run_ranks(_drifted, 2))


def _outputs():
    torch.manual_seed(0)
    model, batch = Loss(width=256), tokens(0, 32)
    plain = copy.deepcopy(model)
    layout = tightfit.parallelize(model, (batch,), "1GiB", cluster=cpus(2), tensor_ranks=2)
    expected = plain(batch)["logits"].detach()
    close = partial(torch.testing.assert_close, expected=expected, rtol=1e-4, atol=1e-3)
    close(step(model, layout)["logits"].detach().cpu())
    with torch.no_grad():
        close(logits := model(batch)["logits"])
        assert type(logits) is torch.Tensor and model(batch[:1, :1])["loss"].isfinite()


def test_logits_can_be_read_in_training_and_are_plain_in_evaluation():
    run_ranks(_outputs, 2)


def _resumed(folder):
    """From the meta device, and through a checkpoint into another layout."""
    batch, losses = (tokens(0, 32),), []
    for mesh in ((1, 2, 2), (2, 2, 1)):
        with torch.device("meta"):
            model = Loss(tied=False)
        layout = random_layout(model, batch, mesh, 3)
        layout.levels.update({"language.blocks.0": Level.REPLICATED, "": Level.GATHERED})
        tightfit.parallelize(model, batch, "1GiB", layout=layout)
        model.to_empty(device="cpu")
        torch.manual_seed(dist.get_rank())
        for weight in model.parameters():
            local(weight.detach()).normal_(std=0.05)
        optimizer = torch.optim.AdamW(model.parameters())
        if not losses:
            step(model, layout)
            optimizer.step()
            optimizer.zero_grad()
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        (dcp.load if losses else dcp.save)(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        step(model, layout, 1)
        optimizer.step()
        dist.all_reduce(loss := step(model, layout, 2)["loss"].detach())
        losses.append(float(loss))
    return losses


def test_a_meta_model_trains_and_resumes_under_another_layout(tmp_path):
    for first, second in run_ranks(_resumed, 4, tmp_path):
        assert math.isfinite(first) and second == pytest.approx(first, rel=1e-5)


def _inexact(options):
    torch.manual_seed(0)
    model, batch = Loss(tied=False), tokens(0, 32)
    plain = copy.deepcopy(model)
    layout = tightfit.parallelize(model, (batch,), "1GiB", cluster=cpus(2, 1e6), **options)
    step(model, layout)
    plain(batch)["loss"].backward()
    ours, exact = (torch.cat([g.flatten() for g in gradients(m).values()]) for m in (model, plain))
    return float((ours - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_ranks": 1, "quantize_weights": True, "quantize_gradients": 8},
        {"tensor_ranks": 2, "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    ],
)
def test_quantisation_and_mixed_precision_take_effect(options):
    assert all(1e-4 < error < 0.05 for error in run_ranks(_inexact, 2, options))


class Awkward(nn.Module):
    """It routes rows by their values, skips a weight, and writes to a block's output."""

    def __init__(self):
        super().__init__()
        pairs = ((nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 32)) for _ in range(3))
        self.blocks = nn.ModuleList(nn.Sequential(*pair) for pair in pairs)
        self.expert, self.unused = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, rows):
        for block in self.blocks:
            output = block(rows)
            output += rows
            rows = output
        chosen = rows[..., 0] > 0
        return rows.index_put((chosen,), self.expert(rows[chosen]))


def _awkward():
    for options in ({"tensor_ranks": 2}, {"tensor_ranks": 1}, {"tensor_ranks": 1, "budget": "min"}):
        torch.manual_seed(0)
        model, batch = Awkward(), (torch.randn(4, 8, 32),)
        plain = copy.deepcopy(model)
        layout = tightfit.parallelize(model, batch, cluster=cpus(2), **options)
        assert_trains_alike(model, plain, batch, layout)
        assert loss_of(model, batch).isfinite()


def test_a_model_that_needs_values_is_traced_on_its_real_weights():
    run_ranks(_awkward, 2)


class Meddling(nn.Module):
    def __init__(self, meddle):
        super().__init__()
        self.up, self.down, self.meddle = nn.Linear(64, 512), nn.Linear(512, 64), meddle
        self.scale = nn.Parameter(torch.tensor(2.0))  # FSDP2 could not shard it.

    def forward(self, rows):
        self.meddle(hidden := self.up(rows) * self.scale)
        return self.down(hidden.tanh())


MEDDLINGS = (
    lambda hidden: hidden[..., :3].zero_(),
    lambda hidden: hidden.data.clamp_(-0.1, 0.1),
    lambda hidden: hidden.register_hook(lambda gradient: gradient / gradient.norm()),
)


def _meddled():
    batch = (torch.randn(1, 8, 64, generator=torch.Generator().manual_seed(0)),)
    for meddle in MEDDLINGS:
        torch.manual_seed(0)
        plain = copy.deepcopy(model := Meddling(meddle))
        layout = tightfit.parallelize(model, batch, cluster=cpus(2))
        assert_trains_alike(model, plain, batch, layout)
    assert layout.layers["up.weight"].placement.product.axis == "features"
    model.meddle = MEDDLINGS[0]
    with pytest.raises(RuntimeError, match="write through a view"):
        model(*batch)


def test_writes_through_views_and_hooks_see_whole_tensors():
    run_ranks(_meddled, 2)


def _evaluated_first():
    for budget, optimizer in (("1GiB", None), ("min", torch.optim.AdamW)):
        torch.manual_seed(0)
        model, batch = built("mlp", width=256, length=2, depth=4)
        plain = copy.deepcopy(model)
        options = {"cluster": cpus(2, 1e6), "tensor_ranks": 1, "optimizer": optimizer}
        layout = tightfit.parallelize(model, batch, budget, **options)
        assert layout.mesh.shard == 1 + (budget == "min")
        with torch.inference_mode():
            model(*batch)
        assert_trains_alike(model, plain, batch, layout)
        with pytest.raises(ValueError, match=r"already distributed|bare model"):
            tightfit.parallelize(tightfit.remove(model), batch)


def test_evaluation_in_inference_mode_may_come_first():
    run_ranks(_evaluated_first, 2)


def _least_budgets():
    """Small tensors show errors in the search's estimate that the reserve would otherwise hide."""
    for name, sizes, options in (
        ("mlp", {"length": 256, "rows": 8, "width": 128}, {"tensor_ranks": 2}),
        ("llama", {"words": 16384, "length": 64}, {"tensor_ranks": 2, "split": False}),
    ):
        options["cluster"] = cpus(2)
        budget = least_budget(name, sizes, **options)
        assert trained_peak(name, sizes, budget, **options)[0].peak_bytes < budget


def test_the_minimum_budget_trains_with_an_outside_loss_and_with_divided_logits():
    run_ranks(_least_budgets, 2)


def _compiled_afterwards():
    for ranks in (1, 2):
        torch.manual_seed(0)
        model, batch = built("mlp", length=64)
        plain = copy.deepcopy(model)
        layout = tightfit.parallelize(model, batch, "min", cluster=cpus(2), tensor_ranks=ranks)
        model.compile(backend="aot_eager")
        with pytest.warns(match="runs uncompiled") if ranks > 1 else contextlib.nullcontext():
            assert_trains_alike(model, plain, batch, layout)


def test_compiling_afterwards_trains_alike():
    run_ranks(_compiled_afterwards, 2)
