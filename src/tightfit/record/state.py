"""Global state that decides an operator's bits: random generators and numeric settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import backends

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _flag(owner: object, name: str) -> _Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_SETTINGS: tuple[_Setting, ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    _flag(backends.mkldnn, "enabled"),
    _flag(backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
    _flag(backends.mkldnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    _flag(backends.cudnn, "enabled"),
    _flag(backends.cudnn, "benchmark"),
    _flag(backends.cudnn, "deterministic"),
    _flag(backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    _flag(backends.cuda.matmul, "fp32_precision"),
    _flag(backends.cuda.matmul, "allow_fp16_accumulation"),
    _flag(backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _flag(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
)

Settings = tuple[Any, ...]


def current_settings() -> Settings:
    return tuple([get() for get, _ in _SETTINGS])


@contextmanager
def settings(wanted: Settings) -> Iterator[None]:
    changed = [
        (put, now, then)
        for (_, put), now, then in zip(_SETTINGS, current_settings(), wanted, strict=True)
        if now != then
    ]
    try:
        for put, _, then in changed:
            put(then)
        yield
    finally:
        for put, now, _ in changed:
            put(now)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


class RandomState:
    """A generator's state at one moment."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._state = generator.get_state()

    def restore(self) -> None:
        self._generator.set_state(self._state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Draw the same numbers again, and leave the generator as it is now."""
        generator = self._generator
        if generator.device.type == "cuda":
            # Setting the generator's own state would make cuDNN reseed its RNN dropout.
            back = partial(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state().set_state(self._state))
        else:
            back = partial(generator.set_state, generator.get_state())
            self.restore()
        try:
            yield
        finally:
            back()
