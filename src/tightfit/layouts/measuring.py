"""Times the live ranks' links and devices. All ranks do so at once, as they train."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..graph import Link
from ..record.tensors import differentiable, leaves
from ..runtime.dry import Speeds
from ..sharded import Cut, Group, Move
from ..split.uses import written_by
from .flow import Flow, Kind, Operand
from .machine import HIDDEN_ON_STREAMS, Machine, Rate, Wire

_RUNS = 3
_PASSES = 3
_LONG_SECONDS = 0.03
"""A message that takes this long shows a link's bandwidth."""
_MOST_MESSAGE_BYTES = {"cpu": 2**23, "cuda": 2**27}
MATRIX_SIDE = {"cpu": 768, "cuda": 4096}


def _once(work: Callable[[], object], device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    began = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - began


def median_seconds(work: Callable[[], object], device: torch.device) -> float:
    work()
    return statistics.median(_once(work, device) for _ in range(_RUNS))


def measured_machine(
    device: torch.device, dtype: torch.dtype, node_size: int, links: tuple[Link, ...]
) -> Machine:
    world, side = dist.get_world_size(), MATRIX_SIDE[device.type]
    nodes = torch.arange(world).view(-1, node_size)
    (node, node_idle), (network, idle) = _wire(nodes, device), _wire(nodes.T, device)
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    vector = torch.ones(4 * side * side, device=device)
    speeds = Speeds(
        2 * side**3 / median_seconds(lambda: matrix @ matrix, device),
        2 * vector.nbytes / median_seconds(lambda: vector * 2, device),
    )
    hidden = HIDDEN_ON_STREAMS if device.type == "cuda" else idle if len(nodes) > 1 else node_idle
    return Machine(world, node_size, device, speeds, node, network, hidden, links)


def _wire(groups: Tensor, device: torch.device) -> tuple[Wire, float]:
    """The rates of all these groups at once, and the share of a sum that the CPU is idle for."""
    size, kinds = groups.shape[1], (Move.GATHER, Move.SCATTER, Move.SUM)
    if size == 1:
        return dict.fromkeys(kinds, Rate(0.0, 0.0)), 0.0
    own, _ = dist.new_subgroups_by_enumeration(groups.tolist())
    group = Group(size, dist.get_rank(own), own.group_name)

    def slowest(move: Move, nbytes: int) -> float:
        data = torch.zeros(nbytes // 4 // (size if move is Move.GATHER else 1), device=device)
        seconds = median_seconds(lambda: group.run(move, data, Cut(0)), device)
        agreed = torch.tensor(seconds, device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
        return float(agreed)

    small, wire = 256 * size, {}
    large = 256 * small
    while (
        4 * large <= _MOST_MESSAGE_BYTES[device.type] and slowest(Move.SUM, large) < _LONG_SECONDS
    ):
        large *= 4
    for move in kinds:
        latency, began, busy = slowest(move, small), time.perf_counter(), time.process_time()
        seconds = slowest(move, large)
        idle = 1 - (time.process_time() - busy) / (time.perf_counter() - began)
        per_byte = max(seconds - latency, seconds / 2) / (large / size * (size - 1))
        wire[move] = Rate(latency / (size - 1), per_byte)
    dist.destroy_process_group(own)
    return wire, max(0.0, idle)


def measure_steps(flow: Flow, device: torch.device, most_bytes: int) -> None:
    """Replace each kind's estimated seconds by its own, on random data.

    The first pass does not count, since it also pays for loading kernels and growing the heap.
    """
    samples: defaultdict[Kind, list[tuple[float, float]]] = defaultdict(list)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        for kind in list(dict.fromkeys(step.kind for step in flow.steps)) * _PASSES:
            weights = (operand.nbytes for operand in kind.operands if operand.is_weight)
            if kind.forward_seconds and not kind.custom and sum(weights) <= 4 * most_bytes:
                with suppress(Exception):  # It needs data with a meaning, so the estimate stands.
                    seconds = _timed(kind, device, most_bytes)
                    samples[kind].append(seconds)
    for kind, pairs in samples.items():
        forward, backward = zip(*pairs[1 - _PASSES :], strict=True)
        kind.forward_seconds, kind.backward_seconds = map(statistics.fmean, (forward, backward))


def _timed(kind: Kind, device: torch.device, most_bytes: int) -> tuple[float, float]:
    """A step that is too large to run whole runs on some of its rows."""
    largest = max((*kind.operands, *kind.results), key=lambda o: o.nbytes * (not o.is_weight))
    rows = max(largest.shape[:-1], default=1)
    fewer = math.ceil(rows / math.ceil(max(1, largest.nbytes / most_bytes)))
    inputs = [_random(operand, rows, fewer, device) for operand in kind.operands]

    def run() -> Any:
        call = kind.called_with(inputs, lambda a: device if isinstance(a, torch.device) else a)
        written = set(map(id, written_by(*call)))
        return call.run(lambda tensor: tensor.clone() if id(tensor) in written else tensor)

    outputs = differentiable(leaves(run()))
    forward, backward = _once(run, device), 0.0
    if outputs:
        seeds = [torch.ones_like(output) for output in outputs]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        differentiate = partial(torch.autograd.grad, retain_graph=True, allow_unused=True)
        backward = _once(partial(differentiate, outputs, wanted, seeds), device)
    return forward * rows / fewer, backward * rows / fewer


def _random(operand: Operand, rows: int, fewer: int, device: torch.device) -> Tensor:
    shape, stride = list(operand.shape), operand.stride
    if fewer < rows and not operand.is_weight and rows in shape:
        shape[shape.index(rows)] = fewer
        stride = torch.empty(shape, device="meta").stride()
    elements = 1 + sum(max(0, size - 1) * step for size, step in zip(shape, stride, strict=True))
    data = torch.empty(elements, dtype=operand.dtype, device=device)
    # Zero is a valid index, and a mask that is all true hides nothing.
    data.uniform_() if data.is_floating_point() else data.fill_(operand.dtype is torch.bool)
    return data.as_strided(shape, stride).detach().requires_grad_(operand.requires_grad)
