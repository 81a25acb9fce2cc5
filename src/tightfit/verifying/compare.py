"""Finds the first difference between what two runs of a step left."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROUNDING_FLOOR = 1e-3
"""A gradient this much smaller than the largest, as a key's bias has, may be all rounding."""


class Observed(NamedTuple):
    """Each by a description of what it is."""

    results: dict[str, Any]
    gradients: dict[str, Tensor | None]
    buffers: dict[str, Tensor]
    random: dict[str, Any]


def first_difference(ours: Observed, plain: Observed, tolerance: float) -> str | None:
    """``tolerance`` is a share of each tensor's largest element."""
    pairs: Iterable[tuple[Any, Any]] = zip(ours, plain, strict=True)
    for actual, expected in pairs:
        if missing := sorted(actual.keys() ^ expected.keys()):
            return f"{missing[0]} exists in only one of the runs"
        largest = max(map(_scale, expected.values()), default=0.0)
        floor = _ROUNDING_FLOOR * largest if expected is plain.gradients else 0.0
        for name, value in expected.items():
            if problem := _difference(actual[name], value, tolerance * max(_scale(value), floor)):
                return f"{name} {problem}"
    return None


def _scale(item: object) -> float:
    if not (isinstance(item, Tensor) and item.numel()):
        return 0.0
    inexact = item.is_floating_point() or item.is_complex()
    return float(item.abs().nan_to_num(0, 0, 0).max()) if inexact else 0.0


def _difference(actual: Any, expected: Any, allowed: float) -> str | None:
    if (actual is None) != (expected is None):
        return "is None in only one of the runs"
    if not isinstance(expected, Tensor):
        try:
            np.testing.assert_equal(actual, expected)
        except AssertionError:
            return "differs"
        return None
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (
        expected.shape,
        expected.dtype,
    ):
        return "differs in shape or type"
    if torch.allclose(actual, expected, rtol=0, atol=allowed, equal_nan=True):
        return None
    if not _scale(expected):
        return "differs"
    gap = float((actual - expected).abs().max())
    return f"differs by {gap:.3g}, where its largest element is {_scale(expected):.3g}"
