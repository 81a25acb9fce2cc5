"""`verify` agrees when it should, names what differs, and leaves no trace."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from transformers.utils import ModelOutput

import tightfit
from helpers import WIDTH, Net, batch, one_step
from test_models import MODELS


def recorded():
    return bool(torch._C._len_torch_dispatch_stack())


def stateful():
    def middle(net, hidden):
        net.calls += 1
        net.history.append(random.random() + np.random.rand())
        return net.norm(hidden) * net.history[-1] / net.calls

    return Net(middle, norm=nn.BatchNorm1d(WIDTH), calls=0, history=[])


def state(model, optimizer):
    gradients = [weight.grad for weight in model.parameters()]
    tensors = model.state_dict(), gradients, optimizer.state_dict()["state"], torch.get_rng_state()
    others = model.calls, model.history, random.getstate(), np.random.get_state()[1].tolist()
    names = [sorted(vars(module)) for module in model.modules()]
    return copy.deepcopy((tensors, (others, names, list(map(id, gradients)))))


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(applied, fails):
    def step(model):
        loss = one_step(model)
        optimizer.step()
        optimizer.zero_grad()
        if fails and model.forward.controller:
            raise KeyboardInterrupt
        return loss

    model = stateful()
    optimizer = torch.optim.AdamW(model.parameters())
    one_step(tightfit.apply(model, "min", split=False) if applied else model)
    before = state(model, optimizer)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            tightfit.verify(model, step)
    else:
        assert tightfit.verify(model, step).calls_by_mode["planned"]
    after = state(model, optimizer)
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1] == before[1]
    assert not applied or sum(tightfit.report(model).calls_by_mode.values()) == 1


def test_a_step_may_just_return_the_loss():
    model = tightfit.apply(Net(), "min", split=False)
    assert "bit for bit" in str(tightfit.verify(model, lambda model: model(batch())))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "lora", "bert", "mixtral"])
def test_splitting_agrees_to_rounding(name, autocast):
    def step(model):
        with torch.autocast("cpu", enabled=autocast):
            return model(**inputs)

    torch.manual_seed(0)
    build, inputs = MODELS[name]
    assert 0 < tightfit.verify(build(), step).tolerance < (0.1 if autocast else 1e-3)


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Leaky.factor


def wrong_gradient(net, hidden):
    Leaky.factor = 1.01 if recorded() else 1.0
    return Leaky.apply(hidden)


FAULTS = {
    "the loss differs by": lambda net, h: h * (1.01 if recorded() else 1),
    r"the gradient of blocks\.0\.0\.weight differs by": wrong_gradient,
    "the gradient of extra is None in only one": lambda net, h: h + net.extra if recorded() else h,
    "the buffer count differs": lambda net, h: (net.count.add_(recorded()), h)[1],
    "the random state of Python": lambda net, h: (recorded() and random.random(), h)[1],
}


@pytest.mark.parametrize("message", FAULTS)
def test_it_names_the_first_difference(message):
    model = Net(FAULTS[message], extra=nn.Parameter(torch.zeros(1)), count=torch.tensor(0))
    with pytest.raises(tightfit.VerificationError, match=message):
        tightfit.verify(model, one_step)


def test_a_step_that_does_not_repeat_itself_is_not_blamed_on_tightfit():
    batches = (batch(seed=seed) for seed in range(9))
    with pytest.raises(tightfit.VerificationError, match="Two plain runs"):
        tightfit.verify(Net(), lambda model: model(next(batches)))


def test_steps_that_would_prove_nothing_are_refused():
    model = Net()
    with pytest.raises(TypeError, match="must be a function"):
        tightfit.verify(model, batch())
    with pytest.raises(ValueError, match="no gradients"):
        tightfit.verify(model, lambda model: model(batch()).item())
    with pytest.raises(ValueError, match="did not train through"):
        tightfit.verify(model, lambda model: model.blocks[0][0](batch()).sum())
    with pytest.raises(ValueError, match="20GiB"):
        tightfit.verify(model, one_step, budget="plenty")
    assert "forward" not in vars(model)


def test_other_modules_in_the_step_are_put_back_too():
    model, head = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
    model.output = ModelOutput(logits=torch.ones(1))
    before = copy.deepcopy(head.state_dict())
    tightfit.verify(model, lambda model: head(model(batch())).sin().sum())
    torch.testing.assert_close(head.state_dict(), before, rtol=0, atol=0)
    assert head.bias.grad is None and model.output["logits"] == 1
