"""One line makes PyTorch training fit in a memory budget."""

from . import fx, policies
from .api import apply, remove, report, verify
from .communication.api import zeropp
from .errors import BudgetError, OffloadError, VerificationError
from .layouts.api import find_layout, parallelize
from .layouts.layout import Layout
from .layouts.machine import Cluster
from .manual.api import checkpoint, offload
from .reporting import Report
from .verifying import Verification

__all__ = [
    "BudgetError",
    "Cluster",
    "Layout",
    "OffloadError",
    "Report",
    "Verification",
    "VerificationError",
    "apply",
    "checkpoint",
    "find_layout",
    "fx",
    "offload",
    "parallelize",
    "policies",
    "remove",
    "report",
    "verify",
    "zeropp",
]
