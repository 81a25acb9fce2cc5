"""Counts a model's calls by how they ran, and the time that planning has taken."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..record.measure import not_collecting


class Tally:
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.planning_seconds = 0.0

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Planning makes millions of tuples and no cycles, and collecting would double its time."""
        began = time.perf_counter()
        try:
            with not_collecting():
                yield
        finally:
            self.planning_seconds += time.perf_counter() - began
