"""Shards a plain model with FSDP2: its repeated blocks, and then the root."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._torch_distributed import replica_state

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost items of containers whose class repeats.

    Nothing inside a block is one. Those could be experts, which only some ranks would call.
    """
    lists = [module for module in model.modules() if isinstance(module, _CONTAINERS)]
    repeats = Counter(type(item) for items in lists for item in items.children())

    def is_stack(module: nn.Module) -> bool:
        if type(module) is not nn.Sequential:
            return False
        return len(module) > 1 and all(_is_composite(item) for item in module)

    def is_block(parent: nn.Module, item: nn.Module) -> bool:
        if not isinstance(parent, _CONTAINERS) or not _is_composite(item) or is_stack(item):
            return False
        return repeats[type(item)] > 1 or isinstance(parent, nn.ModuleList)

    def is_layer(parent: nn.Module, item: nn.Module) -> bool:
        # A write to a layer's output can drop the hook with which FSDP2 gathers for backward.
        return (
            isinstance(parent, nn.Sequential)
            and repeats[type(item)] > 1
            and any(weight.ndim > 1 for weight in item.parameters(recurse=False))
            and not any(getattr(other, "inplace", False) for other in model.modules())
        )

    blocks = dict.fromkeys(_outermost(model, is_block)) or dict.fromkeys(
        _outermost(model, is_layer)
    )
    # A weight must lie in one unit. The root takes the blocks that share any with the outside.
    uses = _uses(model)
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return [
        block
        for block in blocks
        if all(uses[weight] == places[block] * count for weight, count in _uses(block).items())
    ]


def _outermost(
    parent: nn.Module, picks: Callable[[nn.Module, nn.Module], bool]
) -> Iterator[nn.Module]:
    for item in parent.children():
        yield from [item] if picks(parent, item) else _outermost(item, picks)


def _is_composite(module: nn.Module) -> bool:
    """Whether it is called, and has weights in its children."""
    layers = (child for name, child in module.named_children() if name != "parametrizations")
    return _has_forward(module) and any(True for layer in layers for _ in layer.parameters())


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def require_replaceable(model: nn.Module, caller: str) -> None:
    """Torch would find these faults only after it has changed some blocks."""
    from torch.distributed.tensor import DTensor

    ddp = nn.parallel.DistributedDataParallel
    if any(isinstance(part, ddp) or replica_state(part) for part in model.modules()):
        raise ValueError(f"{caller} replaces DistributedDataParallel. Pass the bare model.")
    if isinstance(model, _CONTAINERS) and not _has_forward(model):
        raise ValueError(f"A {type(model).__name__} has no forward. Pass the module that you call.")
    if next(model.parameters(), None) is None:
        raise ValueError("The model has no weights to shard. Pass the module that holds them.")
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} has no shape yet. Run one forward pass before {caller}.")
        if isinstance(weight, DTensor):
            raise ValueError(
                f"{name} is already distributed, so {caller} cannot shard it. Pass a plain model, "
                "or call fully_shard with your data-parallel mesh and then zeropp."
            )
    # Collecting is slow, and needed only to rule out an optimizer that has been dropped.
    if _has_optimizer(model) and gc.collect() >= 0 and _has_optimizer(model):
        raise ValueError(
            f"An optimizer already has the model's weights, which {caller} replaces, so it would "
            f"train nothing. Create the optimizer after {caller}."
        )


def obstacle_to_fsdp(model: nn.Module) -> str | None:
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            return f"FSDP2 cannot shard the scalar {name}. Give it the shape (1,)."
        if not weight.is_contiguous():
            return f"FSDP2 cannot shard {name}. Make it contiguous first."
    return None


def _has_optimizer(model: nn.Module) -> bool:
    weights = set(model.parameters())
    optimizers = (item for item in gc.get_objects() if issubclass(type(item), Optimizer))
    groups = (group for item in optimizers for group in vars(item).get("param_groups", ()))
    return any(not weights.isdisjoint(group["params"]) for group in groups)


def training_device(model: nn.Module) -> torch.device:
    """The accelerator if the model is there or the backend is made for it, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
        there = any(weight.device.type == accelerator.type for weight in model.parameters())
        if there or backends.get(accelerator.type, "gloo") != "gloo":
            return torch.device(accelerator.type)
    return torch.device("cpu")


def shard(model: nn.Module, mp_policy: Any) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    world: Any = dist.group.WORLD
    mesh = DeviceMesh.from_group(world, training_device(model).type)
    for module in (*find_blocks(model), model):
        fully_shard(module, mesh=mesh, mp_policy=mp_policy or MixedPrecisionPolicy())
