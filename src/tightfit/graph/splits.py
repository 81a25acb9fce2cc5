"""Regions that are evaluated in chunks, as sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

Source = tuple[int, int, int]
"""A call that could begin a region: the latest weight that such a call has used, the offset into
that weight, and a count. Unlike a running number, it is the same when other calls are skipped."""


@dataclass(frozen=True, slots=True)
class Extent:
    """What a region needs in its backward, which is more than in its forward."""

    rows: int
    least_rows: int
    """Smaller chunks save little and cost much."""
    row_bytes: int
    """For each row of a chunk."""
    saved_row_bytes: int
    """The part of that which autograd saves."""
    widest_row_bytes: int
    fixed_bytes: int
    """The gradients of its inputs, whatever the chunk."""
    input_bytes: int
    """The activations that it starts from."""
    chunk_seconds: float
    """What one more chunk costs."""

    def chunked_bytes(self, chunk_rows: int) -> int:
        return self.fixed_bytes + chunk_rows * self.row_bytes

    @property
    def saved_bytes(self) -> int:
        return self.rows * self.saved_row_bytes

    @property
    def widest_bytes(self) -> int:
        return self.rows * self.widest_row_bytes

    @property
    def whole_bytes(self) -> int:
        """Unsplit: what it saves, and a node's incoming and outgoing gradient."""
        return max(self.saved_bytes, self.widest_bytes) + 2 * self.widest_bytes

    def rows_within(self, nbytes: float) -> int:
        """The rows of the largest even chunks that take ``nbytes``, or else of the least ones."""
        rows = max(self.least_rows, int(min(self.rows, nbytes / self.row_bytes)))
        return math.ceil(self.rows / math.ceil(self.rows / rows))


class Split(NamedTuple):
    """One region of a step."""

    sources: tuple[Source, ...]
    op: int
    extent: Extent
    chunk_rows: int
    repeats: bool
    """Backward runs its forward again, chunk by chunk."""

    @property
    def chunks(self) -> int:
        return math.ceil(self.extent.rows / self.chunk_rows)

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.extent.row_bytes


@dataclass
class SplitChoices:
    """All that one forward decided about splitting."""

    deferred: set[Source] = field(default_factory=set)
    tied: set[Source] = field(default_factory=set)
    """The embedding lookups that share a gradient buffer."""
    splits: list[Split] = field(default_factory=list)
    outputs: dict[Source, int] = field(default_factory=dict)
    """The sources of what the model's caller gets deferred, and those tensors' sizes."""
    sizes: dict[Source, int] = field(default_factory=dict, compare=False)
    """The size of each result that could have been deferred."""

    @property
    def saves_memory(self) -> bool:
        return bool(self.splits or self.outputs or self.tied)

    @property
    def widest_bytes(self) -> int:
        return max((split.extent.widest_bytes for split in self.splits), default=0)

    def covers(self, other: "SplitChoices") -> bool:
        """Whether ``other`` splits the same regions, in chunks that are no larger."""
        pairs = zip(self.splits, other.splits, strict=False)
        return (self.tied, self.outputs.keys(), len(self.splits)) == (
            other.tied,
            other.outputs.keys(),
            len(other.splits),
        ) and all(a.op == b.op and a.chunk_bytes >= b.chunk_bytes for a, b in pairs)

    @property
    def spared_bytes(self) -> int:
        """Roughly how much higher the peak of keeping everything would be without splitting."""
        saved = sum(split.extent.saved_bytes for split in self.splits)
        outputs = sum(self.outputs.values())
        return saved + 2 * max(self.widest_bytes, outputs) + outputs

    def with_chunks(self, chunk_rows: Sequence[int | None]) -> "SplitChoices":
        """The same with other chunks. None leaves a region whole."""
        pairs = list(zip(self.splits, chunk_rows, strict=True))
        splits = [split._replace(chunk_rows=rows) for split, rows in pairs if rows]
        sources = {source for split in splits for source in split.sources}
        whole = {source for split, rows in pairs if not rows for source in split.sources} - sources
        outputs = {source: size for source, size in self.outputs.items() if source not in whole}
        return replace(self, deferred=sources | outputs.keys(), splits=splits, outputs=outputs)
