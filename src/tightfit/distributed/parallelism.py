"""How a model is spread over ranks at the start of a call, and the memory that this takes."""

import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch_distributed as private
from .._torch import base_of
from .._torch_compile import inner_module, is_wrapper
from .._torch_fsdp import Unit, is_sharded, outermost_sharded
from ..record.tensors import bytes_on, leaves
from ..split import Deferred, pass_leaves
from .sizes import UnitSizes


class Communication(NamedTuple):
    """In bytes."""

    lasting: int = 0
    """Through forward and backward: buckets, and weights and gradients that stay whole."""
    resting: int = 0
    """While the optimizer steps."""
    present: int = 0
    """Right now, for telling it apart in what an allocator reports."""
    passing: int = 0
    """About the most that comes and goes with one unit's backward."""
    received: int = 0
    """A pipeline stage's buffers, which are also the model's inputs."""


class Callers:
    """What calls a model and holds memory for it. They can be seen only during a call."""

    def __init__(self) -> None:
        running = private.is_running()
        callers = (private.running_ddp(), private.running_stage()) if running else (None, None)
        self._ddp, self._stage = (None if c is None else weakref.ref(c) for c in callers)

    @property
    def ddp(self) -> DistributedDataParallel | None:
        return self._ddp() if self._ddp else None

    @property
    def stage(self) -> Any:
        return self._stage() if self._stage else None


def unwrapped(model: nn.Module) -> nn.Module:
    """DDP's own forward only communicates, and a compiled module's only switches Dynamo on.

    So it is the model inside that is managed.
    """
    if is_wrapper(model):
        return unwrapped(inner_module(model))
    return unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


class Parallelism:
    def __init__(self, model: nn.Module, callers: Callers | None) -> None:
        self.model = model
        """Or the sharded model that is running it, which has the rest of its unit's weights."""
        self.units: dict[Unit, UnitSizes] = {}
        self.ddps: list[DistributedDataParallel] = []
        self.callers = callers or Callers()
        self._ddp, self.stage = self.callers.ddp, self.callers.stage
        if not private.is_running():
            return
        if private.is_flattened(model):
            raise TypeError(
                "tightfit cannot follow FullyShardedDataParallel. Shard the model with "
                "torch.distributed.fsdp.fully_shard (fsdp_version 2 in Accelerate and Trainer)."
            )
        self.model = outermost_sharded(model)
        roots = set(_outermost_sharded_in(self.model))
        for unit in Unit.within(self.model):
            self.units[unit] = UnitSizes(unit, outermost=not roots.isdisjoint(unit.modules))
        inner = (
            module for module in model.modules() if isinstance(module, DistributedDataParallel)
        )
        self.ddps = [*inner] if self._ddp is None else [self._ddp, *inner]

    def parameters(self, part: nn.Module) -> list[Tensor]:
        """Those that an optimizer has, whatever FSDP2 has put in their place for now."""
        return [self._shards.get(id(parameter), parameter) for parameter in part.parameters()]

    @cached_property
    def _shards(self) -> dict[int, Tensor]:
        return {id(other): shard for unit in self.units for other, shard in unit.stand_ins()}

    def gradients_in_buckets(self) -> set[int]:
        """The ``id`` of each weight whose gradient is a view of a bucket, and so always exists."""
        viewing = (ddp for ddp in self.ddps if ddp.gradient_as_bucket_view)
        return {id(p) for ddp in viewing for p in ddp.parameters() if p.requires_grad}

    def hand_back(self, output: Any) -> None:
        """Keep the DDP around the model from making deferred outputs whole by copying them."""
        if self._ddp is None or not private.copies_outputs(self._ddp):
            return
        if any(isinstance(item, Deferred) for item in leaves(output)):
            private.around_output_copies(self._ddp, pass_leaves)


def _outermost_sharded_in(model: nn.Module) -> Iterator[nn.Module]:
    pending = [model]
    while pending:
        if is_sharded(module := pending.pop()):
            yield module
        else:
            pending += module.children()


def communication_of(models: Sequence[Parallelism], device: torch.device) -> Communication:
    """Models that share a step may share units, or have the same DDP around them."""
    units = {unit: size for model in models for unit, size in model.units.items()}
    sizes = [size for unit, size in units.items() if unit.device == device]
    buckets = sum(map(partial(_bucket_bytes, device), {d for m in models for d in m.ddps}))
    stages = {id(model.stage): model.stage for model in models if model.stage is not None}
    received = sum(bytes_on(device, private.receive_buffers(stage)) for stage in stages.values())
    # Reducing without resharding keeps what a plan counts as freed by then.
    unfreed = (s for s in sizes if s.resident and s.unit.reduces)
    kept = max((s.whole_bytes for s in unfreed if not s.unit.reshards_after_backward), default=0)
    inner = [size for size in sizes if not size.outermost]
    passing = (s.gathered_bytes + s.buffer_bytes + 2 * s.gradient_bytes for s in inner)
    lagging = max((size.lagging_bytes for size in inner), default=0)
    return Communication(
        lasting=buckets + kept + lagging + sum(size.lasting_bytes for size in sizes),
        resting=buckets + sum(size.resting_bytes for size in sizes),
        present=buckets + sum(size.present_bytes for size in sizes),
        passing=max(passing, default=0),
        received=received,
    )


def _bucket_bytes(device: torch.device, ddp: DistributedDataParallel) -> int:
    trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    if ddp.gradient_as_bucket_view and ddp.require_backward_grad_sync:
        # Only the gradients that were made under no_sync lie outside their buckets.
        trained = [p for p in trained if p.grad is not None and base_of(p.grad) is p.grad]
    return bytes_on(device, trained)
