"""Takes over from the model's own ``torch.utils.checkpoint`` calls.

Left on, they would recompute what a plan could keep, hold memory that the ledger cannot see, and
forbid splitting. So during a managed forward they just call their function.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .. import _torch
from ..record.diversion import Diversion


class _Thread(threading.local):
    notice: Callable[[], None] | None = None


_thread = _Thread()


def _skips() -> bool:
    if _thread.notice is None or torch.compiler.is_compiling():
        return False
    _thread.notice()
    return True


_DIVERSION = Diversion(lambda: _torch.divert_checkpoints(_skips))


@contextmanager
def skipping_checkpoints(notice: Callable[[], None]) -> Iterator[None]:
    """On this thread only. ``notice`` is called for each checkpoint that is skipped."""
    outer = _thread.notice
    with _DIVERSION:
        try:
            _thread.notice = notice
            yield
        finally:
            _thread.notice = outer
