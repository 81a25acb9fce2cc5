"""Tensor parallelism for a model that was not written for it.

The model's code sees whole shapes, while each rank computes on its own part. A function with no
rule gathers its operands first, so a missing rule costs time and never correctness.
"""

from .cuts import WHOLE, Axis, Cut, Form, Placement
from .group import Group, Move
from .tensor import Sharded, Weight, local_part, whole
from .uses import by_rule

__all__ = [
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
