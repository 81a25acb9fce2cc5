"""Follows every storage that forward touches through its reads, writes and death.

Data is identified by storage object and write count, never by address. There are three kinds:

- *Made by forward.* Each has a ``Cell``. Its tripwire is armed for as long as we know its bytes;
  found disarmed, it may have been written through a raw pointer, and becomes a new root.
- *Weights, and large inputs that autograd saves anyway.* Replays read them in place.
- *Anything else from outside.* Its owner may change it before backward.

Replays read a copy of the last kind, and of every root, so no later write can reach them.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from .._torch_distributed import is_dtensor
from .tape import Cell, Contents, Input, Tape
from .tensors import View, as_bytes, extent, is_weight

_ALWAYS_COPY_BYTES = 64 * 1024
_ALIGNMENT_BYTES = 256  # Kernels choose their code by alignment, and it changes their rounding.
_SWEEP_SIZE = 256  # Past this many storages to look at, sweeps get rarer in proportion.


class Keeper(Protocol):
    """Decides which storages stay alive."""

    def allocated(self, storage: Storage) -> None:
        """The storage is new, or has a new size."""

    def counts(self, storage: Storage) -> bool:
        """Whether its bytes are counted already, as another call's results are."""

    def saved(self, value: int, storage: Storage) -> None:
        """Autograd needs the value."""

    def preserve(self, value: int, data: Tensor) -> None:
        """A replay may need this root, so keep a copy of these bytes."""

    def overwritten(self, value: int) -> None:
        """The value's storage holds something else now, and there is no copy."""

    def let_go(self, value: int) -> None:
        """The model no longer holds this saved value."""


class Storages:
    arm: Callable[[Tensor], object] = staticmethod(_torch.arm)
    disarm: Callable[[Storage], None] = staticmethod(_torch.disarm)
    is_armed: Callable[[Tensor], bool] = staticmethod(_torch.is_armed)

    def __init__(
        self,
        tape: Tape,
        keeper: Keeper,
        weights: Mapping[int, Tensor | None],
        before_outside_write: Callable[[Storage], None],
        in_place: bool = False,
    ) -> None:
        """``weights`` has the model's storages by ``id``, with None for those to be copied.

        With ``in_place``, replays read every large tensor from outside in place. Blocks that each
        have a tape would otherwise each copy the mask that they share.
        """
        self._reads_in_place = in_place
        self.repinned: Callable[[Cell, Storage], None] | None = None
        """Told when a write has passed a pin on to a cell's new value."""
        self._borrowed: dict[int, Cell] = {}
        self._tape = tape
        self._keeper = keeper
        self._weights = weights
        self._before_outside_write = before_outside_write
        self.cells: dict[int, Cell] = {}
        """The live storages that forward made, by ``id``."""
        self.last_custom_op = -1
        """The latest operator that ran inside a custom Function."""
        self._watchers: dict[int, tuple[weakref.ref[Storage], int]] = {}
        """By their own ``id``: the references that report a cell's death, with its key."""
        self._dead: list[weakref.ref[Storage]] = []
        self._shared: list[Cell] = []
        self._saved_inputs: dict[int, Tensor] = {}
        self._in_place: dict[int, int] = {}
        self._copies: dict[int, tuple[Storage, dict[range, int]]] = {}

    def create(self, tensor: Tensor, storage: Storage, producer: int | None, blank: bool) -> int:
        """Take on a result of the running operator, and return its value."""
        key, index = id(storage), len(self._tape.ops)
        cell = Cell(weakref.ref(storage), weakref.ref(tensor), storage.nbytes(), index)
        self.cells[key] = cell
        watcher = weakref.ref(storage, self._dead.append)
        self._watchers[id(watcher)] = watcher, key
        self._tape.cells.append(cell)
        self._keeper.allocated(storage)
        contents = Contents(cell.nbytes, index, producer, blank=blank, settled=producer is not None)
        cell.value = value = self._tape.add_value(contents)
        if not blank:
            self._arm(cell, tensor)
        return value

    def borrow(self, tensor: Tensor, storage: Storage) -> None:
        """Give an input a cell, so that it can be pinned and saved like a result."""
        key, nbytes = id(storage), storage.nbytes()
        # A batch may be a slice of a whole data set.
        own = nbytes > _ALWAYS_COPY_BYTES and (tensor.requires_grad or 2 * tensor.nbytes >= nbytes)
        if own and not is_weight(tensor) and not self.cell_of(storage):
            value = self._read_outside(tensor, storage).value
            if self._tape.values[value].weight is not None:
                cell = Cell(weakref.ref(storage), weakref.ref(tensor), nbytes, -1, value)
                self._borrowed[key] = cell

    def cell_of(self, storage: Storage) -> Cell | None:
        self.bury()
        return self.cells.get(id(storage)) or self._borrowed.get(id(storage))

    def read(self, tensor: Tensor, storage: Storage, overwritten: bool = False) -> Input:
        """Make sure that a replay can read what the tensor holds now."""
        cell = self.cells.get(id(storage))
        if cell is None:
            return self._read_outside(tensor, storage)
        contents = self._tape.values[cell.value]
        if not (overwritten and contents.blank and contents.settled):
            self._observe(cell, tensor, storage)
        self._set_free(cell, tensor, storage)
        if cell.exposed:
            return self._copy(tensor, storage)
        contents = self._tape.values[cell.value]
        if contents.producer is None and not contents.copied:
            self._preserve(cell.value, as_bytes(storage))
        return Input(cell.value, View.of(tensor))

    def save(self, tensor: Tensor, storage: Storage) -> Cell | None:
        """Note a tensor that autograd saves. Returns its cell if forward made it."""
        self.bury()
        cell = self.cells.get(id(storage))
        if cell is None and (cell := self._borrowed.get(id(storage))):
            cell.saved = True
            return cell
        if cell is None:
            self.count_outside(tensor, storage)
            if self._weights.get(id(storage)) is None and tensor.nbytes > _ALWAYS_COPY_BYTES:
                self._saved_inputs[id(storage)] = tensor.detach()
            return None
        self._observe(cell, tensor, storage)
        self._set_free(cell, tensor, storage)
        self._tape.saved_bytes += 0 if cell.saved else cell.nbytes
        cell.saved = True
        self.watch(storage)
        self._announce(cell, storage)
        return cell

    def may_replay_in_custom(self, inputs: Iterable[tuple[Tensor, Storage | None]]) -> bool:
        """Whether an operator in a custom Function's forward may be replayed from these inputs.

        Not if a kernel has their pointers. Nor if that would hold on to a large temporary, such as
        a dequantised weight, which the Function exists to be rid of.
        """
        possible = True
        for tensor, storage in inputs:
            if storage is None:
                continue
            if (cell := self.cells.get(id(storage))) is None:
                lasting = self._weights.get(id(storage)) is not None
            else:
                cell.pointed_at |= not self.is_armed(tensor)
                possible &= not cell.pointed_at
                contents = self._tape.values[cell.value]
                lasting = contents.producer is not None or contents.copied
            lasting = lasting or tensor.requires_grad or is_weight(tensor)
            possible &= lasting or storage.nbytes() <= _ALWAYS_COPY_BYTES
        return possible

    def watch(self, storage: Storage) -> None:
        """Have sweeps look at a storage that we may hold."""
        cell = self.cells.get(id(storage))
        if cell is not None and not cell.watched:
            cell.watched = True
            self._shared.append(cell)

    def before_write(self, storage: Storage) -> None:
        key = id(storage)
        if key in self.cells:
            self.disarm(storage)
            return
        self._copies.pop(key, None)
        self._borrowed.pop(key, None)
        if (value := self._in_place.pop(key, None)) is not None:
            self._tape.values[value] = Contents(storage.nbytes(), len(self._tape.ops))
            self._preserve(value, as_bytes(storage))
        self._before_outside_write(storage)

    def written(self, cell: Cell, tensor: Tensor, storage: Storage, producer: int | None) -> int:
        """Give the cell new contents, and return their value."""
        index, old = len(self._tape.ops), self._tape.values[cell.value]
        if not old.copied:
            old.freed = index - 1
            self._keeper.overwritten(cell.value)
        if storage.nbytes() != cell.nbytes:
            cell.nbytes = storage.nbytes()
            self._keeper.allocated(storage)
        settled = producer is not None or cell.saved
        cell.value = value = self._tape.add_value(
            Contents(cell.nbytes, index, producer, settled=settled)
        )
        self._arm(cell, tensor)
        if cell.saved:
            self._announce(cell, storage)
        if old.stored and self.repinned and not cell.exposed:
            new = self._tape.values[value]
            new.pin, new.destination, new.pinned_at = old.pin, old.destination, index
            old.pin = old.pin if old.copied else None
            self.repinned(cell, storage)
        return value

    def after_read(self, cell: Cell, tensor: Tensor, storage: Storage, trusted: bool) -> None:
        """An operator took a writable pointer to an input. Some do although they only read."""
        if trusted:
            self._arm(cell, tensor)
        else:
            self.written(cell, tensor, storage, None)

    def expose(self, cell: Cell, storage: Storage) -> None:
        if not cell.exposed:
            cell.exposed = True
            self.disarm(storage)
            self.written(cell, as_bytes(storage), storage, None)

    def arrived(self, cell: Cell, storage: Storage) -> None:
        """The collective that was filling the cell is over."""
        if cell.in_flight and not cell.saved:
            cell.in_flight = cell.exposed = False
            self.written(cell, as_bytes(storage), storage, None)

    def is_confined(self, storage: Storage | None) -> bool:
        cell = self.cells.get(id(storage))
        return cell is not None and self._tape.values[cell.value].confined

    def values_of(self, weights: Iterable[Storage]) -> set[int]:
        """Those that stand for these weights, as far as they have been read."""
        return {self._in_place[key] for key in map(id, weights) if key in self._in_place}

    def count_outside(self, tensor: Tensor, storage: Storage) -> None:
        """Count a tensor that forward did not make. A batch may be a slice of a whole data set."""
        if (key := id(storage)) not in self._weights and not self._keeper.counts(storage):
            counted, nbytes = self._tape.outside.get(key, 0), len(extent(tensor))
            self._tape.outside_bytes += max(0, nbytes - counted)
            self._tape.outside[key] = max(nbytes, counted)

    def sweep(self) -> None:
        """Notice the watched storages that the model has let go of: holding one hides its death."""
        if len(self._tape.ops) % (1 + len(self._shared) // _SWEEP_SIZE):
            return
        shared = []
        for cell in self._shared:
            if (storage := cell.storage()) is None:
                continue
            if _torch.has_tensors(storage):
                shared.append(cell)
            else:
                if cell.last_op is None:
                    cell.last_op = len(self._tape.ops) - 1
                self._keeper.let_go(cell.value)
        self._shared = shared

    def close(self) -> list[Cell]:
        """Stop following, and return the cells that the model's caller can still reach."""
        self.bury()
        escaped = []
        for cell in list(self.cells.values()):
            storage = cell.storage()
            if storage is None or not _torch.has_tensors(storage):
                if cell.last_op is None:
                    cell.last_op = len(self._tape.ops) - 1
                if storage is not None and not cell.saved and cell.armed_at <= self.last_custom_op:
                    self._check_scratch(cell, storage)
                continue
            if cell.saved:
                self._observe(cell, as_bytes(storage), storage)
            self.disarm(storage)
            cell.last_op = len(self._tape.ops)
            escaped.append(cell)
        for table in (self.cells, self._borrowed, self._watchers, self._saved_inputs, self._copies):
            table.clear()
        self.repinned = None
        return escaped

    def bury(self) -> None:
        """Call this before a lookup, with the storage already in hand.

        A transfer's thread can free a storage at any moment, and the next may get its ``id``.
        Python code that ran at the death itself would swallow a Ctrl-C.
        """
        while self._dead:
            cell = self.cells.pop(self._watchers.pop(id(self._dead.pop()))[1])
            if cell.last_op is None:
                cell.last_op = len(self._tape.ops) - 1

    def _observe(self, cell: Cell, tensor: Tensor, storage: Storage) -> None:
        """Bring the cell's value up to date with whatever raw pointers may have done."""
        armed = self.is_armed(tensor)
        if cell.exposed or (armed and self._tape.values[cell.value].settled):
            return
        # A custom Function's kernel is done with its pointer when it returns. A pointer taken
        # anywhere else, as by numpy or DLPack, may be an alias that lasts.
        if not storage.resizable() or (not armed and cell.armed_at > self.last_custom_op):
            self.expose(cell, storage)
        else:
            self._tape.values[self.written(cell, tensor, storage, None)].settled = True

    def _set_free(self, cell: Cell, tensor: Tensor, storage: Storage) -> None:
        """A value that is used outside its window goes on as a root."""
        if self._tape.values[cell.value].confined:
            self._tape.values[self.written(cell, tensor, storage, None)].settled = True

    def _check_scratch(self, cell: Cell, storage: Storage) -> None:
        """We hold a result that a custom Function's kernel may have used as scratch space."""
        data = as_bytes(storage)
        if self._tape.values[cell.value].producer is not None and not self.is_armed(data):
            self.written(cell, data, storage, None)

    def _arm(self, cell: Cell, tensor: Tensor) -> None:
        if cell.exposed:
            return
        cell.armed_at = len(self._tape.ops)
        try:
            self.arm(tensor)
        except RuntimeError:  # Its memory belongs to another library's allocator.
            self.expose(cell, tensor.untyped_storage())

    def _announce(self, cell: Cell, storage: Storage) -> None:
        if cell.exposed:
            cell.pinned = storage
        else:
            self._keeper.saved(cell.value, storage)

    def _read_outside(self, tensor: Tensor, storage: Storage) -> Input:
        key = id(storage)
        value = self._in_place.get(key)
        if value is None:
            owner = self._saved_inputs.get(key, self._weights.get(key))
            if isinstance(tensor, torch.nn.Parameter):
                # It is a gathered weight's shard that an optimizer writes.
                owner = owner if owner is not None and is_dtensor(owner) else tensor
            elif self._reads_in_place and is_weight(tensor):
                owner = _torch.base_of(tensor)
            elif self._reads_in_place and storage.nbytes() > _ALWAYS_COPY_BYTES:
                owner = tensor
            self.count_outside(tensor, storage)
            if owner is None:
                return self._copy(tensor, storage)
            guard = owner, _torch.version(owner)
            contents = Contents(storage.nbytes(), len(self._tape.ops), weight=storage, guard=guard)
            value = self._in_place[key] = self._tape.add_value(contents)
        return Input(value, View.of(tensor))

    def _copy(self, tensor: Tensor, storage: Storage) -> Input:
        reach = extent(tensor)
        reach = range(reach.start - reach.start % _ALIGNMENT_BYTES, reach.stop)
        # Small copies are cheap enough not to bet on nobody having written in between.
        earlier: dict[range, int] = {}
        private = storage.resizable() and id(storage) not in self.cells
        if len(reach) > _ALWAYS_COPY_BYTES and private:
            earlier = self._copies.setdefault(id(storage), (storage, earlier))[1]
        if reach not in earlier:
            earlier[reach] = self._tape.add_value(Contents(len(reach), len(self._tape.ops)))
            self._preserve(earlier[reach], as_bytes(storage)[reach.start : reach.stop])
        view = View.of(tensor)
        offset = view.offset - reach.start // tensor.itemsize
        return Input(earlier[reach], view._replace(offset=offset))

    def _preserve(self, value: int, data: Tensor) -> None:
        contents = self._tape.values[value]
        contents.copied, contents.freed = True, len(self._tape.ops) - 1
        self._keeper.preserve(value, data)
