"""Tensor parallelism for a model that was not written for it.

The model's code sees whole shapes, while each rank computes on its own part. A function with no
rule gathers its operands first, so a missing rule costs time. What cannot work on a gathered copy,
as a write cannot, is refused, and the search leaves such tensors whole.
"""

from .cuts import WHOLE, Axis, Cut, Form, Placement
from .group import MOVE_COPIES, Group, Move
from .tensor import Sharded, Weight, local_part, whole
from .uses import by_rule

__all__ = [
    "MOVE_COPIES",
    "WHOLE",
    "Axis",
    "Cut",
    "Form",
    "Group",
    "Move",
    "Placement",
    "Sharded",
    "Weight",
    "by_rule",
    "local_part",
    "whole",
]
