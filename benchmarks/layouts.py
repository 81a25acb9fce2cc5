"""``parallelize`` on two ranks beside layouts made by hand, and its plans for large clusters."""

import re
import statistics
import time
from contextlib import nullcontext
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import tightfit
from tightfit.layouts.batches import slice_of
from tightfit.record.tensors import size_of

from . import meter, network, peers, trials, workloads

MIB = 2**20
MODELS = {
    "llama": partial(workloads.llama, vocab=8000, batch=4, length=512, layers=6),
    "wide llama": partial(workloads.llama, vocab=4000, batch=2, length=128, width=1024, layers=4),
}
JOINT, TWO_STAGE = "tightfit", "two stages"
_RANKS = 2
_SECONDS = 3600
_SHARES = 0, 0.5, 1
_COLUMNS, _ROWS = "(q|k|v|gate|up)_proj", "(o|down)_proj"


class Job:
    """A model with AdamW. ``how`` is a peer and its share, or a search and its budget."""

    def __init__(self, name, how):
        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        self.model, self.batch = MODELS[name]()
        self.layout, (way, amount) = None, how
        if way in (JOINT, TWO_STAGE):
            options = {"search_activations": way == JOINT}
            self.layout = tightfit.parallelize(self.model, self.batch, amount, **options)
            self.batch = self.layout.slice_of(self.batch)
        else:
            self._by_hand(way, amount)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def _by_hand(self, way, share):
        model, mesh = self.model, init_device_mesh("cpu", (_RANKS,))
        peers.checkpoint_blocks(model, share)
        if share and peers.has_chunked_loss(model):
            model.forward = lambda **batch: {"loss": peers.chunked_loss(model, batch)}
        if way == "TP":
            styles = {_COLUMNS: ColwiseParallel, _ROWS: RowwiseParallel}
            pairs = product(dict(model.named_modules()), styles.items())
            plan = {name: style() for name, (ends, style) in pairs if re.search(f"({ends})$", name)}
            parallelize_module(model, mesh, plan)
            return
        self.batch = slice_of(self.batch, dist.get_rank(), _RANKS)
        if way == "DDP":
            self.model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        else:
            for module in (*peers.blocks_of(model), model):
                fully_shard(module, mesh=mesh)

    def step(self):
        self.model(**self.batch)["loss"].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self):
        dist.barrier()
        began = time.perf_counter()
        self.step()
        dist.barrier()
        return time.perf_counter() - began

    def peak_bytes(self):
        """With weights, buckets and the optimizer's state, over its first steps."""
        model, highest = self.model, 0
        own = sum(map(size_of, [*model.parameters(), *model.buffers(), *self.batch.values()]))
        if isinstance(model, DistributedDataParallel):  # Its buckets exist from the start.
            own += sum(map(size_of, model.parameters()))
        start = meter.reset_peak()
        for _ in range(trials.SETTLING_STEPS):
            meter.reset_peak()
            self.step()
            highest = max(highest, meter.peak() - start)
        return own + highest


def _built(name, how):
    try:
        return Job(name, how)
    except tightfit.BudgetError:
        return None


def _least_for_two_stages(name):
    try:
        Job(name, (TWO_STAGE, 1))
    except tightfit.BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("a budget of one byte was accepted")


def _peaks(name, hows):
    """Each is measured after a first job of its kind has loaded the code that it needs."""
    meter.exact_allocator()
    peaks, loaded = [], set()
    for how in hows:
        job = _built(name, how)
        if (
            job
            and (kind := (job.layout.mesh if job.layout else (how[0], bool(how[1])))) not in loaded
        ):
            loaded.add(kind)
            job.step()
            job.step()
            job = _built(name, how)
        peaks.append(job.peak_bytes() if job else 0)
    return peaks


def _times(name, hows, rounds):
    """For each, the median seconds, the predicted seconds and the layout in a few words."""
    meter.caching_allocator()
    jobs = {how: job for how in hows if (job := _built(name, how))}
    seconds = {how: [] for how in jobs}
    for _, how in product(range(trials.SETTLING_STEPS + rounds), jobs):
        seconds[how].append(jobs[how].seconds())
    return {
        how: (statistics.median(seconds[how][-rounds:]), *_summary(job.layout))
        for how, job in jobs.items()
    }


def _summary(layout):
    if layout is None:
        return None, ""
    levels = sorted(set(layout.levels.values())) if layout.mesh.shard > 1 else []
    return layout.step_seconds, ", ".join([str(layout.mesh), *levels])


def _launch(function, *args, megabits=None):
    with network.slow_link(megabits) if megabits else nullcontext() as namespaces:
        return network.launch(function, _RANKS, *args, seconds=_SECONDS, namespaces=namespaces)


def _highest_peaks(name, hows, megabits=None):
    return dict(zip(hows, map(max, *_launch(_peaks, name, hows, megabits=megabits)), strict=True))


def beside_peers(name, rounds, megabits):
    """For four budgets: the fastest peer that fits, and then both searches.

    Each is (how, peak, seconds, predicted seconds, layout), or None if it does not fit. The budgets
    are the lowest and the median peak of the peers, twice the highest, and the least that two
    stages accept.
    """
    peaks = _highest_peaks(name, list(product(("DDP", "FSDP2", "TP"), _SHARES)))
    budgets = min(peaks.values()), statistics.median_low(peaks.values()), 2 * max(peaks.values())
    budgets = sorted([*budgets, _launch(_least_for_two_stages, name)[0]])
    searches = list(product((JOINT, TWO_STAGE), budgets))
    ours = _highest_peaks(name, searches, megabits)
    times = _launch(_times, name, [*peaks, *searches], rounds, megabits=megabits)[0]
    for budget in budgets:
        fitting = (how for how, peak in peaks.items() if peak <= budget)
        best = min(fitting, key=lambda how: times[how][0], default=None)
        hows = best, (JOINT, budget), (TWO_STAGE, budget)
        yield (
            budget,
            [(how, (peaks | ours)[how], *times[how]) if how in times else None for how in hows],
        )


_LLAMA_3 = {
    "8B": ({"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}, 64),
    "70B": ({"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}, 512),
}


def large_plan(size, rows_per_rank):
    """The seconds to plan Llama 3 on 8,192 tokens a row for H100s, and the layout."""
    sizes, ranks = _LLAMA_3[size]
    heads = {"num_attention_heads": sizes["hidden_size"] // 128, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, use_cache=False, **sizes, **heads)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    ids = torch.zeros(round(ranks * rows_per_rank), 8192, dtype=torch.long)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    began = time.perf_counter()
    layout = tightfit.find_layout(
        model,
        {"input_ids": ids, "labels": ids},
        "75GiB",
        tightfit.Cluster(ranks=ranks),
        mp_policy=policy,
    )
    return time.perf_counter() - began, layout
