"""From a graph to a plan. Nothing here imports torch."""

from .checker import InvalidPlanError, check
from .schedule import FORWARD, NEVER, RECOMPUTE, Choices, Trial
from .search import Planner
from .simulator import Price
from .splits import dear_bytes, revised_chunks

__all__ = [
    "FORWARD",
    "NEVER",
    "RECOMPUTE",
    "Choices",
    "InvalidPlanError",
    "Planner",
    "Price",
    "Trial",
    "check",
    "dear_bytes",
    "revised_chunks",
]
