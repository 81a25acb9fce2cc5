"""What can be seen before a call of all that decides its operators."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_CONSTANTS = (bool, type(None), torch.dtype, torch.device, enum.Enum)


@dataclass(frozen=True)
class Arguments:
    kind: object
    """Equal for calls that differ only in the fields below."""
    shapes: tuple[tuple[int, ...], ...]
    numbers: tuple[float, ...]
    texts: tuple[str, ...]
    opaque: bool
    """An argument is an object that could hold anything."""

    @staticmethod
    def of(
        model: nn.Module,
        parameters: Sequence[Tensor],
        leaves: Sequence[object],
        kwargs: dict[str, Any],
        device: torch.device,
    ) -> "Arguments":
        kind = (
            tuple(kwargs),
            tuple(map(_kind, leaves)),
            bytes(module.training for module in model.modules()),
            bytes(parameter.requires_grad for parameter in parameters),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        )
        tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
        return Arguments(
            kind,
            tuple((t.numel(),) if t.is_nested else t.shape for t in tensors),
            tuple(leaf for leaf in leaves if isinstance(leaf, int | float)),
            tuple(leaf for leaf in leaves if isinstance(leaf, str)),
            not all(isinstance(leaf, (Tensor, int, float, str, *_CONSTANTS)) for leaf in leaves),
        )

    def within(self, other: "Arguments") -> bool:
        """Whether no dimension is larger than in another call of this kind."""
        pairs = zip(chain(*self.shapes), chain(*other.shapes), strict=True)
        return all(ours <= theirs for ours, theirs in pairs)

    def ratios_over(self, other: "Arguments") -> tuple[float, float]:
        """The least and the greatest growth among the tensors whose shape differs."""
        ratios = [
            _ratio(math.prod(ours), math.prod(theirs))
            for ours, theirs in zip(self.shapes, other.shapes, strict=True)
            if ours != theirs
        ]
        return min(ratios, default=1.0), max(ratios, default=1.0)

    def growth_over(self, earlier: "Arguments") -> float:
        """At most how many times the activations of an earlier call of this kind it needs.

        Attention grows with the square of the length, and so does a product of two arguments.
        A number may be a count or a stride, so a change in either direction counts.
        """
        if self.opaque or self.texts != earlier.texts:
            return math.inf
        factors = [
            math.prod(_ratio(now, then) for now, then in zip(*pair, strict=True) if now > then)
            for pair in zip(self.shapes, earlier.shapes, strict=True)
        ]
        factors += [
            _ratio(max(pair), min(pair))
            for pair in zip(self.numbers, earlier.numbers, strict=True)
            if pair[0] != pair[1]
        ]
        largest = max(factors, default=1.0)
        return largest * largest


def _kind(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.is_nested, leaf.ndim, leaf.dtype, leaf.requires_grad
    return leaf if isinstance(leaf, _CONSTANTS) else type(leaf)


def _ratio(larger: float, smaller: float) -> float:
    return larger / smaller if smaller > 0 else math.inf
