"""`policy=`, and manual choices as constraints under a budget."""

import copy
import random

import pytest
import torch
import transformers as hf
from torch import nn

import tightfit
from helpers import (
    ROWS,
    WIDTH,
    CountOps,
    Net,
    allocator_peak,
    assert_same_marked_training,
    assert_same_training,
    backward_counts,
    batch,
    marked,
    minimum_bytes,
    splits_of,
    stored_bytes,
)
from tightfit import checkpoint, offload, policies

aten = torch.ops.aten
X = batch(4 * ROWS)


def large_step(model):
    model(X.clone()).backward()


def replays_in_each_step(model, name, steps=3):
    return [backward_counts(model)[name] for _ in range(steps)]


@pytest.mark.parametrize(
    "policy",
    [
        policies.keep_matmuls,
        {aten.addmm: "keep"},
        {aten.addmm.default: " Offload"},
        {(aten.mm, aten.addmm): torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE},
        {nn.Linear: "keep"},
        {("blocks.*.0", "blocks.*.3"): "offload"},
        [{aten.addmm: "keep"}, lambda operation: "recompute"],
        lambda operation: "keep" if operation.func is aten.addmm.default else None,
    ],
)
def test_what_is_pinned_never_runs_again(policy):
    for model in (
        assert_same_marked_training(Net(), lambda net: checkpoint(net, policy=policy)),
        tightfit.apply(Net(), "min", policy=policy),
    ):
        assert replays_in_each_step(model, "addmm") == [0, 0, 0]
        assert backward_counts(model)["gelu"] > 0


@pytest.mark.parametrize(
    "policy", [{aten.gelu: "recompute", aten.mul: "recompute"}, {"blocks": "recompute"}]
)
def test_what_is_pinned_to_recompute_is_recomputed_although_everything_fits(policy):
    model = assert_same_training(Net(), budget="1GiB", policy=policy)
    assert backward_counts(model)["gelu"] == 4
    assert tightfit.report(model).mode == "planned"


def test_a_result_that_is_changed_in_place_hands_its_pin_on():
    model = nn.Sequential(
        *(part for _ in range(3) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU(True)))
    )
    loss = checkpoint(model, policy=policies.keep_matmuls)(X).sum()
    with CountOps() as ops:
        loss.backward()
    assert not ops.counts["addmm"]


def test_keep_attention():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, dropout=0.0, batch_first=True)
    for policy, expected in ((None, 1), (policies.keep_attention, 0)):
        loss = checkpoint(layer, policy=policy)(X.view(8, -1, WIDTH)).sum()
        with CountOps() as ops:
            loss.backward()
        assert ops.counts["_scaled_dot_product_flash_attention_for_cpu"] == expected


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("keep", "is not a policy"),
        (nn.GELU, "is not a policy"),
        ({aten.mm: "save"}, "cannot answer 'save'"),
        ({aten.mm: None}, "has None"),
        ({aten.linear: "keep"}, "would pin nothing"),
        ({aten.view: "keep"}, "would pin nothing"),
        ({torch.matmul: "keep"}, "names the function matmul"),
        ({"attention": "keep"}, "No submodule matches"),
        (lambda ctx, op, *args, **kwargs: True, "written for torch"),
    ],
)
def test_a_bad_policy_is_refused(policy, message):
    for function in (checkpoint, tightfit.apply):
        with pytest.raises((TypeError, ValueError), match=message):
            function(model := Net(), policy=policy)
        assert "forward" not in vars(model) and not marked(model)


def test_a_second_apply_replaces_its_policy_and_leaves_the_users_blocks():
    model = Net()
    checkpoint(model.blocks[0])
    tightfit.apply(model, "1GiB", policy={"blocks.[12]": "recompute"})
    assert backward_counts(model, steps=2)["gelu"] == 3
    tightfit.apply(model, "1GiB")
    assert (marked(model), backward_counts(model, steps=2)["gelu"]) == (["blocks.0"], 1)
    checkpoint(model.blocks[3])
    assert replays_in_each_step(model, "gelu") == [2, 2, 2]


def test_only_the_pinned_blocks_go_to_a_disk_that_the_budget_did_not_ask_for():
    model = Net(depth=6)
    offload(model.blocks[:2])
    tightfit.apply(model, "min", split=False)
    for _ in range(3):
        large_step(model)
    decisions = tightfit.report(model).decisions
    away = {name.split(".")[1] for name, part in decisions.items() if part.offload_bytes and name}
    assert away == {"0", "1"}
    assert any(part.recompute_bytes for name, part in decisions.items() if "blocks.4" in name)


def test_the_minimum_counts_what_is_pinned():
    model, kept = Net(depth=8), {"blocks": "keep"}
    free, pinned = (minimum_bytes(model, large_step, policy=p, split=False) for p in (None, kept))
    assert pinned > free + 20 * X.nbytes


_MARKS = [
    lambda blocks: checkpoint(blocks),
    lambda blocks: checkpoint(blocks, offload_inputs=True),
    lambda blocks: checkpoint(blocks, policy=policies.keep_matmuls),
    lambda blocks: checkpoint(blocks, policy={policies.MATMULS: "offload"}),
    lambda blocks: offload(blocks),
    lambda blocks: offload(checkpoint(blocks)),
    lambda blocks: checkpoint(blocks, policy={nn.Linear: "keep"}),
    lambda blocks: offload(blocks, level="linear"),
]


@pytest.mark.parametrize("budget", ["min", "1GiB"])
@pytest.mark.parametrize("mark", range(len(_MARKS)))
def test_a_plan_counts_all_that_the_marks_hold(mark, budget):
    model = Net(depth=8)
    _MARKS[mark](model.blocks)
    tightfit.apply(model, budget, split=False)
    for _ in range(3):
        model.zero_grad()
        large_step(model)
    report = tightfit.report(model)
    assert report.mode == "planned"
    assert report.measured_peak_bytes <= 1.02 * report.predicted_peak_bytes


@pytest.mark.parametrize(
    ("policy", "matmuls"),
    [
        ([{"blocks": "recompute"}, policies.keep_matmuls], 4),
        ([policies.keep_matmuls, {"blocks": "recompute"}], 0),
        ({"blocks": "keep", policies.MATMULS: "recompute"}, 0),
    ],
)
def test_the_first_item_decides_between_a_module_and_an_operator(policy, matmuls):
    for model in (checkpoint(Net(), policy=policy), tightfit.apply(Net(), "1GiB", policy=policy)):
        count = backward_counts(model, steps=2)["addmm"]
        assert count >= matmuls if matmuls else count == 0


@pytest.mark.parametrize("seed", range(12))
def test_random_marks_train_the_same_within_any_budget_from_the_minimum_up(seed):
    choose = random.Random(seed)
    model = Net(lambda net, h: net.norm(h), depth=6, norm=nn.LayerNorm(WIDTH))
    plain, chosen = copy.deepcopy(model), choose.sample(_MARKS, 3)
    for mark in chosen:
        mark(choose.sample(list(model.blocks), 2))
    options = {"offload": choose.random() < 0.3, "split": False}
    budget = round(minimum_bytes(model, large_step, **options) * choose.choice([1, 1.1, 1.5]))
    tightfit.apply(model, budget, **options)
    for rows in (4 * ROWS, 4 * ROWS, 4 * ROWS, 3 * ROWS, 3 * ROWS + 9):
        for candidate in (plain, model):
            candidate.zero_grad()
            torch.manual_seed(rows)
            candidate(batch(rows)).backward()
        assert all(map(torch.equal, *([p.grad for p in m.parameters()] for m in (model, plain))))
        assert tightfit.report(model).measured_peak_bytes <= budget
    assert tightfit.report(model).calls_by_mode["planned"] >= 3


def test_keeping_matmuls_still_splits_the_loss_which_repeats_none():
    config = hf.LlamaConfig(
        vocab_size=4096, hidden_size=32, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    model, ids = hf.LlamaForCausalLM(config), torch.randint(4096, (4, 128))
    tightfit.apply(model, "min", policy=policies.keep_matmuls)
    model(input_ids=ids, labels=ids).loss.backward()
    assert [split.repeats for split in splits_of(model)] == [False]


def test_verify_compares_with_the_model_without_its_marks():
    model = checkpoint(Net(), submodules="blocks")
    assert tightfit.verify(model, lambda model: model(batch())).calls_by_mode["planned"]
    assert len(marked(model)) == 4


class TestFloat8:
    """torchao's emulated linear. Its backward finds scales of its own, as it does plainly."""

    @pytest.fixture(params=["tensorwise", "rowwise"])
    def model(self, request):
        float8 = pytest.importorskip("torchao.float8")
        config = float8.Float8LinearConfig.from_recipe_name(request.param)
        object.__setattr__(config, "emulate", True)
        torch.manual_seed(0)
        return float8.convert_to_float8_training(
            Net(lambda net, h: h.tanh(), depth=6), config=config
        )

    @staticmethod
    def repeated(model, plain):
        """How many more reductions, `abs` and float8 matmuls its backward runs than a plain one."""
        ours, theirs = (backward_counts(m, x=X.clone().requires_grad_()) for m in (model, plain))
        ours.subtract(theirs)
        return ours["max"] + ours["amax"], ours["abs"], ours["mm"]

    def test_the_policy_keeps_the_scales_and_recomputes_the_casts(self, model):
        plain = copy.deepcopy(model)
        vanilla = checkpoint(copy.deepcopy(model), submodules="blocks")
        assert_same_marked_training(
            model, lambda net: checkpoint(net.blocks, policy=policies.keep_float8_scales)
        )
        assert self.repeated(vanilla, plain) == (12, 12, 6)
        assert self.repeated(model, plain) == (0, 0, 6)
        x = X.clone().requires_grad_()
        assert stored_bytes(lambda: model(x)) < stored_bytes(lambda: vanilla(x)) + X.nbytes / 2

    def test_the_policy_holds_from_the_first_step_under_a_budget(self, model):
        plain = copy.deepcopy(model)
        tightfit.apply(model, "min", policy=policies.keep_float8_scales)
        assert [self.repeated(model, plain)[:2] for _ in range(3)] == [(0, 0)] * 3

    def test_the_planner_finds_the_same_unaided(self, model):
        plain = copy.deepcopy(model)
        budget = allocator_peak(copy.deepcopy(model), large_step) * 3 // 4
        tightfit.apply(model, budget)
        *_, (reductions, absolutes, matmuls) = (self.repeated(model, plain) for _ in range(3))
        assert (reductions, absolutes) == (0, 0) and matmuls > 0
        kept = tightfit.report(model).code
        assert "abs" not in kept


def test_a_function_that_makes_a_large_temporary_does_not_keep_it():
    @torch.library.custom_op("tightfit_tests::dequantize", mutates_args=())
    def dequantize(weight: torch.Tensor) -> torch.Tensor:
        return weight.repeat(1, 64)

    class Quantized(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return (x @ dequantize(weight))[:, :WIDTH].clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.weight.t(), None

    weight = torch.randn(WIDTH, WIDTH) / 8
    model = checkpoint(Net(lambda net, h: Quantized.apply(h, weight).tanh()))
    assert stored_bytes(lambda: model(batch())) < 64 * weight.nbytes
