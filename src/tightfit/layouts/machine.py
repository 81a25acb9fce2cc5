"""How fast the ranks compute and talk: described by the user, or measured by ``measuring.py``."""

import math
import numbers
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch

from ..graph import Link
from ..runtime.dry import Speeds
from ..sharded import Move

HIDDEN_ON_STREAMS = 0.9
"""The share of data-parallel communication that an accelerator can do beside its compute."""


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Machines to plan for. Each figure is what one rank sustains, in one direction.

    The defaults are rough figures for nodes of eight H100s that train in bf16, with NVLink and a
    400 Gbit/s network card for each GPU.
    """

    ranks: int
    node_size: int = 8
    device: str = "cuda"
    flops_per_second: float = 6e14
    memory_bytes_per_second: float = 2.5e12
    node_bytes_per_second: float = 3.5e11
    node_latency_seconds: float = 2e-6
    network_bytes_per_second: float = 4.5e10
    network_latency_seconds: float = 5e-6
    host_bytes_per_second: float = 2.5e10
    host_bytes: int = 64 * 2**30
    """The pinned memory that a rank may offload to."""

    def __post_init__(self) -> None:
        if self.device not in ("cpu", "cuda"):
            raise ValueError(f"Cluster(device={self.device!r:.60}) is not valid. Pass cpu or cuda.")
        for field in fields(self):
            value, whole = getattr(self, field.name), field.type is int
            kind = numbers.Integral if whole else numbers.Real
            if field.type is not str and not (
                isinstance(value, kind) and not isinstance(value, bool) and 0 < value < math.inf  # type: ignore[operator]
            ):
                raise ValueError(
                    f"Cluster({field.name}={value!r:.60}) is not valid. "
                    f"Pass {'an int' if whole else 'a number'} above zero."
                )
        if self.ranks > self.node_size and self.ranks % self.node_size:
            raise ValueError(
                f"{self.ranks} ranks do not fill nodes of {self.node_size}. Correct node_size."
            )


class Rate(NamedTuple):
    """One hop of a ring."""

    latency_seconds: float
    seconds_per_byte: float


Wire = dict[Move, Rate]
"""For a gather, a scatter and a sum."""


class Machine(NamedTuple):
    ranks: int
    node_size: int
    device: torch.device
    speeds: Speeds
    node: Wire
    network: Wire
    hidden: float
    """The share of DDP's communication that can run beside compute. On CUDA, FSDP2's too."""
    links: tuple[Link, ...]

    @staticmethod
    def described(cluster: Cluster, offload: bool) -> "Machine":
        def wire(latency_seconds: float, bytes_per_second: float) -> Wire:
            once = Rate(latency_seconds, 1 / bytes_per_second)
            twice = Rate(2 * latency_seconds, 2 / bytes_per_second)
            return {Move.GATHER: once, Move.SCATTER: once, Move.SUM: twice}

        cuda, speed = cluster.device == "cuda", cluster.host_bytes_per_second
        tax = 1 / cluster.memory_bytes_per_second
        host = Link("host", speed, speed, cluster.host_bytes, cluster.node_latency_seconds, tax)
        return Machine(
            cluster.ranks,
            min(cluster.node_size, cluster.ranks),
            torch.device(cluster.device),
            Speeds(cluster.flops_per_second, cluster.memory_bytes_per_second),
            wire(cluster.node_latency_seconds, cluster.node_bytes_per_second),
            wire(cluster.network_latency_seconds, cluster.network_bytes_per_second),
            HIDDEN_ON_STREAMS * cuda,
            (host,) if cuda and offload else (),
        )

    def within_node(self, ranks: int, stride: int) -> int:
        """How many of a group share a node, if its members lie ``stride`` apart."""
        return max(1, min(ranks, self.node_size // stride))

    def seconds(self, move: Move, nbytes: float, ranks: int, stride: int = 1) -> float:
        """``nbytes`` is the size of the whole tensor."""
        if move in (Move.NOTHING, Move.SLICE) or ranks == 1:
            return 0.0
        kind, near = move if move in self.node else Move.GATHER, self.within_node(ranks, stride)
        latency, per_byte = self.node[kind]
        if near < ranks:  # A ring enters a node once, so it has the cards of all its ranks there.
            latency, far = self.network[kind]
            per_byte = max(far / near, per_byte * (near > 1))
        return (ranks - 1) * (latency + nbytes / ranks * per_byte)
