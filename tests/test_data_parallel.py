"""`apply` under DDP and FSDP2, on real ranks that each have a length of their own."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.nn import functional as differentiable
from torch.distributed.tensor import Shard

import tightfit
from parallel import (
    VOCABULARY,
    Block,
    Language,
    built,
    bytes_of,
    compare,
    ddp,
    fsdp,
    loss_of,
    mesh,
    plain_step,
    tokens,
)
from ranks import run_ranks

pytestmark = pytest.mark.sampled


def hybrid(model):
    return fsdp(model, mesh=mesh(2, 2, names=("replicate", "shard")))


def mixed_precision(model):
    return fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def from_meta(model):
    fsdp(model.to("meta")).to_empty(device="cpu")
    for weight in model.parameters():
        nn.init.normal_(weight.to_local().detach(), std=0.1)
    return model


def nested(model):
    for block in model.blocks:
        fully_shard(block.attention, mesh=mesh())
        fully_shard(block.up, mesh=mesh())
    return fsdp(model)


def prefetching(model):
    blocks = list(fsdp(model).blocks)
    for at, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[at + 1 : at + 3])
        block.set_modules_to_backward_prefetch(blocks[max(0, at - 2) : at][::-1])
    return model


def embedding_not_gathered_again(model):
    fully_shard(model.tokens, mesh=mesh()).set_unshard_in_backward(False)
    return fsdp(model)


def frozen_start(model):
    for module in (model.tokens, model.blocks[0], model.blocks[1].attention, model.head):
        module.requires_grad_(False)
    return fsdp(model, head=True)


SPREADS = {
    "ddp": ddp,
    "ddp with views of buckets": partial(ddp, gradient_as_bucket_view=True),
    "ddp finding unused weights": partial(ddp, find_unused_parameters=True),
    "ddp with a static graph": partial(ddp, static_graph=True),
    "fsdp": fsdp,
    "zeropp": partial(tightfit.zeropp, node_size=1, node_local_weights=True),
    "fsdp of the root alone": lambda model: fully_shard(model, mesh=mesh()),
    "fsdp with a head of its own": partial(fsdp, head=True),
    "fsdp with norm and head": partial(fsdp, head="with norm"),
    "fsdp that stays gathered": partial(fsdp, head=True, reshard_after_forward=False),
    "fsdp with a root that reshards": partial(fsdp, root={"reshard_after_forward": True}),
    "fsdp by columns": partial(fsdp, shard_placement_fn=lambda weight: Shard(weight.ndim - 1)),
    "fsdp nested": nested,
    "fsdp prefetching": prefetching,
    "fsdp from meta": from_meta,
    "fsdp with a frozen start": frozen_start,
    "fsdp with an embedding that is not gathered again": embedding_not_gathered_again,
}


def outside_loss(model):
    ids = tokens()
    loss = loss_of(model(ids, with_loss=False), ids)
    loss.backward()
    return loss


def _same_training(name):
    for disk in (False, True):
        model = compare(SPREADS[name], first=disk, offload=disk, steps=3)
        assert bytes_of(model, "activations recomputed") + bytes_of(model, "activations offloaded")
        assert tightfit.report(model).mode == "planned"
    model = compare(SPREADS[name], first=True, split=True, steps=3)
    assert bytes_of(model, "activations split") > 0
    assert bytes_of(model, "outputs left uncomputed") > 0
    model = compare(SPREADS[name], outside_loss, split=True, steps=3)
    assert bytes_of(model, "outputs left uncomputed") > 0


@pytest.mark.parametrize("name", SPREADS)
def test_training_and_collectives_are_the_same(name):
    run_ranks(_same_training, 2, name)


def _on_four_ranks():
    compare(hybrid, steps=3)
    compare(hybrid, steps=3, split=True, first=True)
    compare(partial(fsdp, reshard_after_forward=2), steps=3)
    # Recompute needs backward's rounded weights to be forward's.
    for local in (False, True):
        parts = {"quantize_weights": True, "quantize_gradients": True, "node_local_weights": local}
        compare(partial(tightfit.zeropp, node_size=2, **parts), steps=3)


def test_hybrid_sharding_and_zeropp():
    run_ranks(_on_four_ranks, 4)


def _in_half_precision():
    def step(model):
        loss = model(tokens(length=24, rows=2))["loss"]
        loss.backward()
        return loss

    build = partial(Language, width=16, depth=2)
    assert bytes_of(compare(mixed_precision, step, build, steps=3), "activations recomputed") > 0
    compare(mixed_precision, step, build, steps=3, split=True, tolerance=5e-2)
    compare(fsdp, torch.autocast("cpu")(step), build, steps=3)


def test_mixed_precision():
    run_ranks(_in_half_precision, 2)


def pair_of_calls(model):
    batches = tokens(), tokens(5)
    logits = [model(ids, with_loss=False) for ids in batches]
    loss = sum(map(loss_of, logits, batches))
    loss.backward()
    return loss


def backwards_in_order(model):
    losses = [loss_of(model(ids, with_loss=False), ids) for ids in (tokens(), tokens(5))]
    for loss in losses:
        loss.backward()
    return sum(losses)


def accumulating(model):
    for last in (False, False, True):
        if hasattr(model, "no_sync"):
            syncing = contextlib.nullcontext() if last else model.no_sync()
        else:
            syncing = contextlib.nullcontext(model.set_requires_gradient_sync(last))
        with syncing:
            loss = plain_step(model)
    return loss


def twice_through(model):
    loss = model(tokens())["loss"]
    loss.backward(retain_graph=True)
    loss.backward()
    return loss


def logits_after_backward(model):
    output = model(tokens())
    output["loss"].backward()
    return output["logits"][:, -1].logsumexp(-1)


def with_evaluation(model):
    with torch.no_grad():
        model(tokens(3))
    return plain_step(model)


STEPS = [
    pair_of_calls,
    backwards_in_order,
    accumulating,
    twice_through,
    logits_after_backward,
    with_evaluation,
]


def _with_ranks_that_differ(step):
    # One rank splits and recomputes, while the other keeps everything and then stops recording.
    budget = "min" if dist.get_rank() else "1GiB"
    for head in (False, True):
        compare(partial(fsdp, head=head), step, steps=3, budget=budget, split=True)
    compare(fsdp, step, steps=3, budget=budget, offload=True)
    if step in (accumulating, logits_after_backward, with_evaluation):
        compare(ddp, step, steps=3, budget=budget, split=True)


@pytest.mark.parametrize("step", STEPS)
def test_ranks_may_have_different_plans(step):
    run_ranks(_with_ranks_that_differ, 2, step)


def _tied():
    def grouped(model):
        fully_shard([model.tokens, model.norm, model.head], mesh=mesh())
        return fsdp(model)

    for spread in (ddp, fsdp, grouped):
        for split in (False, True):
            compare(spread, build=partial(Language, tied=True), split=split)


def test_tied_weights():
    run_ranks(_tied, 2)


class WithAuxiliaryLoss(Block):
    def forward(self, hidden):
        hidden = super().forward(hidden)
        self.penalty = self.up(hidden).tanh().square().mean()
        return hidden


class WritingItsInput(Block):
    def forward(self, hidden):
        return super().forward(hidden.clone().mul_(0.5)).tanh()


class WithAnUnusedBranch(Language):
    def __init__(self):
        super().__init__()
        self.side = Block(64, 0.0)

    def forward(self, ids):
        hidden = self.blocks[0](self.tokens(ids))
        side = self.side(hidden)
        return {"loss": self.blocks[1](self.blocks[1](hidden)).square().mean(), "side": side}


def _odd_blocks():
    def step(model):
        loss = model(tokens())["loss"] + sum(b.penalty.square() for b in model.blocks)
        loss.backward()
        return loss

    def gathered_in_time(model):
        # Plain FSDP2 would read a freed weight, if the penalty had one of the block's.
        return fsdp(model, reshard_after_forward=False)

    def with_side(model):
        fully_shard(model.side, mesh=mesh())
        return fsdp(model)

    class WeightlessPenalty(Block):
        def forward(self, hidden):
            inner = self.up(hidden).tanh()
            hidden = hidden + self.down(inner)
            self.penalty = inner.exp().square().mean()
            return hidden

    compare(gathered_in_time, step, partial(Language, block=WithAuxiliaryLoss))
    compare(fsdp, step, partial(Language, block=WeightlessPenalty))
    compare(fsdp, build=partial(Language, block=WritingItsInput))
    compare(with_side, build=WithAnUnusedBranch)


def test_auxiliary_losses_unused_branches_and_repeated_units():
    run_ranks(_odd_blocks, 2)


def _changing_lengths():
    lengths = iter([64, 80, 70, 200, 64, 30] * 2)

    def step(model):
        loss = model(tokens(length=next(lengths) + 9 * dist.get_rank()))["loss"]
        loss.backward()
        return loss

    compare(partial(fsdp, head=True), step, steps=6, budget="12MiB", split=True, offload=True)


def test_a_rank_may_meet_a_new_shape():
    run_ranks(_changing_lengths, 2)


def _stepping_before_backward():
    model = tightfit.apply(fsdp(built()), "min", split=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plain_step(model)
    loss = model(tokens())["loss"]
    optimizer.step()
    with pytest.raises(RuntimeError, match="Call backward\\(\\) before the optimizer step"):
        loss.backward()


def test_a_step_between_forward_and_backward_is_refused():
    run_ranks(_stepping_before_backward, 2)


def _inside_another_root():
    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.blocks = inner, inner.blocks

        def forward(self, ids):
            return self.inner(ids)

    for split in (False, True):
        compare(lambda model: fsdp(Outer(model)), first=True, split=split)


def test_the_sharded_root_may_lie_around_the_model():
    run_ranks(_inside_another_root, 2)


class Contrastive(nn.Linear):
    def forward(self, rows):
        own = super().forward(rows)
        # This all-gather's backward takes its gradient to be contiguous.
        return (own @ torch.cat(differentiable.all_gather(own)).T).logsumexp(-1).mean()


def _contrastive():
    def step(model):
        model(tokens(length=64, rows=512) / 1000).backward()

    model = compare(ddp, step, partial(Contrastive, 64, 64), steps=2, split=True)
    assert bytes_of(model, "activations split")


def test_a_split_loss_on_every_ranks_rows():
    run_ranks(_contrastive, 2)


def _first_fsdp():
    wrapped = FullyShardedDataParallel(built(), device_id=torch.device("cpu"))
    for model in (wrapped, wrapped.module):
        with pytest.raises(TypeError, match="cannot follow FullyShardedDataParallel"):
            tightfit.apply(model)


def test_the_first_fsdp_is_refused():
    run_ranks(_first_fsdp, 2)


def _with_a_sharded_head():
    model = compare(partial(fsdp, head=True))
    logits_bytes = 4 * tokens().numel() * VOCABULARY
    assert bytes_of(model, "activations kept") < 1.5 * logits_bytes


def test_a_sharded_heads_logits_are_not_stored_beside_their_softmax():
    run_ranks(_with_a_sharded_head, 2)


def _removing():
    for spread in (ddp, fsdp):
        model = tightfit.apply(spread(built()), "min")
        plain_step(model)
        assert bytes_of(model, "communication") > 0
        plain_step(tightfit.remove(model))
        with pytest.raises(ValueError, match="no budget"):
            tightfit.report(model)
    assert "pre_forward" not in vars(model._get_fsdp_state()._fsdp_param_group)


def test_report_and_remove_take_the_wrapped_model():
    run_ranks(_removing, 2)
