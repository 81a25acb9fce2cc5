"""Mixed-integer programs written as sums, for SciPy's HiGHS."""

import math
from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

_CONSTANT = -1
_MOST_NODES = 200
"""A count and not a time limit, so that results do not depend on the machine."""


class Sum:
    """A linear expression."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[int, float]) -> None:
        self.terms = terms

    def __add__(self, other: "Sum | float") -> "Sum":
        return total([self, other])

    def __sub__(self, other: "Sum | float") -> "Sum":
        return self + other * -1

    def __mul__(self, factor: float) -> "Sum":
        return Sum({column: factor * own for column, own in self.terms.items() if factor})


def total(parts: Iterable[Sum | float]) -> Sum:
    terms: dict[int, float] = {}
    for part in parts:
        for column, factor in part.terms.items() if isinstance(part, Sum) else [(_CONSTANT, part)]:
            terms[column] = terms.get(column, 0.0) + factor
    return Sum(terms)


class Solution:
    def __init__(self, values: list[float], gap: float) -> None:
        self.gap = gap
        """How far the objective may be above its minimum."""
        self._values = [*values, 1.0]

    def __getitem__(self, expression: Sum) -> float:
        return sum(factor * self._values[column] for column, factor in expression.terms.items())


class Linear:
    def __init__(self) -> None:
        self._uppers: list[float] = []
        self._integers: list[bool] = []
        self._rows: list[tuple[Sum, bool]] = []

    def amount(self, unit: float = 1.0) -> Sum:
        """Zero or more. The solver's tolerances are relative to ``unit``."""
        return self._variable(math.inf, False) * unit

    def count(self, most: int = 1) -> Sum:
        return self._variable(most, True)

    def _variable(self, upper: float, integer: bool) -> Sum:
        self._uppers.append(upper)
        self._integers.append(integer)
        return Sum({len(self._uppers) - 1: 1.0})

    def at_most(self, low: Sum, high: Sum | float) -> None:
        self._rows.append((low - high, False))

    def equal(self, one: Sum, other: Sum | float) -> None:
        self._rows.append((one - other, True))

    def minimize(self, objective: Sum, unit: float, tolerance: float) -> Solution | None:
        """None if nothing meets the constraints."""
        columns: list[int] = []
        rows, factors, lows, highs = [], [], [], []
        for number, (row, equality) in enumerate(self._rows):
            terms = dict(row.terms)
            constant = terms.pop(_CONSTANT, 0.0)
            scale = max(map(abs, terms.values()), default=0.0) or 1.0
            rows += [number] * len(terms)
            columns += terms
            factors += [factor / scale for factor in terms.values()]
            highs.append(-constant / scale)
            lows.append(highs[-1] if equality else -math.inf)
        costs = np.zeros(len(self._uppers) + 1)
        costs[list(objective.terms)] = list(objective.terms.values())
        matrix = sparse.csc_matrix((factors, (rows, columns)), (len(highs), len(self._uppers)))
        result = milp(
            costs[:-1] / unit,
            constraints=LinearConstraint(matrix, lows, highs),
            integrality=np.array(self._integers, dtype=int),
            bounds=Bounds(0, np.array(self._uppers)),
            options={"mip_rel_gap": tolerance, "node_limit": _MOST_NODES},
        )
        if result.x is None:
            return None
        values = np.where(self._integers, result.x.round(), result.x).tolist()
        return Solution(values, max(0.0, result.fun - result.mip_dual_bound) * unit)
