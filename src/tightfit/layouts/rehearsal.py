"""Learns what a step does with divided operands, by running the real rules on meta tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sharded import Cut, Group, Move, Placement, Sharded, Weight, by_rule, local_part
from ..sharded.uses import LOCAL_QUERIES
from ..split.nodes import UnsupportedError, reachable
from ..split.uses import name_of
from .flow import Kind, Operand

_META = torch.device("meta")


class Moved(NamedTuple):
    forward: Move
    backward: Move
    nbytes: int
    """Of the whole tensor."""
    operand: int | None
    """None if it is the step's result that moves."""
    shared_as: object
    """If it is not None, other steps that make this move of the operand get it for free."""


class Outcome(NamedTuple):
    cuts: tuple[Cut | None, ...]
    """Of the results."""
    moves: tuple[Moved, ...] = ()
    divided: bool = False
    """The ranks share the work."""


class Rehearsal(Group):
    def __init__(self, size: int, autocast: bool) -> None:
        super().__init__(size, 0, "rehearsal")
        self._autocast = autocast
        self._known: dict[object, Outcome | None] = {}
        self._operands: list[Tensor] = []
        self._moves: list[Moved] = []
        self._shared_as: tuple[int | None, object] | None = None

    def outcome(
        self, kind: Kind, cuts: tuple[Cut | None, ...], placement: Placement | None = None
    ) -> Outcome | None:
        """None if the step cannot run that way."""
        if not any(cuts) and placement is None:
            return Outcome((None,) * len(kind.results))
        if (key := (kind, cuts, placement)) not in self._known:
            try:
                self._known[key] = None if kind.custom and any(cuts) else self._run(*key)
            except Exception:  # A refusal, or a function that cannot run without data.
                self._known[key] = None
        return self._known[key]

    def _run(
        self, kind: Kind, cuts: tuple[Cut | None, ...], placement: Placement | None
    ) -> Outcome:
        self._operands = [
            self._empty(kind, *pair) for pair in zip(kind.operands, cuts, strict=True)
        ]
        if placement and kind.layer:
            cut = None if placement.dim is None else Cut(placement.dim)
            local = local_part(self._empty(kind, kind.operands[kind.layer.weight], cut))
            self._operands[kind.layer.weight] = Weight.placed(local, placement, self)
        call = kind.called_with(self._operands, _on_meta)
        self._moves, divided = [], True
        with torch.enable_grad():
            try:
                result = by_rule(call)
            except UnsupportedError:
                self._moves, divided = [], name_of(call.func) in LOCAL_QUERIES
                result = Sharded.use(*call)
        results = [item for item in reachable(result) if isinstance(item, Tensor)]
        made = tuple(tensor.cut if isinstance(tensor, Sharded) else None for tensor in results)
        if placement and placement.dim is None:
            divided = any(made) and all(move.forward is not Move.SLICE for move in self._after())
        return Outcome(made, tuple(self._moves), divided)

    def _after(self) -> list[Moved]:
        return [move for move in self._moves if move.operand is None]

    def _empty(self, kind: Kind, operand: Operand, cut: Cut | None) -> Tensor:
        shape = cut.part_shape(operand.shape, self.size) if cut else operand.shape
        dtype = operand.dtype
        if self._autocast and kind.results and dtype.is_floating_point:  # Meta tensors have none.
            dtype = kind.results[0].dtype if kind.results[0].dtype.is_floating_point else dtype
        with torch.enable_grad():
            leaf = torch.empty(
                shape, dtype=dtype, device=_META, requires_grad=operand.requires_grad
            )
            return Sharded.of(leaf.clone(), cut, self) if cut else leaf.clone()

    def _position(self, tensor: Tensor) -> int | None:
        data = local_part(tensor)
        return next((n for n, t in enumerate(self._operands) if local_part(t) is data), None)

    def move(self, tensor: Tensor, cut: Cut | None, forward: Move, backward: Move) -> Tensor:
        moved = super().move(tensor, cut, forward, backward)
        operand, key = self._shared_as or (self._position(tensor), None)
        backward = backward if tensor.requires_grad else Move.NOTHING
        nbytes = max(tensor.nbytes, moved.nbytes)
        self._moves.append(Moved(forward, backward, nbytes, operand, key and (key, forward)))
        return moved

    def once(self, owner: Tensor, data: Tensor, key: object, make: Callable[[], Tensor]) -> Tensor:
        self._shared_as = self._position(owner), key
        try:
            return make()
        finally:
            self._shared_as = None

    def drawing_apart(self, device: torch.device) -> AbstractContextManager[None]:
        return nullcontext()


def _on_meta(argument: Any) -> Any:
    return _META if isinstance(argument, torch.device) else argument
