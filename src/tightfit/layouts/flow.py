"""One forward call as the torch functions that it runs, and the data that flows between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..record.backward import Backward
from ..record.tape import Save, Tape
from ..record.trace import Signature
from ..sharded.calls import Call
from ..split.nodes import mapped
from ..split.uses import written_by


@dataclass(frozen=True, slots=True)
class Operand:
    """It stands for a tensor among a function's arguments."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_weight: bool

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class LayerUse(NamedTuple):
    """A product with a matrix, or a lookup in one. Positions are among the operands."""

    input: int
    weight: int
    out_dim: int
    looks_up: bool


@dataclass(eq=False)
class Kind:
    """What equal steps share, so that it is timed and rehearsed once."""

    call: Call
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    layer: LayerUse | None
    custom: bool
    """It runs inside a custom autograd Function."""
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0

    @cached_property
    def written(self) -> list[int]:
        """The positions of the operands that it writes to."""
        targets = set(map(id, written_by(*self.call)))
        return [at for at, operand in enumerate(self.operands) if id(operand) in targets]

    def called_with(self, tensors: list[Any], other: Callable[[Any], Any] = lambda a: a) -> Call:
        coming = iter(tensors)
        args, kwargs = mapped(
            lambda item: next(coming) if isinstance(item, Operand) else other(item), self.call[1:]
        )
        return Call(self.call.func, args, kwargs)


class Step(NamedTuple):
    """One call of a torch function. Tensors go by number, and the weights come first."""

    kind: Kind
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    values: tuple[int | None, ...]
    """The tape's value behind each operand."""
    views: tuple[int, ...]
    """The positions of the operands that a result is a view of."""
    first_op: int
    first_node: int


class WeightInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    itemsize: int
    """As the optimizer has it."""
    compute_itemsize: int
    reduce_itemsize: int
    """0 if it is frozen."""


class UnitInfo(NamedTuple):
    """The model itself, or a block that runs once and alone reads its weights."""

    name: str
    weights: tuple[int, ...]
    steps: range
    ops: range
    nodes: range


@dataclass(eq=False)
class Flow:
    rows: int
    """The batch that it ran on."""
    steps: list[Step]
    weights: list[WeightInfo]
    units: list[UnitInfo]
    """The root, and then the blocks in the order that they run."""
    buffer_bytes: int
    autocast: bool
    skips_weights: bool
    """Some trained weight gets no gradient, or may get none from another batch."""
    held_elsewhere: list[str]
    """The weights that forward reached without going through their modules."""
    tape: Tape
    signatures: list[Signature]
    saves: list[Save]
    backward: Backward

    @cached_property
    def unit_of_step(self) -> list[int]:
        numbers = [0] * len(self.steps)
        for number, unit in enumerate(self.units):
            numbers[unit.steps.start : unit.steps.stop] = [number] * len(unit.steps)
        return numbers


def returned(tensor: torch.Tensor) -> torch.Tensor:
    """The last step of a model that leaves the loss to its caller. It needs a whole tensor."""
    return tensor
