"""Manual checkpointing and offloading, beside what torch offers for the same."""

import time
from contextlib import ExitStack
from statistics import median
from unittest import mock

import torch

import tightfit
from tightfit.manual.slots import Slot
from tightfit.manual.traffic import Traffic
from tightfit.transfer import Parcel

from . import meter, peers
from .trials import Subject, interleaved, warm_peak

_LEVELS = ("linear", "all")


def _checkpointed(workload, device, ours, selective):
    subject = Subject(workload, device)
    if ours:
        tightfit.checkpoint(peers.blocks_of(subject.model), **peers.selective_options(selective))
    else:
        peers.checkpoint_blocks(subject.model, selective=selective)
    return subject


def _groups(workload, device):
    for selective in (False, True):
        keys = [(ours, selective) for ours in (False, True)]
        yield {key: _checkpointed(workload, device, *key) for key in keys}


def checkpoint_peaks(workload, device):
    """By whether it is tightfit's, and whether it is selective."""
    meter.exact_allocator()
    groups = _groups(workload, device)
    return {key: warm_peak(subject) for group in groups for key, subject in group.items()}


def checkpoint_ratios(workload, device, rounds):
    meter.caching_allocator()
    return interleaved(Subject(workload, device), list(_groups(workload, device)), rounds)


def _offloaded(workload, device, level):
    subject = Subject(workload, device)
    if level:
        tightfit.offload(peers.blocks_of(subject.model), level=level)
    return subject


def offload_peaks(workload, device):
    meter.exact_allocator()
    return {level: warm_peak(_offloaded(workload, device, level)) for level in (None, *_LEVELS)}


class _Copying:
    """A step that counts how long it waits for copies. ``blocking`` awaits each one at once."""

    def __init__(self, subject, blocking):
        self._subject, self._blocking = subject, blocking
        # What a step teaches about its last block must not reach another subject's step.
        self._traffic = Traffic()
        self.waits = []

    def seconds(self):
        self.waits.append(0.0)
        with ExitStack() as patches:
            patch = patches.enter_context
            patch(mock.patch("tightfit.manual.call.traffic_on", lambda _: self._traffic))
            for parcel in Parcel.__subclasses__():
                patch(mock.patch.object(parcel, "wait", self._timed(parcel.wait)))
            for name in ("send", "prefetch") if self._blocking else ():
                patch(mock.patch.object(Slot, name, _awaited(getattr(Slot, name))))
            return self._subject.seconds()

    def _timed(self, wait):
        def timed(parcel):
            began = time.perf_counter()
            wait(parcel)
            if self._blocking and self._subject.cuda:
                torch.cuda.current_stream().synchronize()
            self.waits[-1] += time.perf_counter() - began

        return timed


def _awaited(start):
    def blocking(slot, *args):
        start(slot, *args)
        if slot.parcel:
            slot.parcel.wait()

    return blocking


def offload_times(workload, device, rounds, threads):
    """By level, blocking and then not: the step and its waits, over a plain step."""
    meter.caching_allocator()
    torch.set_num_threads(threads or torch.get_num_threads())
    plain, groups = Subject(workload, device), {}
    for level in _LEVELS:
        subject = _offloaded(workload, device, level)
        groups[level] = {(level, blocks): _Copying(subject, blocks) for blocks in (True, False)}
    ratios, seconds = interleaved(plain, list(groups.values()), rounds), plain.seconds()
    return {
        level: [(ratios[key], median(s.waits[-rounds:]) / seconds) for key, s in group.items()]
        for level, group in groups.items()
    }
