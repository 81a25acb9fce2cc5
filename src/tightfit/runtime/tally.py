"""Counts a model's calls by how they ran, and the time that planning has taken."""

import gc
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Tally:
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.planning_seconds = 0.0

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Planning makes millions of tuples and no cycles, and collecting would double its time."""
        began, enabled = time.perf_counter(), gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if enabled:
                gc.enable()
            self.planning_seconds += time.perf_counter() - began
