"""What surrounds a model's forward: its parts, other models, its checkpoints, the optimizer."""

import copy
import gc
import io
import pickle
import threading
import warnings
import weakref

import accelerate
import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit
from helpers import (
    WIDTH,
    CountOps,
    Net,
    allocator_peak,
    assert_same_training,
    batch,
    minimum_bytes,
    one_step,
    site_of,
    train,
)
from tightfit.runtime import limits, site
from tightfit.runtime.stepping import stepping_of
from tightfit.split import Splitter

ROWS = 2048


def tower(depth=8):
    layers = ((nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(depth))
    return nn.Sequential(*(nn.Sequential(*layer) for layer in layers))


class Autoencoder(nn.Module):
    """It has no forward of its own."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = tower(), tower()


def by_halves(model):
    loss = model.decoder(model.encoder(batch(ROWS))).mean()
    loss.backward()
    return loss


def by_blocks(model):
    hidden = batch(ROWS)
    for block in model.encoder:
        hidden = block(hidden)
    hidden.mean().backward()


@pytest.mark.parametrize(("step", "share"), [(by_halves, 0.4), (by_blocks, 0.8)])
def test_parts_that_are_called_directly_keep_to_the_budget(step, share):
    model = Autoencoder()
    budget = round(share * allocator_peak(copy.deepcopy(model), step))
    assert_same_training(model, step, budget=budget).zero_grad()
    assert allocator_peak(model, step) <= budget


def attributes(model):
    return [dict(vars(module)) for module in model.modules()]


def test_remove_restores_every_submodule():
    model = Autoencoder()
    before = attributes(model)
    by_halves(tightfit.apply(tightfit.apply(model), "min"))
    assert attributes(tightfit.remove(model)) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_of_a_part_is_plain_and_one_of_the_whole_is_managed(clone):
    model = tightfit.apply(Autoencoder(), 1)
    part, whole = clone(model.decoder), clone(model)
    part(batch()).sum().backward()
    assert all(weight.grad is not None for weight in part.parameters())
    with pytest.raises(tightfit.BudgetError):
        by_halves(whole)
    by_halves(tightfit.remove(whole))
    assert all(weight.grad is None for weight in model.parameters())


def test_a_saved_part_needs_nothing_of_ours_and_leaves_the_rest_out():
    model, file = tightfit.apply(Autoencoder()), io.BytesIO()
    torch.save(model.decoder, file)
    assert b"tightfit" not in file.getvalue() and b"encoder" not in file.getvalue()


def test_parts_can_be_compiled_scripted_and_traced():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = tightfit.apply(Net(), "min", split=False)
    x = batch()
    for other in (torch.jit.script, torch.fx.symbolic_trace):
        assert torch.equal(other(model.blocks[0].eval())(x), model.blocks[0](x))
    for block in model.train().blocks:
        block.compile(backend=backend)
    one_step(model)
    assert len(graphs) == 2  # Only the first block's input has no gradient.
    assert one_step(tightfit.remove(model)).isfinite()


def test_a_forward_that_a_library_puts_in_place_of_ours_is_managed():
    model = tightfit.apply(Net(), 1)
    model.forward = lambda x: x.requires_grad_().sin().sum()
    with pytest.raises(tightfit.BudgetError):
        one_step(model)


def test_two_models_in_one_step_share_the_budget():
    def step(pair):
        pair[1](pair[0](batch(ROWS))).mean().backward()

    pair = nn.ModuleList([tower(12), tower(12)])
    budget = allocator_peak(copy.deepcopy(pair), step) * 2 // 5
    expected = train(copy.deepcopy(pair), step, 4)
    for model in pair:
        tightfit.apply(model, budget, split=False)
    torch.testing.assert_close(train(pair, step, 4), expected, rtol=0, atol=0)
    pair.zero_grad()
    assert allocator_peak(pair, step) <= budget
    weights = tightfit.report(pair[0]).bytes_by_kind["weights"]
    assert weights == sum(weight.nbytes for weight in pair.parameters())


def test_models_that_never_meet_stay_apart():
    first, second = (tightfit.apply(Net(), "min") for _ in range(2))
    losses = [one_step(model) for model in (first, second)]
    losses.append(first(batch()))
    thread = threading.Thread(target=one_step, args=[second])
    thread.start()
    thread.join()
    assert site_of(first).ledger is not site_of(second).ledger


def test_two_forwards_both_run_on_plans():
    def step(model):
        (model(batch(ROWS)) - model(batch(ROWS, seed=1))).backward()

    model = Net(depth=8)
    budget = allocator_peak(copy.deepcopy(model), step) // 3
    before = tightfit.report(assert_same_training(model, step, budget=budget)).calls_by_mode
    model.zero_grad()
    assert allocator_peak(model, step) <= budget
    assert tightfit.report(model).calls_by_mode["planned"] == before["planned"] + 2


@pytest.mark.parametrize("budget", ["min", "auto"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpoints_are_skipped_and_the_user_is_told_once(reentrant, budget):
    runs = []

    def part(hidden):
        runs.append(1)
        return hidden.erf()

    helpers = dict(vars(torch.utils.checkpoint))
    model = tightfit.apply(Net(lambda _, h: checkpoint(part, h, use_reentrant=reentrant)), budget)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        train(model, one_step, 2)
        with CountOps() as ops:
            one_step(model)
    assert len(runs) == 3 * len(model.blocks)
    assert budget == "min" or ops.counts["erf"] == len(model.blocks)
    assert sum("own gradient checkpointing" in str(one.message) for one in told) == 1
    assert vars(torch.utils.checkpoint) == helpers


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
    "nesterov": lambda weights: torch.optim.SGD(weights, 0.1, 0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda weights: torch.optim.Adam(weights, weight_decay=0.1),
    "adamw": lambda weights: torch.optim.AdamW(weights, amsgrad=True),
    "adamw fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, momentum=0.9, centered=True),
    **{name: getattr(torch.optim, name) for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax")},
    **{name: getattr(torch.optim, name) for name in ("ASGD", "NAdam", "RAdam", "Rprop", "Muon")},
}


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"foreach": True, "weight_decay": 0.1}])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_first_step_takes_no_more_than_is_expected(name, options):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(6)))
    model(torch.randn(4, 256)).sum().backward()
    optimizer = OPTIMIZERS[name](model.parameters())
    (group,) = optimizer.param_groups
    if not group.get("fused"):
        group.update({name: value for name, value in options.items() if name in group})
    expected = stepping_of(optimizer, torch.device("cpu"))
    rise = allocator_peak(model, lambda _: optimizer.step()) - allocator_peak(model, id)
    assert rise <= expected.coming_bytes + expected.temporary_bytes + 2**15
    assert stepping_of(optimizer, torch.device("cpu")).coming_bytes == 0


@pytest.mark.parametrize("declared", [False, True])
def test_an_optimizer_whose_step_cannot_fit_is_refused_with_the_remedy(declared):
    def run(budget):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tightfit.apply(model, budget, optimizer=optimizer if declared else None)
        for _ in range(3):
            model.zero_grad()
            step(model)
            optimizer.step()

    def step(model):
        model(torch.ones(2, 512)).sum().backward()

    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(tightfit.BudgetError, match=r"optimizer's step.*fused=True") as caught:
        run(minimum_bytes(model, step))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    budget = caught.value.minimum_bytes
    model.zero_grad()
    assert allocator_peak(model, lambda _: run(budget)) <= budget


def test_the_state_of_weights_that_are_unfrozen_counts_before_they_step():
    model = Net()
    model.blocks[:2].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    one_step(tightfit.apply(model, "min"))
    optimizer.step()
    one_step(model.requires_grad_())
    kinds = tightfit.report(model).bytes_by_kind
    assert kinds["optimizer state"] == pytest.approx(2 * kinds["weights"], rel=0.01)


def test_auto_follows_the_memory_that_is_free(monkeypatch):
    def step(model):
        model(batch(ROWS)).backward()

    model = Net(depth=8)
    free = allocator_peak(copy.deepcopy(model), step) // 2
    monkeypatch.setattr(site, "_AUTO_SECONDS", 0)
    train(tightfit.apply(model), step, 3)
    assert tightfit.report(model).mode == "plain"
    monkeypatch.setattr(limits, "host_memory", lambda: (2**40, free))
    model.zero_grad()
    assert allocator_peak(model, step) <= free + sum(w.nbytes for w in model.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_part_inside_the_users_own_checkpoint(reentrant):
    def step(model):
        x = batch().requires_grad_()
        hidden = checkpoint(lambda x: model.encoder(x).sin(), x, use_reentrant=reentrant)
        model.decoder(hidden).sum().backward()
        return x.grad

    assert_same_training(Autoencoder(), step, budget="min")


def test_a_part_keeps_its_plans_and_its_budget_through_verify():
    model = tightfit.apply(Autoencoder(), "min")
    train(model, by_halves, 3)
    before = tightfit.report(model).calls_by_mode
    tightfit.verify(model, by_halves)
    tightfit.verify(model.encoder, lambda part: part(batch()).sum())
    model.zero_grad()
    by_halves(model)
    assert tightfit.report(model).calls_by_mode == before | {"planned": before["planned"] + 2}


def test_a_part_that_is_replaced_is_freed():
    model = tightfit.apply(Autoencoder())
    old = weakref.ref(model.decoder)
    model.decoder = nn.Identity()
    gc.collect()
    assert old() is None


def test_an_input_that_many_calls_share_counts_once():
    class Reader(nn.Linear):
        def forward(self, memory):
            return super().forward(memory).mean()

    model, memory = Reader(WIDTH, 1), batch(8 * ROWS)
    tightfit.apply(model, 4 * memory.nbytes)
    sum(model(memory) for _ in range(10)).backward()
    assert model.bias.grad.item() == pytest.approx(10)


def test_a_copy_made_after_accelerate_has_wrapped_forward_runs_its_own_weights():
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.prepare(tightfit.apply(Net(), "min"))
    accelerate.state.AcceleratorState._reset_state(True)
    twin = copy.deepcopy(model)
    one_step(twin)
    assert all(weight.grad is None for weight in model.parameters())
    assert tightfit.report(twin).mode == "cautious"


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_an_interrupt_while_modes_go_on_or_off_leaves_none_on(method, monkeypatch):
    def interrupted(self, *_):
        if method == "__enter__":
            original(self)
        raise KeyboardInterrupt

    model, original = tightfit.apply(Net(), "min"), getattr(Splitter, method)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Splitter, method, interrupted)
        one_step(model)
    assert not torch._C._len_torch_function_stack()
    assert_same_training(tightfit.remove(model), budget="min")


def test_a_custom_backward_that_works_in_tiles_is_within_the_first_steps_minimum():
    class Tiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden):
            ctx.save_for_backward(hidden)
            return hidden.repeat(1, 16).sin().sum(1)

        @staticmethod
        def backward(ctx, gradient):
            tile = ctx.saved_tensors[0].repeat(1, 16)
            return (tile.cos() * gradient[:, None]).view(len(tile), 16, -1).sum(1)

    def step(model):
        model(batch(ROWS)).backward()

    model = Net(lambda _, h: h + Tiled.apply(h)[:, None], depth=1)
    budget = minimum_bytes(model, step)
    assert allocator_peak(tightfit.apply(model, budget), step) <= budget
