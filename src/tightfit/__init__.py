"""One line makes PyTorch training fit in a memory budget."""

from .api import apply, remove, report
from .errors import BudgetError, OffloadError
from .reporting import Report

__all__ = ["BudgetError", "OffloadError", "Report", "apply", "remove", "report"]
