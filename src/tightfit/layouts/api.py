"""``parallelize`` and ``find_layout``. Every rank checks everything before the model changes."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..api import apply, require_module
from ..communication import network
from ..communication.agreement import from_every_rank, require_group
from ..communication.config import parse_bits, parse_count, require_policy
from ..communication.sharding import require_shardable, training_device
from ..communication.topology import node_numbers
from ..errors import BudgetError
from ..options import Options, parse_flag, parse_options
from ..record.tensors import bytes_on
from ..runtime.limits import Limit, resolve_limit
from ..runtime.stores import open_stores
from ..split.nodes import autocast_dtype
from ..wrapper import BudgetedForward
from .batches import Example
from .finding import Wishes, best_layout, schemes_for, traced
from .install import install
from .layout import Layout, shapes_of
from .machine import Cluster, Machine
from .measuring import OptimizerFactory, measure_steps, measured_machine, optimizer_costs
from .search import Search

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy

logger = logging.getLogger("tightfit")

_TIMED_BYTES = 2**24, 2**30
"""The bounds on a tensor that a step is timed with."""


class _Request(NamedTuple):
    example: Example
    options: Options
    wishes: Wishes
    optimizer: OptimizerFactory | None
    cluster: Cluster | None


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
        given = own["layout"] = _given(layout, model)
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
        return network.place(), limit.budget_bytes, shared

    places, budgets, shared = zip(*from_every_rank(prepare, "parallelize"), strict=True)
    for rank, other in enumerate(shared):
        for name in (name for name in other if other[name] != shared[0][name]):
            raise ValueError(f"Ranks 0 and {rank} differ in the {name}. Pass the same on all.")
    device = _device(model)
    if (found := own["layout"]) is None:
        nodes = _node_size(node_numbers(places, shared[0]["node_size"]))
        limit = Limit(None if None in budgets else min(budgets), device.type == "cuda")
        found = _searched_together(model, own["request"], limit, device, nodes)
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
    return _prepared(model, request, limit, Machine.described(cluster, offload))()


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
) -> _Request:
    require_module(model)
    if isinstance(optimizer, Optimizer) or not (optimizer is None or callable(optimizer)):
        raise TypeError(
            f"optimizer= takes a class or a function, not a {type(optimizer).__name__}, since the "
            "weights are replaced. Pass one such as torch.optim.AdamW, and create the optimizer "
            "afterwards."
        )
    options = parse_options(budget, offload, None, wishes.split)
    require_shardable(model, "parallelize")
    if BudgetedForward.within(model):
        raise ValueError("The model has a budget already. Call tightfit.remove(model) first.")
    if cluster is not None:
        _require_cluster(cluster)
    return _Request(Example.of(example), options, wishes, optimizer, cluster)


def _require_cluster(cluster: object) -> None:
    if not isinstance(cluster, Cluster):
        raise TypeError(
            f"cluster={cluster!r:.60} is not valid. Pass a tightfit.Cluster(ranks=...)."
        )


def _given(layout: object, model: nn.Module) -> Layout | None:
    if layout is None:
        return None
    if isinstance(layout, str | os.PathLike):
        layout = Layout.load(layout)
    if not isinstance(layout, Layout):
        raise TypeError(f"layout={layout!r:.60} is not valid. Pass a Layout or its file's path.")
    layout.require_fit(model, dist.get_world_size())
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


def _searched_together(
    model: nn.Module, request: _Request, limit: Limit, device: torch.device, node_size: int
) -> Layout:
    def links() -> Any:
        return tuple(store.link for store in open_stores(request.options, device))

    first_links = from_every_rank(links, "parallelize")[0]
    if request.cluster:
        machine = Machine.described(request.cluster, False)._replace(
            device=device, links=first_links
        )
    else:
        floats = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
        dtype = getattr(request.wishes.mp_policy, "param_dtype", None) or next(
            floats, torch.float32
        )
        machine = measured_machine(device, autocast_dtype(device) or dtype, node_size, first_links)

    def search() -> Layout | BudgetError | None:
        finish = _prepared(model, request, limit, machine)
        try:
            return None if dist.get_rank() else finish()
        except BudgetError as error:
            return error

    found = from_every_rank(search, "parallelize")[0]
    if isinstance(found, BudgetError):
        raise found
    assert found is not None
    return found


def _prepared(
    model: nn.Module, request: _Request, limit: Limit, machine: Machine
) -> Callable[[], Layout]:
    """Trace and measure now, and return the search."""
    example, _, wishes, optimizer, cluster = request
    schemes = schemes_for(machine, example.rows, wishes)
    costs = optimizer_costs(optimizer, machine, live=cluster is None)
    flow = traced(model, example, machine, wishes)
    if cluster is None:
        least, most = _TIMED_BYTES
        measure_steps(flow, machine.device, min(max(least, (limit.budget_bytes or 0) // 16), most))
    search = Search(flow, example.rows, machine, costs, wishes.split, wishes.activations)
    return partial(best_layout, search, schemes, limit, simulated=cluster is not None)
