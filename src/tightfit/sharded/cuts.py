"""How a tensor is divided among ranks. Plain arithmetic."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Cut(NamedTuple):
    """One dimension, seen as ``groups`` runs that are each divided evenly among the ranks.

    A fused projection of queries, keys and values has three, so that each rank gets whole heads.
    """

    dim: int
    groups: int = 1

    def fits(self, shape: Sequence[int], ranks: int) -> bool:
        return shape[self.dim] > 0 and shape[self.dim] % (self.groups * ranks) == 0

    def part_shape(self, shape: Sequence[int], ranks: int) -> tuple[int, ...]:
        return (*shape[: self.dim], shape[self.dim] // ranks, *shape[self.dim + 1 :])

    def whole_shape(self, shape: Sequence[int], ranks: int) -> tuple[int, ...]:
        return (*shape[: self.dim], shape[self.dim] * ranks, *shape[self.dim + 1 :])

    def reshaped(self, old: Sequence[int], new: Sequence[int], ranks: int) -> "Cut | None":
        """The cut of the new shape that leaves each element on its rank, if there is one."""
        runs = math.prod(old[: self.dim]) * self.groups
        for dim in range(len(new) if math.prod(new) else 0):
            groups, rest = divmod(runs, math.prod(new[:dim]))
            if groups and not rest and (cut := Cut(dim, groups)).fits(new, ranks):
                return cut
        return None


class Axis(StrEnum):
    WHOLE = "whole"
    TOKENS = "tokens"
    FEATURES = "features"


class Form(NamedTuple):
    """How a layer's output is divided, whatever the batch."""

    axis: Axis
    groups: int = 1

    def cut_for(self, shape: Sequence[int], ranks: int) -> Cut | None:
        """Tokens are divided by rows of the batch where they can be, since that needs no copy."""
        last = len(shape) - 1
        dims = {Axis.WHOLE: [], Axis.TOKENS: list(range(last)), Axis.FEATURES: [last]}[self.axis]
        return next(
            (cut for dim in dims if (cut := Cut(dim, self.groups)).fits(shape, ranks)), None
        )


WHOLE = Form(Axis.WHOLE)


class Placement(NamedTuple):
    """A layer's weight, and the outputs of its two kinds of use. A tied embedding has both."""

    dim: int | None
    """The weight's dimension that is divided."""
    product: Form = WHOLE
    lookup: Form = WHOLE

    def form(self, looks_up: bool) -> Form:
        return self.lookup if looks_up else self.product
