"""The object that stands in for a model's ``forward``."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from . import compiling
from ._torch_compile import Callback, passed_over, swap_callback, taken_apart
from .entries import close_entry, open_entry, parts_of
from .options import Options
from .runtime import optimizers
from .runtime.controller import Controller
from .standins import ForwardStandIn, refuse_replicas

# Pickles of a model that has a budget refer to it under this name.
_refuse_replicas = refuse_replicas

_GRAPH_BREAK = (
    "tightfit has to run outside the graph. With fullgraph=True, compile the module that has the "
    "budget, and not a function around it."
)


class BudgetedForward(ForwardStandIn):
    attribute = "_tightfit"
    # Without __func__, Accelerate would wrap us in a closure, and a deep copy of the model would
    # run the original. With it, Accelerate goes around us, and the model's `Entry` takes the call.
    inspected = (*ForwardStandIn.inspected, "__func__")

    def __init__(
        self, model: nn.Module, inner: Callable[..., Any] | None, options: Options | None
    ) -> None:
        super().__init__(model, inner)
        self.controller: Controller | None = None
        self._parts: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._inspected: object = None
        self._compiled: tuple[Any, Any] | None = None
        self.use(Controller(options) if options else None)

    @staticmethod
    def within(model: nn.Module) -> "list[BudgetedForward]":
        """Those with a budget, outermost first. Adapters wrap a model that may have one."""
        found = (BudgetedForward.of(module) for module in model.modules())
        return [wrapper for wrapper in found if wrapper and wrapper.controller]

    @staticmethod
    def install(model: nn.Module) -> "BudgetedForward":
        wrapper = BudgetedForward.of(model)
        if wrapper is None:
            wrapper = BudgetedForward(model, None, None)
            wrapper.attach()
        wrapper._enter_by(list(parts_of(model)))
        return wrapper

    def uninstall(self) -> None:
        self.use(None)
        self._enter_by([])
        self.detach()

    def use(self, controller: Controller | None) -> None:
        if self.controller:
            optimizers.unwatch(self.controller)
        self.controller = controller
        if controller:
            optimizers.watch(controller, self.model)

    def _enter_by(self, parts: list[nn.Module]) -> None:
        for part in set(self._parts) - set(parts):
            close_entry(part, self)
        self._parts = weakref.WeakSet(parts)
        for part in parts:
            open_entry(part, self)

    @passed_over
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if self.controller and torch.is_grad_enabled() and not torch.compiler.is_exporting():
                outside = torch.compiler.disable(_call, recursive=False, reason=_GRAPH_BREAK)
                return outside(self, args, kwargs)
            # Dynamo cannot trace the making of a bound method.
            return (self.inner or partial(type(self.model).forward, self.model))(*args, **kwargs)
        callback = swap_callback(None)
        try:
            if self.inner is not None and (inner := self._compiled_inner()):
                within_compile, forward = inner
                return within_compile(self, forward, args, kwargs)
            return self._manage(callback, self.__wrapped__, args, kwargs)
        finally:
            swap_callback(callback)

    def _compiled_inner(self) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        """After ``model.forward = torch.compile(model.forward)``, the compiler goes around us."""
        if self._inspected is not self.inner:
            self._inspected, self._compiled = self.inner, None
            if found := taken_apart(self.inner):
                compile_alike, forward = found
                self._compiled = compile_alike(_within_compile), forward
        return self._compiled

    def _manage(self, callback: Callback, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        controller = None if torch.compiler.is_exporting() else self.controller
        cuts = controller is not None and controller.options.split
        run = partial(compiling.run_model, callback, self.model, forward, args, kwargs, cuts)
        return controller(self.model, run, args, kwargs, "forward") if controller else run()

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.controller.options if self.controller else None
        parts = [part for part in self.model.modules() if part in self._parts]
        return BudgetedForward, (self.model, self.inner, options), parts

    def __setstate__(self, parts: list[nn.Module]) -> None:
        self._enter_by(parts)


def _call(wrapper: BudgetedForward, args: Any, kwargs: dict[str, Any]) -> Any:
    return wrapper(*args, **kwargs)


@passed_over
def _within_compile(wrapper: BudgetedForward, forward: Any, args: Any, kwargs: Any) -> Any:
    callback = swap_callback(None)
    try:
        return wrapper._manage(callback, forward, args, kwargs)
    finally:
        swap_callback(callback)
