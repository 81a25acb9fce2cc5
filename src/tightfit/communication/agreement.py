"""One exchange at set-up, after which all ranks go on with the same facts or raise together."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from .._torch_distributed import is_running
from .config import Settings
from .topology import Ranks

T = TypeVar("T")


class Sharding(NamedTuple):
    """A group that weights are sharded over."""

    backend: str
    timeout: timedelta | None
    shapes: str
    """A digest of those weights' shapes."""


@dataclass(frozen=True)
class Request:
    settings: Settings
    mp_policy: str
    place: tuple[str, str | None]
    sharded: bool
    groups: dict[Ranks, Sharding]


def from_every_rank(prepare: Callable[[], T], caller: str) -> list[T]:
    """What ``prepare`` returns on each rank. If it raises on any, this raises on all."""
    answers: list[Any] = [None] * dist.get_world_size()
    try:
        mine = prepare()
    except Exception as error:
        dist.all_gather_object(answers, (None, str(error)))
        raise
    dist.all_gather_object(answers, (mine, None))
    for rank, (_, failure) in enumerate(answers):
        if failure is not None:
            raise ValueError(f"{caller} was refused on rank {rank}: {failure}")
    return [answer for answer, _ in answers]


def require_group(caller: str) -> None:
    if not is_running():
        raise RuntimeError(
            f"{caller} needs a process group. Launch with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )


def agree(prepare: Callable[[], Request]) -> list[Request]:
    """Every rank's request, if they are alike."""
    requests = from_every_rank(prepare, "zeropp")
    first = _options(requests[0])
    for rank, request in enumerate(requests):
        for name, value in _options(request).items():
            if value != first[name]:
                raise ValueError(
                    f"zeropp got {name}={first[name]} on rank 0, but {name}={value} on rank "
                    f"{rank}. Pass the same options on every rank."
                )
        for ranks, sharding in request.groups.items():
            theirs = requests[ranks[0]].groups.get(ranks)
            alike = theirs and theirs.shapes == sharding.shapes
            if not alike or request.sharded != requests[ranks[0]].sharded:
                raise ValueError(
                    f"Ranks {ranks[0]} and {rank} would share weights, but their models differ. "
                    "Build and shard the same model on both."
                )
    return requests


def _options(request: Request) -> dict[str, object]:
    return {**vars(request.settings), "mp_policy": request.mp_policy}
