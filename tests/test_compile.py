"""torch.compile under a budget. Inductor compiles C++, so the models share their graphs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard

import tightfit
from helpers import WIDTH, allocator_peak, assert_agree, batch, minimum_bytes, splits_of, train
from ranks import run_ranks
from spread import built as built_by_name


class Block(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.norm, self.p = nn.BatchNorm1d(WIDTH), p
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(F.dropout(F.gelu(self.up(self.norm(hidden))), self.p))


class Model(nn.Module):
    def __init__(self, depth=6, p=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 16 * WIDTH)
        self.blocks = nn.ModuleList(Block(p) for _ in range(depth))

    def forward(self, hidden):
        hidden = self.first(hidden)
        for block in self.blocks:
            hidden = block(hidden)
        return F.cross_entropy(self.head(hidden), torch.arange(len(hidden)) % 7)


def step(model):
    loss = model(batch())
    loss.backward()
    return loss


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def by_block(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


@pytest.mark.parametrize("offload", [False, True])
def test_compiled_blocks_are_replayed_or_offloaded_bit_for_bit(offload):
    expected = train(by_block(Model()), step, 3)
    model = tightfit.apply(by_block(Model()), "min", split=False, offload=offload)
    torch.testing.assert_close(train(model, step, 3), expected, rtol=0, atol=0)
    report = tightfit.report(model)
    assert report.bytes_by_kind["activations offloaded" if offload else "activations recomputed"]
    assert offload or "compiled.graph" in report.code
    assert report.predicted_peak_bytes < report.plain_peak_bytes * 0.7


def test_the_budget_holds_and_the_loss_is_split():
    plain = by_block(Model())
    expected = train(plain, step, 3)
    plain.zero_grad()
    budget = allocator_peak(plain, step) * 2 // 3
    model = by_block(tightfit.apply(Model(), budget))
    assert_agree(train(model, step, 3), expected, 1e-4)
    model.zero_grad()
    assert allocator_peak(model, step) <= budget
    train(tightfit.apply(model, "min"), step, 2)
    assert splits_of(model)


def test_a_manual_checkpoint_replays_compiled_blocks():
    expected = train(by_block(Model()), step, 2)
    model = tightfit.checkpoint(by_block(Model()))
    torch.testing.assert_close(train(model, step, 2), expected, rtol=0, atol=0)


def in_place(model, **options):
    model.compile(**options)
    return model


def its_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def in_order(spread, first, budget, model, split=True, **options):
    if first:
        return spread(tightfit.apply(model, budget, split=split), **options)
    return tightfit.apply(spread(model, **options), budget, split=split)


def without_prefix(history):
    def stripped(item):
        if not isinstance(item, dict):
            return item
        return {name.removeprefix("_orig_mod."): stripped(own) for name, own in item.items()}

    return list(map(stripped, history))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("spread", [torch.compile, in_place, its_forward])
def test_a_whole_model_is_cut_into_blocks_that_share_one_graph(spread, first):
    counter, expected = CompileCounterWithBackend("aot_eager"), train(Model(), step, 3)
    fullgraph = not (first and spread is its_forward)
    model = in_order(spread, first, "min", Model(), backend=counter, fullgraph=fullgraph)
    assert_agree(without_prefix(train(model, step, 3)), expected, 1e-4)
    assert counter.frame_count == 1 and counter.op_count >= 5 and splits_of(model)


def test_a_whole_model_on_inductor_holds_a_budget():
    expected = train(Model(p=0.0), step, 3)
    budget = allocator_peak(Model(p=0.0), step) * 2 // 3
    model = tightfit.apply(torch.compile(Model(p=0.0)), budget)
    assert_agree(without_prefix(train(model, step, 3)), expected, 1e-3)
    model.zero_grad()
    assert allocator_peak(model, step) <= budget
    assert "compiled.graph" in tightfit.report(model).code


@pytest.mark.parametrize("first", [False, True])
def test_without_splitting_the_users_graph_stays_whole(first):
    expected = train(torch.compile(Model(2)), step, 3)
    model = in_order(torch.compile, first, "min", Model(2), split=False, fullgraph=True)
    torch.testing.assert_close(train(model, step, 3), expected, rtol=0, atol=0)
    with pytest.raises(tightfit.BudgetError, match=r"One compiled graph.*only with split=True"):
        step(tightfit.apply(model, "100KiB", split=False))


def test_a_model_that_fits_runs_as_the_users_one_graph():
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.compile(tightfit.apply(Model(), "1GiB"), backend=counter, fullgraph=True)
    train(model, step, 4)
    assert tightfit.report(model).mode == "plain"
    assert counter.frame_count == 2 and counter.op_count > 6 * 5


def test_changing_plans_compile_nothing_again():
    counter = CompileCounterWithBackend("aot_eager")
    model = by_block(Model(), backend=counter)
    least = minimum_bytes(Model())
    for budget in ("min", 2 * least, 3 * least, "1GiB"):
        train(tightfit.apply(model, budget), step, 3)
    assert counter.frame_count == 1 and tightfit.report(model).mode == "plain"


def test_torchs_own_modules_are_compiled_and_stay_so_after_remove():
    counter = CompileCounterWithBackend("aot_eager")
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0)
    model = torch.compile(nn.TransformerEncoder(layer, 3), backend=counter, fullgraph=True)
    tightfit.apply(model, "min")(batch().requires_grad_()).sum().backward()
    assert counter.frame_count == 1
    tightfit.remove(model)(batch()).sum().backward()
    assert counter.frame_count == 2


def test_a_compiled_training_step_and_evaluation_work():
    counter, expected = CompileCounterWithBackend("aot_eager"), train(Model(), step, 3)
    model = tightfit.apply(Model(), "min")
    assert_agree(train(model, torch.compile(step, backend=counter), 3), expected, 1e-4)
    before = counter.op_count
    with torch.no_grad():
        assert torch.compile(model, backend=counter, fullgraph=True)(batch()).isfinite()
    assert before >= 5 and counter.op_count - before > 6 * 5


def test_other_lengths_run_on_one_dynamic_graph():
    def varied(model):
        for rows in (256, 200, 300, 256, 120):
            model(batch(rows)).backward()

    expected = train(by_block(Model(), dynamic=True), varied, 1)
    model = tightfit.apply(by_block(Model(), dynamic=True), "min", split=False)
    torch.testing.assert_close(train(model, varied, 1), expected, rtol=0, atol=0)


@torch.library.custom_op("tightfit_tests::counted", mutates_args=())
def counted(tensor: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return tensor.clone()


CALLS = []
counted.register_fake(torch.empty_like)
counted.register_autograd(lambda _, gradient: gradient)


def test_a_graph_with_a_custom_operator_is_never_replayed_and_the_error_says_so():
    model = Model(2)
    for block in model.blocks:
        block.forward = torch.compile(
            lambda hidden, up=block.up: counted(up(hidden))[:, :WIDTH] * 2
        )
    train(tightfit.apply(model, "min"), step, 2)
    assert len(CALLS) == 4
    with pytest.raises(tightfit.BudgetError, match=r"calls tightfit_tests\.counted"):
        step(tightfit.apply(model, "100KiB"))


def _sharded(whole):
    def built():
        model = Model(3) if whole else by_block(Model(3))
        for module in (*model.blocks, model):
            fully_shard(module)
        return model

    def gradients(model):
        torch.manual_seed(1)
        for _ in range(3):
            step(model)
        return [weight.grad.to_local() for weight in model.parameters()]

    if whole:
        model = tightfit.apply(torch.compile(built(), backend="aot_eager"), "min")
        assert_agree(gradients(model), gradients(built()), 1e-3)
    else:
        model = tightfit.apply(built(), "min", split=False)
        torch.testing.assert_close(gradients(model), gradients(built()), rtol=0, atol=0)
    return tightfit.report(model).bytes_by_kind["activations recomputed"]


@pytest.mark.parametrize("whole", [False, True])
def test_it_composes_with_fsdp2(whole):
    assert all(run_ranks(_sharded, 2, whole, seconds=250))


def test_a_copy_of_a_compiled_model_has_its_own_weights():
    model = torch.compile(tightfit.apply(Model(2), "min"), backend="aot_eager")
    step(model)
    twin = copy.deepcopy(model._orig_mod)
    twin.zero_grad()
    model.zero_grad()
    step(twin)
    assert twin.head.weight.grad is not None and model.head.weight.grad is None


def test_blocks_in_stages_and_blocks_called_by_their_forward_are_compiled():
    class Staged(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.Sequential(*(nn.Sequential(Block(0), Block(0)) for _ in range(2)))

        def forward(self, hidden):
            return self.stages[1][1].forward(self.stages(hidden)).sum()

    counter = CompileCounterWithBackend("aot_eager")
    model = tightfit.apply(torch.compile(Staged(), backend=counter), "min")
    model(batch().requires_grad_()).backward()
    assert counter.frame_count == 1 and "forward" not in vars(model.stages[0][0])


def test_a_model_that_calls_none_of_its_blocks_says_so_and_is_compiled_whole():
    counter, model = CompileCounterWithBackend("aot_eager"), Model()
    model.forward = lambda hidden: model.first(hidden).sin().sum()
    compiled = torch.compile(tightfit.apply(model, "min"), backend=counter)
    with pytest.warns(UserWarning, match="ran uncompiled"):
        step(compiled)
    step(compiled)
    assert counter.frame_count == 1


def test_a_compiled_loss_on_deferred_logits_says_that_it_is_split_instead():
    model = tightfit.apply(nn.Linear(WIDTH, 16 * WIDTH), "min")
    loss = torch.compile(lambda logits: logits.logsumexp(1).mean(), backend="aot_eager")
    with pytest.warns(UserWarning, match="runs uncompiled"):
        loss(model(batch())).backward()
    assert model.weight.grad.isfinite().all()


def test_a_shallow_copy_with_other_parts_is_pointed_out():
    twin = object.__new__(Model)
    vars(twin).update(vars(tightfit.apply(Model(1), "min")))
    vars(twin)["_modules"] = dict(twin.named_children()) | {"first": torch.compile(twin.first)}
    with pytest.warns(UserWarning, match="shallow copy"):
        step(twin)
    twin.first = nn.Identity()
    with pytest.raises(RuntimeError, match="shallow copy"):
        step(twin)


def test_a_graph_that_grows_with_its_data_holds_the_budget():
    class Repeating(Block):
        def forward(self, hidden):
            torch._check((count := COUNT.item()) >= 2)
            wide = F.gelu(self.up(hidden.repeat(count, 1)))
            return hidden + self.down(wide).view(count, -1, WIDTH).mean(0)

    COUNT, model, budget = torch.tensor(2), Model(0), 48 * 2**20
    model.blocks.extend(Repeating(0) for _ in range(8))
    tightfit.apply(by_block(model, fullgraph=True), budget, split=False)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        train(model, step, 3)
        COUNT.fill_(12)
        assert allocator_peak(model, step) <= budget


def test_a_graph_that_recomputes_itself_stays_within_the_minimum():
    def built():
        chains = (
            [part for _ in range(8) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
            for _ in range(3)
        )
        return nn.Sequential(*(torch.compile(nn.Sequential(*chain)) for chain in chains))

    def large_step(model):
        with torch._functorch.config.patch(activation_memory_budget=0.0):
            model(batch(4096).requires_grad_()).sum().backward()

    with pytest.raises(tightfit.BudgetError, match="activation_memory_budget") as caught:
        large_step(tightfit.apply(built(), 1))
    budget = caught.value.minimum_bytes
    assert allocator_peak(tightfit.apply(built(), budget), large_step) <= budget


def test_a_hugging_face_model_with_its_own_checkpointing_on_is_compiled():
    model, inputs = built_by_name("llama", depth=3)
    model.gradient_checkpointing_enable()
    counter, expected = CompileCounterWithBackend("aot_eager"), model(**inputs).loss
    loss = tightfit.apply(torch.compile(model, backend=counter), "min")(**inputs).loss
    loss.backward()
    assert counter.frame_count == 1 and model.is_gradient_checkpointing
    torch.testing.assert_close(loss, expected)
