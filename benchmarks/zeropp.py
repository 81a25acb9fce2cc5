"""``tightfit.zeropp`` beside plain FSDP2: bytes between nodes, final loss and steps a second."""

import math
import statistics
import time
from functools import partial
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional

import tightfit
from tightfit.communication import quantize

from . import network

PLAIN, ALL = "FSDP2", "all three"
_PARTS = ("quantize_weights", "node_local_weights", "quantize_gradients")
_OPTIONS = {PLAIN: {}, **{part: {part: True} for part in _PARTS}, ALL: dict.fromkeys(_PARTS, True)}
_FEEDBACK, _INT8 = "all three, error feedback", "all three, int8 gradients"
_OPTIONS[_FEEDBACK] = _OPTIONS[ALL] | {"error_feedback": True}
_OPTIONS[_INT8] = _OPTIONS[ALL] | {"quantize_gradients": 8}
_LENGTH = 64


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class LanguageModel(nn.Module):
    """A GPT on bytes."""

    def __init__(self, width, depth):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(_LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, text):
        x = self.tokens(text[:, :-1]) + self.positions.weight[: text.shape[1] - 1]
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def _sharded(name, width, depth, dtype=None, seed=0):
    """On two nodes."""
    torch.manual_seed(seed)
    nodes = {"node_size": dist.get_world_size() // 2} if _OPTIONS[name] else {}
    model, policy = LanguageModel(width, depth), MixedPrecisionPolicy(dtype)
    return tightfit.zeropp(model, mp_policy=policy, **nodes, **_OPTIONS[name])


def _step(model, optimizer, text):
    model(text).backward()
    optimizer.step()
    optimizer.zero_grad()


def _tiny_step(name, width, depth):
    """A warmed-up bf16 step on one token, since a CPU's bf16 matmul is slow."""
    model = _sharded(name, width, depth, torch.bfloat16)
    step = partial(_step, model, torch.optim.SGD(model.parameters(), 1e-3), torch.tensor([[1, 2]]))
    step()
    return step


def _traffic(names, width, depth, steps):
    counts = []
    for name in names:
        step = _tiny_step(name, width, depth)
        # Read before the barrier, which no rank leaves until all have read.
        before = network.received_bytes()
        dist.barrier()
        for _ in range(steps):
            step()
        after = network.received_bytes()
        dist.barrier()
        counts.append({ends: (after[ends] - before.get(ends, 0)) / steps for ends in after})
    return counts


def traffic(width=512, depth=6, steps=2):
    """Rows of (method, bytes a step, share of FSDP2's, share of the least that bf16 must send).

    The bytes are those that the kernel counts on sockets between two nodes of two ranks. Exact
    collectives must move each weight across once for each gather and once for the reduction. gloo
    sends more than that, so the last column is the one that holds for any transport.
    """
    names = [PLAIN, *_PARTS, ALL]
    results = network.launch(_traffic, 4, names, width, depth, steps, seconds=600)
    crossing = [network.crossing_bytes(counts, 2) for counts in zip(*results, strict=True)]
    with torch.device("meta"):
        model = LanguageModel(width, depth)
    whole, blocks = (sum(p.numel() for p in part.parameters()) for part in (model, model.blocks))
    least = torch.bfloat16.itemsize * (2 * whole + blocks)  # The root is gathered only once.
    return [(name, n, n / crossing[0], n / least) for name, n in zip(names, crossing, strict=True)]


def _held_out_loss(name, steps, seed, rate):
    # Topics repeat each other's paragraphs, which would put training text among the held-out.
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    text = torch.frombuffer(bytearray("\n\n".join(paragraphs).encode()), dtype=torch.uint8)
    windows = text.long().unfold(0, _LENGTH + 1, _LENGTH + 1)
    held = torch.arange(len(windows)) % 10 == 0
    training, held_out = windows[~held], windows[held]
    model = _sharded(name, 128, 2, seed=seed)
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    for _ in range(steps):
        _step(model, optimizer, training[torch.randint(len(training), (8,), generator=generator)])
        schedule.step()
    with torch.no_grad():
        return model(held_out.tensor_split(dist.get_world_size())[dist.get_rank()]).item()


def _losses(names, steps, seed, rate):
    return [_held_out_loss(name, steps, seed, rate) for name in names]


def quality(steps=300, seed=0, rate=3e-3):
    """Rows of (method, held-out loss, its change from the exact run's), on two nodes of two ranks.

    The text is Python's language reference, and the exact run is in fp32. At the default learning
    rate the run ends while the loss still falls fast, so it is sensitive to noise and to the seed.
    """
    names = [PLAIN, ALL, _FEEDBACK, _INT8]
    results = network.launch(_losses, 4, names, steps, seed, rate, seconds=120 + 6 * steps)
    losses = [statistics.mean(by_rank) for by_rank in zip(*results, strict=True)]
    return [(name, loss, loss / losses[0] - 1) for name, loss in zip(names, losses, strict=True)]


def _step_seconds(names, width, depth, rounds):
    steps = [_tiny_step(name, width, depth) for name in names]
    seconds = [[] for _ in names]
    for _ in range(rounds):
        for step, times in zip(steps, seconds, strict=True):
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            times.append(time.perf_counter() - start)
    return list(map(statistics.median, seconds))


def speed(megabits=100, rounds=5, width=256, depth=4):
    """Rows of (method, steps a second, multiple of FSDP2's), for two ranks on a slow link."""
    names = [PLAIN, *_PARTS, ALL]
    with network.slow_link(megabits) as namespaces:
        setting = names, width, depth, rounds
        seconds = network.launch(_step_seconds, 2, *setting, seconds=600, namespaces=namespaces)[0]
    return [(name, 1 / s, seconds[0] / s) for name, s in zip(names, seconds, strict=True)]


def quantizer(device="cpu", rounds=20):
    """Rows of (operation, eager, compiled, seconds to compile), on one piece of bf16 values.

    Rates are in billions of values a second.
    """
    device = torch.device(device)
    values = quantize.piece_values(device)
    blocks = torch.randn(values // quantize.BLOCK, quantize.BLOCK, device=device).bfloat16()
    with mock.patch.object(quantize, "_compiled_on", set()):
        weights, gradients = quantize.encode(blocks, 8)[:2], quantize.encode(blocks, 4)[:2]
    by_sender = [part.unflatten(0, (2, -1)) for part in gradients]
    operations = {
        "encode int8": partial(quantize.encode, blocks, 8),
        "decode int8": partial(quantize.decode, *weights, blocks.dtype),
        "encode int4": partial(quantize.encode, blocks, 4),
        "encode int4, error feedback": partial(quantize.encode, blocks, 4, blocks.to(torch.int8)),
        "sum int4": partial(quantize.decode_sum, *by_sender),
    }

    def seconds(operation, calls):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            operation()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    rows = []
    for name, operation in operations.items():
        rates = []
        for compiled_on in (set(), {device.type}):
            with mock.patch.object(quantize, "_compiled_on", compiled_on):
                first = seconds(operation, 1)
                rates.append(values / 1e9 / min(seconds(operation, 10) for _ in range(rounds)))
        rows.append((name, *rates, first))
    return rows
