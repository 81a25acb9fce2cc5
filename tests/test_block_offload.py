"""`tightfit.offload` on its own."""

import copy
import time
from functools import partial

import pytest
import torch
from torch import nn

import tightfit
from helpers import ROWS, WIDTH, Net, assert_same_marked_training, batch, marked, stored_bytes
from tightfit import offload
from tightfit.manual import traffic
from tightfit.record.tape import Destination
from tightfit.runtime.stores import store_for
from tightfit.transfer import DiskStore, disk

X = batch(4 * ROWS)
UNIT = X.nbytes
"""A block saves its input, and three tensors of twice that size."""


@pytest.fixture(autouse=True)
def fresh_traffic(monkeypatch):
    monkeypatch.setattr(traffic._thread, "traffic", {})


@pytest.fixture
def moves(monkeypatch):
    """Each transfer as "out" or "in" with its bytes, and whatever else a test appends."""
    log, send, fetch = [], DiskStore.offload, disk._DiskParcel.fetch

    def sending(store, storage):
        log.append(("out", storage.nbytes()))
        return send(store, storage)

    def fetching(parcel):
        storage = fetch(parcel)
        log.append(("in", storage.nbytes()))
        return storage

    monkeypatch.setattr(DiskStore, "offload", sending)
    monkeypatch.setattr(disk._DiskParcel, "fetch", fetching)
    return log


def units(moves, direction):
    return sum(nbytes for kind, nbytes in moves if kind == direction) / UNIT


def settled(loss):
    """Let the copies end, so that backward has to fetch."""
    for slot in list(traffic.traffic_on(X.device)._away):
        slot.parcel.wait()
    time.sleep(0.01)
    return loss


@pytest.mark.parametrize(("level", "sent"), [("all", 7), ("linear", 3)])
def test_each_level_moves_its_tensors_once_and_no_weight(level, sent, moves):
    model = offload(Net(depth=8), submodules="blocks", level=level)
    assert stored_bytes(lambda: model(X.clone())) / UNIT == pytest.approx(
        8 * (7 - sent) + 1, abs=0.5
    )
    assert units(moves, "out") == 8 * sent


def test_backward_fetches_the_previous_offloaded_block_while_one_computes(moves):
    model = Net(depth=12)
    offload(model.blocks[::2])
    for number, block in enumerate(model.blocks):
        block.register_full_backward_hook(lambda *_, number=number: moves.append(("done", number)))
    settled(model(X.clone().requires_grad_())).backward()
    for done, number in enumerate(range(10, 0, -2), 1):
        fetched = units(moves[: moves.index(("done", number))], "in")
        assert 7 * done + 4 <= fetched <= 7 * (done + 1)


def test_the_last_block_stays_and_an_early_one_does_not(moves):
    for chosen, sent in ((slice(None), 8 * 7 - 7), (slice(4), 4 * 7)):
        model = Net(depth=8)
        offload(model.blocks[chosen])
        for _ in range(3):
            moves.clear()
            settled(model(X.clone())).backward()
        assert units(moves, "out") == units(moves, "in") == pytest.approx(sent, abs=1)


def test_a_whole_model_as_one_block_comes_back_a_part_at_a_time(moves):
    model = offload(Net(depth=8))
    model.blocks[-1].register_full_backward_hook(lambda *_: moves.append(("done", 0)))
    settled(model(X.clone())).backward()
    assert units(moves[: moves.index(("done", 0))], "in") < 0.45 * units(moves, "in")


def test_a_tensor_that_two_blocks_save_moves_once(moves):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(6)))
    offload(list(model))
    loss = model(X.clone()).sum()
    assert units(moves, "out") == 7
    loss.backward()


def test_a_slow_link_costs_time_and_not_memory(monkeypatch):
    direct, pending, most = disk._Lane._direct, [], []

    def slow(lane, *args):
        time.sleep(0.004)
        direct(lane, *args)

    def count(*_):
        away = traffic.traffic_on(X.device)._away
        pending[:] = [slot.nbytes for slot in away if slot._original() is not None]
        most.append(sum(pending))

    monkeypatch.setattr(disk._Lane, "_direct", slow)
    model = offload(Net(depth=8), submodules="blocks")
    for block in model.blocks:
        block.register_forward_hook(count)
    model(X.clone()).backward()
    assert max(most) <= 10 * UNIT


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.complex64])
def test_every_dtype(dtype, moves):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(WIDTH, dtype=dtype))

        def forward(self, x):
            order = x.argsort(1)
            y = (x.to(dtype) * self.scale).sin().t().t()
            return torch.where(x > 0, y.gather(1, order), y * y).abs().float().mean()

    assert_same_marked_training(Mixed(), offload, lambda model: settled(model(X)).backward())
    assert {UNIT // 4, 2 * UNIT} <= {nbytes for kind, nbytes in moves if kind == "in"}


def growing_batches(model):
    for rows in (ROWS, 5 * ROWS, 7, 2 * ROWS):
        model(batch(rows)).backward()


def pipeline(model):
    flying = []
    for seed in range(5):
        flying.append(model(batch(2 * ROWS, seed)))
        if len(flying) == 3:
            flying.pop(0).backward()
    sum(flying).backward()


@pytest.mark.parametrize("store", ["disk", "host"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("step", [growing_batches, pipeline])
def test_shared_blocks_changing_batches_and_forwards_in_flight(step, recompute, store, request):
    if store == "host":
        request.getfixturevalue("late_host")
    model = Net(depth=5)
    model.blocks[3] = model.blocks[4] = model.blocks[1]

    def mark(model):
        offload(model.blocks)
        if recompute:
            tightfit.checkpoint(model.blocks, policy=tightfit.policies.keep_matmuls)

    assert_same_marked_training(model, mark, step)


def test_with_recompute_on_the_same_block_in_either_order(moves):
    first, second = Net(depth=4), Net(depth=4)
    offload(tightfit.checkpoint(first.blocks))
    tightfit.checkpoint(offload(second.blocks))
    for model in (first, second):
        moves.clear()
        assert stored_bytes(lambda model=model: model(X.clone())) < 2.5 * UNIT
        assert units(moves, "out") in (3, 4)


def test_space_comes_back_with_or_without_backward(tmp_path):
    model = offload(Net(), submodules="blocks", to=tmp_path)
    space = store_for(Destination(tmp_path), X.device).space
    free = space.available_bytes()
    for finish in (torch.Tensor.backward, id):
        loss = settled(model(X))
        assert space.available_bytes() < free
        finish(loss)
        del loss
        assert space.available_bytes() == free


def test_a_full_host_pool_names_the_remedy(late_host):
    model = offload(Net(), host_limit="1MiB")
    with pytest.raises(tightfit.OffloadError, match="Raise host_limit"):
        model(X)
    twin = tightfit.remove(copy.deepcopy(model))
    assert torch.equal(model.eval()(batch(8)), twin.eval()(batch(8)))


def test_a_failed_write_raises_instead_of_giving_garbage(monkeypatch):
    def broken(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk._Lane, "_direct", broken)
    with pytest.raises(tightfit.OffloadError, match="No space left"):
        offload(Net())(X).backward()


@pytest.mark.parametrize("options", [{"level": 2}, {"to": True}, {"host_limit": "lots"}])
def test_bad_arguments_leave_the_model_untouched(options):
    model = Net()
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        offload(model, **options)
    assert not marked(model)


@pytest.mark.parametrize("mark", [offload, partial(tightfit.checkpoint, offload_inputs=True)])
def test_an_input_that_changed_unseen_since_an_earlier_forward_is_sent_again(mark):
    def step(model):
        x = X.clone()
        earlier = settled(model(x))
        x.data.mul_(2)
        loss = model(x)
        del x
        settled(loss).backward()
        return earlier

    assert_same_marked_training(Net(), mark, step)
