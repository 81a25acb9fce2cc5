"""Measures and traces on all ranks, and searches on the first."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ..communication.agreement import from_every_rank
from ..communication.sharding import obstacle_to_fsdp
from ..errors import BudgetError
from ..options import Options
from ..runtime.limits import Limit
from ..runtime.stores import open_stores
from ..split.nodes import autocast_dtype
from .batches import Example
from .finding import Wishes, best_layout, schemes_for, traced
from .layout import Layout
from .machine import Cluster, Machine
from .measuring import measure_steps, measured_machine
from .optimizer import OptimizerFactory, optimizer_costs
from .search import Search

_TIMED_BYTES = 2**24, 2**30
"""The bounds on a tensor that a step is timed with."""


class Request(NamedTuple):
    example: Example
    options: Options
    wishes: Wishes
    optimizer: OptimizerFactory | None
    cluster: Cluster | None


def searched_together(
    model: nn.Module, request: Request, limit: Limit, device: torch.device, node_size: int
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
        finish = prepared(model, request, limit, machine)
        try:
            return None if dist.get_rank() else finish()
        except BudgetError as error:
            return error

    found = from_every_rank(search, "parallelize")[0]
    if isinstance(found, BudgetError):
        raise found
    assert found is not None
    return found


def prepared(
    model: nn.Module, request: Request, limit: Limit, machine: Machine
) -> Callable[[], Layout]:
    """Trace and measure now, and return the search."""
    example, _, wishes, optimizer, cluster = request
    schemes = schemes_for(machine, example.rows, wishes)
    if obstacle := obstacle_to_fsdp(model):
        schemes = [scheme for scheme in schemes if not scheme.uses_fsdp]
        if not schemes:
            raise ValueError(obstacle)
    costs = optimizer_costs(optimizer, machine, live=cluster is None)
    flow = traced(model, example, machine, wishes)
    if cluster is None:
        least, most = _TIMED_BYTES
        measure_steps(flow, machine.device, min(max(least, (limit.budget_bytes or 0) // 16), most))
    search = Search(flow, example.rows, machine, costs, wishes.split, wishes.activations)
    return partial(best_layout, search, schemes, limit, cluster is not None, obstacle)
