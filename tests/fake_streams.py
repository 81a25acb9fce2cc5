"""Stand-ins for CUDA streams that do each piece of work as late as the events allow."""

import ctypes
import weakref

import torch

from tightfit import _torch

POISON = 0xFF  # NaN in every floating-point type.


class FakeStream:
    def __init__(self, eager=False):
        self.eager = eager
        self.queue = []
        self.done = 0

    def launch(self, work):
        self.queue.append(work)
        if self.eager:
            self.synchronize()

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        self.launch(lambda: event[0].run_until(event[1]))

    def synchronize(self):
        self.run_until(len(self.queue))

    def run_until(self, position):
        while self.done < position:
            work, self.queue[self.done] = self.queue[self.done], None
            self.done += 1
            work()


class FakeStreams:
    """Like a real copy, a queued one holds only addresses, and so can outlive its buffers."""

    device = torch.device("cpu")

    def __init__(self, eager_compute=True):
        self.compute = FakeStream(eager_compute)
        self.faults = []
        self.copied_bytes = 0
        self.pinned_bytes = 0
        self._pinned = set()

    def current(self):
        return self.compute

    def create(self):
        return FakeStream()

    def when_idle(self, stream, callback):
        stream.launch(callback)

    def pinned(self, nbytes):
        self.pinned_bytes += nbytes
        tensor = torch.full((nbytes,), POISON, dtype=torch.uint8)
        self._pinned.add(tensor.data_ptr())
        return tensor

    def copy(self, target, source, stream):
        nbytes = len(source)
        to, origin = (_torch.read_only_address(t) + t.storage_offset() for t in (target, source))
        target_alive, source_alive = (weakref.ref(t.untyped_storage()) for t in (target, source))
        if _torch.read_only_address(target) not in self._pinned:
            ctypes.memset(to, POISON, nbytes)

        def work():
            if target_alive() is None:
                self.faults.append("a copy's target was freed")
            elif source_alive() is None:
                self.faults.append("a copy's source was freed")
                ctypes.memset(to, POISON, nbytes)
            else:
                ctypes.memmove(to, origin, nbytes)
                self.copied_bytes += nbytes

        stream.launch(work)
