"""From a graph to a plan. Nothing here imports torch."""

from .checker import InvalidPlanError, check
from .schedule import Trial
from .search import Planner
from .simulator import Price

__all__ = ["InvalidPlanError", "Planner", "Price", "Trial", "check"]
