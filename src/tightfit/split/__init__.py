"""Deferred tensors, and the regions that are evaluated chunk by chunk in their place."""

from .bypassed import Bypassed
from .deferred import Deferred
from .dropout import draw_mask
from .evaluate import in_chunks
from .leaves import copy_before_write
from .mode import Splitter, idle_splitter, realise_all
from .rerouting import call_in_backward, pass_leaves
from .tied import look_up

__all__ = [
    "Bypassed",
    "Deferred",
    "Splitter",
    "call_in_backward",
    "copy_before_write",
    "draw_mask",
    "idle_splitter",
    "in_chunks",
    "look_up",
    "pass_leaves",
    "realise_all",
]
