"""A small language model, the ways to spread it over ranks, and a comparison with plain runs."""

import contextlib
import copy
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import tightfit
from helpers import assert_agree

VOCABULARY, HEAD = 1000, 16


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, n != 1) for n in range(4))

    def forward(self, hidden):
        parts = (part(hidden) for part in (self.q, self.k, self.v))
        heads = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        return self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.before, self.attention = nn.LayerNorm(width), Attention(width)
        self.between, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden):
        hidden = hidden + self.dropout(self.attention(self.before(hidden)))
        return hidden + self.down(F.gelu(self.up(self.between(hidden))))


class Language(nn.Module):
    def __init__(self, width=64, depth=3, tied=False, dropout=0.1, block=Block, words=VOCABULARY):
        super().__init__()
        self.tokens = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(block(width, dropout) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, ids, with_loss=True):
        hidden = self.tokens(ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(self.norm(hidden))
        return {"loss": loss_of(logits, ids), "logits": logits} if with_loss else logits


def loss_of(logits, ids):
    return F.cross_entropy(logits.float().flatten(0, 1), ids.flatten())


def device():
    cuda = dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")


def mesh(*shape, names=None):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh(device().type, shape, mesh_dim_names=names)


def tokens(seed=None, length=None, rows=4):
    """By default each rank has a batch, and a length, of its own."""
    seed = dist.get_rank() if seed is None else seed
    size = rows, length or 64 + 16 * (seed % 3)
    ids = torch.randint(VOCABULARY, size, generator=torch.Generator().manual_seed(seed))
    return ids.to(device())


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def fsdp(model, head=False, root=None, **options):
    options.setdefault("mesh", mesh())
    for block in model.blocks:
        fully_shard(block, **options)
    if head:
        fully_shard([model.norm, model.head] if head == "with norm" else model.head, **options)
    options.pop("reshard_after_forward", None)
    return fully_shard(model, **options, **(root or {}))


def tensor_parallel(model, over=None, sequence=False):
    reduced = {"output_layouts": Shard(1)} if sequence else {}
    plan = {f"attention.{name}": ColwiseParallel() for name in "qkv"}
    plan |= {"attention.out": RowwiseParallel(**reduced), "down": RowwiseParallel(**reduced)}
    plan["up"] = ColwiseParallel(input_layouts=Shard(1) if sequence else None)
    over = over or mesh()
    if sequence:
        plan |= {"before": SequenceParallel(), "between": SequenceParallel()}
        plan["attention"] = PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        )
        ends = {
            "tokens": RowwiseParallel(input_layouts=Replicate(), **reduced),
            "norm": SequenceParallel(),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        parallelize_module(model, over, ends)
    for block in model.blocks:
        parallelize_module(block, over, plan)
    return model


SCHEDULES = {
    "GPipe": pipelining.ScheduleGPipe,
    "1F1B": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class Part(nn.Module):
    def __init__(self, first, last, width, depth):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width) if first else nn.Identity()
        self.blocks = nn.Sequential(*(Block(width, 0.1) for _ in range(depth)))
        self.head = nn.Linear(width, VOCABULARY) if last else nn.Identity()

    def forward(self, hidden):
        return self.head(self.blocks(self.tokens(hidden)))


class Pipeline(nn.ModuleList):
    """This rank's parts of a model."""

    def __init__(self, schedule, group=None, width=64, depth=2, length=64):
        self.kind, self.group, self.length = SCHEDULES[schedule], group, length
        self.several = schedule not in ("GPipe", "1F1B")
        self.count = dist.get_world_size(group) * (1 + self.several)
        self.numbers = range(dist.get_rank(group), self.count, dist.get_world_size(group))
        super().__init__(Part(n == 0, n == self.count - 1, width, depth) for n in self.numbers)

    def start(self):
        stages = [
            pipelining.PipelineStage(part, number, self.count, device(), group=self.group)
            for part, number in zip(self, self.numbers, strict=True)
        ]
        self.schedule = self.kind(stages if self.several else stages[0], 4, loss_fn=loss_of)
        return self

    def step(self):
        ids, losses = tokens(0, self.length, rows=16), []
        arguments = [ids] if 0 in self.numbers else []
        self.schedule.step(*arguments, target=ids, losses=losses, return_outputs=False)
        return [loss.detach() for loss in losses]


def plain_step(model):
    loss = model(tokens())["loss"]
    loss.backward()
    return loss


def shared_step(model):
    """Tensor-parallel ranks read the same batch."""
    loss = model(tokens(0))["loss"]
    loss.backward()
    return loss


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextlib.contextmanager
def collectives():
    """The name and size of each one that is issued, without a mode that tightfit would lift."""
    issued, originals = [], {}
    names = "all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce"
    for name in (*names, "reduce_scatter_tensor", "reduce_scatter_single"):
        if hasattr(dist, name):
            originals[name] = getattr(dist, name)

            def noting(*args, name=name, **kwargs):
                sizes = [a.numel() for a in (*args, *kwargs.values()) if torch.is_tensor(a)]
                issued.append((name, *sizes))
                return originals[name](*args, **kwargs)

            setattr(dist, name, noting)
    try:
        yield issued
    finally:
        for name, original in originals.items():
            setattr(dist, name, original)


class Functional(TorchDispatchMode):
    """Notes DTensor's collectives."""

    def __init__(self):
        super().__init__()
        self.issued = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace == "_c10d_functional" and "all" in func.name():
            self.issued.append((func.name(), args[0].numel()))
        return func(*args, **(kwargs or {}))


def train(model, step, steps, seed=None):
    torch.manual_seed(7 + dist.get_rank() if seed is None else seed)
    # Plain weights and DTensors cannot share a foreach kernel.
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False), []
    for _ in range(steps):
        optimizer.zero_grad()
        result = step(model)
        named = model.named_parameters()
        observed = {
            "result": result.detach() if torch.is_tensor(result) else result,
            "gradients": {n: None if p.grad is None else local(p.grad) for n, p in named},
            "buffers": dict(model.named_buffers()),
            "random": torch.get_rng_state(),
        }
        history.append(copy.deepcopy(observed))
        optimizer.step()
    return history


def built(build=Language):
    torch.manual_seed(0)
    return build().to(device())


def compare(
    spread,
    step=plain_step,
    build=Language,
    first=False,
    each_part=False,
    steps=4,
    seed=None,
    tolerance=1e-4,
    **options,
):
    """Train with and without tightfit, which is applied ``first`` or after ``spread``.

    Results have to be equal, and so do the collectives. Returns the model.
    """
    options = {"budget": "min", "split": False} | options

    def applied(model):
        for part in model if each_part else [model]:
            tightfit.apply(part, **options)
        return model

    with collectives() as expected_calls:
        expected = train(spread(built(build)), step, steps, seed)
    with collectives() as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*tightfit.*")
        model = spread(applied(built(build)) if first else built(build))
        actual = train(model if first else applied(model), step, steps, seed)
    if options["split"]:
        assert_agree(actual, expected, tolerance)
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    if not options.get("partition_activations"):
        assert calls == expected_calls
    return model


def bytes_of(model, kind):
    return tightfit.report(model).bytes_by_kind[kind]
