"""Every use of FSDP2's private API, each with its reason. Nothing here imports FSDP2.

``tests/test_distributed_contracts.py`` and ``tests/test_zeropp_contracts.py`` pin the behaviour.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._torch_distributed import loaded_class


def outermost_sharded(model: nn.Module) -> nn.Module:
    """The model, or the sharded module around it whose forward is running."""
    if not loaded_class("torch.distributed.fsdp", "FSDPModule"):
        return model
    states = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    sharded: list[Any] = list(filter(is_sharded, list(states)))
    for module in sharded:
        state = module._get_fsdp_state()
        running = state._is_root and state._training_state.name == "FORWARD"
        if running and model in module.modules():
            outer: nn.Module = module
            return outer
    return model


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, loaded_class("torch.distributed.fsdp", "FSDPModule"))


class ShardedWeight(NamedTuple):
    parameter: Tensor
    """The DTensor that the optimizer steps."""
    shard_elements: int
    """What each rank puts into a gather or gets from a reduction, padding included."""
    gather_dtype: torch.dtype
    reduce_dtype: torch.dtype
    extended: bool
    """Its own class decides what is gathered, as float8's does."""


class Watcher(Protocol):
    """Each method is called in place of one of FSDP2's, which is ``run``."""

    def enter(self, unit: "Unit", run: Callable[[], Any], arguments: object) -> Any: ...

    def gather(self, unit: "Unit", run: Callable[[], Any]) -> Any: ...

    def copy_out(self, unit: "Unit", run: Callable[[], Any]) -> Any: ...

    def leave(self, unit: "Unit", run: Callable[[], Any]) -> Any: ...

    def free(self, unit: "Unit", run: Callable[[], Any]) -> Any: ...

    def hook_outputs(self, hook: Callable[[], None], run: Callable[[Any], Any], output: Any) -> Any:
        """``hook`` is what ``run`` would have each output's gradient call."""


_WATCHED = {
    "unshard": "gather",
    "wait_for_unshard": "copy_out",
    "post_forward": "leave",
    "_to_sharded": "free",
    "_to_sharded_post_forward": "free",
}
_HOOK_OUTPUTS = "_register_pre_backward_hook"


class Unit:
    """The weights that FSDP2 gathers and reduces together. It has no public accessors."""

    def __init__(self, state: Any, group: Any) -> None:
        self._state, self._group = state, group

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unit) and other._group is self._group

    def __hash__(self) -> int:
        return id(self._group)

    @staticmethod
    def within(model: nn.Module) -> "list[Unit]":
        """Outermost first."""
        return [Unit(state, group) for state in _states_in(model) for group in _groups_of(state)]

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

    @property
    def precision_policy(self) -> object:
        return self._group.mp_policy

    @property
    def in_forward(self) -> bool:
        return bool(self._group._training_state.name == "FORWARD")

    @property
    def is_gathered(self) -> bool:
        return bool(self._group.is_unsharded)

    @property
    def is_prefetched(self) -> bool:
        """Its gather has been issued, and waits in a buffer."""
        return self._group._all_gather_result is not None

    @property
    def undecided(self) -> bool:
        """If it turns out to be the outermost, it will not reshard after forward."""
        return self._state._is_root is None and bool(self._state._auto_reshard_after_forward)

    @property
    def gathers_for_backward(self) -> bool:
        return bool(self._group.unshard_in_backward)

    @property
    def reshards_after_backward(self) -> bool:
        return bool(self._group.reshard_after_backward)

    @property
    def reduces(self) -> bool:
        """False while gradients accumulate whole."""
        return bool(self._group.reduce_grads)

    @property
    def all_reduces(self) -> bool:
        """False while hybrid sharding accumulates them reduced within its shard group."""
        return bool(self._group.all_reduce_grads) and self._group._partial_reduce_output is None

    @property
    def is_hybrid(self) -> bool:
        return hasattr(self._group.mesh_info, "replicate_process_group")

    @property
    def ranks_between_passes(self) -> int | None:
        """The number given as ``reshard_after_forward``, if one was."""
        group = self._group
        return (
            group.post_forward_mesh_info.shard_mesh_size if group._use_post_forward_mesh else None
        )

    @property
    def reduction_buffers(self) -> int:
        """How many reductions' inputs are kept at once."""
        return int(getattr(self._group, "reduce_scatter_max_input_buffers", 1))

    @property
    def rearranges(self) -> bool:
        """A weight that is not sharded by its first dimension is copied once more."""
        return any(weight.fsdp_placement.dim for weight in self._group.fsdp_params)

    @property
    def backward_prefetches(self) -> "list[Unit]":
        """Those that the user has chosen. By default it is the unit that ran before it."""
        states = self._state._states_to_backward_prefetch
        return [Unit(state, group) for state in states for group in _groups_of(state)]

    def stand_ins(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that takes a sharded one's place on its module at times, with that."""
        return [
            (other, weight.sharded_param)
            for weight in self._group.fsdp_params
            for name in ("_unsharded_param", "_sharded_post_forward_param")
            if (other := vars(weight).get(name)) is not None
        ]

    def gathered(self) -> list[tuple[Tensor, Tensor]]:
        """Each whole weight with its sharded one. Its storage is resized, and never replaced."""
        weights = (w for w in self._group.fsdp_params if hasattr(w, "_unsharded_param"))
        return [(weight._unsharded_param, weight.sharded_param) for weight in weights]

    def whole_gradients(self) -> list[Tensor]:
        accumulated = (weight.unsharded_accumulated_grad for weight in self._group.fsdp_params)
        gradients = (*accumulated, *(whole.grad for whole, _ in self.gathered()))
        return [gradient for gradient in gradients if gradient is not None]

    def previous_buffer_bytes(self) -> int:
        """In forward, a gather's buffer is kept until the next one has been copied out."""
        state = getattr(self._group.comm_ctx, "all_gather_state", None)
        return int(state.all_gather_result.all_gather_output.nbytes) if state else 0

    def relabel(self, mesh: Any, placements_of: Callable[[Any], tuple[Any, ...]]) -> None:
        """Put its weights on another mesh that leaves each rank with the same data.

        Clipping gradients needs all weights on one mesh, and FSDP2 takes a unit's from its own.
        """
        for weight in self._group.fsdp_params:
            spec = weight._sharding_spec
            placements = placements_of(spec.placements)
            spec = weight._sharding_spec = type(spec)(mesh, placements, spec.tensor_meta)
            weight.sharded_param._spec = spec

    def begin_backward(self) -> None:
        """What the hook on its outputs does. Doing it again before its reduction does nothing."""
        self._state._pre_backward(None)


def is_stock(collective: object) -> bool:
    """Whether it is what FSDP2 starts with. Those classes are not exported."""
    return type(collective).__name__ in ("DefaultAllGather", "DefaultReduceScatter")


def before_reduction(unit: Unit, tell: Callable[[list[bool]], None]) -> Callable[[], None]:
    """Has ``tell`` hear which weights the next reduction holds. Returns what undoes that.

    FSDP2 leaves out weights with no gradient, and clears the gradients before it calls the
    reduce-scatter, with nothing but a flat buffer.
    """
    group, listeners = unit._group, [tell]
    inner = group.post_backward

    def has_gradient(weight: Any) -> bool:
        whole = getattr(weight, "_unsharded_param", None)
        if whole is None:
            return False
        zero_filled = whole.requires_grad and getattr(group, "reduce_scatter_unused_params", False)
        return (
            zero_filled or weight.unsharded_accumulated_grad is not None or whole.grad is not None
        )

    def post_backward(*args: Any) -> Any:
        for listener in listeners:
            listener([has_gradient(weight) for weight in group.fsdp_params])
        return inner(*args)

    def undo() -> None:
        listeners.clear()
        if group.post_backward is post_backward:
            group.post_backward = inner

    group.post_backward = post_backward
    return undo


def watch(model: nn.Module, watcher: Watcher) -> None:
    """Public hooks would also enclose the casts of a unit's inputs, and miss the other cases."""

    def instead(method: Any, unit: Unit, run: Any, *args: Any, **kwargs: Any) -> Any:
        return method(unit, partial(run, *args, **kwargs))

    def enter(unit: Unit, run: Any, module: nn.Module, *arguments: object) -> Any:
        return watcher.enter(unit, partial(run, module, *arguments), arguments)

    for state in _states_in(model):
        if _HOOK_OUTPUTS in vars(state):
            continue
        hook, run = partial(state._pre_backward, None), getattr(state, _HOOK_OUTPUTS)
        vars(state)[_HOOK_OUTPUTS] = partial(watcher.hook_outputs, hook, run)
        for group in _groups_of(state):
            unit, own = Unit(state, group), vars(group)
            for name, method in _WATCHED.items():
                own[name] = partial(instead, getattr(watcher, method), unit, getattr(group, name))
            own["pre_forward"] = partial(enter, unit, group.pre_forward)


def unwatch(model: nn.Module) -> None:
    for state in _states_in(model):
        for owner in (state, *_groups_of(state)):
            for name in (*_WATCHED, "pre_forward", _HOOK_OUTPUTS):
                vars(owner).pop(name, None)


def _states_in(model: nn.Module) -> list[Any]:
    """A sharded module whose weights are all in inner units has a state and no unit."""
    sharded: list[Any] = list(filter(is_sharded, model.modules()))
    return list(dict.fromkeys(module._get_fsdp_state() for module in sharded))


def _groups_of(state: Any) -> list[Any]:
    # torch 2.11 has at most one.
    groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
    return [group for group in groups if group is not None]
