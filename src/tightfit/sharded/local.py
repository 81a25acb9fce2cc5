"""What stands on a model's modules so that its code runs on this rank's parts of the weights."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._torch_compile import passed_over, swap_callback
from ..record.tensors import leaves
from ..standins import ForwardStandIn
from .cuts import Cut, Placement
from .group import Group, Move
from .tensor import Sharded, Weight, local_part, whole


class Slot(NamedTuple):
    """Where a module has a weight."""

    module: nn.Module
    name: str
    placement: Placement | None


class LocalForward(ForwardStandIn):
    """While its unit runs, each of the unit's DTensors is hidden behind this rank's part."""

    attribute = "_tightfit_local"

    def __init__(self, model: nn.Module, slots: Sequence[Slot], group: Group, root: bool) -> None:
        super().__init__(model, None)
        self._slots, self._group, self._root = slots, group, root

    @passed_over
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._uncompiled(args, kwargs)
        callback = swap_callback(None)
        try:
            return self._uncompiled(args, kwargs) if callback else self._run(args, kwargs)
        finally:
            swap_callback(callback)

    @_torch.never_compiled
    def _uncompiled(self, args: Any, kwargs: dict[str, Any]) -> Any:
        warnings.warn(
            "A model that parallelize has divided among tensor-parallel ranks runs uncompiled. "
            "Pass tensor_ranks=1 to parallelize in order to compile it.",
            stacklevel=1,
        )
        return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        slots = [slot for slot in self._slots if slot.name not in vars(slot.module)]
        parts: dict[int, Tensor] = {}
        try:
            for module, name, placement in slots:
                weight = getattr(module, name)
                if id(weight) not in parts:
                    local = weight.to_local()
                    parts[id(weight)] = (
                        Weight.placed(local, placement, self._group) if placement else local
                    )
                vars(module)[name] = parts[id(weight)]
            output = self.__wrapped__(*args, **kwargs)
        finally:
            for module, name, _ in slots:
                vars(module).pop(name, None)
        # Beside a loss, logits stay divided until somebody reads them.
        return _changed(whole, output) if self._root and not has_loss(output) else output


def has_loss(output: object) -> bool:
    tensors = (local_part(item) for item in leaves(output) if isinstance(item, Tensor))
    return any(tensor.numel() == 1 and tensor.requires_grad for tensor in tensors)


def _changed(change: Callable[[Tensor], Tensor], nested: Any) -> Any:
    divided = any(isinstance(item, Sharded) for item in leaves(nested))
    return _torch.map_tensors(change, nested) if divided else nested


def _is_view(item: object) -> bool:
    data = local_part(item)
    return type(data) is Tensor and data.requires_grad and _torch.base_of(data) is not data


class Crossing:
    """Hooks around FSDP2's own, for the tensors that enter and leave a unit."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._cuts: list[Cut | None] = []

    @_torch.hidden_from_dynamo
    def before(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """FSDP2 puts the inputs through a custom Function, so it has to get the local parts."""

        def strip(tensor: Tensor) -> Tensor:
            self._cuts.append(tensor.cut if isinstance(tensor, Sharded) else None)
            return local_part(tensor) if self._cuts[-1] else tensor

        self._cuts = []
        return _changed(strip, (args, kwargs))

    @_torch.hidden_from_dynamo
    def after(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        def wrap(tensor: Tensor) -> Tensor:
            return Sharded.of(tensor, cut, self._group) if (cut := next(cuts)) else tensor

        cuts = iter(self._cuts)
        return _torch.map_tensors(wrap, (args, kwargs)) if any(self._cuts) else None

    @_torch.hidden_from_dynamo
    def leaving(self, _: nn.Module, __: Any, output: Any) -> Any:
        """A write to a view would drop the hook with which FSDP2 gathers for backward."""

        def own(tensor: Tensor) -> Tensor:
            if not _is_view(tensor):
                return tensor
            data = self._group.move(local_part(tensor), None, Move.NOTHING, Move.NOTHING)
            return (
                Sharded.of(data, tensor.cut, self._group) if isinstance(tensor, Sharded) else data
            )

        return _torch.map_tensors(own, output) if any(map(_is_view, leaves(output))) else None
