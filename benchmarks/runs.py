"""Whole runs in which the batch changes. Each function needs a process of its own."""

import os
import random
import time
from typing import NamedTuple

import psutil
import torch

import tightfit

from . import meter, peers
from .trials import Subject

_LENGTHS = {"llama": (64, 1024), "mixtral": (768, 768)}
_ROWS = 4
_LEARNING_RATE = 0.05


class Run(Subject):
    """A workload that trains on a new batch in each step."""

    def __init__(self, workload, device, steps, lengths=None, **sizes):
        super().__init__(workload, device, **sizes)
        chance, span = random.Random(0), lengths or _LENGTHS[workload]
        self.lengths = [chance.randint(*span) for _ in range(steps)]
        self._optimizer = torch.optim.SGD(self.model.parameters(), _LEARNING_RATE)

    def load(self, number):
        """Tokens follow Zipf's law, as in text, so that some experts get few or none."""
        self._optimizer.step()
        chance = torch.Generator().manual_seed(number)
        odds = 1 / torch.arange(1, self.model.config.vocab_size + 1)
        ids = torch.multinomial(odds, _ROWS * self.lengths[number], True, generator=chance)
        ids = ids.view(_ROWS, -1).to(self.model.device)
        self.batch.update(input_ids=ids, labels=ids)
        return self


def peer_peak(workload, device, steps):
    """The hand-tuned peer's peak on the run's longest batch."""
    meter.exact_allocator()
    run = Run(workload, device, steps).with_peer(peers.HAND_TUNED)
    run.load(run.lengths.index(max(run.lengths))).peak_bytes()
    return run.peak_bytes()


def budgeted_peaks(workload, device, steps, nbytes, disk):
    meter.exact_allocator()
    run = Run(workload, device, steps)
    run.peak_bytes()
    run.model.zero_grad()
    run.with_budget(nbytes, disk)
    return [run.load(number).peak_bytes() for number in range(steps)]


class Times(NamedTuple):
    plain: float
    peer: float
    ours: float
    planning: float
    calls_by_mode: dict


def times(workload, device, steps, nbytes, disk):
    """Seconds for the whole run, first steps included. The three take each batch in turn."""
    meter.caching_allocator()
    runs = [Run(workload, device, steps) for _ in range(3)]
    runs[0].seconds()
    runs[0].model.zero_grad()
    runs[1].with_peer(peers.HAND_TUNED)
    runs[2].with_budget(nbytes, disk)
    totals = [0.0] * 3
    for number in range(steps):
        for turn in range(number, number + 3):
            totals[turn % 3] += runs[turn % 3].load(number).seconds()
    report = tightfit.report(runs[2].model)
    return Times(*totals, report.total_planning_seconds, report.calls_by_mode)


def soak(device, steps, samples):
    """The step, seconds, resident, pinned and spilled bytes, and open files, at even intervals."""
    meter.exact_allocator()
    run = Run("llama", device, steps, (32, 256), vocab=1000, length=256, width=64, layers=4)
    run.with_budget(run.peak_bytes() // 3, disk=True)
    process, began, rows = psutil.Process(), time.perf_counter(), []
    for number in range(steps):
        run.load(number).seconds()
        if (number + 1) % (steps // samples) == 0:
            stats = torch.cuda.host_memory_stats() if run.cuda else {}
            pinned = stats.get("allocated_bytes.current", 0)
            sizes = meter.resident(), pinned, _spilled_bytes(process)
            rows.append((number + 1, time.perf_counter() - began, *sizes, process.num_fds()))
    return rows


def _spilled_bytes(process):
    """The size of the open files that have no name."""
    stats = (entry.stat() for entry in os.scandir(f"/proc/{process.pid}/fd"))
    return sum(stat.st_size for stat in stats if not stat.st_nlink)
