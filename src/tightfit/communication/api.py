"""``zeropp``: checks everything on all ranks, and only then changes the model."""

import hashlib
import os
import warnings
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from .._torch_distributed import timeout_of
from .._torch_fsdp import Unit, is_sharded, is_stock
from . import network, sharding
from .agreement import Request, Sharding, agree, require_group
from .collective import Collective
from .config import Settings, parse_settings, require_policy
from .gather import Gather
from .reduce import Reduce
from .topology import Grid, Ranks, grid_of, node_numbers

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy

M = TypeVar("M", bound=nn.Module)


def zeropp(
    model: M,
    *,
    node_size: int | None = None,
    quantize_weights: bool = False,
    quantize_gradients: bool | int = False,
    node_local_weights: bool = False,
    error_feedback: bool = False,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    mp_policy: "MixedPrecisionPolicy | None" = None,
) -> M:
    """Shard ``model`` with FSDP2, unless it is already, and send fewer bytes between nodes.

    Call it on every rank with the same options, before you create the optimizer. It works in
    place and returns ``model``. A second call replaces the first.

    Args:
        node_size: The ranks in a node. By default it is found from the launcher and host names.
        quantize_weights: Gather weights in int8. The optimizer's weights stay exact.
        quantize_gradients: Reduce gradients in int4 (``True`` or 4) or in int8 (8).
        node_local_weights: Keep a copy of the weights in each node from forward to backward, so
            that backward's gather stays in the node. It changes no result.
        error_feedback: Carry what quantising a gradient rounds off into the next reduction.
        config: A DeepSpeed config, as a dict or a JSON file, whose ZeRO++ keys are read.
        mp_policy: FSDP2's mixed precision, for a model that is not sharded yet.
    """

    def prepare() -> Request:
        if not isinstance(model, nn.Module):
            raise TypeError(f"zeropp takes a torch.nn.Module, not {type(model).__name__}.")
        flags = quantize_weights, quantize_gradients, node_local_weights, error_feedback
        return _request(model, parse_settings(node_size, *flags, config), mp_policy)

    require_group("zeropp")
    requests = agree(prepare)
    mine = requests[dist.get_rank()]
    settings, grids = mine.settings, {}
    if settings.changes_gather or settings.quantize_gradients:
        grids = _connect(requests)
        _warn_if_idle(model, mine, grids)
    if not mine.sharded:
        sharding.shard(model, mp_policy)
    _install(model, mine, grids, set(model.modules()) if settings.node_local_weights else ())
    return model


def connect_units(model: nn.Module, settings: Settings, node_local: Container[nn.Module]) -> None:
    """For a sharded model of which only these modules keep a node-local copy."""
    requests = agree(lambda: _request(model, settings, None))
    _install(model, requests[dist.get_rank()], _connect(requests), node_local)


def _request(model: nn.Module, settings: Settings, mp_policy: object) -> Request:
    require_policy(mp_policy)
    sharded = any(map(is_sharded, model.modules()))
    if sharded:
        groups = _existing_groups(model, settings, mp_policy)
    else:
        sharding.require_replaceable(model, "zeropp")
        if obstacle := sharding.obstacle_to_fsdp(model):
            raise ValueError(obstacle)
        world: Any = dist.group.WORLD
        timeout = timeout_of(world, sharding.training_device(model))
        shapes = _digest(model.parameters())
        groups = {_ranks(world): Sharding(str(dist.get_backend()), timeout, shapes)}
    return Request(settings, repr(mp_policy), network.place(), sharded, groups)


def _existing_groups(
    model: nn.Module, settings: Settings, mp_policy: object
) -> dict[Ranks, Sharding]:
    units, names = Unit.within(model), {module: name for name, module in model.named_modules()}
    if not is_sharded(model):
        _require_root(model)
    by_ranks: dict[Ranks, list[Unit]] = {}
    for unit in units:
        _require_usable(unit, names.get(unit.modules[0]) or "The model", settings, mp_policy)
        if unit.process_group is not None:
            by_ranks.setdefault(_ranks(unit.process_group), []).append(unit)
    groups = {}
    for ranks, members in by_ranks.items():
        group: Any = members[0].process_group
        timeout = timeout_of(group, members[0].device)
        shapes = _digest(weight.parameter for unit in members for weight in unit.weights)
        groups[ranks] = Sharding(str(dist.get_backend(group)), timeout, shapes)
    return groups


def _require_root(model: nn.Module) -> None:
    parts = filter(is_sharded, model.modules())
    covered = {id(weight) for part in parts for weight in part.parameters()}
    for name, weight in model.named_parameters():
        if weight.requires_grad and id(weight) not in covered:
            raise ValueError(
                f"Parts of the model are sharded, but {name} is not, so its gradient would not be "
                "averaged. Call fully_shard on the whole model too."
            )


def _require_usable(unit: Unit, name: str, settings: Settings, mp_policy: object) -> None:
    if mp_policy is not None and mp_policy != unit.precision_policy:
        raise ValueError(
            f"{name} is already sharded with another mp_policy. Pass the policy to fully_shard, "
            "and leave it out here."
        )
    wanted = settings.changes_gather, settings.quantize_gradients
    for collective, replaces in zip(unit.collectives, wanted, strict=True):
        if replaces and not (isinstance(collective, Collective) or is_stock(collective)):
            raise ValueError(
                f"{name} communicates through a {type(collective).__name__}, which zeropp would "
                "replace. Use one or the other."
            )
    if unit.process_group is None:
        return
    if settings.changes_gather and unit.ranks_between_passes:
        raise ValueError(
            f"{name} has a number for reshard_after_forward. Make that True, and pass "
            "node_local_weights=True, which does the same job."
        )
    if settings.quantize_weights and any(weight.extended for weight in unit.weights):
        raise ValueError(
            f"{name} has weights that choose their own form for the gather, as float8's do. "
            "Leave quantize_weights out; the other parts work with them."
        )


def _ranks(group: "dist.ProcessGroup") -> Ranks:
    return tuple(dist.get_process_group_ranks(group))


def _digest(weights: Iterable[Tensor]) -> str:
    return hashlib.sha256(repr([tuple(weight.shape) for weight in weights]).encode()).hexdigest()


def _connect(requests: list[Request]) -> dict[Ranks, Grid]:
    """The grid of every group in the job, so that all ranks refuse or create the same."""
    node_of = node_numbers([request.place for request in requests], requests[0].settings.node_size)
    groups = {ranks: group for request in requests for ranks, group in request.groups.items()}
    grids = {ranks: grid_of(ranks, node_of) for ranks in groups}
    for ranks, group in groups.items():
        network.make_groups(grids[ranks], group.backend, group.timeout)
    return grids


def _warn_if_idle(model: nn.Module, request: Request, grids: dict[Ranks, Grid]) -> None:
    def regathers() -> bool:
        if request.sharded:
            return any(unit.reshards_after_forward for unit in Unit.within(model))
        return bool(sharding.find_blocks(model))

    if all(len(ranks) == 1 for ranks in request.groups):
        message = "zeropp changes nothing, since no weight is sharded over more than one rank."
    elif not request.settings.node_local_weights:
        return
    elif all(len(grids[ranks].nodes) == 1 for ranks in request.groups):
        message = (
            "node_local_weights changes nothing, since the weights are sharded within one node. "
            "Pass node_size= if that is wrong."
        )
    elif not regathers():
        message = (
            "node_local_weights changes nothing, since no part of the model frees its weights "
            "after forward. Call fully_shard on its blocks and on the model, and then zeropp."
        )
    else:
        return
    warnings.warn(message, stacklevel=3)


def _install(
    model: nn.Module, request: Request, grids: dict[Ranks, Grid], node_local: Container[nn.Module]
) -> None:
    settings, networks = request.settings, {}
    for unit in Unit.within(model):
        gather, reduce = (
            old.remove() if isinstance(old, Collective) else old for old in unit.collectives
        )
        ranks = () if unit.process_group is None else _ranks(unit.process_group)
        if len(ranks) > 1 and ranks in grids:
            if ranks not in networks:
                backend = request.groups[ranks].backend
                networks[ranks] = network.Network(grids[ranks], backend, unit.device)
            if any(parts := (settings.quantize_weights, unit.modules[0] in node_local)):
                gather = Gather(unit, networks[ranks], gather, *parts)
            if bits := settings.quantize_gradients:
                reduce = Reduce(unit, networks[ranks], reduce, bits, settings.error_feedback)
        unit.collectives = gather, reduce
