"""Finds the module and the source line that an operator comes from, by reading the stack."""

import os
import sys
import traceback
from itertools import compress, count
from pathlib import Path
from types import FrameType

import torch
from torch import nn

_LIBRARIES = tuple(
    f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
)
_MODULE_CALL = nn.Module.__call__.__code__


def user_stack_level() -> int:
    """The ``stacklevel`` at which the caller's warning points to the user's own line."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    outside = (not frame.f_code.co_filename.startswith(_LIBRARIES) for frame in frames)
    return next(compress(count(1), outside), 1)


class Locator:
    """Needs no hooks on the model, which would change how some modules run."""

    def __init__(self, model: nn.Module, outermost_frame_id: int) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._outermost = outermost_frame_id

    def locate(self) -> tuple[str, str]:
        """The innermost running module's name, and the innermost line of the user's code."""
        module = source = ""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != self._outermost and not (module and source):
            code = frame.f_code
            if code is _MODULE_CALL:
                module = module or self._names.get(id(frame.f_locals["self"]), "")
            elif not source and not code.co_filename.startswith(_LIBRARIES):
                source = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
            frame = frame.f_back
        return sys.intern(module), sys.intern(source)
