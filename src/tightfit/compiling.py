"""Keeps tightfit out of the user's ``torch.compile``, and cuts a compiled model into blocks.

A whole model compiles to one graph, which makes all of its activations at once. So in a recorded
step the model's own Python runs eagerly, and the user's compiler, with all of its options, is
switched on again around each block. Equal blocks share one graph, and the loss can be split.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ._torch_compile import Callback, is_wrapper, more_recompiles, passed_over, swap_callback
from .communication.sharding import find_blocks
from .record.tensors import tensors_in
from .runtime.recording import current_recording
from .split import realise_all
from .standins import StandIn

Function = Callable[..., Any]

_CHECKPOINT_SWITCH = "gradient_checkpointing"
_starts: dict[object, Function] = {}


def _start(function: Function, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _start_for(module: nn.Module) -> Function:
    """Where Dynamo begins a graph, as it will not in torch's own modules.

    It keeps graphs, and learns which sizes vary, for each code object. So equal modules share one.
    """
    kind = type(module)
    key = kind.__module__, kind.__qualname__, tuple(weight.shape for weight in module.parameters())
    if key not in _starts:
        code = _start.__code__.replace(co_name=f"{kind.__name__}_{len(_starts)}")
        _starts[key] = FunctionType(code, globals())
    return _starts[key]


class _Cut(NamedTuple):
    """It holds no module, so that it does not keep its model alive."""

    modules: tuple[int, ...]
    """The ``id`` of each in the model, to tell when that has changed."""
    starts: "weakref.WeakKeyDictionary[nn.Module, Function]"


_cuts: "weakref.WeakKeyDictionary[nn.Module, _Cut]" = weakref.WeakKeyDictionary()


def blocks_of(model: nn.Module) -> "weakref.WeakKeyDictionary[nn.Module, Function]":
    """None at all, unless they are most of the model. The rest would not be compiled."""
    modules = tuple(map(id, model.modules()))
    if model not in _cuts or _cuts[model].modules != modules:
        blocks = find_blocks(model)
        most = 2 * _weights_in(blocks) >= _weights_in([model])
        starts = {block: _start_for(block) for block in blocks if most}
        _cuts[model] = _Cut(modules, weakref.WeakKeyDictionary(starts))
    return _cuts[model].starts


def _weights_in(modules: Sequence[nn.Module]) -> int:
    return sum(1 for module in modules for _ in module.parameters())


@passed_over
def with_compiler(callback: Callback, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call the function as if no part of tightfit had come between it and ``torch.compile``."""
    swap_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        swap_callback(None)


class _CutForward(StandIn):
    """It is on a block for the length of one forward of the model."""

    method = "forward"

    def __init__(self, block: nn.Module, callback: Callback, start: Function) -> None:
        super().__init__(block, None)
        self._callback, self._start, self._thread = callback, start, threading.get_ident()
        self.has_run = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return self.__wrapped__(*args, **kwargs)
        self.has_run = True
        realise_all(tensors_in((args, kwargs)), "torch.compile")
        # A graph would have torch's checkpoint built in, where an eager step can skip it.
        own = vars(self.model)
        switched_on = {_CHECKPOINT_SWITCH: True} if own.get(_CHECKPOINT_SWITCH) is True else {}
        try:
            own.update(dict.fromkeys(switched_on, False))
            return with_compiler(self._callback, self._start, self.__wrapped__, args, kwargs)
        finally:
            own.update(switched_on)


def run_model(
    callback: Callback, model: nn.Module, function: Function, args: Any, kwargs: Any, cuts: bool
) -> Any:
    """``function`` is the model's forward, or the call that leads there."""
    if callback is not None or is_wrapper(model):
        realise_all(tensors_in((args, kwargs)), "torch.compile")
    if callback is None:
        return function(*args, **kwargs)
    if cuts and current_recording() and blocks_of(model):
        return _run_cut(callback, model, function, args, kwargs)
    if type(model).forward.__module__.startswith("torch.nn."):
        return with_compiler(callback, _start_for(model), function, args, kwargs)
    return with_compiler(callback, function, *args, **kwargs)


def _run_cut(
    callback: Callback, model: nn.Module, function: Function, args: Any, kwargs: Any
) -> Any:
    starts = _cuts[model].starts
    forwards = [_CutForward(block, callback, start) for block, start in starts.items()]
    with ExitStack() as stack:
        stack.enter_context(more_recompiles(len(forwards)))
        for forward in forwards:
            forward.attach()
            stack.callback(forward.detach)
        output = function(*args, **kwargs)
    if not any(forward.has_run for forward in forwards):
        starts.clear()
        warnings.warn(
            f"This step of {type(model).__name__} ran uncompiled, because it called none of the "
            "blocks that tightfit had cut it into. Later steps run as one graph.",
            stacklevel=1,
        )
    return output
