"""Manual checkpointing and offloading, beside what torch offers for the same."""

import time
from contextlib import ExitStack
from unittest import mock

import torch

import tightfit
from tightfit.manual.slots import Slot
from tightfit.manual.traffic import Traffic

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


class _Blocking:
    """The same tensors through the same store, with each copy awaited as soon as it is started."""

    def __init__(self, subject):
        self._subject = subject
        self.transfer_seconds = []

    def seconds(self):
        self.transfer_seconds.append(0.0)
        with ExitStack() as patches:
            for method in ("send", "prefetch"):
                waiting = self._waiting(getattr(Slot, method))
                patches.enter_context(mock.patch.object(Slot, method, waiting))
            return self._subject.seconds()

    def _waiting(self, start):
        def blocking(slot, *args):
            began = time.perf_counter()
            start(slot, *args)
            if slot.parcel:
                slot.parcel.wait()
                if self._subject.cuda:
                    torch.cuda.current_stream().synchronize()
                self.transfer_seconds[-1] += time.perf_counter() - began

        return blocking


class _Alone:
    """What a step teaches about its last block must not reach another subject's step."""

    def __init__(self, subject):
        self._subject, self._traffic = subject, Traffic()

    def seconds(self):
        with mock.patch("tightfit.manual.call.traffic_on", lambda _: self._traffic):
            return self._subject.seconds()


def offload_times(workload, device, rounds, threads):
    """For each level, over a plain step: the copies alone, a blocking step, and tightfit's."""
    meter.caching_allocator()
    torch.set_num_threads(threads or torch.get_num_threads())
    plain, groups, blockers = Subject(workload, device), [], {}
    for level in _LEVELS:
        subject = _offloaded(workload, device, level)
        blockers[level] = _Blocking(subject)
        groups.append({(level, True): _Alone(blockers[level]), (level, False): _Alone(subject)})
    ratios = interleaved(plain, groups, rounds)
    seconds = plain.seconds()
    return {
        level: (blocker.transfer_seconds[-1] / seconds, ratios[level, True], ratios[level, False])
        for level, blocker in blockers.items()
    }
