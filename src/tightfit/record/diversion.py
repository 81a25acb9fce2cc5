"""A change to torch that lasts only while some thread needs it."""

import threading
from collections.abc import Callable


class Diversion:
    def __init__(self, install: Callable[[], Callable[[], None]]) -> None:
        """``install`` returns the way back."""
        self._install = install
        self._restore: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            self._restore = self._restore or self._install()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._restore:
                restore, self._restore = self._restore, None
                restore()
