"""The fx solvers: against every possible schedule on small chains, and on ResNet-152."""

import copy
import math
import random
import time
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import tightfit
from tightfit.plan.rotor import Rotor, Segment

from . import meter
from .trials import Subject, interleaved, warm_peak

_CHAIN_MEMORY = 36
_SHARES = (0.6, 0.3)
"""Budgets, as shares of the way from the minimum to the plain peak."""


def _schedules(first, last):
    """Each is a list of a segment to keep, or a run to checkpoint with that run's own schedule."""
    if first == last:
        yield [first]
        return
    for rest in _schedules(first + 1, last):
        yield [first, *rest]
    for cut in range(first, last):
        for inner in _schedules(first, cut):
            for rest in _schedules(cut + 1, last):
                yield [(range(first, cut + 1), inner), *rest]


def _walk(chain, schedule):
    """The peak and the seconds of forward work."""
    entry, held, peak, seconds = chain[schedule[-1]].entry_bytes, 0, 0, 0.0
    for item in schedule:
        if isinstance(item, int):
            held += chain[item].saved_bytes
            peak = max(peak, held + max(entry, chain[item].backward_bytes))
            seconds += chain[item].seconds
            continue
        run, (inner_peak, inner_seconds) = [chain[at] for at in item[0]], _walk(chain, item[1])
        peak = max(peak, held + inner_peak, held + entry + max(s.forward_bytes for s in run))
        seconds += inner_seconds + sum(segment.seconds for segment in run)
        held += run[-1].output_bytes
    return peak, seconds


def rotor_matches(seed, length):
    """For each amount of memory on a random chain: whether Rotor is as fast as any schedule."""
    choose, chain = random.Random(seed), []
    for _ in range(length):
        output, saved, forward, entry, backward = (choose.randint(1, 3) for _ in range(5))
        chain.append(Segment(choose.random(), output, output + saved, forward, entry, backward))
    walks = [_walk(chain, schedule) for schedule in _schedules(0, length - 1)]
    rotor, matches = Rotor(chain, 1, _CHAIN_MEMORY), []
    for memory in range(_CHAIN_MEMORY + 1):
        best = min((seconds for peak, seconds in walks if peak <= memory), default=math.inf)
        found = rotor.schedule(memory)
        matches.append(math.isclose(found.seconds if found else math.inf, best))
    return matches


class _Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(channels, width, 1, 1),
            nn.ReLU(inplace=True),
            *_convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_convolution(width, 4 * width, 1, 1),
        )
        reshapes = channels != 4 * width
        self.shortcut = nn.Sequential(*_convolution(channels, 4 * width, 1, stride) * reshapes)

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x)).relu_()


def _convolution(channels, width, size, stride):
    return [nn.Conv2d(channels, width, size, stride, size // 2, bias=False), nn.BatchNorm2d(width)]


def resnet152():
    stem = nn.Sequential(*_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    layers, channels = [stem], 64
    for level, count in enumerate((3, 8, 36, 3)):
        for number in range(count):
            layers.append(_Bottleneck(channels, 64 << level, 2 if level and not number else 1))
            channels = 256 << level
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return nn.Sequential(*layers, head), {"input": torch.randn(8, 3, 224, 224)}


def _running(plain, forward):
    """A subject with the same weights and batch."""
    subject = copy.copy(plain)
    subject.step = lambda: forward(plain.batch["input"]).logsumexp(1).mean().backward()
    return subject


def _solved(device, measure):
    """Each row's subject, with the budget above weights and inputs, and the seconds to solve."""
    plain = Subject(resnet152, device)
    plain = _running(plain, plain.model)
    traced, began = torch.fx.symbolic_trace(plain.model), time.perf_counter()
    costs = tightfit.fx.profile(traced, plain.batch, measure=measure)
    profiling = time.perf_counter() - began
    highest = tightfit.fx.rotor(costs, 2**50).peak_bytes
    try:
        tightfit.fx.rotor(costs, 1)
    except tightfit.BudgetError as error:
        lowest = error.minimum_bytes
    budgets = [round(lowest + share * (highest - lowest)) for share in _SHARES]
    problems = [(solver, n) for n in (*budgets, lowest) for solver in ("rotor", "plan")]
    runs = round(math.sqrt(len(plain.model)))
    peer = partial(checkpoint_sequential, plain.model, runs, use_reentrant=False)
    rows = {("torch", None): (_running(plain, peer), None)}
    for solver, budget in (("chen", "min"), *problems):
        began = time.perf_counter()
        getattr(tightfit.fx, solver)(costs, budget)
        seconds = time.perf_counter() - began
        subject = _running(plain, tightfit.fx.generate(traced))
        rows[solver, None if budget == "min" else budget - plain.base_bytes] = subject, seconds
    return plain, profiling, rows


def peaks(device, measure):
    """The plain peak, the seconds to profile, and each row's seconds to solve and peak."""
    meter.exact_allocator()
    plain, profiling, rows = _solved(device, measure)
    results = {}
    for key, (subject, seconds) in rows.items():
        # With every gradient there already, as the solvers count them.
        subject.step()
        gradients = sum(weight.grad.nbytes for weight in subject.model.parameters())
        results[key] = seconds, gradients + subject.peak_bytes(accumulating=True)
    return warm_peak(plain), profiling, results


def ratios(device, measure, rounds):
    meter.caching_allocator()
    plain, _, rows = _solved(device, measure)
    subjects = {number: subject for number, (subject, _) in enumerate(rows.values())}
    return list(interleaved(plain, [subjects], rounds).values())
