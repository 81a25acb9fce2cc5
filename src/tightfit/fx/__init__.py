"""Checkpoint and offload annotations on ``torch.fx`` graphs: solvers, and code that runs them."""

from .costs import Costs, profile
from .module import generate
from .regions import checkpointed, offloaded, recording
from .solvers import Solution, chen, plan, rotor

__all__ = [
    "Costs",
    "Solution",
    "checkpointed",
    "chen",
    "generate",
    "offloaded",
    "plan",
    "profile",
    "recording",
    "rotor",
]
