"""The host's time for each operator, which is what a GPU would wait for, and the first step's."""

import statistics
import time
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tightfit
from tightfit.runtime.limits import Limit

from . import meter, peers, workloads
from .trials import SETTLING_STEPS, Subject, interleaved, warm_peak

_TINY = partial(workloads.llama, vocab=64, batch=4, length=32, width=32, layers=12)
_ROOMY_BYTES = 2**40


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def at_selective_share(subject):
    """A budget for half of the activations, which is about what selective checkpointing keeps."""
    subject.with_budget(_ROOMY_BYTES, disk=False).seconds()
    report = tightfit.report(subject.model)
    peak = report.plain_peak_bytes - report.bytes_by_kind["activations kept"] // 2
    operators = len(subject.model.forward.controller.site.outcome.route.trace.signatures)
    # On tensors this small, the reserve is most of a budget.
    budget = Limit(None, subject.cuda).budget_for(peak, operators)
    tightfit.apply(subject.model, budget, offload=False, split=False)


def per_operator(device, rounds):
    """Forward's operators, and the seconds that each way adds to a step on tiny tensors."""
    torch.set_num_threads(1)
    subjects = {name: Subject(_TINY, device) for name in ("plain", "selective", "fits", "planned")}
    peers.checkpoint_blocks(subjects["selective"].model, selective=True)
    subjects["fits"].with_budget(_ROOMY_BYTES, disk=False)
    plain, planned = subjects["plain"], subjects["planned"]
    with _Counter() as counter:
        plain.model(**plain.batch)
    at_selective_share(planned)
    samples = {name: [] for name in subjects}
    for _ in range(SETTLING_STEPS + rounds):
        for name, subject in subjects.items():
            samples[name].append(subject.seconds())
    assert [tightfit.report(subjects[name].model).mode for name in ("fits", "planned")] == [
        "plain",
        "planned",
    ]
    base = samples.pop("plain")[-rounds:]
    added = {
        name: statistics.median(
            ours - theirs for ours, theirs in zip(own[-rounds:], base, strict=True)
        )
        for name, own in samples.items()
    }
    return counter.count, statistics.median(base), added


def where_all_fits(workload, device, rounds):
    """A step's time over plain's."""
    meter.caching_allocator()
    ours = Subject(workload, device).with_budget(_ROOMY_BYTES, disk=False)
    return interleaved(Subject(workload, device), [{0: ours}], rounds)[0]


def plain_peak(workload, device):
    meter.exact_allocator()
    return warm_peak(Subject(workload, device))


def first_steps(workload, device, nbytes):
    """The seconds of ``apply`` with the first step, of the next two, and of a planned one."""
    meter.caching_allocator()
    subject = Subject(workload, device)
    subject.seconds()
    began = time.perf_counter()
    subject.with_budget(nbytes, disk=False).seconds()
    first = time.perf_counter() - began
    later = [subject.seconds() for _ in range(SETTLING_STEPS + 2)]
    return first, *later[:2], statistics.median(later[2:])
