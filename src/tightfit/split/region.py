"""A set of nodes flattened into steps that hold no tensors, so that a tape can keep it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .leaves import Leaf
from .nodes import ByRow, Call, Node


class Slot(NamedTuple):
    """An earlier step's chunk, with ``lead_dims`` dimensions in front of its trail."""

    step: int
    lead_dims: int


class Whole(NamedTuple):
    """An input that every chunk reads whole."""

    input: int


class Path(NamedTuple):
    """Other rows than the chunk's own: those that an index gives for an earlier path's."""

    parent: int
    input: int


class Take(NamedTuple):
    """The step that reads an input's rows."""

    input: int
    shape: tuple[int, ...]
    lead: tuple[int, ...]
    path: int

    @property
    def trail(self) -> tuple[int, ...]:
        return self.shape[len(self.lead) :]


class Apply(NamedTuple):
    call: Call
    trail: tuple[int, ...]


class Output(NamedTuple):
    step: int
    shape: tuple[int, ...]
    """Empty for the sum of all elements."""
    dtype: torch.dtype


OWN_ROWS = -1


@dataclass(frozen=True)
class Region:
    rows: int
    steps: tuple[Take | Apply, ...]
    paths: tuple[Path, ...]
    outputs: tuple[Output, ...]
    last_reads: tuple[tuple[int, ...], ...]
    """For each step, the earlier ones that nothing reads after it."""
    widest_row_bytes: int
    dtypes: frozenset[torch.dtype]
    key: int
    """Equal for regions that do the same work."""

    @property
    def whole_inputs(self) -> set[int]:
        items = (i for step in self.steps if isinstance(step, Apply) for i in step.call.items())
        return {item.input for item in items if isinstance(item, Whole)}


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums across chunks are kept in."""
    # Not promote_types: it is an operator, which would land on the tape of a step that only asks.
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def build(nodes: Sequence[Node], total: Node | None = None) -> tuple[Region, list[Tensor]]:
    """The region that gives the sum of ``total``, if any, and then ``nodes``; and its inputs."""
    builder = _Builder()
    outputs = [
        Output(builder.step(node, OWN_ROWS), node.shape or (1,), node.dtype) for node in nodes
    ]
    if total:
        outputs.insert(0, Output(builder.step(total, OWN_ROWS), (), wide_dtype(total.dtype)))
    steps = builder.steps
    last_read = {
        item.step: number
        for number, step in enumerate(steps)
        if isinstance(step, Apply)
        for item in step.call.items()
        if isinstance(item, Slot)
    }
    last_reads: list[list[int]] = [[] for _ in steps]
    for step in last_read.keys() - {output.step for output in outputs}:
        last_reads[last_read[step]].append(step)
    described = (
        *((s.call.func, s.call.grad, s.trail) if isinstance(s, Apply) else s for s in steps),
        *((t.shape, t.stride(), t.dtype, t.requires_grad, t.device) for t in builder.inputs),
        *outputs,
    )
    ends = [*nodes, *filter(None, [total])]
    region = Region(
        ends[0].rows,
        tuple(steps),
        tuple(builder.paths),
        tuple(outputs),
        tuple(map(tuple, last_reads)),
        max(node.widest_row_bytes for node in ends),
        frozenset(builder.dtypes),
        hash(described),
    )
    return region, builder.inputs


class _Builder:
    def __init__(self) -> None:
        self.steps: list[Take | Apply] = []
        self.paths: list[Path] = []
        self.inputs: list[Tensor] = []
        self.dtypes: set[torch.dtype] = set()
        self._numbers: dict[object, int] = {}
        self._inputs: dict[int, int] = {}

    def step(self, node: Node, path: int) -> int:
        if (node, path) not in self._numbers:
            assert node.chunk is not None
            inner = path
            if node.index:
                inner = len(self.paths)
                self.paths.append(Path(path, self._input(node.index)))

            def describe(item: Any) -> Any:
                if isinstance(item, Node):
                    return Slot(self.step(item, inner), len(item.lead))
                if isinstance(item, ByRow):
                    take = Take(self._input(item.leaf), item.shape, item.lead, path)
                    return Slot(self._add(take, take), len(item.lead))
                return Whole(self._input(item)) if isinstance(item, Leaf) else item

            self.dtypes.add(node.dtype)
            self._add((node, path), Apply(node.chunk.mapped(describe), node.trail))
        return self._numbers[node, path]

    def _add(self, key: object, step: Take | Apply) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.steps)
            self.steps.append(step)
        return self._numbers[key]

    def _input(self, leaf: Leaf) -> int:
        tensor = leaf.read()
        if id(tensor) not in self._inputs:
            self._inputs[id(tensor)] = len(self.inputs)
            self.inputs.append(tensor)
        return self._inputs[id(tensor)]


def output_bytes(region: Region) -> int:
    return sum(math.prod(output.shape) * output.dtype.itemsize for output in region.outputs)
