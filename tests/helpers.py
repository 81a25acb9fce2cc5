"""Trains a model with and without tightfit, and compares everything."""

import copy
import gc
import time
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tightfit
from tightfit import _torch
from tightfit.manual.traffic import traffic_on
from tightfit.manual.wrapper import MarkedForward
from tightfit.record.tensors import arguments_tensors
from tightfit.wrapper import BudgetedForward

ROWS, WIDTH = 256, 64  # Activations of 64 KiB: large enough to offload.


def batch(rows=ROWS, seed=0):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))


class Net(nn.Module):
    """Residual blocks with `middle(self, hidden)` applied between them."""

    def __init__(self, middle=None, depth=4, **parts):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * WIDTH, WIDTH)
            )
            for _ in range(depth)
        )
        self.middle = middle
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, hidden):
        for block in self.blocks:
            hidden = hidden + block(hidden)
            if self.middle:
                hidden = self.middle(self, hidden)
        return hidden.square().mean()


def one_step(model):
    loss = model(batch())
    loss.backward()
    return loss


def train(model, step, steps):
    """Everything observable after each of several optimizer steps."""
    torch.manual_seed(7)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        result = step(model)
        observed = {
            "result": result.detach() if isinstance(result, torch.Tensor) else result,
            "gradients": {name: p.grad for name, p in model.named_parameters()},
            "buffers": dict(model.named_buffers()),
            "random": torch.get_rng_state(),
        }
        history.append(copy.deepcopy(observed))
        optimizer.step()
    return history


def assert_same_training(model, step=one_step, steps=3, split=False, **options):
    """Bit for bit, or to rounding with `split`. Returns the model, with tightfit still applied."""
    expected = train(copy.deepcopy(model), step, steps)
    actual = train(tightfit.apply(model, split=split, **options), step, steps)
    if split:
        assert_agree(actual, expected, 1e-4)  # Later steps start from rounded weights.
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return model


def assert_same_marked_training(model, mark, step=one_step, steps=3, budget=None, **options):
    """Bit for bit after `mark(model)`, and under a budget too if there is one."""
    expected = train(copy.deepcopy(model), step, steps)
    mark(model)
    if budget:
        tightfit.apply(model, budget, split=False, **options)
    torch.testing.assert_close(train(model, step, steps), expected, rtol=0, atol=0)
    return model


def assert_agree(actual, expected, tolerance=1e-5):
    """Each tensor is within `tolerance` of its own largest element, or of its dict's rounding."""
    floor = 0
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        # Some gradients, such as that of an attention key's bias, are nothing but rounding.
        floor = 3e-7 * max(map(_scale, expected.values()), default=0)
        actual, expected = [actual[name] for name in expected], list(expected.values())
    elif not isinstance(expected, list | tuple):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, dict | list | tuple):
            assert_agree(ours, theirs, tolerance)
        else:
            atol = max(tolerance * _scale(theirs), floor if _scale(theirs) else 0)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, equal_nan=True)


def _scale(item):
    if not (isinstance(item, torch.Tensor) and item.is_floating_point() and item.numel()):
        return 0
    return float(item.detach().to_dense().nan_to_num(0, 0, 0).abs().max())


def minimum_bytes(model, step=one_step, **options):
    with pytest.raises(tightfit.BudgetError) as caught:
        step(tightfit.apply(copy.deepcopy(model), 1, **options))
    return caught.value.minimum_bytes


def splits_of(model):
    """The regions that the latest step evaluated in chunks before its forward ended."""
    return site_of(model).outcome.route.choices.splits


def site_of(model):
    return BudgetedForward.within(model)[0].controller.site


def allocator_peak(model, step=one_step):
    """The step's peak as torch's CPU allocator saw it, with the model's own tensors.

    tightfit cannot measure while this does, so a first step runs on estimates alone.
    """
    resident = [*model.parameters(), *model.buffers()]
    resident += [p.grad for p in model.parameters() if p.grad is not None]
    live = peak = sum(tensor.nbytes for tensor in resident)
    del resident
    assert _torch.start_cpu_allocation_log()
    try:
        step(model)
    finally:
        changes = _torch.stop_cpu_allocation_log()
    for change in changes:
        live += change
        peak = max(peak, live)
    return peak


def stored_bytes(forward):
    """What is still on the device, of all that `forward()` made, once its copies out are over."""
    made = []

    class Noting(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            given = [t.untyped_storage() for t in arguments_tensors(args)]
            storages = (t.untyped_storage() for t in arguments_tensors([result]))
            if func is not torch.ops.aten.set_.source_Storage_storage_offset:
                made.extend(weakref.ref(s) for s in storages if s not in given)
            return result

    with Noting():
        output = forward()
    for slot in list(traffic_on(torch.device("cpu"))._away):
        slot.parcel.wait()
    time.sleep(0.02)  # The thread that copied lets go just after it has reported the end.
    gc.collect()
    assert output is not None
    return sum(storage.nbytes() for storage in {ref() for ref in made} - {None})


def backward_counts(model, steps=1, x=None):
    """The operators of the last of these steps' backward."""
    for _ in range(steps):
        model.zero_grad()
        loss = model(batch() if x is None else x)
        with CountOps() as ops:
            loss.backward()
    return ops.counts


def marked(model):
    return [name for name, module in model.named_modules() if MarkedForward.of(module)]


class CountOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))
