"""The report on a step, and its text form."""

import re
from dataclasses import dataclass, field
from typing import Literal

from ..units import format_bytes, format_seconds

_MOST_ROWS = 40
_COLUMNS = ["module", "keep", "recompute", "offload", "split", "chunks", "recompute time"]
_MODES = {
    "planned": "The step ran on a plan.",
    "cautious": "The step ran cautiously, as a first step or a very different shape does: "
    "its backward began by recomputing forward.",
    "plain": "Everything fits, so the step ran unrecorded.",
}


@dataclass
class Decisions:
    """Bytes of activations by what the plan does with them."""

    keep_bytes: int = 0
    recompute_bytes: int = 0
    offload_bytes: int = 0
    split_bytes: int = 0
    """What plain training would save, and which now exists only a chunk at a time."""
    chunks: int = 0
    """The most chunks that a region ending here is evaluated in."""
    recompute_seconds: float = 0.0

    def add(self, other: "Decisions") -> None:
        self.keep_bytes += other.keep_bytes
        self.recompute_bytes += other.recompute_bytes
        self.offload_bytes += other.offload_bytes
        self.split_bytes += other.split_bytes
        self.chunks = max(self.chunks, other.chunks)
        self.recompute_seconds += other.recompute_seconds


@dataclass(frozen=True, repr=False)
class Report:
    """What ``tightfit.report`` returns. Print it, or read its fields."""

    mode: Literal["planned", "cautious", "plain"]
    budget_bytes: int | None
    """None for ``budget="min"``."""
    predicted_peak_bytes: int
    measured_peak_bytes: int | None
    """The ledger's high-water mark; None if the step ran unrecorded."""
    plain_peak_bytes: int
    """The predicted peak without tightfit."""
    peak_place: str
    predicted_seconds: float
    measured_seconds: float | None
    plain_seconds: float
    planning_seconds: float
    """What making this plan took, once."""
    bytes_by_kind: dict[str, int]
    decisions: dict[str, Decisions]
    """By the name of the module that makes each activation."""
    code: str = field(default="")
    """The generated Python that the step ran."""
    calls_by_mode: dict[str, int] = field(default_factory=dict)
    """All of the model's training calls since ``apply``."""
    total_planning_seconds: float = 0.0
    """For those calls: building traces, searching, rescaling and generating code."""

    def __repr__(self) -> str:
        budget = (
            "as little as possible"
            if self.budget_bytes is None
            else format_bytes(self.budget_bytes)
        )
        peaks = (self.predicted_peak_bytes, self.measured_peak_bytes, self.plain_peak_bytes)
        times = (self.predicted_seconds, self.measured_seconds, self.plain_seconds)
        totals = [
            ["", "predicted", "measured", "without tightfit"],
            ["peak", *("-" if peak is None else format_bytes(peak) for peak in peaks)],
            ["time", *("-" if time is None else format_seconds(time) for time in times)],
        ]
        kinds = [[kind, format_bytes(nbytes)] for kind, nbytes in self.bytes_by_kind.items()]
        calls = ", ".join(f"{count} {mode}" for mode, count in self.calls_by_mode.items())
        sections = [
            f"Budget: {budget}. {_MODES[self.mode]}",
            f"{_table(totals)}\nThe peak is in {self.peak_place}.",
            _table([["kind", "bytes"], *kinds]),
            _table([_COLUMNS, *self._rows()]),
            f"Calls so far: {calls}. Planning took {format_seconds(self.total_planning_seconds)}.",
        ]
        return "\n\n".join(sections)

    def _rows(self) -> list[list[str]]:
        """One row per module, cut to the deepest level of names at which the table stays short."""
        rows = self._grouped(1)
        for depth in range(2, 1 + max((name.count(".") + 1 for name in self.decisions), default=0)):
            if len(deeper := self._grouped(depth)) <= _MOST_ROWS:
                rows = deeper
        return [
            [
                re.sub(r"\s", " ", name) or "(the model itself)",
                *(
                    format_bytes(n) if n else "-"
                    for n in (d.keep_bytes, d.recompute_bytes, d.offload_bytes, d.split_bytes)
                ),
                str(d.chunks or "-"),
                format_seconds(d.recompute_seconds) if d.recompute_seconds else "-",
            ]
            for name, d in rows.items()
        ]

    def _grouped(self, depth: int) -> dict[str, Decisions]:
        groups: dict[str, Decisions] = {}
        for name, decisions in self.decisions.items():
            groups.setdefault(".".join(name.split(".")[:depth]), Decisions()).add(decisions)
        return groups


def _table(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows
    )
