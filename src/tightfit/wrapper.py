"""The object that stands in for a model's ``forward``."""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .entries import close_entry, open_entry, parts_of
from .options import Options
from .runtime import optimizers
from .runtime.controller import Controller
from .standins import ForwardStandIn, refuse_replicas

# Pickles of a model that has a budget refer to it under this name.
_refuse_replicas = refuse_replicas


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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.controller is None or torch.compiler.is_exporting():
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call_uncompiled)(args, kwargs)
        run = partial(self.__wrapped__, *args, **kwargs)
        return self.controller(self.model, run, args, kwargs, "forward")

    def _call_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        warnings.warn(
            "A model under tightfit runs uncompiled, because torch.compile around it is not "
            "supported yet. Call tightfit.remove(model) to compile it instead.",
            stacklevel=1,
        )
        return self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.controller.options if self.controller else None
        parts = [part for part in self.model.modules() if part in self._parts]
        return BudgetedForward, (self.model, self.inner, options), parts

    def __setstate__(self, parts: list[nn.Module]) -> None:
        self._enter_by(parts)
