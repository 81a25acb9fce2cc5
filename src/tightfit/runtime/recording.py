"""A forward call while it is being recorded, whether under a budget or as a manual block."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor

from .. import _torch
from .._torch_distributed import local_of, rewrapping, wraps_local
from ..record import compiled
from ..record.recorder import Recorder
from .handles import Handle, Kept, Packed, Source, Wrapped, unpack


class _Thread(threading.local):
    recording: "Recording | None" = None


_thread = _Thread()


def current_recording() -> "Recording | None":
    return _thread.recording


def forget_recording() -> None:
    """After a Ctrl-C, which may have landed between two steps of the clean-up."""
    _thread.recording = None


class Recording:
    def __init__(self, recorder: Recorder, source: Source) -> None:
        self.recorder, self.source = recorder, source
        self._handles: list[weakref.ref[Handle]] = []
        # Autograd keeps the hook beside each handle, so it must not keep the recording alive.
        self._hook = partial(Recording.pack, weakref.proxy(self))

    def hooks(self) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self._hook, unpack)

    def has_the_hooks(self) -> bool:
        return _torch.innermost_saved_tensor_hooks() == (self._hook, unpack)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            _thread.recording = self
            # A backward inside forward has to stay on this thread, which numbers the nodes.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, self.hooks(), compiled.DIVERSION, self.recorder:
                yield
        finally:
            _thread.recording = None

    def handles(self) -> list[Handle]:
        """Those that autograd still holds."""
        return [handle for reference in self._handles if (handle := reference()) is not None]

    @_torch.hidden_from_dynamo
    def pack(self, tensor: Tensor) -> Packed:
        wrapped = type(tensor) is not Tensor and wraps_local(type(tensor))
        if wrapped:
            save = self.recorder.save(local_of(tensor, wait=True), tensor)
        else:
            save = self.recorder.save(tensor)
        if save is None:
            return Kept(tensor)
        handle = Handle(self.source, save)
        self._handles.append(weakref.ref(handle))
        return Wrapped(handle, rewrapping(tensor)) if wrapped else handle
