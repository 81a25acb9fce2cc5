"""Refuses to show a gradient that a chunked result went around.

A loss taken in chunks leads straight to the region's inputs. The tensors in between can still be
read and differentiated, but a hook on one of them would never see that loss.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..record.tensors import PLAIN_TYPES
from .nodes import reachable


def observed_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments whose gradient the call asks for."""
    if name in ("retain_grad", "register_hook"):
        return reachable(args[:1])
    if name in ("grad", "backward"):
        return reachable((args[1:2] if name == "grad" else (), kwargs.get("inputs")))
    return []


def refuse() -> None:
    raise RuntimeError(
        "A result was computed from this tensor in chunks, so its whole gradient never exists. "
        "Call retain_grad() or register_hook() before computing the loss, raise the budget, or "
        "pass split=False."
    )


class Bypassed(Tensor):
    """Such a tensor once it is real. In every other way it is a plain one, as are its results."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        observed = observed_by(getattr(func, "__name__", ""), args, kwargs)
        if any(isinstance(item, Bypassed) for item in observed):
            refuse()
        own = [item for item in reachable((args, kwargs)) if isinstance(item, Bypassed)]
        # A copy or a pickle must not come out as this class.
        for tensor in own:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        try:
            return func(*args, **kwargs)
        finally:
            for tensor in own:
                tensor.__class__ = Bypassed


PLAIN_TYPES.add(Bypassed)
