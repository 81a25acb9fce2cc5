"""Follows every storage that forward touches through its reads, writes and death.

Data is identified by storage object and write count, never by address. There are three kinds:

- *Made by forward.* Each has a ``Cell``. Its tripwire is armed for as long as we know its bytes;
  found disarmed, it may have been written through a raw pointer, and becomes a new root.
- *Weights, and large inputs that autograd saves anyway.* Replays read them in place.
- *Anything else from outside.* Its owner may change it before backward, so replays get a copy.
"""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from .tape import Cell, Contents, Input, Tape
from .tensors import View, as_bytes, extent

_ALWAYS_COPY_BYTES = 64 * 1024
_SWEEP_SIZE = 256  # Past this many storages to look at, sweeps get rarer in proportion.
_ALIGNMENT_BYTES = 64  # Kernels choose their code by alignment, and it changes their rounding.


class Keeper(Protocol):
    """Decides which storages stay alive."""

    def allocated(self, storage: Storage) -> None:
        """The storage has memory of its own from now on."""

    def saved(self, value: int, storage: Storage) -> None:
        """Autograd needs the value."""

    def preserve(self, value: int, storage: Storage) -> None:
        """A replay may need this root, and nothing will change the storage given here."""

    def detached(self, value: int) -> None:
        """The value's original storage was freed or written."""

    def let_go(self, value: int) -> None:
        """The model no longer holds this saved value."""


class Storages:
    def __init__(self, tape: Tape, keeper: Keeper, weights: Mapping[int, Tensor]) -> None:
        self._tape = tape
        self._keeper = keeper
        self._weights = weights
        self.cells: dict[int, Cell] = {}
        """The live storages that forward made, by ``id``."""
        self._watchers: dict[int, weakref.ref[Storage]] = {}
        self._shared: list[Cell] = []
        self._saved_inputs: dict[int, Tensor] = {}
        self._in_place: dict[int, int] = {}
        self._copies: dict[int, tuple[Storage, dict[range, int]]] = {}
        self._outside_bytes: dict[int, int] = {}

    def create(self, tensor: Tensor, storage: Storage, producer: int | None, blank: bool) -> int:
        """Take on a result of the running operator, and return its value."""
        key = id(storage)
        cell = Cell(weakref.ref(storage), storage.nbytes(), len(self._tape.ops))
        self.cells[key] = cell
        self._watchers[key] = weakref.ref(storage, partial(self._died, key))
        self._tape.cells.append(cell)
        self._keeper.allocated(storage)
        cell.value = self._tape.add_value(Contents(cell.nbytes, cell.first_op, producer))
        if blank:
            self._tape.values[cell.value].blank = True
        elif producer is not None:
            self._arm(cell, tensor)
        return cell.value

    def read(self, tensor: Tensor, storage: Storage, overwritten: bool = False) -> Input:
        """Make sure that a replay can read what the tensor holds now."""
        cell = self.cells.get(id(storage))
        if cell is None:
            return self._read_outside(tensor, storage)
        if not (overwritten and self._tape.values[cell.value].blank):
            self._observe(cell, tensor, storage)
        if cell.exposed:
            return self._copy(tensor, storage)
        contents = self._tape.values[cell.value]
        if not contents.read and contents.producer is None:
            self._keeper.preserve(cell.value, _torch.arm(tensor).untyped_storage())
        contents.read = True
        return Input(cell.value, View.of(tensor))

    def save(self, tensor: Tensor, storage: Storage) -> Cell | None:
        """Note a tensor that autograd saves. Returns its cell if forward made it."""
        cell = self.cells.get(id(storage))
        if cell is None:
            if self.count_outside(tensor, storage) > _ALWAYS_COPY_BYTES:
                self._saved_inputs[id(storage)] = tensor.detach()
            return None
        self._observe(cell, tensor, storage)
        if not cell.saved:
            cell.saved = True
            self._shared.append(cell)
        self._announce(cell, storage)
        return cell

    def before_write(self, storage: Storage) -> None:
        key = id(storage)
        if key in self.cells:
            _torch.disarm(storage)
            return
        self._copies.pop(key, None)
        if (value := self._in_place.pop(key, None)) is not None:
            index = len(self._tape.ops)
            self._tape.values[value] = Contents(storage.nbytes(), index, freed=index - 1, read=True)
            self._preserve_copy(value, storage.clone())

    def written(self, cell: Cell, tensor: Tensor, storage: Storage, producer: int | None) -> int:
        """Give the cell new contents, and return their value."""
        index = len(self._tape.ops)
        self._tape.values[cell.value].freed = index - 1
        self._keeper.detached(cell.value)
        if storage.nbytes() != cell.nbytes:
            cell.nbytes = storage.nbytes()
            self._keeper.allocated(storage)
        cell.value = self._tape.add_value(Contents(cell.nbytes, index, producer))
        if producer is not None or cell.saved:
            self._arm(cell, tensor)
        if cell.saved:
            self._announce(cell, storage)
        return cell.value

    def after_read(self, cell: Cell, tensor: Tensor, storage: Storage, trusted: bool) -> None:
        """An operator took a writable pointer to an input. Some do although they only read."""
        contents = self._tape.values[cell.value]
        if trusted:
            clone = _torch.arm(tensor)
            if contents.preserved:
                self._keeper.preserve(cell.value, clone.untyped_storage())
        elif cell.saved:
            self.written(cell, tensor, storage, None)

    def expose(self, cell: Cell, storage: Storage) -> None:
        if not cell.exposed:
            cell.exposed = True
            _torch.disarm(storage)
            self.written(cell, as_bytes(storage), storage, None)

    def count_outside(self, tensor: Tensor, storage: Storage) -> int:
        """Count a tensor that forward did not make. A batch may be a slice of a whole data set."""
        key, nbytes = id(storage), len(extent(tensor))
        if key in self._weights:
            return 0
        self._tape.outside_bytes += max(0, nbytes - self._outside_bytes.get(key, 0))
        self._outside_bytes[key] = max(nbytes, self._outside_bytes.get(key, 0))
        return nbytes

    def sweep(self) -> None:
        """Notice the saved storages that the model has let go of: holding one hides its death."""
        if len(self._tape.ops) % (1 + len(self._shared) // _SWEEP_SIZE):
            return
        shared = []
        for cell in self._shared:
            if (storage := cell.storage()) is None:
                continue
            if _torch.has_tensors(storage):
                shared.append(cell)
            else:
                cell.last_op = len(self._tape.ops) - 1
                self._keeper.let_go(cell.value)
        self._shared = shared

    def close(self) -> list[Cell]:
        """Stop following, and return the cells that the model's caller can still reach."""
        escaped = []
        for cell in list(self.cells.values()):
            storage = cell.storage()
            if storage is None or not _torch.has_tensors(storage):
                if cell.last_op is None:
                    cell.last_op = len(self._tape.ops) - 1
                continue
            if cell.saved:
                self._observe(cell, as_bytes(storage), storage)
            _torch.disarm(storage)
            self._part_with_clone(cell)
            cell.last_op = len(self._tape.ops)
            escaped.append(cell)
        for table in (self.cells, self._watchers, self._saved_inputs, self._copies):
            table.clear()
        return escaped

    def _died(self, key: int, _: object) -> None:
        del self._watchers[key]
        cell = self.cells.pop(key)
        if cell.last_op is None:
            cell.last_op = len(self._tape.ops) - 1
        self._part_with_clone(cell)

    def _part_with_clone(self, cell: Cell) -> None:
        """A root that replays read is held as a lazy clone, which now has the memory alone."""
        if self._tape.values[cell.value].preserved:
            self._keeper.detached(cell.value)

    def _observe(self, cell: Cell, tensor: Tensor, storage: Storage) -> None:
        if cell.exposed or _torch.is_armed(tensor):
            return
        if not storage.resizable():  # A numpy array shares it, and may for good.
            self.expose(cell, storage)
            return
        self.written(cell, tensor, storage, None)
        self._arm(cell, tensor)

    def _arm(self, cell: Cell, tensor: Tensor) -> None:
        if cell.exposed:
            return
        try:
            _torch.arm(tensor)
        except RuntimeError:  # Its memory belongs to another library's allocator.
            self.expose(cell, tensor.untyped_storage())

    def _announce(self, cell: Cell, storage: Storage) -> None:
        if not cell.exposed:
            self._keeper.saved(cell.value, storage)
        elif cell.pinned is None:
            cell.pinned = storage

    def _read_outside(self, tensor: Tensor, storage: Storage) -> Input:
        key = id(storage)
        value = self._in_place.get(key)
        if value is None:
            owner = self._weights.get(key, self._saved_inputs.get(key))
            if owner is None and isinstance(tensor, torch.nn.Parameter):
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
        if (
            len(reach) > _ALWAYS_COPY_BYTES
            and storage.resizable()
            and id(storage) not in self.cells
        ):
            earlier = self._copies.setdefault(id(storage), (storage, earlier))[1]
        if reach not in earlier:
            index = len(self._tape.ops)
            contents = Contents(len(reach), index, freed=index - 1, read=True)
            earlier[reach] = self._tape.add_value(contents)
            copy = as_bytes(storage)[reach.start : reach.stop].clone()
            self._preserve_copy(earlier[reach], copy.untyped_storage())
        view = View.of(tensor)
        offset = view.offset - reach.start // tensor.itemsize
        return Input(earlier[reach], view._replace(offset=offset))

    def _preserve_copy(self, value: int, copy: Storage) -> None:
        self._keeper.preserve(value, copy)
        self._keeper.detached(value)
