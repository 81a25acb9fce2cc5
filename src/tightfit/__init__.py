"""One line makes PyTorch training fit in a memory budget."""

from . import fx, policies
from .api import apply, remove, report, verify
from .communication.api import zeropp
from .errors import BudgetError, OffloadError, VerificationError
from .manual.api import checkpoint, offload
from .reporting import Report
from .verifying import Verification

__all__ = [
    "BudgetError",
    "OffloadError",
    "Report",
    "Verification",
    "VerificationError",
    "apply",
    "checkpoint",
    "fx",
    "offload",
    "policies",
    "remove",
    "report",
    "verify",
    "zeropp",
]
