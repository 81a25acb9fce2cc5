"""Both back ends: what they move, in which order, and how they fail."""

import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import tightfit
from fake_streams import FakeStream, FakeStreams
from helpers import Net, allocator_peak, assert_same_training, one_step, site_of
from tightfit.graph import Link
from tightfit.record.tensors import as_bytes
from tightfit.runtime import site
from tightfit.transfer import DiskStore, HostStore, Store, disk, spill_folder
from tightfit.transfer.store import PAGE_BYTES, Space


def random_storage(nbytes):
    return torch.randint(256, (nbytes,), dtype=torch.uint8).untyped_storage()


def round_trip(parcel):
    parcel.wait()
    storage = parcel.fetch()
    parcel.wait()
    return as_bytes(storage)


@pytest.fixture
def free_links(monkeypatch):
    """Makes the planner prefer offloading to any recompute."""
    speed = {"host": 1e12, "disk": 1e11}
    link = property(lambda s: Link(s.name, speed[s.name], speed[s.name], s.plannable_bytes()))
    monkeypatch.setattr(Store, "link", link)


@pytest.fixture(params=["host", "disk", "staged disk"])
def store(request, monkeypatch):
    monkeypatch.setattr(disk, "_STAGING_BYTES", 2**16)
    if request.param == "host":
        return HostStore(FakeStreams(), 2**22)
    return DiskStore(spill_folder(None), FakeStreams() if "staged" in request.param else None)


def test_parcels_of_any_size_survive_in_fragmented_space(store):
    rng, parcels = random.Random(0), []
    for _ in range(120):
        storage = random_storage(rng.choice([1, 4095, 4096, 4097, rng.randrange(1, 300_000)]))
        parcels.append((as_bytes(storage).clone(), store.offload(storage)))
        del storage
        if len(parcels) > 8:
            expected, parcel = parcels.pop(rng.randrange(len(parcels)))
            for _ in range(2):
                assert torch.equal(round_trip(parcel), expected)


def test_space_never_hands_out_a_page_twice():
    rng, space, taken = random.Random(0), Space(64 * PAGE_BYTES), []
    for _ in range(500):
        nbytes = rng.randrange(1, 12 * PAGE_BYTES)
        room = space.available_bytes()
        pieces = space.take(nbytes)
        assert (pieces is None) == (nbytes > room)
        taken += [pieces] if pieces else []
        pages = [page for pieces in taken for piece in pieces for page in piece[::PAGE_BYTES]]
        assert len(pages) == len(set(pages)) == 64 - space.available_bytes() // PAGE_BYTES
        if taken and rng.random() < 0.5:
            space.give_back(taken.pop(rng.randrange(len(taken))))


def test_a_host_copy_is_asynchronous_and_waits_for_the_kernel_that_makes_its_data():
    streams = FakeStreams(eager_compute=False)
    store, data = HostStore(streams, 2**20), torch.zeros(1000, dtype=torch.uint8)
    streams.compute.launch(lambda: data.fill_(7))
    parcel = store.offload(data.untyped_storage())
    parcel.wait()
    fetched = as_bytes(parcel.fetch())
    assert streams.copied_bytes == 0
    store.inward.synchronize()  # Only events can now bring the other streams along.
    assert (fetched == 7).all()


def test_a_prefetch_waits_for_the_previous_user_of_its_block():
    streams, order = FakeStreams(eager_compute=False), []
    store, source = HostStore(streams, 2**20), random_storage(100)
    parcel = store.offload(source)
    streams.compute.launch(lambda: order.append(streams.copied_bytes))
    fetched = parcel.fetch()
    store.inward.synchronize()
    assert order in ([0], [100])
    assert torch.equal(as_bytes(fetched), as_bytes(source))


def test_pages_are_not_reused_under_a_copy_for_another_stream():
    streams = FakeStreams(eager_compute=False)
    store, first, second = HostStore(streams, 2**20), random_storage(100), random_storage(100)
    parcel = store.offload(first)
    fetched = parcel.fetch()
    del parcel
    streams.compute = FakeStream()
    later = store.offload(second)
    store.outward.synchronize()
    store.inward.synchronize()
    assert torch.equal(as_bytes(fetched), as_bytes(first))
    later.wait()


def test_a_dropped_parcel_keeps_its_buffer_until_the_copy_is_over():
    streams = FakeStreams()
    store = HostStore(streams, 2**20)
    store.offload(random_storage(1000))
    store.outward.synchronize()
    assert not streams.faults and streams.copied_bytes == 1000


def test_the_stand_ins_catch_a_missing_wait(monkeypatch):
    streams = FakeStreams()
    store = HostStore(streams, 2**20)
    monkeypatch.setattr(streams.compute, "wait_event", lambda event: None)
    fetched = round_trip(store.offload(torch.zeros(100).untyped_storage()))
    assert fetched.view(torch.float32).isnan().all()
    store.inward.synchronize()
    assert streams.faults


def test_the_pinned_pool_is_reused_and_stops_at_its_limit():
    streams = FakeStreams()
    store = HostStore(streams, 3_000_000)
    for _ in range(5):
        round_trip(store.offload(random_storage(1_000_000)))
    assert streams.pinned_bytes < 1_200_000
    with pytest.raises(tightfit.OffloadError, match="host_limit"):
        store.offload(random_storage(3_000_001))
    assert streams.pinned_bytes <= 3_000_000


class Opaque(torch.autograd.Function):
    """Its result cannot be recomputed, so the smallest plan has to offload it."""

    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_small_host_overflows_to_the_disk(monkeypatch, free_links):
    streams = FakeStreams()
    stores = [HostStore(streams, 2**20), DiskStore(spill_folder(None), FakeStreams())]
    monkeypatch.setattr(site, "open_stores", lambda *_: stores)
    model = Net(lambda _, hidden: Opaque.apply(hidden), depth=16)
    code = tightfit.report(assert_same_training(model, budget="min")).code
    assert "'host'" in code and "'disk'" in code
    assert not streams.faults and streams.pinned_bytes <= 2**20


def odd_views(net, h):
    """Saves four views of one storage, a broadcast, and tensors of many types."""
    wide = h.repeat(1, 2).tanh()
    result = wide[:, ::2] * wide[:, 1::2] + (wide.t()[3:67] * wide.t()[64:]).t()
    result = result * h[:, :1].exp().expand_as(h)
    for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.complex64):
        result = result + (
            h.to(dtype).sin().real.float() if dtype.is_complex else h.to(dtype).sin().float()
        )
    eighth = h.detach().repeat(4, 1).to(torch.float8_e4m3fn)
    result = result.repeat(4, 1).where(eighth.float() > 0, 0)[:256]
    return result.gather(1, h.argsort(1)).tanh()


@pytest.mark.parametrize("back_end", ["disk", "host"])
def test_every_dtype_and_stride(back_end, free_links, request):
    if back_end == "host":
        request.getfixturevalue("late_host")
    model = assert_same_training(Net(odd_views), budget="min", offload=back_end == "disk")
    kinds = tightfit.report(model).bytes_by_kind
    assert kinds["activations offloaded"] > 5 * kinds["activations recomputed"]


def test_a_storage_moves_once_and_weights_never(late_host, free_links, monkeypatch):
    moved = []
    offload = HostStore.offload
    monkeypatch.setattr(HostStore, "offload", lambda s, x: (moved.append(x), offload(s, x))[1])
    model = tightfit.apply(Net(odd_views), "min")
    for _ in range(2):
        moved.clear()
        one_step(model)
    assert len(moved) == len(set(map(id, moved))) > 10
    assert {id(p.untyped_storage()) for p in model.parameters()}.isdisjoint(map(id, moved))


def test_a_slow_disk_costs_time_and_not_memory(free_links, monkeypatch):
    model = Net(depth=6)
    budget = allocator_peak(model) * 7 // 10
    tightfit.apply(model, budget, offload=True, split=False)
    threads = set()

    def slow(call):
        return lambda *args: (threads.add(threading.get_ident()), time.sleep(0.01), call(*args))[2]

    monkeypatch.setattr(os, "pwritev", slow(os.pwritev))
    monkeypatch.setattr(os, "preadv", slow(os.preadv))
    for _ in range(3):
        model.zero_grad()
        assert allocator_peak(model) <= budget
    assert len(threads) == 2 and threading.get_ident() not in threads


@pytest.mark.parametrize(("call", "code"), [("pwritev", errno.ENOSPC), ("preadv", errno.EIO)])
def test_a_failing_disk_raises_and_the_next_step_is_right(call, code, free_links, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    def step(model):
        if "forward" in vars(model):
            with monkeypatch.context() as patch, torch.random.fork_rng():
                patch.setattr(os, call, fail)
                with pytest.raises(
                    tightfit.OffloadError, match=f"{os.strerror(code)}.*another folder"
                ):
                    one_step(model)
            model.zero_grad()
        return one_step(model)

    assert_same_training(Net(), step, budget="min", offload=True)


def test_a_nearly_full_disk_gives_another_plan(free_links, monkeypatch):
    usage = disk.shutil.disk_usage(".")._replace(free=400_000)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: usage)
    model = assert_same_training(Net(depth=6), budget="min", offload=True)
    assert os.fstat(site_of(model).stores[0].file.fileno()).st_size <= 400_000


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
def test_a_ram_backed_folder_is_refused():
    model = Net()
    with pytest.raises(ValueError, match="tmpfs, which lives in RAM"):
        tightfit.apply(model, offload="/dev/shm")
    assert "forward" not in vars(model)


def test_the_disk_is_never_used_unasked():
    assert not site_of(tightfit.apply(Net(), "min")).stores


SPILLER = """
import sys, time, tightfit
from helpers import Net, batch
loss = tightfit.apply(Net(lambda net, h: h.cumsum(0)), "min", offload=sys.argv[1])(batch())
print("spilled", flush=True)
time.sleep(60)
"""


def test_the_spill_file_is_private_and_gone_after_kill_9():
    with disk.tempfile.TemporaryDirectory(dir=spill_folder(None)) as folder:
        command = [sys.executable, "-c", SPILLER, folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as child:
            try:
                assert child.stdout.readline() == b"spilled\n"
                links = Path(f"/proc/{child.pid}/fd").iterdir()
                (spill,) = [link for link in links if os.readlink(link).startswith(folder)]
                status = spill.stat()
                assert status.st_size > 0 and status.st_nlink == 0 and status.st_mode & 0o077 == 0
            finally:
                child.send_signal(signal.SIGKILL)
        assert not os.listdir(folder)


def test_remove_closes_the_spill_file():
    before = psutil.Process().num_fds()
    model = tightfit.apply(Net(), "min", offload=True)
    one_step(model)
    during = psutil.Process().num_fds()
    tightfit.remove(model)
    assert psutil.Process().num_fds() <= min(before, during - 1)
