"""The process groups of a grid, and the two hops over them."""

import os
import socket
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .topology import Grid, Ranks

_Groups = dict[tuple[Ranks, str], "dist.ProcessGroup"]
# By default group, since a job may destroy that and start another.
_made: "weakref.WeakKeyDictionary[object, _Groups]" = weakref.WeakKeyDictionary()


def place() -> tuple[str, str | None]:
    """Equal on the ranks of one node. torchrun numbers its launchers, even those on one host."""
    return socket.gethostname(), os.environ.get("GROUP_RANK")


def make_groups(grid: Grid, backend: str, timeout: timedelta | None) -> None:
    """Every rank of the job calls this for every grid, in one order, as ``new_group`` demands."""
    made = _made.setdefault(dist.group.WORLD, {})
    for ranks in (*grid.nodes, *grid.rails):
        if len(ranks) > 1 and ranks != grid.ranks and (ranks, backend) not in made:
            made[ranks, backend] = dist.new_group(list(ranks), timeout, backend)


@contextmanager
def undisturbed() -> Iterator[None]:
    """FSDP2 communicates inside the model's call, whose autocast and modes are not meant for us."""
    with _torch.as_recorded(), _torch.modes_lifted(0), torch.no_grad():
        yield


class Hop:
    """Collectives on rows of bytes, among one node or one rail.

    They are ordered on the current stream and do not block the host of an accelerator. So all
    temporaries live on that one stream, where the caching allocator may reuse them at once.
    """

    def __init__(self, grid: Grid, choices: tuple[Ranks, ...], backend: str) -> None:
        [ranks] = (ranks for ranks in choices if dist.get_rank() in ranks)
        self.size = len(ranks)
        # Where a hop spans all ranks, FSDP2's own group serves.
        own = self.size == 1 or ranks == grid.ranks
        self._group = None if own else _made[dist.group.WORLD][ranks, backend]

    def gather(self, rows: Tensor, whole: "dist.ProcessGroup", out: Tensor | None = None) -> Tensor:
        if self.size == 1:
            return rows if out is None else out.copy_(rows)
        if out is None:
            out = rows.new_empty(self.size * len(rows), rows.shape[1])
        # torch 2.13 deprecates the only name that 2.11 has.
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gather(out.view(-1), rows.view(-1), group=self._group or whole)
        return out

    def exchange(self, rows: Tensor, whole: "dist.ProcessGroup") -> Tensor:
        """Sends an equal share of the rows to each rank. Returns what came, sender by sender."""
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=self._group or whole)
        return received


class Network:
    """One rank's view of a grid. All units on that grid share it."""

    def __init__(self, grid: Grid, backend: str, device: torch.device) -> None:
        self.size = len(grid.ranks)
        self.node, self.rail = Hop(grid, grid.nodes, backend), Hop(grid, grid.rails, backend)
        self.reorders = grid.rail_order != list(range(self.size))
        self._rail_order = torch.tensor(grid.rail_order, device=device)
        self._shard_order = torch.tensor(grid.shard_order, device=device)

    def by_rail(self, rows: Tensor) -> Tensor:
        return _pick(rows, self._rail_order, None) if self.reorders else rows

    def by_shard(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        return _pick(rows, self._shard_order, out) if self.reorders else rows


def _pick(rows: Tensor, order: Tensor, out: Tensor | None) -> Tensor:
    out = torch.empty_like(rows) if out is None else out
    # A GPU moves one element for each thread, so wide ones go faster.
    word = torch.int64 if rows.shape[1] % 8 == 0 else torch.uint8
    torch.index_select(rows.view(word), 0, order, out=out.view(word))
    return out
