"""Every use of torch.distributed's private API outside FSDP2, each with its reason.

Nothing here imports DTensor or pipelining: until then, none of their objects exist.
``tests/test_distributed_contracts.py`` pins the behaviour that is relied on.
"""

import os
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_unflatten


def loaded_class(module: str, name: str) -> type | tuple[()]:
    """For ``isinstance``. The empty tuple matches nothing."""
    return getattr(sys.modules.get(module), name, ())


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def shared_store() -> Any:
    """The default group's store, on a connection of its own."""
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone()


def hosts_store() -> bool:
    """Whether the store lives in rank 0, as it does unless torchrun's agent has it."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def store_key(name: str) -> str:
    # A job that torchrun restarts may get the same store.
    return f"tightfit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def premultiplier(op: Any) -> float | None:
    """The factor of a ``PREMUL_SUM``, which torch 2.11 shows only to pickle."""
    if op == dist.ReduceOp.PREMUL_SUM:
        return float(op.__getstate__()[1])
    return None


def timeout_of(group: "dist.ProcessGroup", device: torch.device) -> timedelta | None:
    """A new group would otherwise get torch's default, whatever the job has set."""
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def functional(collective: str, tensor: Tensor, *args: object) -> Tensor:
    """A collective that returns a new tensor, which a tape can then treat as any other root."""
    operators: Any = torch.ops._c10d_functional
    result: Tensor = operators.wait_tensor(getattr(operators, collective)(tensor, *args))
    return result


# DTensor, and the tensor that a functional collective returns before it is over.


def is_dtensor(tensor: Tensor) -> bool:
    return isinstance(tensor, loaded_class("torch.distributed.tensor", "DTensor"))


def _pending_class() -> type | tuple[()]:
    return loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def wraps_local(kind: type) -> bool:
    """Whether the class turns each operator into ordinary ones on this rank's data."""
    return issubclass(kind, (loaded_class("torch.distributed.tensor", "DTensor"), _pending_class()))


def local_of(tensor: Any, wait: bool = False) -> Tensor:
    """This rank's data. Unlike ``to_local``, it adds no node to the graph."""
    if type(tensor) is not Tensor and is_dtensor(tensor):
        tensor = tensor._local_tensor
    pending: Any = tensor
    if type(tensor) is not Tensor and isinstance(tensor, _pending_class()):
        tensor = pending.trigger_wait() if wait else pending.elem
    local: Tensor = tensor
    return local


def rewrapping(tensor: Any) -> Callable[[Tensor], Tensor]:
    """What makes such a tensor again from its local data, without keeping this one alive."""
    if not is_dtensor(tensor):
        return lambda local: local
    return partial(_dtensor, type(tensor), tensor._spec)


def _dtensor(kind: Callable[..., Tensor], spec: object, local: Tensor) -> Tensor:
    return kind(local, spec, requires_grad=False)


def keeps_local_size(node: Any) -> bool:
    """Whether it is the node of ``DTensor.from_local``, which runs no operator."""
    return bool(node.name() == "_FromTorchTensorBackward")


# DistributedDataParallel and pipelines, which call the model and cannot be seen from it.


def is_flattened(model: torch.nn.Module) -> bool:
    """Whether the first FSDP is inside it or around it. That gives what it wraps a flat weight."""
    return any("_flat_param" in (*vars(m), *m._parameters) for m in model.modules())


def replicate(model: torch.nn.Module, **options: Any) -> None:
    """DDP in place. Torch exports only the wrapper, which would change the model's names."""
    from torch.distributed._composable.replicate import replicate

    replicate(model, **options)


def replica_state(model: torch.nn.Module) -> Any:
    """None unless ``replicate`` has been called on it."""
    module = sys.modules.get("torch.distributed._composable.replicate")
    return module.replicate.state(model) if module and isinstance(model, module.DDP) else None


def start_replicas(model: torch.nn.Module) -> None:
    """What DDP in place would otherwise do in the first forward."""
    if (state := replica_state(model)) and not state.has_initialized:
        state.lazy_init()


def running_ddp() -> DistributedDataParallel | None:
    ddp: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return ddp


def copies_outputs(ddp: DistributedDataParallel) -> bool:
    """Whether this forward's outputs will be cloned by a node of DDP's own."""
    if ddp.static_graph:
        return not ddp._static_graph_delay_allreduce_enqueued
    return bool(ddp.find_unused_parameters)


def around_output_copies(
    ddp: DistributedDataParallel, around: Callable[[Callable[[Any], Any], list[Any]], list[Any]]
) -> None:
    """Once, call ``around`` with what DDP does after forward and the items of the output."""

    def post_forward(output: Any) -> Any:
        del vars(ddp)["_post_forward"]
        items, structure = tree_flatten(output)
        return tree_unflatten(around(ddp._post_forward, items), structure)

    vars(ddp)["_post_forward"] = post_forward


def running_stage() -> Any:
    """The pipeline stage that is calling the model, if one is."""
    kind: Any = loaded_class("torch.distributed.pipelining.stage", "_PipelineStageBase")
    for frame, _ in traceback.walk_stack(sys._getframe()) if kind else ():
        if frame.f_code is kind.forward_maybe_with_nosync.__code__:
            return frame.f_locals["self"]
    return None


def receive_buffers(stage: Any) -> list[Tensor]:
    """A stage has one for each micro-batch's input, and one for its output's gradient."""
    chunks = [*stage.args_recv_info.values(), *stage.grad_recv_info.values()]
    buffers = (getattr(info, "buffer", None) for infos in chunks for info in infos)
    return [buffer for buffer in buffers if buffer is not None]
