"""The mesh, and what a unit's weights cost at each ZeRO level."""

import math
from enum import StrEnum
from typing import NamedTuple

from ..sharded import Move
from .flow import WeightInfo
from .machine import Machine
from .optimizer import OptimizerCosts

_UNIT_SECONDS = 5e-4
_WEIGHT_SECONDS = 1e-4
"""The host's time in FSDP2, for each gather or reduction. A GPU's queue hides it."""
_QUANTIZER_PASSES = {"cpu": 12, "cuda": 3}
_SCALES = 1.05
"""Quantised blocks travel with their scales."""


class Level(StrEnum):
    REPLICATED = "replicated"
    GATHERED = "gathered"
    """Sharded, but whole from forward to backward."""
    NODE_LOCAL = "node-local"
    RESHARDED = "resharded"


class Mesh(NamedTuple):
    """Outermost first, so tensor-parallel ranks are neighbours."""

    replicate: int
    shard: int
    tensor: int

    @property
    def data(self) -> int:
        return self.replicate * self.shard

    def __str__(self) -> str:
        return " x ".join(map(str, self))


class Scheme(NamedTuple):
    """What the search enumerates. The solver chooses all else."""

    mesh: Mesh
    quantize_weights: bool = False
    quantize_gradients: int = 0
    mixed_precision: bool = False

    @property
    def uses_fsdp(self) -> bool:
        """Otherwise it is DDP alone, or tensor parallelism alone."""
        replicate, shard, tensor = self.mesh
        return self.mixed_precision or shard > 1 or min(replicate, tensor) > 1

    @property
    def quantized(self) -> bool:
        return bool(self.quantize_weights or self.quantize_gradients)

    def levels(self, machine: Machine, root: bool) -> list[Level]:
        """Backward begins with the root's weights, so nothing is gained by freeing them."""
        _, shard, tensor = self.mesh
        if shard == 1 or root:
            return [Level.REPLICATED, Level.GATHERED][: 1 + (shard > 1)]
        local = 1 < machine.within_node(shard, tensor) < shard
        return [level for level in Level if local or level is not Level.NODE_LOCAL]


class Sizes(NamedTuple):
    """Of weights as one tensor-parallel rank has them, in bytes."""

    stored: float = 0
    compute: float = 0
    reduction: float = 0
    trained: float = 0
    elements: float = 0

    @staticmethod
    def of(weight: WeightInfo, dim: int | None, tensor: int, shard: int = 1) -> "Sizes":
        """FSDP2 pads the first dimension."""
        shape = [size // tensor if at == dim else size for at, size in enumerate(weight.shape)]
        elements = math.ceil(math.prod(shape[:1]) / shard) * shard * math.prod(shape[1:])
        itemsizes = weight.itemsize, weight.compute_itemsize, weight.reduce_itemsize
        stored, compute, reduction = (elements * itemsize for itemsize in itemsizes)
        return Sizes(stored, compute, reduction, stored if reduction else 0, elements)


class LevelCost(NamedTuple):
    resting_bytes: float
    """Weights, gradients and the optimizer's state."""
    lasting_bytes: float
    """What comes on top through forward and backward."""
    stepped_bytes: float
    link_seconds: float
    local_seconds: float


class Levels:
    def __init__(self, scheme: Scheme, machine: Machine, optimizer: OptimizerCosts) -> None:
        self._scheme, self._machine, self._optimizer = scheme, machine, optimizer

    def of_unit(self, level: Level, root: bool) -> LevelCost:
        """What does not depend on its weights."""
        return self._cost(Sizes(), level, root, _UNIT_SECONDS)

    def of_weight(self, weight: WeightInfo, dim: int | None, level: Level, root: bool) -> LevelCost:
        _, shard, tensor = self._scheme.mesh
        sizes = Sizes.of(weight, dim, tensor, 1 if level is Level.REPLICATED else shard)
        cost, latency = self._cost(sizes, level, root, _WEIGHT_SECONDS), self.of_unit(level, root)
        return cost._replace(link_seconds=cost.link_seconds - latency.link_seconds)

    def _cost(self, sizes: Sizes, level: Level, root: bool, host_seconds: float) -> LevelCost:
        scheme, machine = self._scheme, self._machine
        shard, tensor = 1 if level is Level.REPLICATED else scheme.mesh.shard, scheme.mesh.tensor
        near = machine.within_node(shard, tensor)
        gathers = 1 if root or level is Level.GATHERED else 2
        gathered, reduced = sizes.compute, sizes.reduction
        copied = 2 * (gathers * gathered * scheme.uses_fsdp + reduced * (scheme.mesh.data > 1))
        quantizing = _QUANTIZER_PASSES[machine.device.type] * sizes.stored
        if shard > 1 and scheme.quantize_weights:
            gathered, copied = _SCALES * sizes.elements, copied + gathers * quantizing
        if shard > 1 and scheme.quantize_gradients and reduced:
            reduced = _SCALES * sizes.elements * scheme.quantize_gradients / 8
            copied += quantizing

        link = machine.seconds(Move.GATHER, gathered, shard, tensor)
        if gathers == 2:
            again = near if level is Level.NODE_LOCAL else shard
            link += machine.seconds(Move.GATHER, gathered, again, tensor)
        link += machine.seconds(Move.SCATTER, reduced, shard, tensor)
        replicas = scheme.mesh.data // shard
        link += machine.seconds(Move.SUM, sizes.reduction / shard, replicas, shard * tensor)

        stepped = sizes.trained / shard
        local = copied / machine.speeds.bytes_per_second + stepped * self._optimizer.seconds
        if scheme.uses_fsdp and machine.device.type == "cpu":
            local += (gathers + 1) * host_seconds
        lasting = sizes.compute if scheme.uses_fsdp and gathers == 1 else 0.0
        lasting += gathered / near if level is Level.NODE_LOCAL else 0.0
        resting = sizes.stored / shard + stepped * (1 + self._optimizer.state_bytes)
        return LevelCost(resting, lasting, stepped, link, local)
