"""Ends the whole job, with the reason, when a ``BudgetError`` has stopped one rank.

The others would wait in a collective until it timed out. The message goes through the process
group's store, so the job's collectives stay as they are. An error that is handled ends nothing.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

from .._torch_distributed import hosts_store, is_running, shared_store, store_key
from ..errors import BudgetError

POLL_SECONDS = 1.0
STUCK_SECONDS = 15.0
"""How long a rank may wait in one collective with the error in hand, as in a `finally` barrier."""


class _Alarm:
    def __init__(self) -> None:
        self.world, self.process = weakref.ref(dist.group.WORLD), os.getpid()
        self.thread = threading.Thread(target=self._watch, name="tightfit-alarm", daemon=True)
        self.ended = threading.Event()
        self.armed = False
        """This rank has raised the error, and has not called a model since."""
        self._store = shared_store()
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._counted = self._told = False
        self._waiting: tuple[FrameType | None, float] = None, 0.0

    def _watch(self) -> None:
        with suppress(dist.DistError):  # The store goes with the job.
            while not self.ended.wait(POLL_SECONDS) and (is_running() or self.armed):
                handling = _handling() if self.armed else None
                if bool(handling) != self._counted:
                    self._counted = bool(handling)
                    self._store.add(store_key("handling"), 1 if handling else -1)
                if handling and self._is_stuck(handling[1]):
                    self._post(handling[0])
                elif handling:
                    continue
                self._waiting = None, 0.0
                if self._store.check([store_key("closing")]):
                    return
                if self._tell():
                    os._exit(1)  # The main thread is in a collective, where nothing can reach it.

    def at_exit(self) -> None:
        # A thread that is inside torch when Python shuts down aborts the process.
        self.ended.set()
        self.thread.join(3 * POLL_SECONDS)
        with suppress(dist.DistError):
            if error := _budget_error(getattr(sys, "last_value", None)):
                self._told = True  # Python has printed it.
                self._post(error)
            elif hasattr(sys, "last_value"):
                self._tell()
            elif not self._rank and is_running() and hosts_store():
                # A rank that asks a store which has gone prints a stack trace.
                self._store.set(store_key("closing"), "")
                time.sleep(1.5 * POLL_SECONDS)

    def _is_stuck(self, frame: FrameType) -> bool:
        """If every rank is handling such an error, they are still in step."""
        if frame is not self._waiting[0]:
            self._waiting = frame, time.monotonic()
        collective = Path(frame.f_code.co_filename).is_relative_to(Path(dist.__file__).parent)
        if not collective or time.monotonic() - self._waiting[1] < STUCK_SECONDS:
            return False
        return bool(self._store.add(store_key("handling"), 0) < self._ranks)

    def _post(self, error: BudgetError) -> None:
        self._store.set(store_key("error"), f"rank {self._rank} raised BudgetError: {error}")
        time.sleep(2 * POLL_SECONDS)  # The store may live in this process.

    def _tell(self) -> bool:
        if self._told or not self._store.check([store_key("error")]):
            return False
        self._told, message = True, self._store.get(store_key("error")).decode()
        print(f"tightfit: rank {self._rank} stops, because {message}", file=sys.stderr, flush=True)
        return True


_alarm: _Alarm | None = None


def _handling() -> tuple[BudgetError, FrameType] | None:
    """The error that a thread is handling, and the frame that this thread is in."""
    # Python has no public names for these. Before 3.12 the first gives triples.
    handled: Any = sys._current_exceptions()
    frames = sys._current_frames()
    for thread, item in handled.items():
        error = _budget_error(item[1] if isinstance(item, tuple) else item)
        if error and thread in frames:
            return error, frames[thread]
    return None


def _budget_error(error: BaseException | None) -> BudgetError | None:
    """A pipeline stage raises an error of its own from ours."""
    while error is not None and not isinstance(error, BudgetError):
        error = error.__cause__ or error.__context__
    return error


def _current() -> _Alarm | None:
    return _alarm if _alarm and _alarm.process == os.getpid() else None


def listen() -> None:
    """Call this at each call of a model."""
    global _alarm
    if not is_running() or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return
    alarm = _current()
    if alarm is None or alarm.world() is not dist.group.WORLD:
        if alarm:
            alarm.ended.set()
        _alarm = alarm = _Alarm()
        alarm.thread.start()
    alarm.armed = False


def note_error() -> None:
    if alarm := _current():
        alarm.armed = True


@atexit.register
def _at_exit() -> None:
    if alarm := _current():
        alarm.at_exit()
