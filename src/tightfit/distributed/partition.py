"""Stores replicated activations as one slice per tensor-parallel rank.

Each block is a window. When it ends, the ranks compare checksums of the roots that it has read,
and keep a slice each of those that are equal everywhere. They gather them when its backward
begins. So every rank issues the same collectives in the same places, whatever its plan.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._torch import Storage
from .._torch_distributed import is_dtensor, is_running, shared_store, store_key
from ..graph import SMALLEST_TRANSFER_BYTES, ancestry
from ..record.tape import Cell, Tape
from ..record.tensors import as_bytes, differentiable, leaves
from ..record.weights import checksum_of
from ..record.windows import Window, WindowLayout, WindowSizes
from ..split import call_in_backward
from .parallelism import Parallelism

_MOST_ROOTS = 16
"""Of one block. The comparison has a fixed size, so that it is safe even if the ranks differ."""
_AGREEMENT_SECONDS = 120.0
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Holder(Protocol):
    def has(self, value: int) -> bool: ...

    def recover(self, wanted: int) -> Storage: ...

    def shrink(self, value: int, emptied: Storage, part: Storage | None) -> None: ...

    def allocated(self, storage: Storage) -> None: ...


class Agreement:
    """Checks that a group's ranks all partition or all do not, since they would hang otherwise."""

    def __init__(self) -> None:
        self._checked = False

    def blocks(self, parallelism: Parallelism, wanted: bool) -> dict[nn.Module, dist.ProcessGroup]:
        """Those to partition in this call."""
        if not (wanted and is_running()):
            return {}
        blocks = _parallel_blocks(parallelism)
        if not self._checked:
            for ranks in sorted({tuple(dist.get_process_group_ranks(g)) for g in blocks.values()}):
                _require_agreement(ranks)
            if not blocks:
                warnings.warn(
                    "partition_activations=True does nothing, since no block of this model has "
                    "tensor-parallel weights. Call parallelize_module before the first step.",
                    stacklevel=1,
                )
            self._checked = True
        return blocks


def _require_agreement(ranks: Sequence[int]) -> None:
    """Each rank counts in the store how often it has asked, and waits for the others to match."""
    store, own = shared_store(), dist.get_rank()

    def asked(rank: int, more: int = 0) -> int:
        return int(store.add(store_key(f"partition/{ranks}/{rank}"), more))

    count, deadline = asked(own, 1), time.monotonic() + _AGREEMENT_SECONDS
    for rank in ranks:
        while asked(rank) < count:
            if time.monotonic() > deadline:
                asked(own, -1)
                raise ValueError(
                    f"Rank {own} has partition_activations=True, but rank {rank} of its "
                    "tensor-parallel group has not. Pass the same on every rank."
                )
            time.sleep(0.01)


def _parallel_blocks(parallelism: Parallelism) -> dict[nn.Module, dist.ProcessGroup]:
    """The outermost items of lists that have tensor-parallel weights, or else the model's parts."""
    sharded = {id(w.parameter): u.process_group for u in parallelism.units for w in u.weights}

    def group_of(module: nn.Module) -> dist.ProcessGroup | None:
        weights: list[Any] = parallelism.parameters(module)
        for weight in filter(is_dtensor, weights):
            group: dist.ProcessGroup = weight.device_mesh.get_group(weight.device_mesh.ndim - 1)
            if group.size() > 1 and group is not sharded.get(id(weight)):
                return group
        return None

    def items(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            runs = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            yield from [child] if isinstance(module, _LISTS) and runs else items(child)

    for modules in (items(parallelism.model), parallelism.model.children()):
        if blocks := {module: group for module in modules if (group := group_of(module))}:
            return blocks
    return {}


class Partitioning:
    """It serves one call."""

    def __init__(self, tape: Tape, holder: Holder, device: torch.device) -> None:
        self._tape, self._holder, self._device = tape, holder, device
        self._first_op = self._first_node = self._first_cell = 0
        self._cells: list[Cell] = []
        """Those since the previous block began. Nothing had saved them when this one began."""

    @contextmanager
    def following(self, blocks: dict[nn.Module, dist.ProcessGroup]) -> Iterator[None]:
        with ExitStack() as hooks:
            for block, group in blocks.items():
                hooks.enter_context(block.register_forward_pre_hook(self._enter))
                hooks.enter_context(block.register_forward_hook(partial(self._leave, group)))
            yield

    @_torch.never_compiled
    def _enter(self, *_: object) -> None:
        tape = self._tape
        self._cells = [cell for cell in tape.cells[self._first_cell :] if not cell.saved]
        self._first_op, self._first_cell = len(tape.ops), len(tape.cells)
        self._first_node = _torch.sequence_number()

    @_torch.never_compiled
    def _leave(self, group: dist.ProcessGroup, _: nn.Module, args: object, output: object) -> None:
        outputs = differentiable(leaves(output))
        if not outputs or _torch.backward_id() >= 0:
            return
        with _torch.modes_lifted(0), _torch.without_function_modes():
            slices = self._sliced(group)
        nodes = range(self._first_node, _torch.sequence_number())
        sizes = WindowSizes(slices.whole_bytes, gathering=slices.working_bytes)
        self._tape.windows.append(
            Window(WindowLayout(nodes, sizes), slices.are_whole, slices.gather)
        )
        call_in_backward(outputs, slices.gather)

    def _sliced(self, group: dist.ProcessGroup) -> "_Slices":
        tape, holder = self._tape, self._holder
        cells = [*self._cells, *tape.cells[self._first_cell :]]
        roots = [cell.value for cell in cells if self._is_own_root(cell.value)]
        saved = {cell.value for cell in cells if cell.saved}
        chain = ancestry(tape.ops, tape.values, saved)
        needed = saved.union(*(tape.ops[index].reads for index in chain))
        wholes = {v: holder.recover(v) for v in [v for v in roots if v in needed][:_MOST_ROOTS]}
        equal = _equal_everywhere(list(wholes.values()), group, self._device)
        slices = _Slices(group, holder.allocated)
        # The rest could only rebuild the block's outputs, which go on as roots.
        shrunk: dict[int, Storage | None] = {value: None for value in roots if value not in needed}
        empty = {value: torch.UntypedStorage(0, device=self._device) for value in roots}
        for (value, whole), same in zip(wholes.items(), equal, strict=True):
            if same:
                shrunk[value] = slices.add(whole, empty[value])
        for value, part in shrunk.items():
            holder.shrink(value, empty[value], part)
        tape.confine(self._first_op, set(shrunk))
        return slices

    def _is_own_root(self, value: int) -> bool:
        """Whether the call holds a private copy of it, which was first read in this block."""
        contents = self._tape.values[value]
        if not contents.copied or contents.confined or contents.pin or contents.freed is None:
            return False
        large = contents.nbytes >= SMALLEST_TRANSFER_BYTES and contents.nbytes % 8 == 0
        return large and contents.freed + 1 >= self._first_op and self._holder.has(value)


def _equal_everywhere(
    storages: Sequence[Storage], group: dist.ProcessGroup, device: torch.device
) -> list[bool]:
    """Being replicated is not enough: each rank may have drawn a dropout mask of its own."""
    own = torch.zeros(_MOST_ROOTS, 2, dtype=torch.int64, device=device)
    for row, storage in zip(own, storages, strict=False):
        sums = checksum_of(storage).view(torch.int64)
        row[0] = storage.nbytes()
        row[1] = (sums * torch.arange(1, 2 * len(sums), 2, device=device)).sum()
    everyone = own.new_empty(group.size(), *own.shape)
    dist.all_gather(list(everyone), own, group)
    equal: list[bool] = (everyone == own).all(2).all(0).tolist()
    return equal[: len(storages)]


class _Slices:
    """One block's. The call holds an empty storage for each whole one, which is filled in place."""

    def __init__(self, group: dist.ProcessGroup, count: Callable[[Storage], None]) -> None:
        self.whole_bytes = self.working_bytes = 0
        self._group, self._count = group, count
        self._pairs: list[tuple[Storage, Tensor]] = []

    def add(self, whole: Storage, emptied: Storage) -> Storage:
        size = -(-whole.nbytes() // self._group.size())
        own = as_bytes(whole)[self._group.rank() * size :][:size]
        part = own.new_zeros(size)
        part[: len(own)] = own
        self._pairs.append((emptied, part))
        self.whole_bytes += size * self._group.size()
        self.working_bytes = max(self.working_bytes, size * self._group.size())
        return part.untyped_storage()

    def are_whole(self) -> bool:
        return not self._pairs

    def gather(self) -> None:
        with _torch.modes_lifted(0), torch.no_grad():
            while self._pairs:
                whole, part = self._pairs.pop()
                whole.resize_(len(part) * self._group.size())
                dist.all_gather(list(as_bytes(whole).view(-1, len(part))), part, self._group)
                if _torch.retains_graph():  # It stays whole for the next backward.
                    self._count(whole)
