"""``apply`` on two FSDP2 ranks, beside hand-tuned checkpointing on the same."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tightfit

from . import meter, network, peers, trials

_RANKS = 2
_SECONDS = 3600


class Sharded(trials.Subject):
    """Each block is a unit, and each rank has the workload's whole batch."""

    def __init__(self, workload):
        super().__init__(workload, "cpu")
        self.base_bytes -= sum(weight.nbytes for weight in self.model.parameters())
        mesh = init_device_mesh("cpu", (_RANKS,))
        for module in (*peers.blocks_of(self.model), self.model):
            fully_shard(module, mesh=mesh)
        self.base_bytes += sum(weight.to_local().nbytes for weight in self.model.parameters())

    def hand_tuned(self):
        model = self.model
        peers.checkpoint_blocks(model)
        if peers.has_chunked_loss(model):
            # The loss has to be inside the root's forward, where the head is gathered.
            model.forward = lambda **batch: peers.chunked_loss(model, batch)
            self.step = lambda: model(**self.batch).backward()
        return self

    def seconds(self):
        dist.barrier()
        return super().seconds()


def _peer_peaks(workload):
    meter.exact_allocator()
    return [trials.warm_peak(Sharded(workload)), trials.warm_peak(Sharded(workload).hand_tuned())]


def _budgeted_peaks(workload, nbytes):
    meter.exact_allocator()
    subject = Sharded(workload)
    subject.peak_bytes()
    peaks = []
    for disk in (False, True):
        subject.with_budget(nbytes, disk)
        peaks.append(max(subject.peak_bytes() for _ in range(trials.SETTLING_STEPS)))
        assert tightfit.report(subject.model).mode == "planned"
    return peaks


def _ratios(workload, nbytes, rounds):
    meter.caching_allocator()
    ours = {disk: Sharded(workload).with_budget(nbytes, disk) for disk in (False, True)}
    group = {"peer": Sharded(workload).hand_tuned()} | ours
    return list(trials.interleaved(Sharded(workload), [group], rounds).values())


def compare(workload, rounds):
    """Plain FSDP2's peak, then (peak, time ratio) of the peer, tightfit, and tightfit with disk.

    Each figure is the higher of the two ranks'. The budget is the peer's peak.
    """

    def worst(function, *args):
        by_rank = network.launch(function, _RANKS, workload, *args, seconds=_SECONDS)
        return list(map(max, *by_rank))

    plain, peer = worst(_peer_peaks)
    peaks = [peer, *worst(_budgeted_peaks, peer)]
    return plain, list(zip(peaks, worst(_ratios, peer, rounds), strict=True))
