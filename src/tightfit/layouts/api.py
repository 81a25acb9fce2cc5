"""``parallelize`` and ``find_layout``. Every rank checks everything before the model changes."""

import logging
import math
import os
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._torch_compile import is_compiled
from ..api import apply, require_module
from ..communication import network
from ..communication.agreement import from_every_rank, require_group
from ..communication.config import parse_bits, parse_count, require_policy
from ..communication.sharding import obstacle_to_fsdp, require_replaceable, training_device
from ..communication.topology import node_numbers
from ..options import parse_flag, parse_options
from ..record.tensors import bytes_on
from ..runtime.limits import Limit, resolve_limit
from ..wrapper import BudgetedForward
from .batches import Example
from .finding import Wishes
from .install import install
from .layout import Layout, shapes_of
from .levels import Scheme
from .machine import Cluster, Machine
from .optimizer import OptimizerFactory
from .searching import Request, prepared, searched_together

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy

logger = logging.getLogger("tightfit")


def parallelize(
    model: nn.Module,
    example: object,
    budget: int | float | str = "auto",
    *,
    optimizer: OptimizerFactory | None = torch.optim.AdamW,
    offload: bool | str | os.PathLike[str] = "auto",
    split: bool = True,
    search_activations: bool = True,
    tensor_ranks: int | None = None,
    quantize_weights: bool = False,
    quantize_gradients: bool | int = False,
    mp_policy: "MixedPrecisionPolicy | None" = None,
    find_unused_parameters: bool = False,
    node_size: int | None = None,
    cluster: Cluster | None = None,
    layout: Layout | str | os.PathLike[str] | None = None,
) -> Layout:
    """Spread ``model`` over all ranks in the fastest way that keeps each within ``budget``.

    Call it on every rank with the same arguments, before you create the optimizer. It works in
    place, and returns the layout, which says what slice of the data this rank has to read.

    Args:
        model: Its weights may be on the meta device. Real ones are taken from rank 0.
        example: The model's arguments for one step of *all ranks together*, as a dict or a tuple.
        budget, offload, split: For each rank, as in ``apply``.
        optimizer: A class, or a function from weights to an optimizer, whose memory and time to
            count. None counts no optimizer.
        search_activations: False chooses the sharding as if every activation were kept.
        tensor_ranks: Fixes how many ranks compute each layer together. 1 turns that off.
        quantize_weights, quantize_gradients: Allow these parts of ``zeropp``, where they pay.
        mp_policy: FSDP2's mixed precision.
        find_unused_parameters: Some batches skip weights that the example uses.
        node_size: The ranks in a node. By default it is found from the launcher and host names.
        cluster: Speeds to use in place of measuring them.
        layout: A layout, or a file with one, to apply in place of searching.

    Raises:
        BudgetError: No layout fits. Every rank raises it, and the model is left untouched.
    """
    require_group("parallelize")
    own: dict[str, Any] = {}

    def prepare() -> tuple[object, int | None, dict[str, object]]:
        quantizers = quantize_weights, quantize_gradients
        wishes = _wishes(split, search_activations, *quantizers, tensor_ranks, mp_policy)
        request = own["request"] = _request(
            model, example, budget, offload, wishes, optimizer, cluster
        )
        nodes = (
            None if node_size is None else parse_count("node_size", node_size, "or leave it out")
        )
        given = own["layout"] = _given(layout, model, wishes)
        if cluster and cluster.ranks != dist.get_world_size():
            raise ValueError(
                f"The cluster has {cluster.ranks} ranks, and this job has {dist.get_world_size()}. "
                "Correct it, or call tightfit.find_layout to plan for another job."
            )
        device = _device(model)
        limit = resolve_limit(request.options.budget, device, bytes_on(device, model.parameters()))
        weights = [(w.dtype, w.requires_grad, w.is_meta) for w in model.parameters()]
        shared = {field.name: getattr(wishes, field.name) for field in fields(wishes)}
        shared |= {"model": (shapes_of(model), weights), "example's rows": request.example.rows}
        shared |= {"node_size": nodes, "cluster": cluster, "layout": given}
        shared["find_unused_parameters"] = parse_flag(
            "find_unused_parameters", find_unused_parameters
        )
        return network.place(), limit.budget_bytes, shared

    places, budgets, shared = zip(*from_every_rank(prepare, "parallelize"), strict=True)
    for rank, other in enumerate(shared):
        for name in (name for name in other if other[name] != shared[0][name]):
            raise ValueError(f"Ranks 0 and {rank} differ in the {name}. Pass the same on all.")
    device = _device(model)
    if (found := own["layout"]) is None:
        nodes = _node_size(node_numbers(places, shared[0]["node_size"]))
        limit = Limit(None if None in budgets else min(budgets), device.type == "cuda")
        found = searched_together(model, own["request"], limit, device, nodes)
    found = replace(found, skips_weights=found.skips_weights or find_unused_parameters)
    install(model, found, device, mp_policy)
    apply(model, budget, offload=offload, split=split)
    if not dist.get_rank():
        logger.info("%s", found)
    return found  # type: ignore[no-any-return]


def find_layout(
    model: nn.Module,
    example: object,
    budget: int | float | str,
    cluster: Cluster,
    *,
    optimizer: OptimizerFactory | None = torch.optim.AdamW,
    offload: bool = True,
    split: bool = True,
    search_activations: bool = True,
    tensor_ranks: int | None = None,
    quantize_weights: bool = False,
    quantize_gradients: bool | int = False,
    mp_policy: "MixedPrecisionPolicy | None" = None,
) -> Layout:
    """The layout that ``parallelize`` would choose on ``cluster``, found in this process alone.

    The model is not changed, and the figures are simulated. ``offload`` allows pinned host memory.
    """
    quantizers = quantize_weights, quantize_gradients
    wishes = _wishes(split, search_activations, *quantizers, tensor_ranks, mp_policy)
    _require_cluster(cluster)
    hosts = "auto" if parse_flag("offload", offload) else False
    request = _request(model, example, budget, hosts, wishes, optimizer, cluster)
    nbytes = request.options.budget
    if not isinstance(nbytes, int) and nbytes != "min":
        raise ValueError(
            f"budget={budget!r} depends on a device that is not here. Pass a size such as '80GiB'."
        )
    limit = Limit(nbytes if isinstance(nbytes, int) else None, cluster.device == "cuda")
    return prepared(model, request, limit, Machine.described(cluster, offload))()


def _wishes(
    split: object,
    activations: object,
    quantize_weights: object,
    quantize_gradients: object,
    tensor_ranks: object,
    mp_policy: object,
) -> Wishes:
    require_policy(mp_policy)
    return Wishes(
        parse_flag("split", split),
        parse_flag("search_activations", activations),
        parse_flag("quantize_weights", quantize_weights),
        parse_bits(quantize_gradients),
        None
        if tensor_ranks is None
        else parse_count("tensor_ranks", tensor_ranks, "or leave it out", "a group"),
        mp_policy,
    )


def _request(
    model: nn.Module,
    example: object,
    budget: object,
    offload: object,
    wishes: Wishes,
    optimizer: OptimizerFactory | None,
    cluster: Cluster | None,
) -> Request:
    require_module(model)
    if isinstance(optimizer, Optimizer) or not (optimizer is None or callable(optimizer)):
        raise TypeError(
            f"optimizer= takes a class or a function, not a {type(optimizer).__name__}. Pass one "
            "such as torch.optim.AdamW, and create the optimizer afterwards."
        )
    options = parse_options(budget, offload, None, wishes.split)
    require_replaceable(model, "parallelize")
    if any(map(is_compiled, model.modules())):
        raise ValueError("The search cannot see into compiled modules. Compile after parallelize.")
    if BudgetedForward.within(model):
        raise ValueError("The model has a budget already. Call tightfit.remove(model) first.")
    if cluster is not None:
        _require_cluster(cluster)
    return Request(Example.of(example), options, wishes, optimizer, cluster)


def _require_cluster(cluster: object) -> None:
    if not isinstance(cluster, Cluster):
        raise TypeError(
            f"cluster={cluster!r:.60} is not valid. Pass a tightfit.Cluster(ranks=...)."
        )


def _given(layout: object, model: nn.Module, wishes: Wishes) -> Layout | None:
    if layout is None:
        return None
    if isinstance(layout, str | os.PathLike):
        layout = Layout.load(layout)
    if not isinstance(layout, Layout):
        raise TypeError(f"layout={layout!r:.60} is not valid. Pass a Layout or its file's path.")
    layout.require_made_for(model, dist.get_world_size())
    if wishes.tensor_ranks not in (None, layout.mesh.tensor):
        raise ValueError(
            f"tensor_ranks={wishes.tensor_ranks}, but the layout has {layout.mesh}. Drop one."
        )
    scheme = Scheme(layout.mesh, mixed_precision=wishes.mp_policy is not None)
    if scheme.uses_fsdp and (obstacle := obstacle_to_fsdp(model)):
        raise ValueError(obstacle)
    return layout


def _device(model: nn.Module) -> torch.device:
    device = training_device(model)
    return (
        device if device.type == "cpu" else torch.device(device.type, torch.cuda.current_device())
    )


def _node_size(node_of: list[int]) -> int:
    """The longest equal runs of neighbouring ranks that each lie within a node."""
    changes = (rank for rank in range(1, len(node_of)) if node_of[rank] != node_of[rank - 1])
    return math.gcd(len(node_of), *changes)
