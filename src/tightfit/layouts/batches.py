"""The arguments of one step, and each rank's rows of them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .. import _torch
from ..record.tensors import tensors_in

T = TypeVar("T")


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(example: object) -> "Example":
        if isinstance(example, Mapping):
            parsed = Example((), dict(example))
        elif isinstance(example, tuple | list | Tensor):
            parsed = Example((example,) if isinstance(example, Tensor) else tuple(example), {})
        else:
            raise TypeError(
                f"The example is a {type(example).__name__}. Pass the model's arguments for one "
                "step of all ranks together, as a dict of keyword arguments or a tuple."
            )
        rows_of(parsed)
        return parsed

    @property
    def rows(self) -> int:
        return rows_of(self)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Example":
        mapped: Example = _torch.map_tensors(change, self)
        return mapped


def rows_of(batch: object) -> int:
    rows = next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)
    if not rows:
        raise ValueError(
            "The batch has no rows to divide among the ranks. Its first tensor must have them as "
            "its first dimension."
        )
    return rows


def slice_of(batch: T, index: int, count: int) -> T:
    """Of each tensor that is as long as the first. Other tensors are for all rows alike."""
    rows = rows_of(batch)
    if rows % count:
        raise ValueError(
            f"A batch of {rows} rows cannot be divided evenly among {count} data-parallel ranks. "
            "Pad it, or pass drop_last=True to the data loader."
        )
    own = slice(index * rows // count, (index + 1) * rows // count)
    # A tokenizer's output is a mapping that torch cannot look into.
    known = dict(batch) if isinstance(batch, Mapping) else batch
    sliced: T = _torch.map_tensors(lambda t: t[own] if t.shape[:1] == (rows,) else t, known)
    if rows_of(sliced) * count != rows:
        raise TypeError("The batch cannot be sliced. Put its tensors in dicts, tuples or lists.")
    return sliced
