"""``torch.compile`` under a budget, beside torch's own two ways to save memory in compiled code."""

import torch

import tightfit

from . import meter, peers
from .trials import SETTLING_STEPS, Subject, interleaved, warm_peak

CHECKPOINTED = "compiled and checkpointed blocks"
_SHARES = 0.0, 0.2
"""For ``activation_memory_budget``."""


def _compiled_blocks(workload):
    subject = Subject(workload, "cpu")
    for block in peers.blocks_of(subject.model):
        block.compile()
    return subject


def _peer(workload, name):
    """The checkpoint is inside the compiled block, where the compiler can trim its recompute."""
    if name == CHECKPOINTED:
        return _compiled_blocks(workload).with_peer(peers.HAND_TUNED)
    subject = Subject(workload, "cpu")
    subject.step = peers.inductor(subject.model, subject.batch, name)
    return subject


def _ours(workload, nbytes, disk):
    """The whole model is compiled, with no other change."""
    subject = Subject(workload, "cpu").with_budget(nbytes, disk)
    subject.step = peers.eager(torch.compile(subject.model), subject.batch)
    return subject


def peer_peaks(workload):
    meter.exact_allocator()
    peaks = {}
    for name in (None, CHECKPOINTED, *_SHARES):
        torch.compiler.reset()  # Dynamo would reuse a graph that was made for another share.
        peaks[name] = warm_peak(
            _compiled_blocks(workload) if name is None else _peer(workload, name)
        )
    best = min(_SHARES, key=peaks.__getitem__)
    return peaks[None], {name: peaks[name] for name in (CHECKPOINTED, best)}


def budgeted_peaks(workload, budgets):
    """For each: the budget that was accepted, which is the minimum if it was not, and the peak."""
    meter.exact_allocator()
    _ours(workload, None, False).step()  # The compiler's own memory is no tensor's.
    return [_accepted(workload, *budget) for budget in budgets]


def _accepted(workload, nbytes, disk):
    subject = _ours(workload, nbytes, disk)
    try:
        return nbytes, max(subject.peak_bytes() for _ in range(SETTLING_STEPS))
    except tightfit.BudgetError as error:
        return _accepted(workload, error.minimum_bytes - subject.base_bytes, disk)


def ratios(workload, groups, rounds):
    """Over compiled blocks that save no memory."""
    meter.caching_allocator()
    subjects = [
        {name: _peer(workload, name)} | {own: _ours(workload, *own) for own in budgets}
        for name, budgets in groups.items()
    ]
    return interleaved(_compiled_blocks(workload), subjects, rounds)
