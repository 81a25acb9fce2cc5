"""Follows FSDP2 through a recorded forward: its work stays off the tape, and each unit is a window.

The watcher stays on a model's units between calls, since FSDP2 also acts on a call's deferred
outputs after the call is over.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from .. import _torch
from .._torch import Storage
from .._torch_distributed import local_of
from .._torch_fsdp import Unit, watch
from ..record.recorder import Recorder
from ..record.tensors import is_plain, tensors_in
from ..record.windows import Window, WindowLayout
from ..sharded import local_part
from ..split import Bypassed, Deferred, call_in_backward, copy_before_write, realise_all
from .sizes import UnitSizes


class Host(Protocol):
    """The call that is being recorded."""

    @property
    def count(self) -> Callable[[Storage], None]:
        """What enters a storage in its ledger. It must not keep the call or the model alive."""

    def make_room(self, nbytes: int) -> None:
        """FSDP2 is about to allocate this much."""

    def add_weight(self, storage: Storage, shard: Tensor) -> None: ...

    def entering(self, unit: Unit) -> None: ...

    def leaving(self, unit: Unit, freed: set[int]) -> None:
        """``freed`` has the ``id`` of each storage that is about to be emptied."""


@dataclass
class _Visit:
    first_op: int
    first_node: int
    lasts: bool


class Gathers:
    """It serves one call."""

    def __init__(
        self, model: nn.Module, units: Mapping[Unit, UnitSizes], recorder: Recorder, host: Host
    ) -> None:
        watch(model, _WATCHER)
        self.units, self._recorder, self._tape, self._host = units, recorder, recorder.tape, host
        self._numbers = {unit: number for number, unit in enumerate(units)}
        self._visits: dict[Unit, _Visit] = {}
        self._held: dict[Unit, int] = {}
        self._previous: UnitSizes | None = None
        self._depth = 0

    @contextmanager
    def following(self) -> Iterator[None]:
        """Enter it just outside the recorder, or just inside."""
        self._depth = _torch.dispatch_depth() - (_torch.innermost_mode() is self._recorder)
        for unit, sizes in self.units.items():
            _counters[unit.modules[0]] = self._host.count
            if unit.in_forward:  # Its hook has run before the call.
                self._visits[unit] = _Visit(0, -1, lasts=True)
                self._take_weights(unit)
                self._note(unit, sizes.gather_bytes - sizes.whole_bytes * sizes.resident)
        try:
            _thread.gathers = self
            yield
        finally:
            _thread.gathers = None
        for unit in reversed(list(self._visits)):
            self._close(unit)

    def enter(self, unit: Unit, run: Callable[[], Any], arguments: object) -> Any:
        tensors = tensors_in(arguments)
        realise_all(tensors, "FSDP2")
        result = run()
        lasts = not any(tensor.requires_grad for tensor in tensors)
        self._visits.setdefault(unit, _Visit(len(self._tape.ops), _torch.sequence_number(), lasts))
        self._take_weights(unit)
        self._host.entering(unit)
        return result

    def gather(self, unit: Unit, run: Callable[[], Any]) -> Any:
        needless = unit.is_gathered or unit.is_prefetched
        return self._apart(unit, run, 0 if needless else self.units[unit].gather_bytes)

    def copy_out(self, unit: Unit, run: Callable[[], Any]) -> Any:
        nbytes = self.units[unit].copy_out_bytes - unit.previous_buffer_bytes()
        return self._apart(unit, run, max(0, nbytes) if unit.is_prefetched else 0)

    def leave(self, unit: Unit, run: Callable[[], Any]) -> Any:
        freed = _weights_of(unit) if unit.reshards_after_forward else []
        self._host.leaving(unit, {id(weight.untyped_storage()) for weight in freed})
        copy_before_write(freed)
        result = self._apart(unit, run, 0)
        if unit in self._visits:
            first_op = self._visits[unit].first_op
            storages = [weight.untyped_storage() for weight in _weights_of(unit)]
            self._tape.confine(first_op, self._recorder.storages.values_of(storages))
            self._close(unit)
        return result

    def _apart(self, unit: Unit, run: Callable[[], Any], nbytes: int) -> Any:
        with _torch.modes_lifted(self._depth):
            if nbytes:
                self._host.make_room(nbytes)
            peak = self._tape.gathered_bytes + nbytes
            result = run()
        self._note(unit, peak)
        return result

    def _note(self, unit: Unit, peak_bytes: int) -> None:
        tape, sizes, held = self._tape, self.units[unit], self._held
        held[unit] = unit.is_gathered * sizes.gathered_bytes
        held[unit] += unit.is_prefetched * sizes.buffer_bytes
        if not held[unit]:
            del held[unit]
        tape.gathered_bytes = sum(held.values()) + unit.previous_buffer_bytes()
        tape.gathers.append((len(tape.ops), peak_bytes, tape.gathered_bytes))

    def _take_weights(self, unit: Unit) -> None:
        for whole, shard in unit.gathered():
            if is_plain(local := local_of(whole)):
                self._host.add_weight(storage := local.untyped_storage(), shard)
                if unit.reshards_after_forward and not unit.gathers_for_backward:
                    self._recorder.unreadable.add(id(storage))

    def _close(self, unit: Unit) -> None:
        visit, sizes = self._visits.pop(unit), self.units[unit]
        chosen = [self.units[other] for other in unit.backward_prefetches if other in self.units]
        prefetched = chosen or ([self._previous] if self._previous else [])
        layout = WindowLayout(
            range(visit.first_node, _torch.sequence_number()),
            sizes.in_backward([other for other in prefetched if not other.resident]),
            self._numbers[unit],
            visit.lasts,
        )
        weights = [whole for whole, _ in unit.gathered()]
        window = Window(layout, lambda: unit.is_gathered, unit.begin_backward, weights)
        self._tape.windows.append(window)
        self._previous = sizes


class _Thread(threading.local):
    gathers: Gathers | None = None


_thread = _Thread()
_counters: WeakKeyDictionary[nn.Module, Callable[[Storage], None]] = WeakKeyDictionary()


def _following(unit: Unit) -> Gathers | None:
    gathers = _thread.gathers
    return gathers if gathers and unit in gathers.units and _torch.backward_id() < 0 else None


def _weights_of(unit: Unit) -> list[Tensor]:
    return [local for whole, _ in unit.gathered() if is_plain(local := local_of(whole))]


class _Watcher:
    def enter(self, unit: Unit, run: Callable[[], Any], arguments: object) -> Any:
        return gathers.enter(unit, run, arguments) if (gathers := _following(unit)) else run()

    def gather(self, unit: Unit, run: Callable[[], Any]) -> Any:
        return gathers.gather(unit, run) if (gathers := _following(unit)) else run()

    def copy_out(self, unit: Unit, run: Callable[[], Any]) -> Any:
        return gathers.copy_out(unit, run) if (gathers := _following(unit)) else run()

    def leave(self, unit: Unit, run: Callable[[], Any]) -> Any:
        return gathers.leave(unit, run) if (gathers := _following(unit)) else run()

    def free(self, unit: Unit, run: Callable[[], Any]) -> Any:
        """Logits that the caller still holds have to stay readable."""
        if unit.is_gathered:
            for copy in copy_before_write(_weights_of(unit)):
                if count := _counters.get(unit.modules[0]):
                    count(copy)
        return run()

    def hook_outputs(self, hook: Callable[[], None], run: Callable[[Any], Any], output: Any) -> Any:
        tensors = list(map(local_part, tensors_in(output)))
        if not (ours := [tensor for tensor in tensors if isinstance(tensor, Deferred | Bypassed)]):
            return run(output)
        run([tensor for tensor in tensors if not isinstance(tensor, Deferred | Bypassed)])
        call_in_backward(ours, hook)
        return output


_WATCHER = _Watcher()
