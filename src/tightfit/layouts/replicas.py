"""Keeps the copies of a weight equal where no reduction of gradients does that."""

import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._torch_distributed import is_dtensor, local_of

_STEPS_APART = 50


def _equalise(weights: Iterable[Any], mesh_dims: Container[str]) -> None:
    for weight in filter(is_dtensor, weights):  # DDP does it for plain ones.
        mesh, data = weight.device_mesh, local_of(weight).data
        for name, placement in zip(mesh.mesh_dim_names, weight.placements, strict=True):
            if name in mesh_dims and placement.is_replicate() and data.numel():
                dist.broadcast(data, group=mesh.get_group(name), group_src=0)


class EqualiseAtFirstCall:
    """For a model from the meta device, whose weights each rank may have drawn for itself."""

    def __init__(self, model: nn.Module) -> None:
        self._hook = model.register_forward_pre_hook(self, prepend=True)

    def __call__(self, model: nn.Module, _: object) -> None:
        if any(weight.is_meta for weight in model.parameters()):
            raise RuntimeError(
                "The model is still on the meta device. Call model.to_empty(device=...), and then "
                "load or initialise its weights."
            )
        self._hook.remove()
        _equalise(model.parameters(), ("replicate", "shard", "tensor"))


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
