"""Each interface on a model and on one ten times as deep, with tensors too small to matter."""

import time
from functools import partial

import torch
import transformers
from torch import nn

import tightfit

from . import meter, network, peers
from .host import at_selective_share
from .trials import SETTLING_STEPS, Subject

DEPTHS = 12, 120
_SECONDS = 1200


def _qwen(depth):
    config = transformers.Qwen3Config(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=depth,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        use_cache=False,
    )
    ids = torch.randint(64, (4, 64))
    return transformers.Qwen3ForCausalLM(config), {"input_ids": ids, "labels": ids}


def _stack(depth):
    def block():
        return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    return nn.Sequential(*(block() for _ in range(4 * depth))), {"input": torch.randn(256, 64)}


def _fx(subject):
    traced, rows = torch.fx.symbolic_trace(subject.model), subject.batch["input"]
    tightfit.fx.rotor(tightfit.fx.profile(traced, (rows,)), "min")
    generated = tightfit.fx.generate(traced)
    subject.step = lambda: generated(rows).square().mean().backward()


def _parallelize(subject):
    layout = tightfit.parallelize(subject.model, subject.batch, "min")
    subject.step = peers.eager(subject.model, layout.slice_of(subject.batch))


def _zeropp(subject):
    parts = dict.fromkeys(("quantize_weights", "quantize_gradients"), True)
    tightfit.zeropp(subject.model, node_size=1, **parts)


INTERFACES = {
    "apply": at_selective_share,
    "checkpoint": lambda subject: tightfit.checkpoint(peers.blocks_of(subject.model)),
    "offload": lambda subject: tightfit.offload(peers.blocks_of(subject.model)),
    "fx": _fx,
    "zeropp": _zeropp,
    "parallelize": _parallelize,
}


def _measured(name, depth):
    subject = Subject(partial(_stack if name == "fx" else _qwen, depth), "cpu")
    before, began = meter.reset_peak(), time.perf_counter()
    INTERFACES[name](subject)
    for _ in range(SETTLING_STEPS):
        subject.seconds()
    start = time.perf_counter() - began
    return start, min(subject.seconds() for _ in range(3)), meter.peak() - before


def _both(name):
    meter.exact_allocator()
    torch.set_num_threads(1)
    _measured(name, 2)  # It loads the code.
    return [_measured(name, depth) for depth in DEPTHS]


def growth(name):
    """For each depth: the seconds of the call with its first steps, a step's, and the peak."""
    if name in ("zeropp", "parallelize"):
        return network.launch(_both, 2, name, seconds=_SECONDS)[0]
    return _both(name)
