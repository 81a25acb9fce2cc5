"""The CUDA path on real hardware. Run with `pytest -m gpu`."""

import contextlib
import copy
import gc
import os
import random
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import parallel
import tightfit
from helpers import (
    WIDTH,
    Net,
    assert_agree,
    assert_same_marked_training,
    assert_same_training,
    batch,
    minimum_bytes,
    splits_of,
    train,
)
from ranks import run_ranks
from spread import whole
from tightfit import _torch
from tightfit.record.tensors import as_bytes
from tightfit.transfer import CudaStreams, DiskStore, HostStore, spill_folder

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 20_000_000
CUDA_ROWS = 2**17


def cuda_step(model):
    loss = model(batch(CUDA_ROWS).cuda())
    loss.backward()
    return loss.detach(), torch.cuda.get_rng_state()


@contextlib.contextmanager
def allocator_cap(nbytes):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def delayed_copies(monkeypatch):
    real = CudaStreams.copy

    def delayed(self, target, source, stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
        real(self, target, source, stream)

    monkeypatch.setattr(CudaStreams, "copy", delayed)


@pytest.mark.parametrize("back_end", ["host", "disk"])
def test_a_round_trip_while_freed_blocks_are_poisoned(back_end, delayed_copies):
    streams = CudaStreams(torch.device("cuda", 0))
    store = (
        HostStore(streams, 2**28) if back_end == "host" else DiskStore(spill_folder(None), streams)
    )
    expected = torch.randint(255, (2**25 + 5,), dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(DELAY_CYCLES)
    parcel = store.offload(expected.clone().untyped_storage())
    parcel.wait()
    torch.full_like(expected, 255)
    fetched = parcel.fetch()
    parcel.wait()
    assert torch.equal(as_bytes(fetched), expected)


@pytest.mark.parametrize("offload", [False, "auto", True])
def test_training_is_identical_with_slow_copies(offload, delayed_copies):
    model = Net(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(WIDTH)).cuda()
    assert_same_training(model, cuda_step, budget="min", offload=offload)


def test_training_on_a_side_stream_under_autocast(delayed_copies):
    model = Net().cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_training(model, torch.autocast("cuda", torch.bfloat16)(cuda_step), budget="min")


@pytest.mark.parametrize("offload", [False, "auto"])
def test_training_survives_an_allocator_cap_equal_to_the_budget(offload):
    model = Net(depth=12).cuda()
    cuda_step(copy.deepcopy(model))  # cuBLAS allocates its workspace.
    budget = minimum_bytes(model, cuda_step, offload=offload) * 3 // 2
    tightfit.apply(model, budget, offload=offload)
    with allocator_cap(budget):
        for _ in range(5):
            model.zero_grad()
            cuda_step(model)
    assert tightfit.report(model).plain_peak_bytes > budget


def test_200_random_lengths_under_an_allocator_cap_equal_to_the_budget():
    model = parallel.Language(width=512, depth=6, words=32000).cuda()
    optimizer, chance = torch.optim.AdamW(model.parameters(), fused=True), random.Random(0)
    budget = 2 * 2**30
    tightfit.apply(model, budget, optimizer=optimizer)
    with allocator_cap(budget):
        for _ in range(200):
            ids = torch.randint(32000, (8, chance.randint(64, 1024)), device="cuda")
            model(ids)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert tightfit.report(model).calls_by_mode["planned"] > 150


@pytest.mark.parametrize("offload", [False, "auto"])
def test_compiled_blocks_are_identical(offload, delayed_copies):
    def compiled():
        torch.manual_seed(0)
        model = Net().cuda()
        for number, block in enumerate(model.blocks):
            model.blocks[number] = torch.compile(block)
        return model

    expected = train(compiled(), cuda_step, 3)
    model = tightfit.apply(compiled(), "min", split=False, offload=offload)
    torch.testing.assert_close(train(model, cuda_step, 3), expected, rtol=0, atol=0)
    assert offload or "compiled.graph" in tightfit.report(model).code


@pytest.mark.parametrize("autocast", [False, True])
def test_split_regions_draw_the_same_dropout_masks(autocast):
    def attend(net, h):
        heads = h.view(-1, 4, 512, WIDTH // 4)
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).view_as(h)

    model = Net(attend, depth=2).cuda()
    step = torch.autocast("cuda", torch.bfloat16, enabled=autocast)(cuda_step)
    expected = train(copy.deepcopy(model), step, 3)
    actual = train(tightfit.apply(model, "min"), step, 3)
    assert len(splits_of(model)) == 4
    assert_agree(actual, expected, 3e-2 if autocast else 1e-4)


def test_the_tripwire_copies_nothing():
    tensor = torch.ones(2**20, device="cuda")
    before = tensor.data_ptr(), torch.cuda.memory_allocated()
    _torch.arm(tensor)
    assert (tensor.data_ptr(), torch.cuda.memory_allocated()) == before


def test_replays_leave_cudnns_dropout_alone():
    def recur(net, h):
        return net.norm(net.rnn(h.view(16, -1, WIDTH))[0].view_as(h))

    model = Net(recur, depth=2, rnn=nn.GRU(WIDTH, WIDTH, 2, dropout=0.2), norm=nn.RMSNorm(WIDTH))
    assert_same_training(model.cuda(), cuda_step, budget="min")


def test_the_users_peak_statistics_survive():
    torch.empty(2**31, dtype=torch.uint8, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    cuda_step(tightfit.apply(Net().cuda(), "min"))
    assert torch.cuda.max_memory_allocated() == peak


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize(
    "mark",
    [
        lambda net: tightfit.checkpoint(net.blocks, offload_inputs=True),
        lambda net: tightfit.checkpoint(net, policy={tightfit.policies.MATMULS: "offload"}),
        lambda net: tightfit.offload(net.blocks),
        lambda net: tightfit.offload(net.blocks, level="linear", to="disk"),
    ],
)
def test_manual_blocks_with_late_copies(mark, budget, delayed_copies):
    assert_same_marked_training(Net().cuda(), mark, cuda_step, budget=budget)


def test_an_offloaded_block_frees_its_memory_without_a_later_block():
    model, x = Net(depth=1).cuda(), batch(CUDA_ROWS).cuda()
    held = []
    for candidate in (copy.deepcopy(model), tightfit.offload(model)):
        before, loss = torch.cuda.memory_allocated(), candidate(x)
        torch.cuda.synchronize()
        time.sleep(0.1)
        held.append(torch.cuda.memory_allocated() - before)
        del loss
    assert held[1] < held[0] / 2


def _on_nccl(name):
    # Attention's backward adds in a different order each time, unless it is told not to.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    compare = partial(parallel.compare, steps=3)
    if name in parallel.SCHEDULES:
        pipeline = parallel.Pipeline
        compare = partial(
            compare, pipeline.start, pipeline.step, partial(pipeline, name), each_part=True
        )
    elif name == "tensor parallel":
        compare = partial(compare, parallel.tensor_parallel, parallel.shared_step, seed=1)
        compare(partition_activations=True)
    else:
        compare = partial(
            compare, parallel.ddp if name == "ddp" else partial(parallel.fsdp, head=True)
        )
    compare(offload=False)
    compare(offload="auto", first=True)
    compare(split=True)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "tensor parallel", "1F1B", "zero bubble"])
def test_training_on_nccl_is_the_same(name):
    run_ranks(_on_nccl, 2, name, backend="nccl", seconds=60)


def _fsdp_peaks():
    build = partial(parallel.Language, width=1024, depth=8, words=32000, dropout=0.0)
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = parallel.fsdp(parallel.built(build), mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def peak():
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            model(parallel.tokens(length=2048, rows=8))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cuda.max_memory_allocated()

    plain = peak()
    tightfit.apply(model, plain // 3, optimizer=optimizer)
    return plain, peak()


def test_the_budget_holds_under_fsdp_on_nccl():
    assert all(peak <= plain // 3 for plain, peak in run_ranks(_fsdp_peaks, 2, backend="nccl"))


def _parallelized(options):
    model, batch = parallel.built(partial(parallel.Language, dropout=0.0)), parallel.tokens(0)
    plain = copy.deepcopy(model)
    layout = tightfit.parallelize(model.cpu(), (batch,), **options)
    model(layout.slice_of(batch))["loss"].backward()
    plain(batch)["loss"].backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"tensor_ranks": 2}, {"tensor_ranks": 1, "budget": "min"}])
def test_parallelize_on_nccl_gives_the_plain_gradients(options):
    run_ranks(_parallelized, 2, options, backend="nccl", seconds=90)
