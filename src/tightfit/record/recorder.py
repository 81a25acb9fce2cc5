"""The dispatch mode that writes a forward call's operators to a tape."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _torch
from .._torch import Operator, Storage
from .._torch_distributed import is_dtensor, wraps_local
from .compiled import Compiled
from .contexts import RecomputeContext
from .marks import Mark, Marking, PinKeeper
from .operators import Facts, facts_of, is_dynamic
from .routines import Routine
from .state import RandomState, current_settings, default_generator
from .storages import Storages
from .tape import Input, Save, Tape, TapeOp
from .tensors import View, arguments_tensors, extent, is_plain, size_of, watch_of

_CLONE = torch.ops.aten.clone.default
_LARGEST_CONSTANT = 4096
"""A tensor on another device is copied into the tape if it has at most this many elements."""
_SUMMED_ELEMENTS = 256


class Director(Protocol):
    """Runs each operator, and acts between them."""

    def run(self, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def recorded(self, op: TapeOp) -> None: ...


class Recorder(_torch.DispatchMode):
    def __init__(
        self,
        tape: Tape,
        storages: Storages,
        director: Director,
        keeper: PinKeeper,
        device: torch.device,
        planned: bool = False,
    ) -> None:
        """With ``planned``, any value may come to be recomputed, inside a checkpoint or not."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = tape
        self.storages = storages
        self.marking = Marking(tape, storages, keeper, planned)
        self._planned = planned
        storages.repinned = keeper.pinned
        self.captures = True
        """Whether operators are written down so that they can be replayed."""
        self._director = director
        self.device = device
        self._stream = _torch.current_stream_id(device)
        self._default_dtype = torch.get_default_dtype()
        self.unreadable: set[int] = set()
        """The ``id`` of each weight's storage that backward will not have."""
        self._unwrapping = 0
        self._passing = False
        """The next operator is the DTensor's own, which has been handed back to the dispatcher."""
        self._routine_numbers = range(0)
        """The nodes made inside the latest routine. The one that saves next came before them."""

    @contextmanager
    def marked(self, mark: Mark, context: RecomputeContext | None = None) -> Iterator[None]:
        captured, self.captures = self.captures, self.captures or mark.recompute
        self.marking.enter(mark, context)
        try:
            yield
        finally:
            self.captures = captured
            with _torch.unrecorded(), _torch.without_function_modes():
                self.marking.leave()

    def storage_of(self, tensor: Tensor) -> Storage | None:
        """The tensor's storage, if it is one that we can follow."""
        followed = is_plain(tensor) and tensor.device == self.device
        return tensor.untyped_storage() if followed else None

    def watch_of(self, tensor: Tensor) -> Tensor:
        return watch_of(tensor)

    def save(self, tensor: Tensor, wrapper: Tensor | None = None) -> Save | None:
        """Describe a tensor that autograd saves, or return None if it has to be held as it is.

        For a DTensor's local part, it is the ``wrapper`` that counts writes.
        """
        with _torch.unrecorded():
            storage = self.storage_of(tensor)
            if storage is None or (cell := self.storages.save(tensor, storage)) is None:
                return None
            watch = self.watch_of(tensor) if wrapper is None else _torch.hollow(wrapper)
        number, ops = _torch.sequence_number(), self.tape.ops
        custom = 0 <= self.storages.last_custom_op == len(ops) - 1 and ops[-1].node_number == number
        number = self._routine_numbers.start if number == self._routine_numbers.stop else number
        number -= self._just_cloned(number)
        save = Save(cell, View.of(tensor), number - 1, watch, _torch.version(watch), custom)
        if self.marking.used:
            with _torch.unrecorded():
                self.marking.saved(save, storage)
        return save

    def _just_cloned(self, number: int) -> bool:
        """The node of ``x *= y`` clones ``x`` before it saves, and the clone takes a number too."""
        ops, cells = self.tape.ops, self.tape.cells
        if not (cells and ops and ops[-1].func is _CLONE and ops[-1].node_number == number):
            return False
        clone = cells[-1].tensor()
        with _torch.without_function_modes():
            return clone is not None and clone.grad_fn is not None

    def record_routine(self, routine: Routine, args: tuple[Any, ...]) -> Any:
        start = _torch.sequence_number()
        with torch.no_grad():
            result = self.__torch_dispatch__(routine, (), args)
        self._routine_numbers = range(start, _torch.sequence_number())
        return result

    def record_compiled(self, func: Compiled, args: tuple[Any, ...]) -> Any:
        return self.__torch_dispatch__(func, (), args)

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if types and any(map(wraps_local, types)):
            return self._unwrapped(func, args, kwargs)
        facts = facts_of(func)
        if facts.may_copy and all(map(is_plain, arguments_tensors(args))):
            with self:
                return _torch.run_in_parts(func, args, kwargs)
        # DTensor finds a result's shape by running the operator on fake tensors, once.
        if facts.is_view or (self._unwrapping and _torch.is_faking()):
            return func(*args, **kwargs)

        storages = self.storages
        tensors = arguments_tensors([*args, *kwargs.values()] if kwargs else args)
        custom = not (facts.routine or _torch.outside_custom_forward())
        if custom and not all(map(is_plain, tensors)) and all(map(self._is_transparent, tensors)):
            return NotImplemented  # The subclass runs it, and we see the operators that it takes.
        inputs = [(tensor, self.storage_of(tensor)) for tensor in tensors]
        storages.bury()
        written = self._written(facts, args, kwargs) if facts.writes else []
        op = TapeOp(func, _torch.sequence_number())
        op.dynamic = facts.dynamic and is_dynamic(facts, tensors)
        # Nothing orders our replays and transfers with work on another stream.
        elsewhere = facts.asynchronous or _torch.current_stream_id(self.device) != self._stream
        replayable = facts.replayable and self.captures and not elsewhere
        if custom:
            storages.last_custom_op = len(self.tape.ops)
            replayable &= facts.compiled or storages.may_replay_in_custom(inputs)
        replayable = replayable and self._can_replay(facts, inputs, args)
        if replayable:
            self._capture(op, facts, args, kwargs)
            # Reading may be what reveals that the target is shared with code we cannot see.
            replayable = op.overwrites is None or self._owns(args[0])
            self.marking.reading(inputs)
        for _, storage in written:
            storages.before_write(storage)
        if facts.asynchronous:
            self._expose(tensors)
        armed = [
            (tensor, storage)
            for tensor, storage in inputs
            if storage is not None and storages.is_armed(tensor)
        ]
        for _, storage in armed if facts.shy else ():
            storages.disarm(storage)

        result = self._director.run(op, args, kwargs)

        storages.bury()
        for tensor, storage in armed:
            if not storages.is_armed(tensor) and (cell := storages.cells.get(id(storage))):
                storages.after_read(cell, tensor, storage, trusted=facts.replayable)
        # No budget is tight enough for a scalar such as float8's max-abs to be worth recomputing.
        if replayable and self._planned and not (facts.routine or facts.compiled or written):
            replayable = not _is_scalar_summary(result, tensors)
        self._take_results(op, facts, result, inputs, written, replayable)
        if facts.asynchronous:
            self._follow_collective(facts, result)
        elif elsewhere:
            self._expose([*tensors, *arguments_tensors([result])])
        if self.marking.used:
            self.marking.operated(op, args, kwargs, result)
        self.tape.ops.append(op)
        self._director.recorded(op)
        self.tape.latest.clear()
        return result

    def _unwrapped(self, func: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Let a DTensor run the operator, and record the local ones and collectives it takes."""
        if self._passing:
            self._passing = False
            return NotImplemented
        number = _torch.sequence_number() - 1
        self._passing, self._unwrapping = True, self._unwrapping + 1
        try:
            with _torch.modes_pushed([self]):
                result = func(*args, **kwargs)
        finally:
            self._passing, self._unwrapping = False, self._unwrapping - 1
        # Autograd knows a gradient's size only as that of all ranks' parts together.
        results, given = arguments_tensors([result]), arguments_tensors(args)
        if any(map(is_dtensor, results)) and any(tensor.requires_grad for tensor in given):
            self.tape.local_bytes.setdefault(number, list(map(size_of, results)))
        return result

    def _follow_collective(self, facts: Facts, result: Any) -> None:
        for storage in map(self.storage_of, arguments_tensors([result])):
            if storage is None or not (cell := self.storages.cells.get(id(storage))):
                continue
            if facts.awaits:
                self.storages.arrived(cell, storage)
            else:
                cell.in_flight |= cell.first_op == len(self.tape.ops)
                self.storages.expose(cell, storage)

    def _is_transparent(self, tensor: Tensor) -> bool:
        """Whether it is plain, or only wraps tensors that this forward made, as float8's does."""
        if is_plain(tensor):
            return True
        parts = [self.storage_of(part) for part in _torch.wrapped_tensors(tensor)]
        return bool(parts) and all(s is not None and self.storages.cell_of(s) for s in parts)

    def _expose(self, tensors: list[Tensor]) -> None:
        for storage in map(self.storage_of, tensors):
            if storage is not None and (cell := self.storages.cells.get(id(storage))):
                self.storages.expose(cell, storage)

    def _written(
        self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[tuple[Tensor, Storage]]:
        if facts.batch_norm and not args[5]:
            return []
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in facts.writes]
        pairs = ((tensor, self.storage_of(tensor)) for tensor in arguments_tensors(targets))
        return [(tensor, storage) for tensor, storage in pairs if storage is not None]

    def _owns(self, tensor: Tensor) -> bool:
        storage = self.storage_of(tensor)
        cell = None if storage is None else self.storages.cells.get(id(storage))
        return cell is not None and not cell.exposed

    def _can_replay(
        self, facts: Facts, inputs: list[tuple[Tensor, Storage | None]], args: Sequence[Any]
    ) -> bool:
        for tensor, storage in inputs:
            if storage is None and not (is_plain(tensor) and tensor.numel() <= _LARGEST_CONSTANT):
                return False
        if facts.breaks_ties and self.device.type == "cuda":
            return False
        if self.unreadable and any(id(storage) in self.unreadable for _, storage in inputs):
            return False
        # Its input would have to stay as a root, beside a result that saves nothing by waiting.
        if facts.saves_result and self.storages.is_confined(inputs[0][1]):
            return False
        if facts.writes_result and not self._owns(args[0]):
            return False
        if facts.heavy or facts.batch_norm:
            return current_settings() == self.tape.settings
        return torch.get_default_dtype() is self._default_dtype

    def _capture(
        self, op: TapeOp, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Write down the arguments, with each tensor replaced by its value and view."""
        reads: dict[int, None] = {}
        if facts.batch_norm and args[5]:
            # In training the results do not depend on the running statistics, so the replay
            # goes without them and cannot advance them twice.
            args = (*args[:3], None, None, *args[5:])
        blind = facts.full_overwrite and _fills(args[0])
        op.args = tuple([self._describe(a, reads, blind and not at) for at, a in enumerate(args)])
        if kwargs:
            op.kwargs = {name: self._describe(a, reads, False) for name, a in kwargs.items()}
        if isinstance(op.func, Compiled):
            op.kwargs = {"again": op.func.graph()}
        op.reads = tuple(reads)
        if facts.writes_result and isinstance(op.args[0], Input):
            op.overwrites = op.args[0].value
        op.grad_enabled = torch.is_grad_enabled()
        if facts.random:
            given = (a for a in (*args, *kwargs.values()) if isinstance(a, torch.Generator))
            op.random = RandomState(next(given, None) or default_generator(self.device))

    def _describe(self, argument: Any, reads: dict[int, None], overwritten: bool) -> Any:
        if isinstance(argument, list):
            return [self._describe(item, reads, False) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        if argument.device != self.device:
            return argument.detach().clone()
        described = self.storages.read(argument, argument.untyped_storage(), overwritten)
        reads[described.value] = None
        return described

    def _take_results(
        self,
        op: TapeOp,
        facts: Facts,
        result: Any,
        inputs: list[tuple[Tensor, Storage | None]],
        written: list[tuple[Tensor, Storage]],
        replayable: bool,
    ) -> None:
        storages = self.storages
        producer = len(self.tape.ops) if replayable else None
        makes, results = [], []
        for tensor, storage in written:
            if cell := storages.cells.get(id(storage)):
                in_place = producer if op.overwrites is not None else None
                value = storages.written(cell, tensor, storage, in_place)
                if in_place is not None:
                    self.tape.latest[value] = storage
                    makes.append(value)
                    results.append(0)
        for position, tensor in enumerate(arguments_tensors([result])):
            fresh = self.storage_of(tensor)
            storages.bury()
            if fresh is None or id(fresh) in storages.cells:
                continue
            if not any(fresh is storage for _, storage in inputs):
                # Arming a storage that a collective's thread is filling would race with that.
                blank = facts.blank or facts.asynchronous
                makes.append(storages.create(tensor, fresh, producer, blank))
                self.tape.latest[makes[-1]] = fresh
                results.append(position)
                op.new_bytes += fresh.nbytes()
        if replayable:
            op.makes, op.results = tuple(makes), tuple(results)


def _is_scalar_summary(result: Any, inputs: list[Tensor]) -> bool:
    scalar = isinstance(result, Tensor) and result.numel() == 1
    return scalar and any(tensor.numel() >= _SUMMED_ELEMENTS for tensor in inputs)


def _fills(tensor: Any) -> bool:
    """Whether writing every element of the tensor writes every byte of its storage."""
    nbytes = tensor.untyped_storage().nbytes()
    return bool(tensor.numel() * tensor.itemsize == len(extent(tensor)) == nbytes)
