"""Llama-3.2-1B's shape on a GPU, beside checkpointing by hand. Without one, a toy on the CPU."""

import gc
import statistics
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers

import tightfit
from tightfit.record.tape import Destination
from tightfit.runtime.stores import store_for

from . import meter, peers
from .trials import SETTLING_STEPS

GIB = 2**30
CUT = 0.34


class Size(NamedTuple):
    config: dict
    rows: int
    length: int
    long_bytes: int
    """The budget in which the longest sequence is sought."""
    dtype: torch.dtype


def _shape(words, width, depth, heads):
    return {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
    }


FULL = Size(_shape(128256, 2048, 16, 32), 4, 2048, 40 * GIB, torch.bfloat16)
TOY = Size(_shape(4096, 64, 4, 4), 4, 256, 40 * 2**20, torch.float32)


def llama(size):
    options = {"tie_word_embeddings": True, "use_cache": False, "max_position_embeddings": 2**20}
    config = transformers.LlamaConfig(**size.config, **options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=size.dtype).train()


class _ChunkedLoss(torch.autograd.Function):
    """Each chunk's gradients are taken in forward, so no matmul runs twice."""

    @staticmethod
    def forward(ctx, hidden, weight, labels, rows):
        loss, count = 0, (labels != -100).sum()
        for_hidden, for_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        for start in range(0, len(hidden), rows):
            own = slice(start, start + rows)
            logits = (hidden[own] @ weight.T).requires_grad_()
            with torch.enable_grad():
                part = F.cross_entropy(logits.float(), labels[own], reduction="sum") / count
            [gradient] = torch.autograd.grad(part, logits)
            torch.mm(gradient, weight, out=for_hidden[own])
            for_weight.addmm_(gradient.T, hidden[own])
            loss = loss + part.detach()
        ctx.save_for_backward(for_hidden, for_weight)
        return loss

    @staticmethod
    def backward(ctx, seed):
        return *(gradient.mul_(seed) for gradient in ctx.saved_tensors), None, None


class Trainer:
    """One model and optimizer serve every method in turn, so that only one is on the device."""

    def __init__(self, device):
        self.cuda = device == "cuda"
        self.size = FULL if self.cuda else TOY
        torch.manual_seed(0)
        with torch.device(device):
            self.model = llama(self.size)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self._synchronize = torch.get_device_module(device).synchronize
        # Weights and two moments. The kernel's count on a CPU begins above them.
        self._resting_bytes = 3 * sum(weight.nbytes for weight in self.model.parameters())
        self.plain().run(rounds=1)

    def plain(self):
        tightfit.remove(self.model)
        for block in peers.blocks_of(self.model):
            vars(block).pop("forward", None)
        self._loss = lambda ids: self.model(input_ids=ids, labels=ids).loss
        gc.collect()
        return self

    def by_hand(self, share, selective=False):
        def loss(ids):
            hidden = self.model.model(input_ids=ids)[0].flatten(0, 1)
            labels = F.pad(ids, (0, 1), value=-100)[:, 1:].flatten()
            rows = self.size.length // 2
            return _ChunkedLoss.apply(hidden, self.model.lm_head.weight, labels, rows)

        peers.checkpoint_blocks(self.plain().model, share, selective)
        self._loss = loss
        return self

    def budgeted(self, nbytes):
        offload = "auto" if self.cuda else True
        tightfit.apply(self.plain().model, int(nbytes), optimizer=self.optimizer, offload=offload)
        return self

    def step(self, shape):
        """Its seconds and its total peak."""
        ids = torch.randint(self.size.config["vocab_size"], shape, device=self.model.device)
        self._synchronize()
        start = torch.cuda.reset_peak_memory_stats() if self.cuda else meter.reset_peak()
        began = time.perf_counter()
        self._loss(ids).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._synchronize()
        seconds = time.perf_counter() - began
        if self.cuda:
            return seconds, torch.cuda.max_memory_allocated()
        return seconds, meter.peak() - start + self._resting_bytes

    def run(self, rounds=5):
        """The median seconds after it has settled, and the highest peak."""
        steps = [
            self.step((self.size.rows, self.size.length)) for _ in range(SETTLING_STEPS + rounds)
        ]
        seconds, peaks = zip(*steps, strict=True)
        return statistics.median(seconds[-rounds:]), max(peaks)


def _cut(trainer):
    plain, peak = trainer.plain().run()
    seconds, reached = trainer.budgeted((1 - CUT) * peak).run()
    found = f"{seconds / plain - 1:+.1%} time, peak cut by {1 - reached / peak:.0%}"
    return f"Peak cut by {CUT:.0%}", found, f"plain: {plain:.3f} s, {peak / GIB:.2f} GiB", "+7%"


def _midway(trainer):
    (plain, high), (full, low) = trainer.by_hand(0).run(), trainer.by_hand(1).run()
    budget, depth = (high + low) // 2, trainer.size.config["num_hidden_layers"]
    mixes, shape = [full], (trainer.size.rows, trainer.size.length)
    for selective in (False, True):
        for count in range(depth // 2, depth + 1):
            if trainer.by_hand(count / depth, selective).step(shape)[1] <= budget:
                mixes.append(trainer.run()[0])
                break
    seconds, peak = trainer.budgeted(budget).run()
    found = f"{seconds / plain - 1:+.1%} time at {peak / GIB:.2f} of {budget / GIB:.2f} GiB"
    return "Midway", found, f"best mix: {min(mixes) / plain - 1:+.1%}", "half of that"


def _longest(trainer):
    """The peer's peak is linear in the length, so two short runs give its longest."""
    size, short = trainer.size, 8 * trainer.size.length
    low, high = (trainer.by_hand(1).step((1, length))[1] for length in (short, 2 * short))
    longest = int(short * (1 + (size.long_bytes - low) / (high - low))) // 64 * 64
    found = "does not fit the peer's"
    for multiple in (2, 1.5, 1):
        try:
            seconds, peak = trainer.budgeted(size.long_bytes).step((1, int(multiple * longest)))
        except tightfit.BudgetError:
            trainer.optimizer.zero_grad()
            continue
        found = f"{multiple} times, at {peak / GIB:.2f} GiB in {seconds:.0f} s"
        break
    what = f"Longest sequence in {size.long_bytes / GIB:.2f} GiB"
    return what, found, f"{longest:,} tokens, extrapolated", "2 times"


def _bandwidth(trainer):
    device, count = trainer.model.device, 8
    data = torch.ones(2**26 if trainer.cuda else 2**22, dtype=torch.uint8, device=device)
    store, host = store_for(Destination(), device), torch.empty_like(data, device="cpu")
    host = host.pin_memory() if trainer.cuda else host

    def ours():
        parcels = [store.offload(data.untyped_storage()) for _ in range(count)]
        for parcel in parcels:
            parcel.wait()

    def pinned():
        for _ in range(count):
            host.copy_(data, non_blocking=True)

    def rate(work):
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return count * data.nbytes / (time.perf_counter() - began)

    found, peer = (max(map(rate, [work] * 4)) for work in (ours, pinned))
    return "Offload", f"{found / peer:.0%}", f"plain copy: {peer / 1e9:.1f} GB/s", "85%"


def rows(device):
    """Each is what, tightfit, the peer, and the target on an H100."""
    if device == "cpu":
        meter.exact_allocator()
    transformers.logging.set_verbosity_error()
    trainer = Trainer(device)
    for measure in (_cut, _midway, _bandwidth, _longest):
        yield measure(trainer)
