"""The answer of the search, as users see it."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from torch import nn

from ..sharded import Axis, Placement
from ..units import format_bytes, format_seconds
from .batches import slice_of
from .levels import Level, Mesh

T = TypeVar("T")

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_SHOWN = 5


class PlacedWeight(NamedTuple):
    placement: Placement
    kind: str
    """Column, row, vocabulary, sequence or replicated."""


class Candidate(NamedTuple):
    mesh: Mesh
    quantized: bool
    step_seconds: float
    """Infinite if nothing on this mesh fits."""
    peak_bytes: int | None
    """None if it was not priced, since its seconds could only be this or more."""


@dataclass(frozen=True, repr=False)
class Layout:
    """How a model is spread over ranks. Print it to see all of it."""

    mesh: Mesh
    node_size: int
    levels: Mapping[str, Level]
    """By the name of each block. ``""`` stands for the rest of the model."""
    layers: Mapping[str, PlacedWeight]
    """By the name of each matrix. Empty without tensor parallelism."""
    quantize_weights: bool
    quantize_gradients: int
    shapes: Mapping[str, tuple[int, ...]]
    """Those of the model that it was made for."""
    skips_weights: bool
    step_seconds: float
    """Predicted, for forward, backward and the optimizer's step."""
    activation_seconds: float
    """The part of that which recompute and offloading take."""
    least_seconds: float
    """No layout has a lower prediction."""
    peak_bytes: int
    simulated: bool
    """The speeds came from a ``Cluster``, and were not measured."""
    runners_up: Sequence[Candidate]

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh)

    @property
    def data_ranks(self) -> int:
        """Into how many slices the data is divided: a sampler's ``num_replicas``."""
        return self.mesh.data

    @property
    def data_rank(self) -> int:
        """The slice that this rank reads: a sampler's ``rank``."""
        return dist.get_rank() // self.mesh.tensor

    def slice_of(self, batch: T) -> T:
        """This rank's rows of a batch that is meant for all ranks together."""
        return slice_of(batch, self.data_rank, self.data_ranks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON. All ranks may write the same path at once."""
        from .saved import save

        save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Layout":
        from .saved import load

        return load(path)

    def require_made_for(self, model: nn.Module, ranks: int) -> None:
        def refuse(reason: str) -> None:
            raise ValueError(f"The layout was made for {reason}. Leave layout= out to search anew.")

        if ranks != self.ranks:
            refuse(f"{self.ranks} ranks, and this job has {ranks}")
        shapes, modules = shapes_of(model), dict(model.named_modules())
        for name in {**self.shapes, **shapes}:
            then, now = (own.get(name, "missing") for own in (self.shapes, shapes))
            if then != now:
                refuse(f"another model: {name} was {then} there, and is {now} here")
        for name in self.levels.keys() - modules.keys():
            refuse(f"another model, which had the block {name}")

    def __repr__(self) -> str:
        index = f"r // {self.mesh.tensor}" if self.mesh.tensor > 1 else "r"
        reads = f"Rank r reads slice {index} of {self.data_ranks} of the data."
        source = "simulated" if self.simulated else "predicted"
        lines = [
            f"Layout for {self.ranks} ranks: replicate x shard x tensor = {self.mesh}",
            reads if self.data_ranks > 1 else "Every rank reads all of the data.",
            f"A step takes {format_seconds(self.step_seconds)} and peaks at "
            f"{format_bytes(self.peak_bytes)} ({source}). Recompute and offloading are "
            f"{format_seconds(self.activation_seconds)} of that.",
        ]
        if (gap := 1 - self.least_seconds / self.step_seconds) >= 0.001:
            lines.append(f"A layout that was not priced may be up to {gap:.1%} faster.")
        if self.quantize_weights:
            lines.append("Weights are gathered in int8.")
        if self.quantize_gradients:
            lines.append(f"Gradients are reduced in int{self.quantize_gradients}.")
        blocks = [(name, level.value) for name, level in self.levels.items() if name]
        rest = "all else" if blocks else "the model", self.levels[""].value
        lines += _table(["blocks", "level"], [*_merged(blocks), rest])
        if self.layers:
            layers = ((name, _described(layer)) for name, layer in self.layers.items())
            lines += _table(["weights", "tensor parallelism"], _merged(layers))
        if self.runners_up:
            lines += _table(["runners-up", "step", "peak"], map(_row, self.runners_up[:_SHOWN]))
        return "\n".join(lines)


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}


def _described(layer: PlacedWeight) -> str:
    forms = (
        form.axis
        for form in (layer.placement.product, layer.placement.lookup)
        if form.axis is not Axis.WHOLE
    )
    axes = " and ".join(dict.fromkeys(forms))
    return f"{layer.kind}, output divided by {axes}" if axes else layer.kind


def _row(candidate: Candidate) -> tuple[str, str, str]:
    mesh, quantized, seconds, peak_bytes = candidate
    name = f"{mesh}{', quantised' * quantized}"
    if math.isinf(seconds):
        return name, "does not fit", ""
    if peak_bytes is None:
        return name, f"{format_seconds(seconds)} or more", ""
    return name, format_seconds(seconds), format_bytes(peak_bytes)


def _merged(rows: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Names that differ in their first number become one, such as ``layers.[0-3,7].mlp``."""
    numbers: defaultdict[tuple[str, str, str], list[int]] = defaultdict(list)
    for name, text in rows:
        if match := _NUMBER.search(name):
            numbers[name[: match.start()], name[match.end() :], text].append(int(match[0]))
        else:
            numbers[name, "", text] = []
    return [(before + _ranges(own) + after, text) for (before, after, text), own in numbers.items()]


def _ranges(numbers: Sequence[int]) -> str:
    grouped = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in run] for _, run in grouped)
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"[{text}]" if numbers[1:] else text


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [titles, *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]
