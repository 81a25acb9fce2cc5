"""The user's own choices, and how they become pins on a tape's values.

A *mark* says what to do with a module or a function. Each run of it is a *block* of the tape. Where
blocks nest, the innermost one that has something to say about a value decides.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .. import _torch
from .._torch import Operator, Storage
from ..graph import Block, Pin
from .contexts import ContextFn, RecomputeContext
from .operators import facts_of
from .storages import Storages
from .tape import Cell, Destination, Save, Tape, TapeOp
from .tensors import arguments_tensors, is_plain


class Operation(NamedTuple):
    """An operator that has just run, as a policy function sees it."""

    func: Operator
    """An overload such as ``torch.ops.aten.mm.default``."""
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


Rule = Callable[[Operation], Pin | None]


@dataclass(frozen=True)
class Mark:
    recompute: bool = False
    inputs: Pin | None = None
    """Where the values from before the block wait, if its backward needs them."""
    results: Pin | None = None
    """The same for those of its own values that are not recomputed."""
    linear: bool = False
    """Offload what linear layers save."""
    rules: tuple[Rule, ...] = ()
    """They pin operators' results. The first that answers decides."""
    final: bool = False
    """The rules of the marks around it are not asked."""
    pins_matmuls: bool = False
    """Those rules may keep or offload the result of a matmul."""
    context_fn: ContextFn | None = None
    destination: Destination = field(default_factory=Destination)

    @property
    def only_recomputes(self) -> bool:
        return not (self.inputs or self.results or self.linear or self.rules)

    @property
    def pins_saves(self) -> bool:
        return self.linear or self.results is not None


class PinKeeper(Protocol):
    def entered(self, mark: Mark) -> None: ...

    def pinned(self, cell: Cell, storage: Storage) -> None:
        """The cell's value is to be kept or offloaded, as its contents say."""


class _Open(NamedTuple):
    mark: Mark
    block: Block
    """Its own if it recomputes, or else the one that it lies in."""
    first_op: int
    first_value: int
    first_cell: int
    context: RecomputeContext | None


class Marking:
    """Follows the blocks of one recording."""

    def __init__(self, tape: Tape, storages: Storages, keeper: PinKeeper, planned: bool) -> None:
        self.whole = Block(0)
        """The whole tape, with the blocks that recompute inside it."""
        self.used = False
        self.recomputes = False
        """A block that is open now recomputes."""
        self.stores = False
        """One that is open now keeps or offloads something."""
        self._tape, self._storages, self._keeper = tape, storages, keeper
        self._planned = planned
        self._open: list[_Open] = []
        self._context: RecomputeContext | None = None
        self._insisted: set[int] = set()
        """Values that a policy has pinned, whichever block saves them."""
        self._custom_matmul_number = -1

    @property
    def marks(self) -> list[Mark]:
        return [opened.mark for opened in self._open]

    def enter(self, mark: Mark, context: RecomputeContext | None = None) -> None:
        tape, block = self._tape, self._open[-1].block if self._open else self.whole
        if mark.recompute:
            block.children.append(block := Block(len(tape.ops)))
        context = context or self._context
        self._open.append(
            _Open(mark, block, len(tape.ops), len(tape.values), len(tape.cells), context)
        )
        self.used = True
        self._sum_up()
        self._keeper.entered(mark)

    def leave(self) -> None:
        left = self._open.pop()
        self._sum_up()
        if left.mark.recompute and not self.recomputes:
            self._pin_interior(left)
        elif (pin := left.mark.results) and (self.recomputes or self._planned):
            # Otherwise the recompute of what follows would run the block again to get these.
            for cell, storage in self._outputs(left):
                if self._tape.values[cell.value].producer is not None:
                    self._pin(cell, storage, pin, left.mark)

    def reading(self, inputs: Iterable[tuple[Tensor, Storage | None]]) -> None:
        """An operator that may be replayed is about to read these."""
        if self.stores and self.recomputes:
            for _, storage in inputs:
                if storage is not None and (cell := self._storages.cell_of(storage)):
                    self._needed(cell, storage)

    def saved(self, save: Save, storage: Storage) -> None:
        if self._open:
            save.block = self._open[-1].block
        if self.stores:
            linear = save.custom and save.node_number >= self._custom_matmul_number >= 0
            self._needed(save.cell, storage, linear)

    def operated(
        self, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        op.context = self._context
        if not self.stores or (facts := facts_of(op.func)).routine:
            return
        if _torch.outside_custom_forward():
            self._custom_matmul_number = -1
        elif facts.linear:
            self._custom_matmul_number = op.node_number - 1
        for cell, storage in self._cells(args) if facts.linear else ():
            if cell.saved:
                self._needed(cell, storage, linear=True)

        operation = Operation(op.func, args, kwargs, result)
        for mark, *_ in reversed(self._open):
            for rule in mark.rules:
                if pin := rule(operation):
                    return self._pin_results(result, pin, mark)
            if mark.final:
                return

    def _pin_results(self, result: Any, pin: Pin, mark: Mark) -> None:
        # To a checkpoint, keeping only means not recomputing, and an offload around it still holds.
        yields = pin is Pin.KEEP and mark.recompute
        if yields and (outer := [m for m in self.marks if m.results is Pin.OFFLOAD]):
            pin, mark = Pin.OFFLOAD, outer[-1]
        for cell, storage in self._cells([result]):
            contents = self._tape.values[cell.value]
            if contents.born < len(self._tape.ops):
                continue
            if pin is not Pin.RECOMPUTE:
                self._pin(cell, storage, pin, mark)
            elif contents.producer is None or contents.pin:
                continue
            else:
                contents.pin = pin
            if not yields:
                self._insisted.add(cell.value)

    def _sum_up(self) -> None:
        self.recomputes = any(opened.mark.recompute for opened in self._open)
        self.stores = not all(opened.mark.only_recomputes for opened in self._open)
        self._context = self._open[-1].context if self._open else None

    def _cells(self, items: Iterable[Any]) -> list[tuple[Cell, Storage]]:
        storages = [t.untyped_storage() for t in arguments_tensors(items) if is_plain(t)]
        return [(cell, s) for s in storages if (cell := self._storages.cell_of(s))]

    def _needed(self, cell: Cell, storage: Storage, linear: bool = False) -> None:
        if cell.value in self._insisted:
            return
        contents = self._tape.values[cell.value]
        replayable = contents.producer is not None
        born = contents.born if replayable else cell.first_op
        for mark, _, first_op, *_ in reversed(self._open):
            if linear and mark.linear:
                return self._pin(cell, storage, Pin.OFFLOAD, mark)
            if mark.recompute and replayable and born >= first_op:
                return
            if pin := mark.results if born >= first_op else mark.inputs:
                return self._pin(cell, storage, pin, mark)

    def _pin(self, cell: Cell, storage: Storage, pin: Pin, mark: Mark) -> None:
        contents = self._tape.values[cell.value]
        if not cell.exposed and contents.pin not in (pin, Pin.OFFLOAD):
            contents.pin, contents.destination = pin, mark.destination
            if contents.pinned_at is None:
                contents.pinned_at = len(self._tape.ops)
            self._keeper.pinned(cell, storage)

    def _outputs(self, left: _Open) -> list[tuple[Cell, Storage]]:
        pairs = ((cell, cell.storage()) for cell in self._tape.cells[left.first_cell :])
        return [(cell, s) for cell, s in pairs if s is not None and _torch.has_tensors(s)]

    def _pin_interior(self, left: _Open) -> None:
        """What outlives a block is an input of what follows, and is left to that."""
        tape, outputs = self._tape, {cell.value for cell, _ in self._outputs(left)}
        self._insisted -= outputs
        for value, contents in enumerate(tape.values[left.first_value :], left.first_value):
            if contents.producer is not None and not contents.stored:
                contents.pin = None if value in outputs else Pin.RECOMPUTE

    def close(self, escaped: Sequence[Cell], held: Callable[[int], bool]) -> list[int]:
        """Turn the values that pins have stored into roots, so that nothing ever replays them.

        Returns those that have to be let go instead, since the caller may write them unseen.
        """
        unsaved = {cell.value for cell in escaped if not cell.saved}
        unsafe = []
        for value, contents in enumerate(self._tape.values if self.used else ()):
            if not contents.stored or contents.producer is None:
                continue
            if value in unsaved or not held(value):
                contents.pin = None
                unsafe.append(value)
            else:
                assert contents.pinned_at is not None
                contents.producer, contents.born = None, contents.pinned_at
        return unsafe
