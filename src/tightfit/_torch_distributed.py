"""Every use of torch.distributed's private API, each with its reason.

Nothing here imports FSDP2 or DTensor: a process that has not done so has none of their objects.
``tests/test_torch_contracts.py`` pins the behaviour that is relied on.
"""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn


def _class(module: str, name: str) -> type | tuple[()]:
    """For ``isinstance``. The empty tuple matches nothing."""
    return getattr(sys.modules.get(module), name, ())


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, _class("torch.distributed.fsdp", "FSDPModule"))


class ShardedWeight(NamedTuple):
    parameter: Tensor
    """The DTensor that the optimizer steps."""
    shard_elements: int
    """What each rank puts into a gather or gets from a reduction, padding included."""
    gather_dtype: torch.dtype
    reduce_dtype: torch.dtype
    extended: bool
    """Its own class decides what is gathered, as float8's does."""


class Unit:
    """The weights that FSDP2 gathers and reduces together. It has no public accessors."""

    def __init__(self, state: Any, group: Any) -> None:
        self._state, self._group = state, group

    @staticmethod
    def within(model: nn.Module) -> "list[Unit]":
        """Outermost first."""
        sharded: list[Any] = list(filter(is_sharded, model.modules()))
        states = dict.fromkeys(module._get_fsdp_state() for module in sharded)
        return [Unit(state, group) for state in states for group in _groups_of(state)]

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return tuple(self._group.modules)

    @property
    def device(self) -> torch.device:
        return torch.device(self._group.device)

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """The ranks that it is sharded over. None if it is only replicated."""
        return getattr(self._group.mesh_info, "shard_process_group", None)

    @property
    def weights(self) -> list[ShardedWeight]:
        """In the order of a gather's buffer, which has all of rank 0's shards first."""
        policy, weights = self._group.mp_policy, []
        for weight in self._group.fsdp_params:
            parameter = weight.sharded_param
            gathered = (parameter.is_floating_point() and policy.param_dtype) or parameter.dtype
            elements = weight.padded_sharded_param_size.numel()
            extended = hasattr(parameter._local_tensor, "fsdp_pre_all_gather")
            reduced = policy.reduce_dtype or gathered
            weights.append(ShardedWeight(parameter, elements, gathered, reduced, extended))
        return weights

    @property
    def in_backward(self) -> bool:
        """Whether the gather that is being issued is for its backward."""
        return bool(self._group._training_state.name == "PRE_BACKWARD")

    @property
    def reshards_after_forward(self) -> bool:
        """For the outermost unit, this is settled only when its first forward begins."""
        return self._group.post_forward_mesh_info is not None

    @property
    def collectives(self) -> tuple[Any, Any]:
        """Its all-gather and its reduce-scatter. The public setters take only one-unit modules."""
        return self._group._all_gather_comm, self._group._reduce_scatter_comm

    @collectives.setter
    def collectives(self, pair: tuple[Any, Any]) -> None:
        self._group._all_gather_comm, self._group._reduce_scatter_comm = pair


def _groups_of(state: Any) -> list[Any]:
    # torch 2.11 has at most one.
    groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
    return [group for group in groups if group is not None]
