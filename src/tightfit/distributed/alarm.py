"""Ends the whole job, with the reason, when one rank's ``BudgetError`` has stopped that rank.

The others would wait in a collective until it timed out. The message goes through the process
group's store, so the job's collectives stay as they are.
"""

import atexit
import math
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from .._torch_distributed import is_running, shared_store, store_key
from ..errors import BudgetError

POLL_SECONDS = 1.0
GRACE_SECONDS = 10.0
"""A rank that is still handling the error after this long is stuck, as in a `finally` barrier."""


class _Alarm:
    def __init__(self) -> None:
        self.world, self.process = dist.group.WORLD, os.getpid()
        self._store, self._rank = shared_store(), dist.get_rank()
        self._key = store_key("error")
        self.raised_at: float | None = None
        """When this rank raised one, until it has recovered."""
        self._told = False

    def watch(self) -> None:
        with suppress(dist.DistError):  # The store goes with the job.
            while self is _alarm and dist.group.WORLD in (self.world, None):
                time.sleep(POLL_SECONDS)
                if self.raised_at is None and self._tell():
                    os._exit(1)  # The main thread is in a collective, where nothing can reach it.
                if time.monotonic() - (self.raised_at or math.inf) >= GRACE_SECONDS:
                    self._check_own()

    def _check_own(self) -> None:
        # This has no public name, and gives triples before Python 3.12.
        handled: Any = sys._current_exceptions().values()
        errors = (item[1] if isinstance(item, tuple) else item for item in handled)
        if error := next(filter(None, map(_budget_error, errors)), None):
            self._post(error)
        else:
            self.raised_at = None

    def _post(self, error: BudgetError) -> None:
        self._store.set(self._key, f"rank {self._rank} raised BudgetError: {error}")

    def _tell(self) -> bool:
        if self._told or not self._store.check([self._key]):
            return False
        self._told, message = True, self._store.get(self._key).decode()
        print(f"tightfit: rank {self._rank} stops, because {message}", file=sys.stderr, flush=True)
        return True

    def at_exit(self) -> None:
        with suppress(dist.DistError):
            if error := _budget_error(getattr(sys, "last_value", None)):
                self._post(error)
                time.sleep(2 * POLL_SECONDS)  # The store may live in this process.
            elif hasattr(sys, "last_value"):
                self._tell()


_alarm: _Alarm | None = None


def _budget_error(error: BaseException | None) -> BudgetError | None:
    """A pipeline stage raises an error of its own from ours."""
    while error is not None and not isinstance(error, BudgetError):
        error = error.__cause__ or error.__context__
    return error


def _current() -> _Alarm | None:
    return _alarm if _alarm and _alarm.process == os.getpid() else None


def listen() -> None:
    """Call this at each call of a model. A rank that goes on training has recovered."""
    global _alarm
    if not is_running() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return
    alarm = _current()
    if alarm is None or alarm.world is not dist.group.WORLD:
        _alarm = alarm = _Alarm()
        threading.Thread(target=alarm.watch, name="tightfit-alarm", daemon=True).start()
    alarm.raised_at = None


def note_error() -> None:
    if alarm := _current():
        alarm.raised_at = time.monotonic()


@atexit.register
def _at_exit() -> None:
    if alarm := _current():
        alarm.at_exit()
