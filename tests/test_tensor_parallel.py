"""`apply` and manual blocks under DTensor tensor parallelism, and partitioned activations."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce

import tightfit
from parallel import (
    Block,
    Functional,
    Language,
    built,
    bytes_of,
    collectives,
    compare,
    ddp,
    fsdp,
    local,
    mesh,
    shared_step,
    tensor_parallel,
    tokens,
    train,
)
from ranks import run_ranks
from tightfit.distributed import partition
from tightfit.record.storages import Storages

pytestmark = pytest.mark.sampled


def _same_training(sequence):
    spread = partial(tensor_parallel, sequence=sequence)
    for disk in (False, True):
        model = compare(spread, shared_step, first=disk, offload=disk, seed=1)
        assert bytes_of(model, "activations offloaded" if disk else "activations recomputed") > 0
        assert tightfit.report(model).calls_by_mode == {"planned": 3, "cautious": 1, "plain": 0}
    compare(spread, shared_step, split=True, budget="min" if dist.get_rank() else "1GiB", seed=1)

    issued = []
    for candidate in (spread(built()), model):
        with Functional() as functional:
            shared_step(candidate)
        issued.append(functional.issued)
    assert issued[0] == issued[1] != []
    assert bytes_of(model, "weights") < 0.8 * sum(p.nbytes for p in built().parameters())


@pytest.mark.parametrize("sequence", [False, True])
def test_training_and_collectives_are_the_same(sequence):
    run_ranks(_same_training, 2, sequence)


def _in_two_dimensions():
    def spread(model):
        both = mesh(2, 2, names=("data", "tensor"))
        return fsdp(tensor_parallel(model, both["tensor"]), mesh=both["data"])

    def step(model):
        loss = model(tokens(dist.get_rank() // 2))["loss"]
        loss.backward()
        return loss

    for partitioned in (False, True):
        compare(spread, step, steps=3, seed=1, partition_activations=partitioned)


def test_beside_fsdp():
    run_ranks(_in_two_dimensions, 4)


def _illegal_write():
    class Overwriting(Block):
        def forward(self, hidden):
            inner = torch.distributed.tensor.DTensor.from_local(hidden, mesh()).exp()
            return super().forward(inner.mul_(2).to_local())

    model = tightfit.apply(tensor_parallel(built(partial(Language, block=Overwriting))), "min")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        shared_step(model)


def test_an_illegal_write_to_a_dtensor_still_raises():
    run_ranks(_illegal_write, 2)


DEEP = partial(Language, depth=8, words=1000)


def _partitioned():
    def gathered_bytes(**options):
        model = compare(tensor_parallel, shared_step, DEEP, partition_activations=True, **options)
        model.zero_grad()
        with collectives() as issued:
            shared_step(model)
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, issued)
        assert everyone[0] == everyone[-1]
        slices = [size for _, size in issued if size > 2 * partition._MOST_ROOTS]
        return model, sum(slices) * dist.get_world_size()

    hidden_bytes = 4 * 64 * 64 * 4
    whole = tightfit.report(compare(tensor_parallel, shared_step, DEEP, seed=1))
    model, nbytes = gathered_bytes(seed=1)
    # Each block's input and its attention's sum. The first input is recomputed.
    assert nbytes == 15 * hidden_bytes
    report = tightfit.report(model)
    assert report.predicted_peak_bytes < whole.predicted_peak_bytes - 5 * hidden_bytes
    assert report.calls_by_mode["cautious"] == 1

    # The ranks' plans differ, and one of them would not even record.
    assert gathered_bytes(seed=1, budget="min" if dist.get_rank() else "1GiB")[1] == nbytes
    assert gathered_bytes(seed=1, offload=True, split=True)[1] == nbytes
    # With dropout masks of their own, only the sums over ranks are equal.
    assert gathered_bytes()[1] == 8 * hidden_bytes


def test_partitioned_activations():
    run_ranks(_partitioned, 2)


def _partitioned_steps():
    def two_calls(model):
        loss = model(tokens(0))["loss"] + model(tokens(1))["loss"]
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    def forward_only(model):
        model(tokens(0))
        return shared_step(model)

    class SavingItsOutput(Block):
        def forward(self, hidden):
            return super().forward(hidden).tanh()

    class WithASkip(Language):
        def forward(self, ids):
            first = self.blocks[0](self.tokens(ids))
            return {"loss": (self.blocks[2](self.blocks[1](first)) * first).square().mean()}

    options = {"seed": 1, "partition_activations": True, "steps": 3}
    build = partial(Language, width=48)
    compare(tensor_parallel, two_calls, build, **options)
    compare(tensor_parallel, forward_only, build, **options)
    compare(tensor_parallel, shared_step, partial(build, block=SavingItsOutput), **options)
    compare(tensor_parallel, shared_step, partial(WithASkip, width=48), **options)


@pytest.mark.thorough
def test_partitioning_over_three_ranks_with_unusual_steps():
    run_ranks(_partitioned_steps, 3)


def _disagreeing():
    shared_step(tightfit.apply(tensor_parallel(built()), "min", partition_activations=True))
    partition._AGREEMENT_SECONDS = 0.3
    model = tensor_parallel(built())
    tightfit.apply(model, "min", partition_activations=dist.get_rank() == 0)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match=r"rank 1 .* has not\. Pass the same on every rank"):
            shared_step(model)
        tightfit.apply(model, "min")
    shared_step(model)
    with pytest.warns(UserWarning, match="no block of this model has tensor-parallel weights"):
        shared_step(tightfit.apply(fsdp(built()), "min", partition_activations=True))


def test_ranks_that_disagree_on_partitioning_are_refused():
    run_ranks(_disagreeing, 2)


def _manual():
    def blocks(model):
        tightfit.checkpoint(model.blocks)
        return model

    both = mesh(2, 1, names=("data", "tensor"))
    for spread, mark in [
        (tensor_parallel, blocks),
        (tensor_parallel, partial(tightfit.offload, to="disk")),
        (fsdp, blocks),
        (fsdp, tightfit.checkpoint),
        (partial(fsdp, head=True), tightfit.checkpoint),
        (lambda model: fsdp(tensor_parallel(model, both["tensor"]), mesh=both["data"]), blocks),
    ]:
        expected = train(spread(built()), shared_step, 3, seed=1)
        actual = train(mark(spread(built())), shared_step, 3, seed=1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        actual = train(tightfit.apply(mark(spread(built())), "min", split=False), shared_step, 3, 1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_manual_blocks():
    run_ranks(_manual, 2)


def _verifying():
    for spread in (ddp, fsdp, tensor_parallel):
        model = spread(built())
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        before = [local(weight).clone() for weight in model.parameters()]

        def step(model, optimizer=optimizer):
            loss = shared_step(model)
            optimizer.step()
            return loss

        assert tightfit.verify(model, step).calls_by_mode["planned"]
        assert all(map(torch.equal, before, map(local, model.parameters())))


def test_verify():
    run_ranks(_verifying, 2)


def _arming():
    armed, real = [], Storages.arm
    Storages.arm = staticmethod(lambda tensor: armed.append(tensor.shape) or real(tensor))

    class Summing(torch.nn.Linear):
        def forward(self, hidden):
            total = all_reduce(hidden, "sum", dist.group.WORLD)
            assert not armed
            return super().forward(total.wait())

    tightfit.apply(Summing(8, 8), "min")(torch.ones(4, 8))
    assert armed


def test_a_collectives_result_is_left_alone_until_it_has_arrived():
    run_ranks(_arming, 2)
