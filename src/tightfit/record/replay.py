"""Runs a recorded operator again. It is the same kernel on the same bytes, so the same bits."""

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from .. import _torch
from .._torch import Storage
from ..graph import ancestry
from .operators import facts_of
from .state import settings
from .tape import Input, Tape, TapeOp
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
    if op.context is None:
        return _replay(tape, op, func, given)
    with op.context.entered(), replaying(tape):
        return _replay(tape, op, func, given)


def rebuild(
    tape: Tape,
    wanted: Collection[int],
    made: dict[int, Storage],
    stored: Callable[[int], Storage],
    present: Container[int],
    keeps: Callable[[int], bool] = lambda _: False,
    run: Callable[..., list[Storage]] | None = None,
) -> None:
    """Put ``wanted`` into ``made``, replaying from the values that are ``present``.

    Those come from ``made`` or ``stored``. Any other value leaves ``made`` after its last read,
    unless ``keeps`` asks for it. ``run`` replays in place of ``replay``, as generated code does.
    """
    chain = ancestry(tape.ops, tape.values, wanted, present)
    last_read = {value: index for index in chain for value in tape.ops[index].reads}
    for index in chain:
        op = tape.ops[index]
        given = {v: made[v] if v in made else stored(v) for v in inputs_of(tape, index)}
        done = [
            value
            for value in (*given, *op.makes)
            if last_read.get(value, index) == index and value not in wanted and not keeps(value)
        ]
        if (target := op.overwrites) is not None and (target not in done or target in present):
            given[target] = given[target].clone()
        storages = list(given.values())
        storages = run(index, op.func, *storages) if run else replay(tape, index, op.func, storages)
        made.update(zip(op.makes, storages, strict=True))
        del given, storages
        for value in done:
            made.pop(value, None)


def _replay(
    tape: Tape, op: TapeOp, func: _torch.Operator, given: Sequence[Storage]
) -> list[Storage]:
    remaining = iter(given)
    sources = {
        value: next(remaining)
        if tape.values[value].weight is None
        else storage_of_weight(tape.values[value])
        for value in op.reads
    }
    for storage in sources.values() if facts_of(op.func).shy else ():
        _torch.disarm(storage)

    args = [_build(argument, sources) for argument in op.args]
    kwargs = {name: _build(argument, sources) for name, argument in op.kwargs.items()}
    # No input requires a gradient, so the grad mode only tells kernels what to return.
    with (
        torch.set_grad_enabled(op.grad_enabled),
        op.random.borrowed() if op.random else nullcontext(),
    ):
        result = op.context.call(func, args, kwargs) if op.context else func(*args, **kwargs)
    tensors = arguments_tensors([result])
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
