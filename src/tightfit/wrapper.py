"""The object that stands in for a model's ``forward``."""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from ._torch import REPLICATE_METHOD
from .entries import close_entry, open_entry, parts_of
from .options import Options
from .runtime import optimizers
from .runtime.controller import Controller

_ATTRIBUTE = "_tightfit"
# Without __func__, Accelerate would wrap us in a closure, and a deep copy of the model would run
# the original. With it, Accelerate goes around us, and the model's `Entry` manages the call.
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__code__", "__globals__", "__annotations__"),
    *("__func__", "__closure__"),
)


def _refuse_replicas() -> None:
    # A replica would share the wrapper, and so run the original's weights.
    raise RuntimeError(
        "A model under tightfit cannot be used in nn.DataParallel. "
        "Make one GPU visible to the process, or call tightfit.remove(model)."
    )


class BudgetedForward:
    """Set on the instance, so the class, the names and the ``state_dict`` stay as they are.

    It is an object and not a closure, so a deep copy or a pickle of the model gets its own
    wrapper around its own weights.
    """

    def __init__(
        self, model: nn.Module, inner: Callable[..., Any] | None, options: Options | None
    ) -> None:
        self.model = model
        self._inner = inner
        """The instance's earlier ``forward``, if it had one beside its class's."""
        self.controller: Controller | None = None
        self._parts: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.use(Controller(options) if options else None)

    @staticmethod
    def of(model: nn.Module) -> "BudgetedForward | None":
        return vars(model).get(_ATTRIBUTE)

    @staticmethod
    def within(model: nn.Module) -> "list[BudgetedForward]":
        """Those with a budget, outermost first. Adapters wrap a model that may have one."""
        found = (BudgetedForward.of(module) for module in model.modules())
        return [wrapper for wrapper in found if wrapper and wrapper.controller]

    @staticmethod
    def install(model: nn.Module) -> "BudgetedForward":
        wrapper = BudgetedForward.of(model)
        if wrapper is None:
            wrapper = BudgetedForward(model, vars(model).get("forward"), None)
            vars(model).update({"forward": wrapper, _ATTRIBUTE: wrapper})
            vars(model)[REPLICATE_METHOD] = _refuse_replicas
        wrapper._enter_by(list(parts_of(model)))
        return wrapper

    def uninstall(self) -> None:
        self.use(None)
        self._enter_by([])
        attributes = vars(self.model)
        del attributes[_ATTRIBUTE], attributes[REPLICATE_METHOD]
        # If another library has wrapped us since, we stay in its chain and do nothing.
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self._inner is not None:
                attributes["forward"] = self._inner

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

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._inner or MethodType(type(self.model).forward, self.model)

    def __getattr__(self, name: str) -> Any:
        # Libraries inspect a model's forward through these.
        if name in _FUNCTION_ATTRIBUTES:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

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
        return BudgetedForward, (self.model, self._inner, options), parts

    def __setstate__(self, parts: list[nn.Module]) -> None:
        self._enter_by(parts)
