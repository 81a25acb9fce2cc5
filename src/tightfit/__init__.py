"""One line makes PyTorch training fit in a memory budget."""

from .api import apply, remove, report, verify
from .errors import BudgetError, OffloadError, VerificationError
from .reporting import Report
from .verifying import Verification

__all__ = [
    "BudgetError",
    "OffloadError",
    "Report",
    "Verification",
    "VerificationError",
    "apply",
    "remove",
    "report",
    "verify",
]
