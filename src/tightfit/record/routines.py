"""Functions of our own that stand on the tape as one replayable operator."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from .. import _torch

NAMESPACE = "split"


@runtime_checkable
class _Recording(Protocol):
    def record_routine(self, routine: "Routine", args: tuple[Any, ...]) -> Any: ...


class Routine:
    """It must give the same bits again, return only new tensors, and write to none of its inputs.

    Only its tensors and ints tell one call's cost from another's.
    """

    def __init__(self, name: str, function: Callable[..., Any], random: bool = False) -> None:
        self.name = f"{NAMESPACE}.{name}"
        """How generated code refers to it."""
        self.random = random
        self._function = function

    def __call__(self, *args: Any) -> Any:
        mode = _torch.innermost_mode()
        if not isinstance(mode, _Recording):
            return self._function(*args)
        with _torch.outside_innermost_mode(), _torch.without_function_modes():
            return mode.record_routine(self, args)
