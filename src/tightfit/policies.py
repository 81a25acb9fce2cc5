"""Ready policies for ``policy=``, and the sets of operators to write others with.

A policy is a dict from operators or modules to ``"keep"``, ``"recompute"`` or ``"offload"``, a
function from an ``Operation`` to one of those or None, or a list of such policies.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal

import torch

from .record import operators
from .record.marks import Operation
from .record.tensors import arguments_tensors

__all__ = [
    "ATTENTION",
    "CONVOLUTIONS",
    "MATMULS",
    "Operation",
    "keep_attention",
    "keep_float8_scales",
    "keep_matmuls",
]


def _aten(names: Iterable[str]) -> frozenset[Any]:
    return frozenset(getattr(torch.ops.aten, name) for name in names)


MATMULS = _aten(operators.MATMULS)
CONVOLUTIONS = _aten(operators.CONVOLUTIONS)
ATTENTION = _aten(operators.ATTENTION)
"""The fused kernels. Attention without one is made of matmuls and a softmax."""
_MAXIMA = _aten(["max", "amax"])

keep_matmuls: Mapping[Any, str] = MappingProxyType({MATMULS | CONVOLUTIONS: "keep"})
keep_attention: Mapping[Any, str] = MappingProxyType({ATTENTION: "keep"})


def keep_float8_scales(operation: Operation) -> Literal["keep", "recompute"] | None:
    """Keep each max-abs and its scalar scale, and recompute the float8 cast from those."""
    packet, results = getattr(operation.func, "overloadpacket", None), [operation.result]
    tensors = arguments_tensors(results)
    operands = arguments_tensors(operation.args)
    reduces = packet in _MAXIMA and tensors[0].numel() < operands[0].numel()
    if reduces or (tensors and all(t.numel() == 1 and t.is_floating_point() for t in tensors)):
        return "keep"
    is_float8 = any(t.is_floating_point() and t.itemsize == 1 for t in tensors)
    return "recompute" if is_float8 or packet is torch.ops.aten.abs else None
