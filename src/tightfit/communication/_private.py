"""The private torch API that only ZeRO++ needs, each use with its reason.

``tests/test_zeropp_contracts.py`` pins the behaviour that is relied on.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch_distributed import Unit


def precision_policy(unit: Unit) -> object:
    """FSDP2 has no getter for it."""
    return unit._group.mp_policy


def reshards_to_fewer_ranks(unit: Unit) -> bool:
    """Whether it has ``reshard_after_forward=<int>``, which gathers other shards for backward."""
    after = unit._group.post_forward_mesh_info
    return after is not None and after.shard_mesh_size != unit._group.mesh_info.shard_mesh_size


def reshards_after_backward(unit: Unit) -> bool:
    """FSDP2 has no getter for it."""
    return bool(unit._group.reshard_after_backward)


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


def premultiplier(op: Any) -> float | None:
    """The factor of a ``PREMUL_SUM``, which torch 2.11 shows only to pickle."""
    if op == dist.ReduceOp.PREMUL_SUM:
        return float(op.__getstate__()[1])
    return None


def timeout_of(group: "dist.ProcessGroup", device: torch.device) -> timedelta | None:
    """A new group would otherwise get torch's default, whatever the job has set."""
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def vary_length(tensor: Tensor, dim: int) -> None:
    """Compile for any length at once. ``dynamic=True`` would unfix the block's size too."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compiler_error() -> type[Exception]:
    """What a missing Triton or C compiler raises."""
    return torch._dynamo.exc.ShortenTraceback
