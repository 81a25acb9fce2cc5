"""The errors that training under a budget can raise."""

from typing import Any

from .units import format_bytes


class BudgetError(RuntimeError):
    """The budget cannot be met. ``minimum_bytes`` is a budget that works."""

    def __init__(self, budget_bytes: int, minimum_bytes: int, place: str, remedy: str) -> None:
        super().__init__(
            f"The budget is {format_bytes(budget_bytes)}, but the smallest plan needs "
            f"{format_bytes(minimum_bytes)} (budget={minimum_bytes}) and peaks in {place}. {remedy}"
        )
        self.budget_bytes = budget_bytes
        self.minimum_bytes = minimum_bytes
        self.place = place
        self.remedy = remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return BudgetError, (self.budget_bytes, self.minimum_bytes, self.place, self.remedy)


class VerificationError(AssertionError):
    """A step under tightfit differs from the plain step. The message names the first difference."""


class OffloadError(OSError):
    """A tensor could not be moved off the device or back, so the step cannot finish."""
