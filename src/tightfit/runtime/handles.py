"""What autograd holds in place of the tensors that it saves."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from .. import _torch
from .._torch import Storage
from ..record.tape import Save
from .holdings import Served


class Source(Protocol):
    def storage_for(self, handle: "Handle") -> Storage: ...


class Packed(Protocol):
    def unpack(self) -> Tensor: ...


class Handle(Served):
    """Stands for a tensor that forward made. It can be unpacked any number of times."""

    __slots__ = ("save", "source", "stage")

    def __init__(self, source: Source, save: Save) -> None:
        super().__init__()
        self.source = source
        self.save = save
        self.stage: int | None = None

    def unpack(self) -> Tensor:
        save = self.save
        check_version(save.watch, save.version, save.view.size)
        storage = self.source.storage_for(self) if save.cell.pinned is None else save.cell.pinned
        with _torch.unrecorded():
            return save.view.on(storage)


class Kept:
    """Holds a weight, an input or an exotic tensor just as eager does."""

    __slots__ = ("_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        # A result that held its own node would never be freed.
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = _torch.version(tensor)

    def unpack(self) -> Tensor:
        check_version(self._tensor, self._version, None)
        return self._tensor


class Wrapped:
    """A DTensor, of which only the local part has to be stored."""

    __slots__ = ("_local", "_wrap")

    def __init__(self, local: Packed, wrap: Callable[[Tensor], Tensor]) -> None:
        self._local, self._wrap = local, wrap

    def unpack(self) -> Tensor:
        return self._wrap(self._local.unpack())


@_torch.hidden_from_dynamo
def unpack(handle: Packed) -> Tensor:
    return handle.unpack()


def check_version(watch: Tensor, saved_version: int, size: tuple[int, ...] | None) -> None:
    version = _torch.version(watch)
    if version != saved_version:
        shape = list(watch.shape if size is None else size)
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {shape} is at version {version}, but autograd saved "
            f"version {saved_version}. Make that operation out of place."
        )
