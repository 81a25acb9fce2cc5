"""The hazards of recomputing, run through every kind of manual block, alone and under a budget."""

import copy

import pytest
import torch
from torch import nn

import tightfit
from helpers import ROWS, WIDTH, Net, assert_same_marked_training, batch, one_step
from test_recompute import HAZARDS, LOOPS, momentum_teacher, two_forwards_one_backward
from tightfit import checkpoint, offload, policies

pytestmark = pytest.mark.sampled

MATMULS_AWAY = {policies.MATMULS: "offload"}
MARKS = {
    "whole": lambda net: checkpoint(net),
    "blocks": lambda net: checkpoint(net.blocks, offload_inputs=True),
    "nested": lambda net: checkpoint([net, *net.blocks], policy=policies.keep_matmuls),
    "everything kept": lambda net: checkpoint(net, policy=lambda operation: "keep"),
    "matmuls offloaded": lambda net: checkpoint(net, policy=MATMULS_AWAY),
    "offloaded": lambda net: offload(net),
    "linear": lambda net: offload(checkpoint(net), level="linear"),
    "checkpoints in an offload": lambda net: checkpoint(offload(net).blocks[1:]),
}


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards_in_the_model(hazard, marks):
    torch.manual_seed(0)
    assert_same_marked_training(HAZARDS[hazard](), MARKS[marks], steps=2)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards_in_the_model_under_a_budget(hazard):
    # Each hazard gets two kinds of mark, and each kind a quarter of the hazards.
    position, kinds = list(HAZARDS).index(hazard), list(MARKS.values())
    for mark, budget in ((kinds[position % 8], "min"), (kinds[(position + 3) % 8], "1GiB")):
        torch.manual_seed(0)
        assert_same_marked_training(HAZARDS[hazard](), mark, budget=budget)


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("step", LOOPS)
def test_hazards_in_the_training_loop(step, marks, budget):
    torch.manual_seed(0)
    model = Net(lambda net, h: h + (h.cumsum(0) / ROWS).tanh(), depth=3)
    assert_same_marked_training(model, MARKS[marks], step, steps=2, budget=budget)


@pytest.mark.parametrize("marks", MARKS)
def test_transfers_on_streams_that_run_as_late_as_they_may(marks, late_host):
    assert_same_marked_training(Net(depth=6), MARKS[marks], two_forwards_one_backward)


def test_a_second_forward_may_write_weights_that_the_first_read():
    model = Net(momentum_teacher, teacher=nn.Linear(WIDTH, WIDTH).requires_grad_(False))
    assert_same_marked_training(model, checkpoint, two_forwards_one_backward)


@pytest.mark.parametrize(
    "write",
    [
        lambda model, x: x.mul_(2),
        lambda model, x: x.numpy().fill(0),
        lambda model, x: x.numpy()[101, 3:5].fill(0),
        lambda model, x: x.untyped_storage().resize_(0),
        lambda model, x: model.blocks[1][0].bias.data.add_(1),
        lambda model, x: model.blocks[1][0].bias.detach().add_(1),
    ],
)
def test_a_change_to_what_a_block_is_recomputed_from_raises(write):
    model, x = checkpoint(Net()), batch(2 * ROWS)
    model.blocks[0].requires_grad_(False)
    loss = model(x)
    write(model, x)
    with pytest.raises(RuntimeError, match=r"recomputed|freed or resized"):
        loss.backward()
    one_step(model)


@pytest.mark.parametrize("marks", MARKS)
def test_an_illegal_in_place_write_still_raises(marks):
    model = Net(lambda net, h: h.exp().add_(1))
    MARKS[marks](model)
    for candidate in (model, tightfit.apply(copy.deepcopy(model), "min")):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            one_step(candidate)


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("marks", MARKS)
def test_the_step_after_a_failure_is_clean(marks, failure):
    def fail(*_):
        raise failure

    def step(model):
        with model.blocks[2][1].register_forward_hook(fail), pytest.raises(failure):
            model(batch())
        return one_step(model)

    assert_same_marked_training(Net(), MARKS[marks], step)
