"""Objects that stand on a module in place of one of its methods.

They are set on the instance, so the class, the names and the ``state_dict`` stay as they are. They
are objects and not closures, so a deep copy or a pickle of the module runs its own weights.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar, Self

from torch import nn

from ._torch import REPLICATE_METHOD


class StandIn:
    method: ClassVar[str]
    inspected: ClassVar[tuple[str, ...]] = (
        *("__name__", "__qualname__", "__code__", "__globals__", "__annotations__"),
        "__closure__",
    )
    """Libraries look at a model's methods through these."""

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None) -> None:
        self.model = model
        self.inner = inner
        """The instance's earlier method, if it had one beside its class's."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.inner or MethodType(getattr(type(self.model), self.method), self.model)

    def __getattr__(self, name: str) -> Any:
        if name in self.inspected:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def attach(self, innermost: bool = False) -> None:
        """With ``innermost``, go beneath another stand-in that is there."""
        present = vars(self.model).get(self.method)
        if innermost and isinstance(present, StandIn):
            self.inner, present.inner = present.inner, self
        else:
            self.inner, vars(self.model)[self.method] = present, self

    def detach(self) -> None:
        """If another library has wrapped it since, it stays in that one's chain."""
        attributes = vars(self.model)
        present = attributes.get(self.method)
        if present is self:
            del attributes[self.method]
            attributes.update({self.method: self.inner} if self.inner else {})
        elif isinstance(present, StandIn) and present.inner is self:
            present.inner = self.inner


class ForwardStandIn(StandIn):
    method = "forward"
    attribute: ClassVar[str]
    """Where the module has it, whatever else comes to be its ``forward``."""

    @classmethod
    def of(cls, model: nn.Module) -> Self | None:
        return vars(model).get(cls.attribute)

    def attach(self, innermost: bool = False) -> None:
        super().attach(innermost)
        vars(self.model).update({self.attribute: self, REPLICATE_METHOD: refuse_replicas})

    def detach(self) -> None:
        super().detach()
        attributes = vars(self.model)
        del attributes[self.attribute]
        if not any(kind.attribute in attributes for kind in ForwardStandIn.__subclasses__()):
            del attributes[REPLICATE_METHOD]


def refuse_replicas() -> None:
    # A replica would share the stand-in, and so run the original's weights.
    raise RuntimeError(
        "A model under tightfit cannot be used in nn.DataParallel. "
        "Make one GPU visible to the process, or call tightfit.remove(model)."
    )
