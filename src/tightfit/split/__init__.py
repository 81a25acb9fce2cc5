"""Deferred tensors, and the regions that are evaluated chunk by chunk in their place."""

from .deferred import Deferred
from .dropout import draw_mask
from .evaluate import in_chunks
from .leaves import copy_before_write
from .mode import Splitter
from .tied import look_up

__all__ = ["Deferred", "Splitter", "copy_before_write", "draw_mask", "in_chunks", "look_up"]
