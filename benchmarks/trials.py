"""The measurements. Each runs in a process of its own, because allocator settings are global."""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import torch
import transformers

import tightfit

from . import meter, peers
from .workloads import WORKLOADS

_SWEEP_BUDGETS = 10
SETTLING_STEPS = 3
"""The first step, a second cautious one if its splits are revised, and the one that plans."""
_LARGE_VOCABULARY = 128_000


class Subject:
    """One fresh copy of a workload, which is given by name or as a builder."""

    def __init__(self, workload, device, **sizes):
        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        self.model, batch = WORKLOADS.get(workload, workload)(**sizes)
        self.model.to(device)
        moved = {id(tensor): tensor.to(device) for tensor in batch.values()}
        self.batch = {name: moved[id(tensor)] for name, tensor in batch.items()}
        self.cuda = device == "cuda"
        tensors = (*self.model.parameters(), *self.model.buffers(), *moved.values())
        self.base_bytes = sum(tensor.nbytes for tensor in tensors)
        self.step = peers.eager(self.model, self.batch)

    def with_peer(self, peer):
        self.step = peers.PEERS[peer](self.model, self.batch)
        return self

    def with_budget(self, nbytes, disk):
        """Budgets, like peaks, are counted above the weights and inputs. None is ``"min"``."""
        offload = True if disk else "auto" if self.cuda else False
        budget = "min" if nbytes is None else max(1, self.base_bytes + nbytes)
        tightfit.apply(self.model, budget, offload=offload)
        return self

    def peak_bytes(self, accumulating=False):
        """As the kernel or the CUDA allocator sees it. Neither knows of tightfit's ledger."""
        self.model.zero_grad(set_to_none=not accumulating)
        if not self.cuda:
            return meter.peak_during(self.step)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step()
        return torch.cuda.max_memory_allocated() - before

    def seconds(self):
        self.model.zero_grad()
        synchronize = torch.cuda.synchronize if self.cuda else lambda: None
        synchronize()
        began = time.perf_counter()
        self.step()
        synchronize()
        return time.perf_counter() - began

    def minimum_bytes(self, disk):
        self.model.zero_grad()
        try:
            self.with_budget(-self.base_bytes, disk).step()
        except tightfit.BudgetError as error:
            return error.minimum_bytes - self.base_bytes
        raise AssertionError("a budget of one byte was accepted")


def warm_peak(subject):
    subject.peak_bytes()
    return subject.peak_bytes()


def peer_peaks(workload, device, names):
    """The peak of eager and of each peer, and tightfit's minimum without and with the disk."""
    meter.exact_allocator()
    plain = Subject(workload, device)
    peaks = {"eager": warm_peak(plain)}
    for peer in names:
        if peer != peers.HAND_TUNED or peers.has_chunked_loss(plain.model):
            peaks[peer] = warm_peak(Subject(workload, device).with_peer(peer))
    return peaks, {disk: plain.minimum_bytes(disk) for disk in (False, True)}


class Peaks(NamedTuple):
    highest: int
    """Over all steps, the first included."""
    planned: int
    predicted: int
    planning_seconds: float
    mode: str


def budgeted_peaks(workload, device, budgets):
    """The ``Peaks`` for each ``(bytes, disk)``."""
    meter.exact_allocator()
    subject = Subject(workload, device)
    subject.peak_bytes()
    rows = []
    for nbytes, disk in budgets:
        subject.with_budget(nbytes, disk)
        peaks = [subject.peak_bytes() for _ in range(SETTLING_STEPS)]
        report = tightfit.report(subject.model)
        predicted = report.predicted_peak_bytes - subject.base_bytes
        rows.append(Peaks(max(peaks), peaks[-1], predicted, report.planning_seconds, report.mode))
    return rows


def gradient_bytes(workload):
    return sum(weight.nbytes for weight in Subject(workload, "cpu").model.parameters())


def long_peak(device, length, nbytes, disk):
    """The peak on one sequence of a Llama with a large vocabulary, or None if it is refused.

    ``disk=None`` runs the hand-tuned peer in place of tightfit.
    """
    meter.exact_allocator()
    sizes = {"vocab": _LARGE_VOCABULARY, "batch": 1}
    Subject("llama", device, length=64, **sizes).step()
    subject = Subject("llama", device, length=length, **sizes)
    if disk is None:
        return warm_peak(subject.with_peer(peers.HAND_TUNED))
    subject.with_budget(nbytes, disk)
    try:
        return max(subject.peak_bytes() for _ in range(SETTLING_STEPS))
    except tightfit.BudgetError:
        return None


def sweep_budgets(lowest, highest):
    steps = _SWEEP_BUDGETS - 1
    return [lowest + (highest - lowest) * step // steps for step in range(_SWEEP_BUDGETS)]


def time_ratios(workload, device, groups, rounds):
    """The time of each peer and each budget over eager's: the median over interleaved rounds.

    A group is a peer with the budgets that it is compared with. They run back to back, between
    two eager steps, so that a drift in the machine's speed hits them alike.
    """
    meter.caching_allocator()
    subjects = [
        {peer: Subject(workload, device).with_peer(peer)}
        | {budget: Subject(workload, device).with_budget(*budget) for budget in budgets}
        for peer, budgets in groups.items()
    ]
    return interleaved(Subject(workload, device), subjects, rounds)


def interleaved(plain, subjects, rounds):
    """``subjects`` has groups, each of which has subjects by any key."""
    for subject in (plain, *(subject for group in subjects for subject in group.values())):
        for _ in range(SETTLING_STEPS):
            subject.seconds()
    ratios = defaultdict(list)
    before = plain.seconds()
    for _ in range(rounds):
        for group in subjects:
            seconds = {key: subject.seconds() for key, subject in group.items()}
            after = plain.seconds()
            for key in group:
                ratios[key].append(2 * seconds[key] / (before + after))
            before = after
    return {key: statistics.median(samples) for key, samples in ratios.items()}


def deep_planning(device, disk):
    """The seconds to plan a Llama of about 20,000 operators at 40% of its plain peak."""
    config = transformers.LlamaConfig(
        vocab_size=500,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=590,
        num_attention_heads=2,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    ids = torch.randint(500, (4, 96), device=device)

    def report_after(steps, budget):
        tightfit.apply(model, budget, offload=disk)
        for _ in range(steps):
            model.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
        return tightfit.report(model)

    budget = report_after(1, "auto").plain_peak_bytes * 2 // 5
    return report_after(2, budget).planning_seconds
