"""Tensors taken apart into a storage and a view of it, and put together again."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from .._torch_distributed import local_of

PLAIN_TYPES: set[type] = {Tensor, torch.nn.Parameter}


class View(NamedTuple):
    """How a tensor looks at its storage."""

    dtype: torch.dtype
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    conj: bool
    neg: bool

    @staticmethod
    def of(tensor: Tensor) -> "View":
        offset, conj, neg = int(tensor.storage_offset()), tensor.is_conj(), tensor.is_neg()
        return View(tensor.dtype, offset, tensor.shape, tensor.stride(), conj, neg)

    def on(self, storage: Storage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.size, self.stride)
        if self.conj or self.neg:
            _torch.set_lazy_bits(tensor, self.conj, self.neg)
        return tensor


def as_bytes(storage: Storage) -> Tensor:
    return View(torch.uint8, 0, (storage.nbytes(),), (1,), False, False).on(storage)


def watch_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares this one's count of writes."""
    watch = tensor.detach()
    watch.data = _nothing(tensor.device)
    return watch


@cache
def _nothing(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage and a ``View`` say everything about the tensor."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and _torch.has_storage(tensor)
    )


def is_weight(tensor: Tensor) -> bool:
    """Whether it is a parameter or a view of one."""
    return isinstance(_torch.base_of(tensor), torch.nn.Parameter)


def extent(tensor: Tensor) -> range:
    """The bytes of its storage that a plain tensor reaches, from its first to its last."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    if not tensor.numel():
        return range(start, start)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return range(start, start + (1 + sum((n - 1) * step for n, step in steps)) * tensor.itemsize)


def size_of(tensor: Tensor) -> int:
    """Its bytes on this rank."""
    if type(tensor) not in PLAIN_TYPES:
        tensor = local_of(tensor)
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize


def bytes_on(device: torch.device, items: Iterable[object]) -> int:
    return sum(
        size_of(item) for item in items if isinstance(item, Tensor) and item.device == device
    )


def arguments_tensors(arguments: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which nest at most one list deep."""
    found = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += [item for item in argument if isinstance(item, Tensor)]
    return found


def differentiable(items: Iterable[object]) -> list[Tensor]:
    return [item for item in items if isinstance(item, Tensor) and item.grad_fn is not None]


def leaves(root: object) -> list[object]:
    """The leaves of a model's inputs or outputs: nested sequences, mappings and dataclasses."""
    found, pending, seen = [], [root], set()
    while pending:
        item = pending.pop()
        children: Iterable[object]
        if isinstance(item, Mapping):
            children = item.values()
        elif isinstance(item, list | tuple):
            children = item
        elif is_dataclass(item) and not isinstance(item, type):
            children = [getattr(item, field.name, None) for field in fields(item)]
        else:
            found.append(item)
            continue
        if id(item) not in seen:
            seen.add(id(item))
            pending += children
    return found


def tensors_in(root: object) -> list[Tensor]:
    """The tensors among those leaves, first to last."""
    return [item for item in reversed(leaves(root)) if isinstance(item, Tensor)]
