"""Keeps tightfit out of the user's ``torch.compile``, and cuts a compiled model into blocks.

A whole model compiles to one graph, which makes all of its activations at once. So in a recorded
step the model's own Python runs eagerly, and the user's compiler, with all of its options, is
switched on again around each block. Equal blocks share one graph, and the loss can be split.
"""

import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from ._torch_compile import Callback, more_recompiles, passed_over, swap_callback
from .communication.sharding import find_blocks
from .record.tensors import tensors_in
from .runtime.recording import current_recording
from .split import realise_all

Function = Callable[..., Any]


class _Thread(threading.local):
    callback: Callback = None
    """The user's compiler, while the model that it was set on runs between its blocks."""
    starts: "weakref.WeakKeyDictionary[nn.Module, Function] | None" = None


_thread = _Thread()
_blocks: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakKeyDictionary[nn.Module, Function]]" = (
    weakref.WeakKeyDictionary()
)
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


def _blocks_of(module: nn.Module) -> "weakref.WeakKeyDictionary[nn.Module, Function]":
    if module not in _blocks:
        blocks = (
            block for block in find_blocks(module) if next(block.children(), None) is not None
        )
        _blocks[module] = weakref.WeakKeyDictionary({block: _start_for(block) for block in blocks})
    return _blocks[module]


@passed_over
def compiled(callback: Callback, function: Function, *args: Any, **kwargs: Any) -> Any:
    """Call the function as if no part of tightfit had come between it and ``torch.compile``."""
    swap_callback(callback)
    try:
        return function(*args, **kwargs)
    finally:
        swap_callback(None)


def run_model(
    callback: Callback, module: nn.Module, function: Function, args: Any, kwargs: Any, cuts: bool
) -> Any:
    """``function`` is the module's forward, or the call that leads there."""
    if callback is None:
        return function(*args, **kwargs)
    if cuts and current_recording() and (starts := _blocks_of(module)):
        outer = _thread.callback, _thread.starts
        try:
            _thread.callback, _thread.starts = callback, starts
            with more_recompiles(len(starts)):
                return function(*args, **kwargs)
        finally:
            _thread.callback, _thread.starts = outer
    if type(module).forward.__module__.startswith("torch.nn."):
        return compiled(callback, _start_for(module), function, args, kwargs)
    return compiled(callback, function, *args, **kwargs)


def is_cut_out(module: nn.Module) -> bool:
    return _thread.starts is not None and module in _thread.starts


def run_block(module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
    assert _thread.starts is not None
    realise_all(tensors_in((args, kwargs)), "torch.compile")
    return compiled(_thread.callback, _thread.starts[module], function, args, kwargs)
