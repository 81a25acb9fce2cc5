"""Runs code as a marked block: in the recording that there is, or in one of its own."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from .. import _torch
from .._torch_distributed import is_running
from ..record.contexts import Context, RecomputeContext
from ..record.marks import Mark, Rule
from ..runtime.controller import require_supported
from ..runtime.recording import current_recording
from .call import manual_call
from .rules import SelectiveRule
from .units import following_units


class _Thread(threading.local):
    suspended = False


_thread = _Thread()


@contextmanager
def marks_suspended() -> Iterator[None]:
    """Marked code runs plainly on this thread."""
    before, _thread.suspended = _thread.suspended, True
    try:
        yield
    finally:
        _thread.suspended = before


@contextmanager
def block(mark: Mark, inputs: list[Tensor], module: nn.Module | None = None) -> Iterator[None]:
    """It empties ``inputs``, so as not to keep them alive. ``module`` is the one that runs."""
    recording = current_recording()
    trains = torch.is_grad_enabled() and _torch.hooks_allowed() and not _torch.is_tracing()
    weight = next(module.parameters(), None) if module is not None else None
    device = None if recording or not trains else _device_of([*inputs, weight])
    if not trains or _thread.suspended or (device and device.type == "meta"):
        inputs.clear()
        yield
        return
    mark, forward_context, recompute_context = _with_contexts(mark)
    with ExitStack() as stack:
        if recording is None:
            assert device is not None
            require_supported(device)
            recording = stack.enter_context(manual_call(mark, inputs, device))
            if module is not None and is_running():
                stack.enter_context(following_units(module, recording.recorder))
        else:
            inputs.clear()
            # Inside torch's checkpoint, a block has to hide its saves in both of that one's runs.
            if not recording.has_the_hooks():
                stack.enter_context(recording.hooks())
        stack.enter_context(recording.recorder.marked(mark, recompute_context))
        if forward_context:
            stack.enter_context(forward_context)
        yield


def _device_of(tensors: list[Tensor | None]) -> torch.device:
    devices = [tensor.device for tensor in tensors if tensor is not None]
    if not devices and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _with_contexts(mark: Mark) -> tuple[Mark, Context | None, RecomputeContext | None]:
    if mark.context_fn is None:
        return mark, None, None
    pair = mark.context_fn()
    if not (
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and all(isinstance(context, AbstractContextManager) for context in pair)
    ):
        raise TypeError(
            f"context_fn returned {pair!r:.60}. It has to return two context managers, one for "
            "forward and one for recompute."
        )
    # torch's selective contexts cache results by themselves, so only their policy is taken.
    if policy := _torch.selective_policy(pair[0]):
        rules: tuple[Rule, ...] = *mark.rules, SelectiveRule(policy)
        return replace(mark, rules=rules, pins_matmuls=True), None, None
    return mark, pair[0], RecomputeContext(pair[1], mark.context_fn)
