"""The ranks that compute a layer together, and the moves of data among them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from .._torch_distributed import functional
from ..record.state import default_generator
from ..split import realise_all
from .cuts import Cut

MOVE_COPIES = 3
"""The most that a move allocates: its input made contiguous, its result, and a copy on the way."""


class Move(Enum):
    NOTHING = auto()
    SUM = auto()
    GATHER = auto()
    SCATTER = auto()
    """Sum, and leave each rank with its part."""
    SLICE = auto()
    GROUP = auto()
    """From a cut with one group to the given one."""
    UNGROUP = auto()


class Group:
    def __init__(self, size: int, rank: int, name: str) -> None:
        """``name`` is that of the process group."""
        self.size, self.rank, self._name = size, rank, name
        self._moved = WeakIdKeyDictionary()

    def move(self, tensor: Tensor, cut: Cut | None, forward: Move, backward: Move) -> Tensor:
        realise_all([tensor], "tensor parallelism")
        moved: Tensor = _Move.apply(tensor, self, cut or Cut(0), forward, backward)  # type: ignore[no-untyped-call]
        return moved

    def once(self, owner: Tensor, data: Tensor, key: object, make: Callable[[], Tensor]) -> Tensor:
        """Layers that read the same tensor share one move, and so one collective in backward."""
        realise_all([data], "tensor parallelism")
        # A leaf's node would keep its own entry alive.
        if data.grad_fn is None or not torch.is_grad_enabled():
            return make()
        known: dict[object, Tensor] = self._moved.setdefault(owner, {})
        if (key := (key, _torch.version(data))) not in known:
            known[key] = make()
        return known[key]

    def drawing_apart(self, device: torch.device) -> AbstractContextManager[None]:
        """The ranks share their random state, but their parts need dropout masks of their own."""
        return _reseeded(device, self.rank)

    def run(self, move: Move, tensor: Tensor, cut: Cut) -> Tensor:
        size, runs = self.size, math.prod(tensor.shape[: cut.dim]) * cut.groups
        match move:
            case Move.NOTHING:
                return tensor
            case Move.SUM:
                return self._all("all_reduce", tensor, "sum")
            case Move.GATHER:
                parts = self._all("all_gather_into_tensor", tensor, size).view(size, runs, -1)
                return parts.transpose(0, 1).reshape(cut.whole_shape(tensor.shape, size))
            case Move.SCATTER:
                parts = tensor.reshape(runs, size, -1).transpose(0, 1)
                own = self._all("reduce_scatter_tensor", parts, "sum", size)
                return own.view(cut.part_shape(tensor.shape, size))
            case Move.SLICE:
                return self.own_part(tensor, cut).clone(memory_format=torch.contiguous_format)
        return self._regrouped(tensor, cut, back=move is Move.UNGROUP)

    def own_part(self, tensor: Tensor, cut: Cut) -> Tensor:
        parts = torch.unflatten(tensor, cut.dim, (cut.groups, self.size, -1))
        return parts.select(cut.dim + 1, self.rank).flatten(cut.dim, cut.dim + 1)

    def _regrouped(self, tensor: Tensor, cut: Cut, back: bool) -> Tensor:
        """Of the pieces in the whole dimension, a rank goes from a run to every ``size``-th."""
        size, count, rank = self.size, cut.groups, self.rank
        targets = [(rank * count + piece) % size for piece in range(count)]
        sources = [(piece * size + rank) // count for piece in range(count)]
        sent, received = ([ranks.count(n) for n in range(size)] for ranks in (targets, sources))
        order = sorted(range(count), key=targets.__getitem__)
        front = tensor.movedim(cut.dim, 0)
        pieces = front.reshape(count, -1)
        if back:
            pieces = self._all("all_to_all_single", pieces, sent, received)
            pieces = torch.stack([pieces[order.index(piece)] for piece in range(count)])
        else:
            pieces = torch.stack([pieces[piece] for piece in order])
            pieces = self._all("all_to_all_single", pieces, received, sent)
        return pieces.view(front.shape).movedim(0, cut.dim)

    def _all(self, collective: str, tensor: Tensor, *args: object) -> Tensor:
        return functional(collective, tensor.contiguous(), *args, self._name)


@contextmanager
def _reseeded(device: torch.device, offset: int) -> Iterator[None]:
    with _torch.unrecorded():
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = default_generator(device)
        state = generator.get_state()
    generator.manual_seed(seed + offset)
    try:
        yield
    finally:
        generator.set_state(state)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: Group, cut: Cut, there: Move, back: Move
    ) -> Tensor:
        moved = group.run(there, tensor, cut)
        ctx.way_back, ctx.reads_only = (group, cut, back, there), True
        ctx.allocated_bytes = (
            MOVE_COPIES * max(tensor.nbytes, moved.nbytes) * (back is not Move.NOTHING)
        )
        return moved.detach()  # A view could not be written in place.

    @staticmethod
    @_torch.hidden_from_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        group, *way = ctx.way_back
        return group.move(gradient, *way), None, None, None, None
