"""Offload to a file, by direct I/O on background threads.

Buffered writes would only move the bytes to the page cache. Direct I/O needs whole, aligned
pages, so on a CPU it writes the pages around a storage in place, and reads into a padded buffer
at the same offset. An accelerator's data passes through a pinned buffer for each direction.

The file has no name from the start, so the kernel removes it however the process ends.
"""

import ctypes
import os
import shutil
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from ..errors import OffloadError
from ..record.tensors import as_bytes
from .store import PAGE_BYTES, Parcel, Space, Store
from .streams import Streams

_RAM_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")
_STAGING_BYTES = 2**24
_TAX_PER_IO_SECOND = 3.0
"""Compute threads meet at barriers, so pausing one of them for I/O pauses them all."""


def spill_folder(
    choice: str | os.PathLike[str] | None,
    option: str = "offload",
    words: str = "one of True, False and 'auto'",
) -> Path:
    """Check the user's folder, or find one on a real disk. The rest is for messages."""
    if choice is None:
        for folder in (Path(tempfile.gettempdir()), Path("/var/tmp"), Path.home()):
            if folder.is_dir() and os.access(folder, os.W_OK) and not _ram_backing(folder):
                return folder
        raise ValueError(f"No temporary folder is on a real disk. Pass {option}='/path/to/a/disk'.")
    folder = Path(choice).expanduser().absolute()
    if not folder.is_dir():
        raise ValueError(
            f"{option}={os.fspath(choice)!r} is not a folder. Pass an existing folder on a disk, "
            f"or {words}."
        )
    if backing := _ram_backing(folder):
        raise ValueError(
            f"{option}={os.fspath(choice)!r} is on {backing}, which lives in RAM, so spilling "
            "there would free nothing. Pass a folder on a real disk."
        )
    return folder


def _ram_backing(folder: Path) -> str | None:
    real = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    if not mounts:
        return None
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    if mount.device.startswith(("/dev/zram", "/dev/ram")):
        return mount.device
    return mount.fstype if mount.fstype in _RAM_FILE_SYSTEMS else None


def _open_direct(folder: Path) -> Any:
    if sys.platform != "linux":
        raise OffloadError("Offloading to disk needs Linux's direct I/O. Pass offload='auto'.")
    import fcntl

    try:
        file = tempfile.TemporaryFile(dir=folder, prefix="tightfit-", buffering=0)  # noqa: SIM115
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    except OSError as error:
        raise OffloadError(
            f"Cannot open a spill file with direct I/O in {folder}: {error.strerror}. "
            "Pass offload= a writable folder on a local disk."
        ) from error
    return file


class DiskStore(Store):
    name = "disk"

    def __init__(self, folder: Path, streams: Streams | None = None, ranks: int = 1) -> None:
        device = streams.device if streams else torch.device("cpu")
        super().__init__(device, shutil.disk_usage(folder).free * 9 // 10 // ranks, ranks)
        self.remedy = f"Free space in {folder}, or pass offload= another folder."
        self.folder = folder
        self.streams = streams
        self.file = _open_direct(folder)
        weakref.finalize(self, self.file.close)
        self.outward = _Lane(self.file.fileno(), streams, writes=True)
        self.inward = _Lane(self.file.fileno(), streams, writes=False)

    def offload(self, storage: Storage) -> Parcel:
        return _DiskParcel(self, storage)

    def _drain(self) -> None:
        """Waiting for a parcel already blocks the host."""

    def _tax_seconds(self) -> float:
        busy = self.outward.cpu_seconds + self.inward.cpu_seconds
        return 0.0 if self.streams else _TAX_PER_IO_SECOND * busy


class _Lane:
    """One direction: a thread that works through its queue in order."""

    def __init__(self, descriptor: int, streams: Streams | None, writes: bool) -> None:
        self.cpu_seconds = 0.0
        self._descriptor = descriptor
        self._writes = writes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tightfit-disk")
        self._streams = streams
        if streams:
            self._stream = streams.create()
            self._staging = streams.pinned(_STAGING_BYTES)

    def start(self, storage: Storage, pieces: list[range]) -> "Future[None]":
        """The job holds no reference, so memory is freed when the plan says and not later."""
        if not self._streams:
            address = _torch.read_only_address(as_bytes(storage))
            return self._thread.submit(self._direct, address - address % PAGE_BYTES, pieces)
        ready = self._streams.current().record_event()
        return self._thread.submit(self._staged, weakref.ref(storage), ready, pieces)

    def _direct(self, address: int, pieces: list[range]) -> None:
        began = time.thread_time()
        move: Callable[..., int] = os.pwritev if self._writes else os.preadv
        for piece in pieces:
            position = piece.start
            while position < piece.stop:
                memory = (ctypes.c_char * (piece.stop - position)).from_address(address)
                moved = move(self._descriptor, [memory], position)
                if not moved:
                    raise OSError(0, "the spill file ended early")
                address, position = address + moved, position + moved
        self.cpu_seconds += time.thread_time() - began

    def _staged(self, source: "weakref.ref[Storage]", ready: Any, pieces: list[range]) -> None:
        storage = source()
        assert storage is not None and self._streams is not None
        skip = -self._staging.data_ptr() % PAGE_BYTES
        staging = self._staging[skip : skip + _STAGING_BYTES - PAGE_BYTES]
        self._stream.wait_event(ready)
        for part, piece in _parts(as_bytes(storage), pieces, len(staging)):
            if self._writes:
                self._streams.copy(staging[: len(part)], part, self._stream)
                self._stream.synchronize()
            self._direct(staging.data_ptr(), [piece])
            if not self._writes:
                self._streams.copy(part, staging[: len(part)], self._stream)
                self._stream.synchronize()


def _parts(data: Tensor, pieces: list[range], most: int) -> Iterator[tuple[Tensor, range]]:
    done = 0
    for piece in pieces:
        for start in range(piece.start, piece.stop, most):
            pages = range(start, min(start + most, piece.stop))
            yield data[done : done + len(pages)], pages
            done += len(pages)


class _DiskParcel(Parcel):
    def __init__(self, store: DiskStore, storage: Storage) -> None:
        self._store = store
        self._flight: tuple[list[Storage], Future[None]] | None = None
        self._pieces: list[range] = []
        self._nbytes = storage.nbytes()
        self._lead = 0
        """How far into its first page the data begins."""
        if not store.streams:
            self._lead = _torch.read_only_address(as_bytes(storage)) % PAGE_BYTES
        self._pieces = store.reserve(self._lead + self._nbytes)
        self._flight = [storage], store.outward.start(storage, self._pieces)

    def wait(self) -> None:
        if self._flight:
            # A failed copy stays in flight, so that every later use fails too.
            error = self._flight[1].exception()
            if error is not None:
                reason = getattr(error, "strerror", None) or error
                raise OffloadError(
                    f"Offloading to {self._store.folder} failed: {reason}. {self._store.remedy}"
                ) from error
            self._flight = None

    def let_go_when_sent(self) -> None:
        if self._flight:
            buffers, copy = self._flight
            copy.add_done_callback(lambda _: buffers.clear())

    def fetch(self) -> Storage:
        self.wait()
        store = self._store
        padded = self._nbytes if store.streams else sum(map(len, self._pieces)) + PAGE_BYTES
        storage = torch.empty(padded, dtype=torch.uint8, device=store.device).untyped_storage()
        if not store.streams:
            start = -storage.data_ptr() % PAGE_BYTES + self._lead
            storage = storage[start : start + self._nbytes]
        self._flight = [storage], store.inward.start(storage, self._pieces)
        return storage

    def __del__(self) -> None:
        finish = partial(_give_back, self._store.space, self._pieces)
        if self._flight is None or self._flight[1].cancel():
            finish()
        else:
            # A finalizer must not block: it may be running on the very thread that copies.
            buffers, copy = self._flight
            copy.add_done_callback(partial(finish, buffers))


def _give_back(space: Space, pieces: list[range], *_kept_alive_until_now: object) -> None:
    space.give_back(pieces)
