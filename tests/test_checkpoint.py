"""`tightfit.checkpoint` on its own."""

import copy
import gc
import inspect
import pickle
import re
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributed.fsdp import wrap
from torch.utils import checkpoint as theirs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import tightfit
from helpers import (
    ROWS,
    WIDTH,
    CountOps,
    Net,
    allocator_peak,
    assert_same_marked_training,
    backward_counts,
    batch,
    marked,
    one_step,
    stored_bytes,
)
from tightfit import checkpoint

aten = torch.ops.aten
BLOCKS = ["blocks.0", "blocks.1", "blocks.2", "blocks.3"]
GELUS = [f"{name}.1" for name in BLOCKS]


def large_step(model):
    model(batch(4 * ROWS)).backward()


def with_torch(model, **options):
    for block in model.blocks:
        block.forward = partial(theirs.checkpoint, block.forward, use_reentrant=False, **options)
    return model


def selective(policy):
    return partial(create_selective_checkpoint_contexts, policy)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [""]),
        ({"submodules": nn.Sequential}, BLOCKS),
        ({"submodules": "Sequential"}, BLOCKS),
        ({"submodules": "blocks"}, BLOCKS),
        ({"submodules": " blocks.*\n"}, BLOCKS),
        ({"submodules": "blocks.[02]"}, ["blocks.0", "blocks.2"]),
        ({"submodules": "blocks.*.1"}, GELUS),
        ({"submodules": re.compile(r"blocks\.[13]")}, ["blocks.1", "blocks.3"]),
        ({"submodules": lambda module: isinstance(module, nn.GELU)}, GELUS),
        ({"submodules": {nn.GELU, "blocks.0"}}, ["blocks.0", *GELUS]),
        ({"auto_wrap_policy": wrap.ModuleWrapPolicy({nn.Sequential})}, BLOCKS),
        ({"auto_wrap_policy": wrap.CustomPolicy(lambda m: isinstance(m, nn.GELU))}, GELUS),
        (
            {"auto_wrap_policy": partial(wrap.size_based_auto_wrap_policy, min_num_params=10_000)},
            BLOCKS,
        ),
    ],
)
def test_choosing_modules(options, expected):
    model = Net()
    keys, modules = list(model.state_dict()), dict(model.named_modules())
    assert checkpoint(model, **options) is model
    assert marked(model) == expected
    assert (list(model.state_dict()), dict(model.named_modules())) == (keys, modules)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {"submodules": "block.*"}, r"No submodule matches 'block\.\*'.*'blocks\.\*'"),
        ((), {"submodules": [nn.GELU, nn.Conv2d]}, "No submodule matches Conv2d"),
        ((), {"submodules": []}, "is empty"),
        ((), {"submodules": 3}, "does not select"),
        ((), {"submodules": nn.GELU, "auto_wrap_policy": print}, "not both"),
        ((), {"auto_wrap_policy": wrap.ModuleWrapPolicy({nn.Conv2d})}, "picks no submodule"),
        ((), {"context_fn": (nullcontext(), nullcontext())}, "is not a function"),
        ((), {"offload_inputs": "yes"}, "True or False"),
        ((), {"to": "no/such/folder"}, "to='no/such/folder' is not a folder"),
        ((), {"policy": {"blocks.0": "keep", nn.GELU: "drop"}}, "cannot answer 'drop'"),
        ((), {"use_reentrant": False}, "Leave it out"),
        ((), {"check_fn": print}, "as submodules="),
        ((torch.ones(1),), {}, r"checkpoint\(function\)\(\*args"),
    ],
)
def test_bad_arguments_leave_the_model_untouched(args, options, message):
    model = Net()
    with pytest.raises((TypeError, ValueError), match=message):
        checkpoint(model, *args, **options)
    assert not marked(model)


@pytest.mark.parametrize("target", [None, "blocks", nn.Linear, [nn.GELU(), 1], []])
def test_a_bad_target_is_refused(target):
    with pytest.raises((TypeError, ValueError), match=r"Expected a module|list is empty"):
        checkpoint(target)


@pytest.mark.parametrize("policy", [None, [aten.addmm.default]])
def test_it_is_no_larger_and_recomputes_no_more_than_torchs(policy):
    options = {"context_fn": selective(policy)} if policy else {}
    ours, peer = checkpoint(Net(depth=8), submodules="blocks", **options), Net(depth=8)
    with_torch(peer, **options)
    peaks = [allocator_peak(model, large_step) for model in (ours, peer, Net(depth=8))]
    assert peaks[0] <= peaks[1] < peaks[2]
    counts = backward_counts(ours)
    assert (counts["gelu"], counts["addmm"]) == (8, 0 if policy else 8)


def test_a_function_with_keywords_and_no_input_that_needs_a_gradient():
    def body(block, hidden, *, scale, extra):
        return {"hidden": block(hidden * scale) + extra["shift"][0]}

    def step(model, run=body):
        extra = {"shift": [batch(seed=2)]}
        run(model.blocks[0], batch(), scale=0.5, extra=extra)["hidden"].square().sum().backward()

    model = Net(depth=1).eval()
    twin = copy.deepcopy(model)
    step(twin)
    with CountOps() as ops:
        step(model, checkpoint(body))
    assert ops.counts["gelu"] == 2
    assert all(map(torch.equal, *([p.grad for p in m.parameters()] for m in (model, twin))))
    assert inspect.signature(checkpoint(body)) == inspect.signature(body)


def test_it_decorates_a_method():
    class Decorated(Net):
        @checkpoint
        def forward(self, hidden):
            return super().forward(hidden)

    assert backward_counts(Decorated())["gelu"] == 4


def test_nesting_recomputes_twice_and_takes_less():
    flat, nested = checkpoint(Net(depth=8)), checkpoint(Net(depth=8))
    checkpoint(nested.blocks)
    assert allocator_peak(nested, large_step) < allocator_peak(flat, large_step) / 2
    assert [backward_counts(model)["gelu"] for model in (flat, nested)] == [8, 16]
    assert stored_bytes(lambda: nested(batch(4 * ROWS))) < 1.2 * batch(4 * ROWS).nbytes


def test_a_retained_graph_does_not_keep_what_was_recomputed():
    def retaining(model):
        loss = model(batch(4 * ROWS))
        loss.backward(retain_graph=True)
        return loss

    model = checkpoint(Net(depth=8), submodules="blocks")
    assert allocator_peak(model, retaining) < allocator_peak(Net(depth=8), retaining) / 2
    assert stored_bytes(lambda: retaining(model)) < 11 * batch(4 * ROWS).nbytes


def test_hooks_run_once_and_batch_norm_advances_once():
    model, calls = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU()), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    output = checkpoint(model)(batch()).sum()
    with CountOps() as ops:
        output.backward()
    assert (len(calls), model[1].num_batches_tracked, ops.counts["native_batch_norm"]) == (1, 1, 1)


def test_a_norms_statistics_are_kept_where_that_spares_its_replay():
    block = nn.Sequential(nn.Linear(128, 256), nn.LayerNorm(256), nn.Tanh(), nn.LayerNorm(256))
    loss = checkpoint(block)(batch().repeat(1, 2)).sum()
    with CountOps() as ops:
        loss.backward()
    assert ops.counts["native_layer_norm"] == 1


def test_a_shared_mask_is_neither_copied_nor_kept_alive():
    mask, model = torch.rand(4 * ROWS, 2 * WIDTH), Net(depth=8)
    for block in model.blocks:
        block[1].register_forward_hook(lambda module, args, output, mask=mask: output + mask)
    checkpoint(model.blocks)
    assert stored_bytes(lambda: model(batch(4 * ROWS))) < 10 * batch(4 * ROWS).nbytes


def test_the_users_pair_of_contexts_goes_around_forward_and_recompute():
    log = []

    @contextmanager
    def note(name):
        log.append(name)
        yield

    model = checkpoint(Net(depth=2), submodules="blocks", context_fn=lambda: (note("f"), note("r")))
    loss = model(batch())
    loss.backward(retain_graph=True)
    loss.backward()
    assert "".join(log) == "ffrrrr"


class Doubling(TorchDispatchMode):
    def __init__(self, seen, in_place):
        super().__init__()
        self.seen, self.in_place = seen, in_place

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is not aten.gelu.default:
            return result
        self.seen.append(func)
        return result.mul_(2) if self.in_place else result * 2


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("in_place", [False, True])
def test_dispatch_modes_see_the_recompute_and_change_results_once(in_place, budget):
    seen, model = [], Net()

    def pair():
        return Doubling([], in_place), Doubling(seen, in_place)

    peer = with_torch(copy.deepcopy(model), context_fn=pair)
    checkpoint(model.blocks, context_fn=pair)
    if budget:
        tightfit.apply(model, budget, split=False)
    for candidate in (peer, model):
        seen.clear()
        torch.manual_seed(0)
        one_step(candidate)
        assert len(seen) >= 4
    assert all(map(torch.equal, *([p.grad for p in m.parameters()] for m in (model, peer))))


def test_a_context_fn_that_returns_no_pair_is_named():
    with pytest.raises(TypeError, match="two context managers"):
        checkpoint(Net(), context_fn=nullcontext)(batch())


@pytest.mark.parametrize("answer", [*CheckpointPolicy, True, False])
def test_every_answer_of_a_selective_policy(answer):
    def policy(context, func, *args, **kwargs):
        assert not context.is_recompute
        return answer if func is aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE

    mark = partial(checkpoint, submodules="blocks", context_fn=selective(policy))
    model, x = assert_same_marked_training(Net(depth=8), mark), batch(4 * ROWS)
    name = getattr(answer, "name", "SAVE" if answer else "RECOMPUTE")
    assert backward_counts(model)["addmm"] == (8 if name.endswith("RECOMPUTE") else 0)
    # Each block's input, and its first matmul at twice that size if it is on the device.
    copies = stored_bytes(lambda: model(x)) / x.nbytes
    assert copies > 24 if name.endswith("SAVE") else copies < 13


def test_inputs_can_be_offloaded():
    model, x = checkpoint(Net(depth=8), submodules="blocks", offload_inputs=True), batch(4 * ROWS)
    assert stored_bytes(lambda: model(x)) < 2.5 * x.nbytes


def test_a_second_call_replaces_the_first_and_remove_undoes_all():
    model = Net()
    plain = set(vars(model.blocks[0])), set(vars(model.blocks[0][1]))
    checkpoint(model.blocks, policy={nn.GELU: "keep"})
    assert backward_counts(model)["gelu"] == 0
    checkpoint(model.blocks)
    assert (marked(model), backward_counts(model)["gelu"]) == (BLOCKS, 4)
    tightfit.remove(tightfit.apply(tightfit.offload(model)))
    assert (set(vars(model.blocks[0])), set(vars(model.blocks[0][1]))) == plain
    assert "forward" not in vars(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_a_copy_is_checkpointed_and_trains_its_own_weights(clone, budget):
    model = Net()
    if budget:
        tightfit.apply(model, budget)
    twin = clone(checkpoint(model, policy=tightfit.policies.keep_matmuls))
    counts = backward_counts(twin, steps=2)
    assert (counts["gelu"], counts["addmm"]) == (4, 0)
    assert all(p.grad is None for p in model.parameters())
    assert list(inspect.signature(twin.forward).parameters) == ["hidden"]


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph_even_without_the_collector(backward):
    model, inputs = checkpoint(Net(), submodules="blocks"), []
    model.blocks[2].register_forward_pre_hook(
        lambda module, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    gc.disable()
    try:
        loss = model(batch(4 * ROWS))
        assert inputs[0]() is not None
        loss = loss.backward() or loss if backward else None
        assert inputs[0]() is None
    finally:
        gc.enable()


def test_untouched_where_nothing_trains():
    model, x = Net().eval(), batch()
    expected = torch.func.grad(model)(x), model(x)
    checkpoint(model.blocks)
    assert torch.equal(torch.func.grad(model)(x), expected[0])
    assert torch.equal(torch.fx.symbolic_trace(model)(x), expected[1])
    with torch.inference_mode():
        assert torch.equal(model(x), expected[1])
    assert model.to("meta")(x.to("meta")).is_meta


@pytest.mark.parametrize("policy", [None, tightfit.policies.keep_matmuls])
def test_it_still_recomputes_under_torch_compile(policy):
    model = checkpoint(Net(depth=8).eval(), submodules="blocks", policy=policy)
    plain, x = tightfit.remove(copy.deepcopy(model)), batch(4 * ROWS)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=policy is None)
    compiled(x).backward()
    plain(x).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    assert stored_bytes(lambda: compiled(x)) < 0.75 * stored_bytes(lambda: plain(x))


def test_a_budget_inside_a_block_is_refused():
    model = checkpoint(Net())
    tightfit.apply(model.blocks[0], "1GiB")
    with pytest.raises(RuntimeError, match="Apply the budget to the outer model"):
        model(batch())


def test_fsdp2_gathers_the_weights_that_a_block_is_recomputed_from(tmp_path):
    from torch.distributed.fsdp import fully_shard

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        plain = Net().eval()
        model = checkpoint(copy.deepcopy(plain), submodules="blocks")
        for module in (*model.blocks, model):
            fully_shard(module, reshard_after_forward=True)
        assert backward_counts(model)["gelu"] == 4
        one_step(plain)
        gradients = [p.grad.full_tensor() for p in model.parameters()]
        assert all(map(torch.equal, gradients, [p.grad for p in plain.parameters()]))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_hugging_face_model_with_its_cache_on(budget):
    config = hf.LlamaConfig(
        vocab_size=100, hidden_size=64, intermediate_size=128, num_hidden_layers=3,
        num_attention_heads=4,
    )  # fmt: skip
    model, ids = hf.LlamaForCausalLM(config), torch.randint(100, (4, 96))

    def mark(model):
        checkpoint(
            model, submodules=model._no_split_modules, policy=tightfit.policies.keep_attention
        )
        tightfit.offload(model.model.layers[:2])

    def step(model):
        model(input_ids=ids, labels=ids).loss.backward()

    assert_same_marked_training(model, mark, step, budget=budget)
    assert model.generate(ids[:1, :4], max_new_tokens=2).shape == (1, 6)


def test_a_slice_of_a_sequential_that_never_runs_is_pointed_out(recwarn):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Tanh())
    checkpoint(model[:2])(batch())
    checkpoint(copy.deepcopy(model))
    tightfit.remove(checkpoint(model))
    gc.collect()
    assert not recwarn
    checkpoint(model[:2])
    with pytest.warns(UserWarning, match="A slice is a new module"):
        gc.collect()
