"""Keeps equal what ranks have copies of: weights, batches and random states."""

import weakref
import zlib
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch
from .._torch_distributed import is_dtensor, local_of, start_replicas
from .._torch_fsdp import is_sharded
from ..record.state import default_generator
from ..record.tensors import is_plain, tensors_in

_SAMPLES = 4096
_STEPS_APART = 50


def _equalise(weights: Iterable[Any], mesh_dims: Container[str]) -> None:
    for weight in filter(is_dtensor, weights):  # DDP does it for plain ones.
        mesh, data = weight.device_mesh, local_of(weight).data
        for name, placement in zip(mesh.mesh_dim_names, weight.placements, strict=True):
            if name in mesh_dims and placement.is_replicate() and data.numel():
                dist.broadcast(data, group=mesh.get_group(name), group_src=0)


class FirstCall:
    """A model from the meta device may have weights that each rank has drawn for itself."""

    def __init__(self, model: nn.Module, from_meta: bool) -> None:
        self._from_meta = from_meta
        self._hook = model.register_forward_pre_hook(self, prepend=True)

    @_torch.never_compiled
    def __call__(self, model: nn.Module, _: object) -> None:
        if any(weight.is_meta for weight in model.parameters()):
            raise RuntimeError(
                "The model is still on the meta device. Call model.to_empty(device=...), and then "
                "load or initialise its weights."
            )
        self._hook.remove()
        if self._from_meta:
            _equalise(model.parameters(), ("replicate", "shard", "tensor"))
        # DDP and FSDP2 keep the buffers of their first call, which training has to write to.
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                start_replicas(model)
                parts: list[Any] = list(filter(is_sharded, model.modules()))
                for part in parts:
                    part.unshard()
                    part.reshard()


class EqualiseWhileTraining:
    """Tensor-parallel ranks each compute a replicated weight's gradient for themselves.

    Kernels that are not deterministic, and different splits, would let the copies drift apart.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        weakref.finalize(model, register_optimizer_step_post_hook(self).remove)

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        steps = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if not steps % _STEPS_APART and (model := self._model()) is not None:
            stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            _equalise(
                (weight for weight in model.parameters() if id(weight) in stepped), ["tensor"]
            )


class Lockstep:
    """Tensor-parallel ranks need the same inputs and the same dropout, or gradients go wrong."""

    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        self._group, self._device = group, device

    @_torch.never_compiled
    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        devices = dict.fromkeys([torch.device("cpu"), self._device])
        generators = [default_generator(device) for device in devices]
        states = [generator.get_state() for generator in generators]
        inputs = [t for t in tensors_in((args, sorted(kwargs.items()))) if is_plain(t)]
        digests = [_digest(inputs, _SAMPLES), _digest(states, sum(map(len, states)))]
        both = torch.tensor([*digests, *(-digest for digest in digests)], device=self._device)
        dist.all_reduce(both, dist.ReduceOp.MAX, self._group)
        highest, lowest = both.view(2, 2).tolist()
        if highest[0] != -lowest[0]:
            raise ValueError(
                "Ranks that compute each layer together were given different batches. Read the "
                "data by layout.data_rank and layout.data_ranks, or pass layout.slice_of(batch)."
            )
        for generator, state in zip(generators, states, strict=True):
            if highest[1] != -lowest[1]:
                dist.broadcast(state := state.to(self._device), group=self._group, group_src=0)
                generator.set_state(state.cpu())


def _digest(tensors: Sequence[Tensor], samples: int) -> int:
    digest = 0
    for tensor in tensors:
        flat = tensor.detach().flatten()
        # An odd step does not fall on one column of every row.
        picked = flat[:: len(flat) // samples | 1].contiguous().cpu().view(torch.uint8)
        digest = zlib.crc32(repr(tensor.shape).encode() + picked.numpy().tobytes(), digest)
    return digest
