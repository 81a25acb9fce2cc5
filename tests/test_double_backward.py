"""Gradient penalties: exact, within the budget, and in less memory than plain training."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tightfit
from helpers import WIDTH, allocator_peak, assert_same_training, batch, minimum_bytes, site_of

pytestmark = pytest.mark.sampled

ROWS = 1024


class Residual(nn.Sequential):
    def forward(self, hidden):
        return hidden + super().forward(hidden)


class Cumulative(nn.Module):
    def forward(self, hidden):
        return hidden.cumsum(1) / WIDTH  # It cannot be replayed, so its result is a root.


def stack(*layers, depth=16):
    blocks = (Residual(nn.Linear(WIDTH, WIDTH), *copy.deepcopy(layers)) for _ in range(depth))
    return nn.Sequential(*blocks, nn.Linear(WIDTH, 1))


def images(*layers):
    convolution = nn.Conv2d(4, 4, 3, padding=1)
    return stack(nn.Unflatten(1, (4, 4, 4)), convolution, *layers, nn.Flatten())


CRITICS = {
    "leaky": lambda: stack(nn.LeakyReLU(0.2, inplace=True)),
    "tanh and dropout": lambda: stack(nn.Tanh(), nn.Dropout(0.1)),
    "silu": lambda: stack(nn.SiLU()),
    "layer norm": lambda: stack(nn.LayerNorm(WIDTH), nn.GELU()),
    "softmax": lambda: stack(nn.Softmax(1)),
    "batch norm": lambda: images(nn.BatchNorm2d(4), nn.ReLU()),
    "group norm": lambda: images(nn.GroupNorm(2, 4), nn.Softplus()),
}


def penalty(model):
    x = batch(ROWS).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def alone(model):
    loss = penalty(model)
    loss.backward()
    return loss


def wasserstein(model):
    loss = model(batch(ROWS, 1)).mean() - model(batch(ROWS, 2)).mean() + penalty(model)
    loss.backward()
    return loss


def least(model, step, **options):
    """The first refusal is for the first forward, which knows nothing of what follows."""
    budget = 1
    for _ in range(5):
        try:
            step(tightfit.apply(copy.deepcopy(model), budget, split=False, **options))
        except tightfit.BudgetError as error:
            budget = error.minimum_bytes
        else:
            return budget
    pytest.fail("the reported minimum keeps growing")


@pytest.mark.parametrize(("step", "offload"), [(alone, True), (wasserstein, False)])
@pytest.mark.parametrize("name", CRITICS)
def test_a_penalty_is_exact_and_within_budget(name, step, offload):
    torch.manual_seed(0)
    model = CRITICS[name]()
    plain = allocator_peak(copy.deepcopy(model), step)
    step(tightfit.apply(copy.deepcopy(model)))  # Tiny convolutions need more than is estimated.
    lowest = least(model, step, offload=offload)
    assert lowest < 0.8 * plain
    for budget in (lowest, 3 * lowest // 2):
        assert_same_training(tightfit.remove(model), step, budget=budget, offload=offload)
        model.zero_grad()
        assert allocator_peak(model, step) <= budget
        model.zero_grad()


def test_the_refusal_names_the_double_backward_and_its_minimum_works():
    model = CRITICS["silu"]()
    budget = minimum_bytes(model, lambda model: model(batch(ROWS)).sum().backward())
    with pytest.raises(tightfit.BudgetError, match="double backward") as caught:
        alone(tightfit.apply(model, budget))
    assert all(weight.grad is None for weight in model.parameters())
    budget = caught.value.minimum_bytes
    assert allocator_peak(tightfit.apply(model, budget), alone) <= budget


def test_a_third_derivative():
    def step(model):
        x = batch().requires_grad_()
        result = model(x).sum()
        for _ in range(2):
            result = torch.autograd.grad(result, x, create_graph=True)[0].square().sum()
        result.backward()
        return result

    assert_same_training(stack(nn.Tanh(), depth=3), step, budget="min", offload=True)


def test_a_penalty_that_is_dropped_leaves_nothing_behind(tightest):
    model = tightfit.apply(CRITICS["silu"](), **tightest)
    gc.collect()
    gc.disable()
    try:
        for step in (penalty, alone, penalty):
            step(model)
            assert site_of(model).ledger.live_bytes == 0 and not site_of(model).holdings
    finally:
        gc.enable()


@pytest.mark.parametrize("offload", [False, True])
def test_a_graph_that_another_thread_builds_as_on_cuda(offload):
    """Its nodes get low numbers, so some of forward's run before them."""

    def step(model):
        x = batch(ROWS).requires_grad_()
        score = model(x).square().mean()
        with ThreadPoolExecutor(1) as thread:
            (slope,) = thread.submit(torch.autograd.grad, score, x, create_graph=True).result()
        (score + slope.square().sum()).backward()

    model = stack(nn.Tanh(), Cumulative(), depth=4)
    assert_same_training(model, step, budget="min", offload=offload)


def laplacian(model):
    x = batch(ROWS).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    curvature.square().mean().backward()


def through_parts(model):
    x = batch(ROWS).requires_grad_()
    (slope,) = torch.autograd.grad(model[1](model[0](x)).sum(), x, create_graph=True)
    slope.square().mean().backward()


@pytest.mark.parametrize("step", [laplacian, through_parts])
def test_other_derivatives_are_within_budget(step):
    model = nn.Sequential(stack(nn.SiLU(), depth=4)[:-1], stack(nn.SiLU(), depth=4))
    budget = least(model, step)
    assert_same_training(model, step, budget=budget).zero_grad()
    assert allocator_peak(model, step) <= budget
