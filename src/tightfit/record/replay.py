"""Runs a recorded operator again. It is the same kernel on the same bytes, so the same bits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from .. import _torch
from .._torch import Storage
from .state import settings
from .tape import Input, Tape
from .tensors import arguments_tensors
from .weights import storage_of_weight


@contextmanager
def replaying(tape: Tape) -> Iterator[None]:
    """The context that ``replay`` needs."""
    with _torch.as_recorded(), settings(tape.settings), torch.no_grad():
        yield


def inputs_of(tape: Tape, index: int) -> list[int]:
    """The values that ``replay`` has to be given: what the operator read, weights aside."""
    return [value for value in tape.ops[index].reads if tape.values[value].weight is None]


def replay(
    tape: Tape, index: int, func: _torch.Operator, given: Sequence[Storage]
) -> list[Storage]:
    op = tape.ops[index]
    remaining = iter(given)
    sources = {
        value: next(remaining)
        if tape.values[value].weight is None
        else storage_of_weight(tape.values[value])
        for value in op.reads
    }

    args = [_build(argument, sources) for argument in op.args]
    kwargs = {name: _build(argument, sources) for name, argument in op.kwargs.items()}
    # No input requires a gradient, so the grad mode only tells kernels what to return.
    with (
        torch.set_grad_enabled(op.grad_enabled),
        op.random.borrowed() if op.random else nullcontext(),
    ):
        tensors = arguments_tensors([func(*args, **kwargs)])
    results = [tensors[position].untyped_storage() for position in op.results]
    for value, storage in zip(op.makes, results, strict=True):
        if storage.nbytes() != tape.values[value].nbytes:
            raise RuntimeError(
                f"Recomputing {func} gave a result of another size than in forward. A global "
                "setting that it depends on has changed; set it before forward and leave it."
            )
    return results


def _build(argument: Any, sources: dict[int, Storage]) -> Any:
    if isinstance(argument, Input):
        return argument.view.on(sources[argument.value])
    return [_build(item, sources) for item in argument] if isinstance(argument, list) else argument
