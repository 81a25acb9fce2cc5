"""What the nodes of one forward call share, and the questions that they ask of the runtime."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from .. import _torch
from .._torch import Storage
from ..graph import Extent, Source
from .nodes import Node


class Policy(Protocol):
    def defers(self, source: Source, nbytes: int) -> bool:
        """Whether a result of this size should wait, in case its region has to be split."""

    def ties(self, source: Source, nbytes: int) -> bool:
        """Whether the uses of an embedding of this size should share one gradient buffer."""

    def chunk_rows(self, sources: Sequence[Source], extent: Extent, repeats: bool) -> int | None:
        """The rows in a chunk, or None to run the region as the user wrote it."""

    def splits(
        self,
        sources: Sequence[Source],
        extent: Extent,
        chunk_rows: int,
        repeats: bool,
        epsilon: float,
    ) -> None:
        """The region is about to run in chunks. ``epsilon`` is that of its coarsest type."""

    def stays_deferred(self, sources: Sequence[Source], nbytes: int, already_split: bool) -> bool:
        """Whether the model's caller cannot be given this result as a real tensor."""

    def make_room(self, nbytes: int, cause: str) -> None:
        """Deferred tensors of this size are about to be made whole."""

    def hand_over(self, storage: Storage) -> None:
        """The storage has become a gradient."""


class Scope:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.nodes: weakref.WeakSet[Node] = weakref.WeakSet()
        self.hooks: tuple[Any, Any] | None = None
        """The call's saved-tensor hooks, until its forward ends."""

    def in_force(self) -> bool:
        """Whether a region may be made here.

        Not under another's hooks: a checkpoint runs its function again, and has to see the same
        operators. Not in a custom Function either, which may want raw pointers.
        """
        top, own = _torch.innermost_saved_tensor_hooks(), self.hooks
        ours = top is None or (own is not None and top[0] is own[0])
        custom = not (_torch.outside_custom_forward() or torch.is_inference_mode_enabled())
        return ours and not custom and _torch.hooks_allowed() and not _torch.in_forward_ad()

    @contextmanager
    def as_in_forward(self) -> Iterator[None]:
        """The state in which the deferred calls would have run."""
        with (
            torch.inference_mode(False),
            _torch.only_saved_tensor_hooks(self.hooks),
            _torch.as_outside_custom_forward(),
        ):
            yield
