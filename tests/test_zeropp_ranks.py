"""zeropp on real ranks, beside plain FSDP2. A launch is slow, so each runs many cases."""

import copy
import os
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from ranks import run_ranks
from tightfit import _torch, verify, zeropp
from tightfit._torch_fsdp import Unit
from tightfit.communication import quantize

ALL = {"quantize_weights": True, "quantize_gradients": True, "node_local_weights": True}
WIDTH = 32
SHAPES = [(37, 29), (37,), (48, 64), (48, 16), (1, 300), (2, 2), (2, 9, 11), (1,), (13, 70)]
EXACT = [1, 4, 5, 7]


def device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def mesh():
    return DeviceMesh.from_group(dist.group.WORLD, device())


class Probe(nn.Module):
    """Notes its weights in forward and in backward, and gets the gradients that it is given."""

    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        # Neighbours differ by far more than the codes' range, so a shared block would show.
        values = [torch.randn(shape) * 0.01 ** (n % 2) for n, shape in enumerate(shapes)]
        self.weights = nn.ParameterList(value.to(device(), dtype) for value in values)
        self.initial = [weight.detach().clone() for weight in self.weights]

    def note(self, name, weights, *_):
        setattr(self, name, [weight.detach().clone() for weight in weights])

    def forward(self, gradients):
        weights = list(self.weights)
        self.note("in_forward", weights)
        pairs = zip(weights, gradients, strict=True)
        loss = sum((w * g.to(w.dtype)).float().sum() for w, g in pairs if g is not None)
        if loss.requires_grad:
            loss.register_hook(partial(self.note, "in_backward", weights))
        return loss.clone()


def probe(model=None, sharding=None, **options):
    model = fully_shard(model or Probe(), mesh=mesh(), reshard_after_forward=True, **sharding or {})
    with warnings.catch_warnings(action="ignore"):
        return zeropp(model, **options)


def gradients_of(rank, shapes=SHAPES):
    generator = torch.Generator().manual_seed(rank + 1)
    noise = [torch.randn(shape, generator=generator) for shape in shapes]
    return [(value * 0.01 ** (n % 2)).to(device()) for n, value in enumerate(noise)]


def mean_gradients(dtype=torch.float32, shapes=SHAPES):
    by_rank = [gradients_of(rank, shapes) for rank in range(dist.get_world_size())]
    return [torch.stack(each).to(dtype).float().mean(0) for each in zip(*by_rank, strict=True)]


def reduced(model, gradients=None):
    model.zero_grad()
    model(gradients or gradients_of(dist.get_rank())).backward()
    return [None if p.grad is None else p.grad.full_tensor() for p in model.parameters()]


def error(value, exact):
    return ((value.float() - exact.float()).norm() / exact.float().norm()).item()


def assert_equal(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


def assert_reduced(found, exact, bits, rounding=1e-6):
    for n, (value, wanted) in enumerate(zip(found, exact, strict=True)):
        if value is None or wanted is None:
            assert value is wanted
        elif n in EXACT:
            assert (value - wanted).abs().max() <= rounding * (wanted.abs().max() + 0.01), n
        else:
            assert error(value, wanted) < {4: 0.2, 8: 0.016}[bits], n


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        first = tensor.clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, tensor)


@contextmanager
def gathers():
    """Yields the ranks of every all-gather."""
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    inner, calls = getattr(dist, name), []

    def spy(*args, group, **kwargs):
        calls.append(dist.get_process_group_ranks(group))
        return inner(*args, group=group, **kwargs)

    with mock.patch.object(dist, name, spy):
        yield calls


def crossings(calls, nodes):
    return sum(len({nodes[rank] for rank in ranks}) > 1 for ranks in calls)


def held(model):
    return sum(getattr(c, "held_bytes", 0) for unit in Unit.within(model) for c in unit.collectives)


def check_collectives(nodes, dtypes=(torch.float32, torch.bfloat16, torch.float16)):
    os.environ["GROUP_RANK"] = str(nodes[dist.get_rank()])
    for dtype in dtypes:
        policy = {"mp_policy": MixedPrecisionPolicy(dtype)}
        for quantized, bits in ((True, 4), (False, 8)):
            options = ALL | {"quantize_weights": quantized, "quantize_gradients": bits}
            model = probe(sharding=policy, **options)
            with gathers() as calls:
                loss = model(gradients_of(dist.get_rank()))
                assert crossings(calls, nodes) == (len(set(nodes)) > 1)
                calls.clear()
                loss.backward()
                assert not crossings(calls, nodes)
            assert_equal(model.in_backward, model.in_forward)
            assert_same_on_all_ranks([torch.cat([w.flatten() for w in model.in_forward])])
            for n, (seen, weight) in enumerate(zip(model.in_forward, model.initial, strict=True)):
                assert seen.dtype == dtype
                if n in EXACT or not quantized:
                    assert torch.equal(seen, weight.to(dtype))
                else:
                    assert 0 < error(seen, weight.to(dtype)) < 0.01
            found = [weight.grad.full_tensor() for weight in model.weights]
            assert_reduced(found, mean_gradients(dtype), bits, 4 * torch.finfo(dtype).eps)
    model = probe(quantize_weights=True)
    assert_equal(reduced(model), reduced(probe()))
    assert_equal(model.in_backward, model.in_forward)
    assert_equal([weight.full_tensor() for weight in model.weights], model.initial)


def check_topologies(*topologies):
    # Small pieces, so that weights and their padding fall on both sides of a cut.
    with mock.patch.object(quantize, "piece_values", lambda _: 2048):
        check_collectives(topologies[0])
    for nodes in topologies[1:]:
        check_collectives(nodes, [torch.float32])


@pytest.mark.parametrize(
    "topologies",
    [["aabb", "aaaa", "abcd", "abab", "abba"], ["abc"], ["aabbcc", "aaabbb", "abccab"]],
    ids=lambda topologies: " ".join(topologies),
)
def test_collectives_match_exact_ones_where_each_letter_is_a_ranks_node(topologies):
    run_ranks(check_topologies, len(topologies[0]), *topologies)


def absent_gradients():
    shapes = [(16, 64), (1024,), (16, 64), (16, 64)]
    model = Probe(shapes)
    model.weights[2].requires_grad_(False)
    model = probe(model, node_size=2, quantize_gradients=8, error_feedback=True)
    # These buffers have one size, but a vector must stay exact and a matrix must not.
    for present in ([0], [1], [3], [0, 3], [1, 3]):
        mine = [
            g if n in present else None for n, g in enumerate(gradients_of(dist.get_rank(), shapes))
        ]
        exact = mean_gradients(shapes=shapes)
        found = reduced(model, mine)
        assert_reduced(found, [g if n in present else None for n, g in enumerate(exact)], 8)
        assert all(error(found[n], exact[n]) > 1e-3 for n in present if n != 1)


def accumulation():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for sharding in ({}, {"mp_policy": policy}):
        for sync in (False, True):
            model = probe(sharding=sharding, node_size=2, **ALL | {"quantize_gradients": 8})
            model.set_requires_gradient_sync(sync)
            model(gradients_of(dist.get_rank())).backward()
            model.set_requires_gradient_sync(True)
            model([None, *gradients_of(dist.get_rank())[1:]]).backward()
            first, *rest = mean_gradients(torch.bfloat16 if sharding else torch.float32)
            found = [weight.grad.full_tensor() for weight in model.weights]
            assert_reduced(found, [first, *(2 * gradient for gradient in rest)], 8)


def divide_factors():
    for dtype in (torch.float32, torch.float16):
        for factor, force_sum in ((1, False), (10, False), (4, False), (10, True)):
            model = probe(Probe(dtype=dtype), node_size=2, quantize_gradients=8)
            model.set_gradient_divide_factor(factor)
            model.set_force_sum_reduction_for_comms(force_sum)
            exact = [gradient * 4 / factor for gradient in mean_gradients(dtype)]
            assert_reduced(reduced(model), exact, 8, 8 * torch.finfo(dtype).eps)


def mixed_dtypes():
    model = Probe()
    odd = [torch.arange(111).view(37, 3).to(torch.int8), torch.randn(20, 33).bfloat16()]
    for n, value in zip((1, 2), odd, strict=True):
        model.initial[n] = value.to(device())
        model.weights[n] = nn.Parameter(value.to(device()), requires_grad=False)
    gradients = [None if n in (1, 2) else g for n, g in enumerate(gradients_of(dist.get_rank()))]
    exact = [None if n in (1, 2) else g for n, g in enumerate(mean_gradients())]
    for quantized in (False, True):
        options = ALL | {"quantize_weights": quantized}
        twin = probe(copy.deepcopy(model), node_size=2, **options)
        assert_reduced(reduced(twin, gradients), exact, 4)
        assert_equal(twin.in_backward, twin.in_forward)
        for n, (seen, weight) in enumerate(zip(twin.in_forward, model.initial, strict=True)):
            assert error(seen, weight) <= 0.01 * (quantized and n not in EXACT)


def cast_after_sharding():
    model = probe(node_size=2, **ALL).to(torch.bfloat16)
    assert_reduced(reduced(model), mean_gradients(torch.bfloat16), 4, 0.02)
    assert all(error(*pair) < 0.01 for pair in zip(model.in_forward, model.initial, strict=True))


def infinities():
    for dtype, bad in ((torch.float16, "inf"), (torch.bfloat16, "-inf"), (torch.float32, "nan")):
        model = probe(Probe(dtype=dtype), node_size=2, error_feedback=True, **ALL)
        for n in (0, 1):
            gradients = gradients_of(dist.get_rank())
            if dist.get_rank() == 3:
                gradients[n].view(-1)[5] = float(bad)
            finite = [bool(g.isfinite().all()) for g in reduced(model, gradients)]
            assert finite == [at != n for at in range(len(SHAPES))]
        found = reduced(model)
        assert all(error(*pair) < 0.25 for pair in zip(found, mean_gradients(), strict=True))


def loss_scaler():
    policy = {"mp_policy": MixedPrecisionPolicy(torch.float16)}
    model = probe(sharding=policy, node_size=2, error_feedback=True, **ALL)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scaler = torch.amp.GradScaler(device(), init_scale=2.0**14)
    for skipped in (True, False):
        gradients = [gradient / 8 for gradient in gradients_of(dist.get_rank())]
        gradients[0][0, 0] = 6 * (dist.get_rank() == 2)
        optimizer.zero_grad()
        scaler.scale(model(gradients)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2**13
        assert torch.equal(model.weights[2].full_tensor(), model.initial[2]) == skipped


def error_feedback():
    errors = []
    for feedback in (False, True):
        model = probe(node_size=2, quantize_gradients=True, error_feedback=feedback)
        total = 0
        for step in range(16):
            scale = 2.0 ** (12 * (step % 2))
            gradients = [scale * gradient for gradient in gradients_of(dist.get_rank())]
            if step % 3 == 0:
                gradients[0] = None
            total += reduced(model, gradients)[2] / scale / 16
        errors.append(error(total, mean_gradients()[2]))
    assert errors[1] < errors[0] / 5
    model = zeropp(nn.Linear(64, 64), node_size=2, quantize_gradients=True, error_feedback=True)
    rows = torch.randn(8, 64, generator=torch.Generator().manual_seed(dist.get_rank()))
    assert not verify(model, lambda model: model(rows).square().sum()).tolerance


def node_copies():
    model, mine = probe(node_size=2, node_local_weights=True), gradients_of(dist.get_rank())
    [(gather, _)] = (unit.collectives for unit in Unit.within(model))
    whole = sum(w.shard_elements * 4 * 4 for unit in Unit.within(model) for w in unit.weights)
    assert (gather.lasting_bytes, gather.held_bytes) == (whole // 2, 0)

    def backward(loss, crossing=0, **options):
        with gathers() as calls:
            loss.backward(**options)
        assert crossings(calls, "aabb") == crossing
        assert_equal(model.in_backward, model.in_forward)

    def change():
        with torch.no_grad():
            model.weights[0].add_(1)

    with torch.no_grad():
        model(mine)
    assert not held(model)
    first, second = model(mine), model(mine)
    with torch.no_grad():
        model(mine)
    assert held(model) == whole // 2
    backward(second)
    backward(first, retain_graph=True)
    assert not held(model)
    backward(first, crossing=1)

    # A forward with no backward leaves nothing that a later step would read.
    saved = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for update in (optimizer.step, partial(model.load_state_dict, saved), change):
        model(mine)
        before = model.in_forward[0]
        update()
        backward(model(mine))
        assert not torch.equal(model.in_backward[0], before)
        assert torch.equal(model.in_backward[0], model.weights[0].full_tensor())
    model(mine)
    change()
    model.unshard()
    backward(model(mine))
    backward(model(mine))
    assert not held(model)

    # A backward belongs to its forward's weights, whatever has come between.
    for update in (optimizer.step, partial(model.load_state_dict, saved)):
        loss = model(mine)
        update()
        backward(loss)

    for last in (False, False, True):
        model.set_reshard_after_backward(last)
        backward(model(mine))
    assert not held(model)

    model.set_reshard_after_forward(False)
    model(mine)
    assert held(model) == gather.lasting_bytes == 0


def peak_bytes(function):
    _torch.start_cpu_allocation_log()
    function()
    return torch.tensor([0, *_torch.stop_cpu_allocation_log()]).cumsum(0).max().item()


def memory_bounds():
    shapes = [(1024, 1000), (50000,), (333, 77)]
    for node_size, quantized, dtype in ((2, True, torch.bfloat16), (1, False, torch.float32)):
        options = ALL | {"quantize_weights": quantized, "error_feedback": True}
        model = probe(Probe(shapes, dtype), node_size=node_size, **options)
        [unit] = Unit.within(model)
        gather, reduce = unit.collectives
        lasting = gather.lasting_bytes, reduce.lasting_bytes
        loss = model(gradients_of(dist.get_rank(), shapes))
        assert gather.held_bytes == lasting[0] > 0 == reduce.held_bytes
        loss.backward()
        assert reduce.held_bytes == lasting[1] > 0 == gather.held_bytes
        whole = torch.ones(4, sum(weight.shard_elements for weight in unit.weights), dtype=dtype)
        own, group = whole[dist.get_rank()], dist.group.WORLD
        calls = {
            gather: partial(gather, whole.view(-1), own, group),
            reduce: partial(reduce, own.clone(), whole.view(-1), group, dist.ReduceOp.AVG),
        }
        for collective, call in calls.items():
            bound = collective.working_bytes(whole.nbytes)
            assert bound / 5 < peak_bytes(call) <= bound


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50, bias=False)
        self.stack, self.call = nn.ModuleList(Block() for _ in range(3)), call
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.1)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.stack:
            x = self.call(block, x)
        return nn.functional.cross_entropy(self.head(x), tokens.roll(1))


def by_hand(model, **options):
    options.setdefault("mesh", mesh())
    for module in (*model.stack, model):
        fully_shard(module, **options)
    return model


def train(model, steps=2, seed=None, optimizer=None):
    """The gradients of the last step."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    generator = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randint(50, (16,), generator=generator).to(device())).backward()
        optimizer.step()
    return [weight.grad.full_tensor() for weight in model.parameters()]


def assert_like_fsdp(build, seed=None, node_size=2):
    exact = train(build(), seed=seed)
    lossless = zeropp(build(), node_size=node_size, node_local_weights=True)
    assert_equal(train(lossless, seed=seed), exact)
    assert not held(lossless)
    lossy = zeropp(build(), node_size=node_size, **ALL | {"quantize_gradients": 8})
    errors = [error(*pair) for pair in zip(train(lossy, seed=seed), exact, strict=True)]
    assert 1e-4 < max(errors) < 0.04


def plain_models():
    exact = train(by_hand(Model()))
    model = Model()
    assert zeropp(model, node_size=2, node_local_weights=True) is model
    assert [unit.modules for unit in Unit.within(model)] == [(m,) for m in (model, *model.stack)]
    assert model.head.weight is model.embedding.weight
    assert_equal(train(model), exact)
    assert_equal(train(zeropp(Model())), exact)

    with torch.device("meta"):
        late = Model()
    policy = MixedPrecisionPolicy(torch.bfloat16)
    zeropp(late, node_size=2, mp_policy=policy, **ALL).to_empty(device=device())
    early = zeropp(Model(), node_size=2, mp_policy=policy, **ALL)
    late.load_state_dict(early.state_dict())
    assert_equal(train(late), train(early))
    assert late(torch.arange(4)).dtype == torch.bfloat16


def second_calls():
    model = zeropp(Model(), node_size=2, error_feedback=True, **ALL)
    hooks = len(model._forward_hooks)
    with mock.patch.object(dist, "new_group", side_effect=AssertionError):
        zeropp(model, config={"zero_hpz_partition_size": 2})
    assert len(model._forward_hooks) == hooks
    reference = by_hand(Model())
    assert_equal(train(model), train(reference))
    assert_equal(train(zeropp(model)), train(reference))
    assert len(model._forward_hooks) == len(reference._forward_hooks)
    assert not hasattr(Unit.within(model)[0].collectives[0], "held_bytes")


def hybrid_sharding():
    grid = init_device_mesh(device(), (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_like_fsdp(lambda: by_hand(Model(), mesh=grid), node_size=1)


def tensor_parallelism():
    grid = init_device_mesh(device(), (2, 2), mesh_dim_names=("data", "tensor"))

    def build():
        model = Model()
        for block in model.stack:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, grid["tensor"], plan)
        return model

    model = build()
    with pytest.raises(ValueError, match="data-parallel mesh"):
        zeropp(model, **ALL)
    assert_like_fsdp(lambda: by_hand(build(), mesh=grid["data"]), seed=dist.get_rank() // 2)


def other_shardings():
    def grouped():
        model = Model()
        fully_shard(list(model.stack[:2]), mesh=mesh())
        return fully_shard(model, mesh=mesh())

    def prefetching():
        model = by_hand(Model())
        model._set_unshard_async_op(True)
        model.stack[0].set_modules_to_forward_prefetch(list(model.stack[1:]))
        return model

    assert_like_fsdp(grouped)
    assert_like_fsdp(prefetching)
    assert_like_fsdp(lambda: by_hand(Model(), shard_placement_fn=lambda w: Shard(w.ndim - 1)))


def checkpointed_blocks():
    for reentrant in (False, True):
        call = partial(checkpoint, use_reentrant=reentrant)
        assert_like_fsdp(lambda call=call: by_hand(Model(call)))


def autocast():
    model = probe(Probe(dtype=torch.float16), node_size=2, **ALL)
    exact = reduced(model)
    with torch.autocast(device(), torch.bfloat16):
        model(gradients_of(dist.get_rank())).backward()
    assert_equal([weight.grad.full_tensor() for weight in model.weights], [2 * g for g in exact])
    with torch.inference_mode():
        model(gradients_of(dist.get_rank()))
    assert not held(model)


def extended_weights():
    def halved(local, mesh):
        return (local.bfloat16(),), None

    def restored(local, outputs, metadata, dtype, *, out=None):
        if out is None:
            whole = outputs[0].float()
            return whole, (whole,)
        with torch.autograd._unsafe_preserve_version_counter(out):
            out.detach().copy_(outputs[0])

    def extend(model):
        for block in model.stack:
            local = block.up.weight._local_tensor
            local.fsdp_pre_all_gather = halved.__get__(local)
            local.fsdp_post_all_gather = restored.__get__(local)
        return model

    exact = train(extend(by_hand(Model())))
    model = extend(by_hand(Model()))
    with pytest.raises(ValueError, match=r"stack\.0 .* Leave quantize_weights out"):
        zeropp(model, node_size=2, **ALL)
    assert_equal(train(zeropp(model, node_size=2, node_local_weights=True)), exact)
    model = zeropp(extend(by_hand(Model())), node_size=2, quantize_gradients=8)
    assert all(error(*pair) < 0.04 for pair in zip(train(model), exact, strict=True))
    with pytest.raises(RuntimeError, match="before you call zeropp"):
        train(extend(zeropp(Model(), node_size=2, **ALL)))


def refusals():
    def refused(model, message, kind=ValueError, **options):
        def state():
            units = [unit.collectives for unit in Unit.within(model)]
            return units, [type(m) for m in model.modules()], list(map(id, model.parameters()))

        before = state()
        with pytest.raises(kind, match=message):
            zeropp(model, **options)
        assert state() == before

    refused(Model(), "quantize_weights=False on rank 0", quantize_weights=dist.get_rank() == 2)
    refused(Model(), "quantize_gradients=3", quantize_gradients=3 if dist.get_rank() == 1 else 4)
    refused(Model(), "does not divide", node_size=3, **ALL)
    refused(Model(), "MixedPrecisionPolicy", TypeError, mp_policy=torch.bfloat16)
    refused(nn.Linear(8, 8 + (dist.get_rank() == 3)), "0 and 3 .* models differ")
    with mock.patch("socket.gethostname", lambda: "aaab"[dist.get_rank()]):
        refused(Model(), "unequal nodes, of 3, 1 ranks.* node_size=1", **ALL)
        assert_like_fsdp(lambda: by_hand(Model()), node_size=1)
    model = Model()
    model.temperature = nn.Parameter(torch.ones(()))
    refused(model, "scalar temperature")
    refused(Model().stack, "no forward")
    optimizer = torch.optim.SGD((model := Model()).parameters())
    refused(model, "Create the optimizer after zeropp")
    del optimizer
    refused(nn.LazyLinear(3), "no shape yet")
    refused(nn.Tanh(), "no weights")
    refused(nn.parallel.DistributedDataParallel(Model()), "bare model")
    model = Model()
    fully_shard(model.stack[0], mesh=mesh())
    refused(model, "whole model too")
    refused(by_hand(Model(), reshard_after_forward=2), "reshard_after_forward", **ALL)
    model = zeropp(Model(), node_size=2, **ALL)
    refused(model, "another mp_policy", mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.stack[2].set_custom_all_gather(object())
    refused(model, r"stack\.2 communicates through", **ALL)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        zeropp("model")


def idle_options():
    with pytest.warns(UserWarning, match="within one node"):
        zeropp(Model(), node_local_weights=True)
    for model in (nn.Linear(8, 8), by_hand(Model(), reshard_after_forward=False)):
        with pytest.warns(UserWarning, match="frees its weights"):
            zeropp(model, node_size=2, node_local_weights=True)
    alone = init_device_mesh("cpu", (4, 1), mesh_dim_names=("replicate", "shard"))
    with pytest.warns(UserWarning, match="more than one rank"):
        model = zeropp(by_hand(Model(), mesh=alone), **ALL)
    assert_equal(train(model), train(by_hand(Model(), mesh=alone)))


NUMERICS = [absent_gradients, accumulation, divide_factors, mixed_dtypes, cast_after_sharding]
NUMERICS += [infinities, loss_scaler, error_feedback, node_copies, autocast]
MODELS = [plain_models, second_calls, hybrid_sharding, tensor_parallelism, other_shardings]
MODELS += [checkpointed_blocks, extended_weights]
SET_UP = [refusals, idle_options, memory_bounds]


def run_all(cases):
    for case in cases:
        case()


@pytest.mark.parametrize("cases", [NUMERICS, MODELS, SET_UP], ids=["numerics", "models", "set-up"])
def test_two_nodes_of_two(cases):
    run_ranks(run_all, 4, cases)


def save_or_resume(folder, saving):
    model = zeropp(Model(), node_size=dist.get_world_size() // 2, **ALL)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if saving:
        train(model, optimizer=optimizer)
    else:
        model(torch.arange(4))  # Leaves node-local copies of the weights before the load.
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if saving:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
        weights, moments = state.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    tensors = [t for p in model.parameters() for t in (p, optimizer.state[p]["exp_avg"])]
    whole = [tensor.detach().full_tensor() for tensor in tensors]
    return whole, train(model, 1, seed=9, optimizer=optimizer)


def save_and_resume(folder):
    results = save_or_resume(folder, True)
    torch.testing.assert_close(save_or_resume(folder, False), results, rtol=0, atol=0)
    return results


def test_training_resumes_exactly_and_also_on_other_ranks(tmp_path):
    saved, gradients = run_ranks(save_and_resume, 4, tmp_path)[0]
    loaded, resumed = run_ranks(save_or_resume, 2, tmp_path, False)[0]
    assert_equal(loaded, saved)
    assert all(error(*pair) < 0.25 for pair in zip(resumed, gradients, strict=True))


def never_waits_for_the_device():
    model = probe(node_size=dist.get_world_size() // 2, error_feedback=True, **ALL)
    gradients = gradients_of(dist.get_rank())
    model(gradients).backward()
    torch.cuda.set_sync_debug_mode("error")
    model(gradients).backward()
    torch.cuda.set_sync_debug_mode("default")


def late_streams():
    """Side streams lag, and then compute does, while freed memory is overwritten."""

    def hinder(_block, _args):
        torch.cuda._sleep(5_000_000)
        for size in (2**8, 2**12, 2**16):
            torch.full((size,), float("nan"), device="cuda")

    def build():
        return zeropp(Model(), node_size=dist.get_world_size() // 2, **ALL)

    def delayed(*args, inner=quantize._run):
        hinder(None, None)
        return inner(*args)

    expected = train(build(), 3)
    with mock.patch.object(quantize, "_run", delayed):
        assert_equal(train(build(), 3), expected)
    model = build()
    for block in model.stack:
        block.register_forward_pre_hook(hinder)
    assert_equal(train(model, 3), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("nodes", ["ab", "aabb"])
def test_nccl(nodes):
    cases = [partial(check_collectives, nodes, [torch.bfloat16]), never_waits_for_the_device]
    cases += [late_streams, *([divide_factors, node_copies, mixed_dtypes] * (len(nodes) == 4))]
    run_ranks(run_all, len(nodes), cases, backend="nccl", seconds=280)
