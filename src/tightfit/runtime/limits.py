"""How much memory there is, and how much of a budget plans may use."""

import math
import os
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import psutil
import torch

from ..options import Budget, Size

_MOST_FIXED_SHARE = 0.05
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For cgroup versions 2 and 1: the folder, the limit, the usage, and its reclaimable part.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Limit:
    """A budget in bytes, less a reserve for what tensors' sizes do not show.

    On CUDA that is the caching allocator's rounding and fragmentation. On a CPU it is page
    rounding and our own bookkeeping, which shares the memory that it counts.
    """

    budget_bytes: int | None
    """None asks for as little as possible."""
    reserve_share: float
    reserve_bytes: int
    """On top of the share, except that it never takes more than ``_MOST_FIXED_SHARE``."""
    reserve_bytes_per_op: int

    @property
    def minimal(self) -> bool:
        return self.budget_bytes is None

    def usable_bytes(self, ops: int) -> float:
        if self.budget_bytes is None:
            return math.inf
        fixed = min(self.reserve_bytes, self.budget_bytes * _MOST_FIXED_SHARE)
        reserve = self.budget_bytes * self.reserve_share + fixed + self.reserve_bytes_per_op * ops
        return int(self.budget_bytes - reserve)

    def budget_for(self, peak_bytes: int, ops: int) -> int:
        """The smallest budget that leaves ``peak_bytes`` usable."""
        needed, share = peak_bytes + self.reserve_bytes_per_op * ops + 1, 1 - self.reserve_share
        return math.ceil(
            min((needed + self.reserve_bytes) / share, needed / (share - _MOST_FIXED_SHARE))
        )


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
    if device.type == "cuda":
        return Limit(nbytes, 0.05, 64 * 2**20, 0)
    return Limit(nbytes, 0.002, 3 * 2**20, 4 * 1024)


def resolve_host_limit(limit: Size | None) -> int:
    """Pinned memory cannot be reclaimed, so by default this node's ranks share half of it."""
    total, available = host_memory()
    if limit is None:
        return available // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(int(limit * total) if isinstance(limit, Fraction) else limit, available)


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
    return total, own_bytes + available * 9 // 10


def _cuda_memory(device: torch.device) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return total, min(free + torch.cuda.memory_reserved(device), cap)
