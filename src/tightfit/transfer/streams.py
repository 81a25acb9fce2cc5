"""The little of CUDA that transfers use, behind an interface that tests can stand in for."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor


class Stream(Protocol):
    def record_event(self) -> Any: ...

    def wait_event(self, event: Any) -> None: ...

    def synchronize(self) -> None: ...


class Streams(Protocol):
    device: torch.device

    def current(self) -> Stream:
        """The stream that compute is running on right now."""

    def create(self) -> Stream: ...

    def copy(self, target: Tensor, source: Tensor, stream: Stream) -> None:
        """Queue a copy. It keeps neither tensor alive."""

    def when_idle(self, stream: Stream, callback: Callable[[], None]) -> None:
        """Call back, on any thread, once the work that is queued on the stream now is over."""

    def pinned(self, nbytes: int) -> Tensor: ...


class CudaStreams:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="tightfit-host")

    def current(self) -> Stream:
        return torch.cuda.current_stream(self.device)

    def create(self) -> Stream:
        return torch.cuda.Stream(self.device)

    def copy(self, target: Tensor, source: Tensor, stream: Any) -> None:
        # A new thread is on the first GPU, and going back to a stream there would open a context.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)

    def when_idle(self, stream: Any, callback: Callable[[], None]) -> None:
        # Not ``record_stream``, which ignores a storage whose tripwire is armed.
        event = stream.record_event(torch.cuda.Event(blocking=True))

        def wait() -> None:
            with torch.cuda.device(self.device):
                event.synchronize()
            callback()

        self._waiter.submit(wait)

    def pinned(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
