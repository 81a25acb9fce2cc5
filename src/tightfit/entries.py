"""The ways into a model beside its ``forward``, which have to lead to the same budget.

A training loop may call the model's parts, as in ``model.decoder(model.encoder(x))``. And a library
may put a ``forward`` of its own around ours, which does work outside ours or never calls it.
"""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from . import _torch, compiling
from ._torch_compile import Callback, passed_over, swap_callback
from .runtime.controller import Controller

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Owner(Protocol):
    model: nn.Module
    controller: Controller | None


def parts_of(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and its submodules that have submodules, down to the items of lists.

    Hardly any loop calls what lies deeper, and every entry costs each call a little time.
    """
    pending, seen = [(model, True)], set()
    while pending:
        module, descends = pending.pop()
        children = list(module.children())
        # A replica would share an entry, and so run the original's weights.
        if module in seen or isinstance(module, torch.jit.ScriptModule | nn.DataParallel):
            continue
        seen.add(module)
        if children or module is model:
            yield module
        if descends or isinstance(module, nn.ModuleList | nn.ModuleDict):
            pending += [(child, not isinstance(module, _LISTS)) for child in children]


class Entry:
    """Stands on a module in place of the method through which it is called."""

    def __init__(self, module: nn.Module, owner: Owner) -> None:
        # Without these, `module.compile()` would trace into the entry.
        self.__name__, self.__code__ = _torch.CALL_METHOD, Entry.__call__.__code__
        self._module, self.owner = module, weakref.ref(owner)
        self.displaced: Entry | None = None
        """That of a larger model, which this module is a part of."""
        self._key, self._is_root = object(), module is owner.model

    @passed_over
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _plain_call(self._module)(*args, **kwargs)
        callback = swap_callback(None)
        try:
            if self._is_root:
                _check_for_copy(self._module, sys._getframe(1))
            return self._enter(callback, args, kwargs)
        finally:
            swap_callback(callback)

    def _enter(self, callback: Callback, args: Any, kwargs: dict[str, Any]) -> Any:
        module, owner = self._module, self.owner()
        call = _plain_call(module)
        if owner is None or owner.controller is None or vars(module).get("forward") is owner:
            return compiling.with_compiler(callback, call, *args, **kwargs)
        cuts = callback is not None and owner.controller.options.split
        # Most parts have no blocks of their own, which spares a walk over the whole model.
        cuts = cuts and bool(compiling.blocks_of(module))
        cuts = cuts and module not in compiling.blocks_of(owner.model)
        run = partial(compiling.run_model, callback, module, call, args, kwargs, cuts)
        if module is not owner.model and _is_borrowed():
            return run()
        return owner.controller(owner.model, run, args, kwargs, self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a part is plain, unless it comes with a copy of the whole model."""
        if (owner := self.owner()) and owner.model is self._module:
            return Entry, (self._module, owner)
        return partial, (getattr(type(self._module), _torch.CALL_METHOD), self._module)


def _check_for_copy(module: nn.Module, caller: FrameType) -> None:
    """A shallow copy has the original's entry and forward, and so runs the original's parts."""
    called = caller.f_locals["self"] if caller.f_code is nn.Module.__call__.__code__ else module
    if called is module or list(called.children()) == list(module.children()):
        return
    message = (
        "A shallow copy of a model with a budget runs the original, and not its own changed "
        "submodules. Call tightfit.apply only after making the copy."
    )
    if _layers_of(called) != _layers_of(module):
        raise RuntimeError(message)
    # The same layers in other wrappers, as from Accelerate's regional compilation, train alike.
    warnings.warn(message, stacklevel=1)


def _layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if next(module.children(), None) is None]


def _is_borrowed() -> bool:
    """Whether a checkpoint may be running the part. It has to see the same saves both times."""
    hooked = _torch.innermost_saved_tensor_hooks() is not None
    return hooked or _torch.backward_id() >= 0


def _plain_call(module: nn.Module) -> Callable[..., Any]:
    return partial(getattr(type(module), _torch.CALL_METHOD), module)


def open_entry(module: nn.Module, owner: Owner) -> None:
    entry = vars(module).get(_torch.CALL_METHOD)
    other = entry.owner() if isinstance(entry, Entry) else None
    # A part that has a budget of its own keeps it.
    if other is not owner and (other is None or other.model is not module):
        vars(module)[_torch.CALL_METHOD] = opened = Entry(module, owner)
        opened.displaced = entry if other else None


def close_entry(module: nn.Module, owner: Owner) -> None:
    above, entry = None, vars(module).get(_torch.CALL_METHOD)
    while isinstance(entry, Entry) and entry.owner() is not owner:
        above, entry = entry, entry.displaced
    if not isinstance(entry, Entry):
        return
    if above:
        above.displaced = entry.displaced
    elif entry.displaced:
        vars(module)[_torch.CALL_METHOD] = entry.displaced
    else:
        del vars(module)[_torch.CALL_METHOD]
