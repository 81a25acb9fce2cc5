"""Puts marks on modules and functions."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import _torch
from ..graph import Pin
from ..record.marks import Mark
from ..record.tensors import tensors_in
from ..standins import ForwardStandIn
from .blocks import block

Key = tuple[str, str]
"""The function that set a mark, and the module's name in the one that this function was given."""


class MarkedForward(ForwardStandIn):
    attribute = "_tightfit_marks"

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None) -> None:
        super().__init__(model, inner)
        self.marks: dict[Key, Mark] = {}
        """Outermost first."""
        self.unused: list[Callable[[], object]] = []
        """What to call off when it first runs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._call_off()
        # Dynamo cannot trace the making of a bound method.
        forward = self.inner or partial(type(self.model).forward, self.model)
        return _run(list(self.marks.values()), forward, self.model, args, kwargs)

    def detach(self) -> None:
        super().detach()
        self._call_off()

    def _call_off(self) -> None:
        while self.unused:
            self.unused.pop()()

    def __reduce__(self) -> tuple[Any, ...]:
        return MarkedForward, (self.model, self.inner), {"marks": self.marks}


def set_mark(module: nn.Module, key: Key, mark: Mark | None) -> None:
    """Replace the mark that the module has under this key."""
    wrapper = MarkedForward.of(module)
    if wrapper is None and mark is not None:
        wrapper = MarkedForward(module, None)
        wrapper.attach(innermost=True)
    if wrapper is not None:
        marks = {other: kept for other, kept in wrapper.marks.items() if other != key}
        marks |= {key: mark} if mark else {}
        wrapper.marks = dict(sorted(marks.items(), key=_depth))
        if not marks:
            wrapper.detach()


def set_marks_within(root: nn.Module, setter: str, marks: Mapping[nn.Module, Mark]) -> None:
    """Replace all that an earlier call of ``setter`` for this root has put on its submodules."""
    for name, module in list(root.named_modules())[1:]:
        set_mark(module, (setter, name), marks.get(module))


def warn_if_dropped_unused(sequence: nn.Sequential) -> None:
    """A slice of a ``Sequential`` is a new module. It shows by dying while its layers live on."""
    wrapper = MarkedForward.of(sequence)
    assert wrapper is not None
    finalizer = weakref.finalize(wrapper, _warn_of_slice, weakref.ref(sequence[0]))
    finalizer.atexit = False
    wrapper.unused.append(finalizer.detach)


def _warn_of_slice(layer: "weakref.ref[nn.Module]") -> None:
    if layer() is not None:
        warnings.warn(
            "A Sequential that was given to tightfit.checkpoint or tightfit.offload is gone "
            "without having run, so that had no effect. A slice is a new module: pass "
            "list(model[:4]) to take each layer, or put the slice into the model.",
            stacklevel=1,
        )


def clear_marks(modules: Iterable[nn.Module]) -> None:
    for wrapper in filter(None, map(MarkedForward.of, modules)):
        wrapper.marks = {}
        wrapper.detach()


def marked_function(function: Callable[..., Any], mark: Mark) -> Callable[..., Any]:
    owner = getattr(function, "__self__", None)

    @wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return _run([mark], function, owner if isinstance(owner, nn.Module) else None, args, kwargs)

    return marked


def _depth(entry: tuple[Key, Mark]) -> int:
    """Offloading everything takes what a checkpoint stores. The rest take from what it drops."""
    (_, name), mark = entry
    return 3 if name else 0 if mark.results is Pin.OFFLOAD else 2 if mark.linear else 1


def _run(
    marks: Sequence[Mark],
    function: Callable[..., Any],
    module: nn.Module | None,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    if not (marks and torch.is_grad_enabled()) or torch.compiler.is_exporting():
        return function(*args, **kwargs)
    plain = len(marks) == 1 and marks[0].recompute and marks[0].only_recomputes
    if plain and torch.compiler.is_compiling():
        # The compiler has a recompute of its own, and takes this call as a request for it.
        options: Any = {"context_fn": marks[0].context_fn} if marks[0].context_fn else {}
        return checkpoint(partial(function, **kwargs), *args, use_reentrant=False, **options)
    return _record(marks, module, function, *args, **kwargs)


@_torch.never_compiled
def _record(
    marks: Sequence[Mark], module: nn.Module | None, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    inputs = tensors_in((args, kwargs))
    with ExitStack() as stack:
        for mark in marks:
            stack.enter_context(block(mark, inputs, module))
        return function(*args, **kwargs)
