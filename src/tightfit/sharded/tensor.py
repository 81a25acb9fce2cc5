"""The tensor that stands for all ranks' parts together, and the three ways to read one."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor

from .. import _torch
from .cuts import Cut, Placement
from .group import Group, Move


class Sharded(Tensor):
    """It has the whole shape and no data. Autograd and the recorder see only ``local``."""

    divides_work = True
    local: Tensor
    cut: Cut | None
    """None only for the weight of a layer that is itself replicated."""
    group: Group
    lent: list[tuple[Tensor, int]]
    """For each gathered copy that a view was taken of: a watch on its writes, and their count."""
    use: ClassVar[Callable[[Any, Any, dict[str, Any]], Any]]
    """What a torch function does with one. ``uses.py`` provides it."""

    @classmethod
    def of(cls, local: Tensor, cut: Cut | None, group: Group) -> Self:
        with _torch.without_function_modes():
            shape = cut.whole_shape(local.shape, group.size) if cut else tuple(local.shape)
            wrapper = _torch.tensor_without_data(cls, shape, local.dtype, local.device)
            # A custom Function then leaves its node on the result, by which it can be refused.
            wrapper.requires_grad = local.requires_grad
        wrapper.local, wrapper.cut, wrapper.group = local, cut, group
        wrapper.lent = []
        return wrapper

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return Sharded.use(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        refuse(f"{func}, called from C++ or TorchScript")

    def require_current(self) -> None:
        if any(_torch.version(watch) != count for watch, count in self.lent):
            refuse("a write through a view that needed all of it")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        """Printing on one rank must not wait for the others."""
        return f"Sharded(shape={tuple(self.shape)}, {self.cut}, over {self.group.size} ranks)"


class Weight(Sharded):
    placement: Placement

    @classmethod
    def placed(cls, local: Tensor, placement: Placement, group: Group) -> Self:
        weight = cls.of(local, None if placement.dim is None else Cut(placement.dim), group)
        weight.placement = placement
        return weight


def refuse(user: str) -> NoReturn:
    raise RuntimeError(
        f"A tensor that is divided among tensor-parallel ranks cannot be given to {user}. Give "
        "tightfit.parallelize an example that takes this path too, or pass tensor_ranks=1."
    )


def local_part(item: Any) -> Any:
    return item.local if isinstance(item, Sharded) else item


def whole(item: Any) -> Any:
    """For work that every rank does alike."""
    if not isinstance(item, Sharded):
        return item
    item.require_current()
    if item.cut is None:
        return item.local
    return item.group.move(item.local, item.cut, Move.GATHER, Move.SLICE)


def shared(tensor: Tensor, group: Group) -> Tensor:
    """Whole, for work that the ranks divide. So its gradient is the sum of theirs."""
    data, cut = local_part(tensor), tensor.cut if isinstance(tensor, Sharded) else None
    if cut is None and not (data.requires_grad and torch.is_grad_enabled()):
        return data  # type: ignore[no-any-return]
    moves = (Move.GATHER, Move.SCATTER) if cut else (Move.NOTHING, Move.SUM)
    return group.once(tensor, data, "shared", lambda: group.move(data, cut, *moves))


def part(tensor: Tensor, cut: Cut, group: Group) -> Tensor:
    """This rank's."""
    if isinstance(tensor, Sharded) and tensor.cut == cut:
        return tensor.local
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return group.own_part(whole(tensor), cut)
    data = local_part(tensor)
    return group.once(
        tensor, data, cut, lambda: group.move(whole(tensor), cut, Move.SLICE, Move.GATHER)
    )
