"""How much memory there is, and how much of a budget plans may use."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import psutil
import torch

from ..distributed.node import ranks_on_node
from ..options import Budget, Size

_MIB = 2**20
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For cgroup versions 2 and 1: the folder, the limit, the usage, and its reclaimable part.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Limit:
    """A budget in bytes, less a reserve for what tensors' sizes do not show."""

    budget_bytes: int | None
    """None asks for as little as possible."""
    on_cuda: bool

    @property
    def minimal(self) -> bool:
        return self.budget_bytes is None

    def usable_bytes(self, ops: int, measured: bool) -> float:
        """``measured`` is False in a route's first step."""
        budget = self.budget_bytes
        return math.inf if budget is None else budget - self._reserve(budget, ops, measured)

    def budget_for(self, peak_bytes: int, ops: int) -> int:
        """The smallest budget that leaves ``peak_bytes`` usable in every step."""
        budgets = range(2**60)
        return bisect_left(budgets, peak_bytes, key=lambda b: b - self._reserve(b, ops, False))

    def _reserve(self, budget: int, ops: int, measured: bool) -> int:
        if self.on_cuda:  # The caching allocator's rounding and fragmentation.
            return budget // 20 + min(64 * _MIB, budget // 20)
        # Page rounding, our own records, and the holes that a first step leaves in malloc's heap:
        # small tensors and chunks land in those, and their pages stay resident afterwards.
        reserve = budget // 500 + min(6 * _MIB, budget // 20) + 4096 * ops
        # A first step also builds the trace, and loads the planner's code.
        return reserve if measured else reserve + min(4 * _MIB + 8192 * ops, budget // 14)


def resolve_limit(budget: Budget, device: torch.device, own_bytes: int) -> Limit:
    """``own_bytes`` is what the model has on the device already."""
    nbytes: int | None
    if isinstance(budget, int):
        nbytes = budget
    elif budget == "min":
        nbytes = None
    else:
        total, usable = _cuda_memory(device) if device.type == "cuda" else _cpu_memory(own_bytes)
        nbytes = int(budget * total) if isinstance(budget, Fraction) else usable
    return Limit(nbytes, device.type == "cuda")


def resolve_host_limit(limit: Size | None) -> int:
    """This rank's share. Pinned memory cannot be reclaimed, so the default is only half."""
    total, available = host_memory()
    if limit is None:
        limit = available // 2
    nbytes = min(int(limit * total) if isinstance(limit, Fraction) else limit, available)
    return nbytes // ranks_on_node()


def host_memory() -> tuple[int, int]:
    """The total and the available RAM, within the limits of every enclosing container."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    groups = {name: path for _, name, path in (line.split(":", 2) for line in lines)}
    for controller, limit_file, usage_file, reclaimable in _CGROUP_FILES:
        own = Path(groups.get(controller, "/").lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUP_ROOT / controller / group
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # No such group, or its limit is "max".
                continue
            total = min(total, limit)
            available = min(available, limit - usage + int(stats.get(reclaimable, 0)))
    return total, max(0, available)


def _cpu_memory(own_bytes: int) -> tuple[int, int]:
    total, available = host_memory()
    return total // ranks_on_node(), own_bytes + available * 9 // 10 // ranks_on_node()


def _cuda_memory(device: torch.device) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return total, min(free + torch.cuda.memory_reserved(device), cap)
