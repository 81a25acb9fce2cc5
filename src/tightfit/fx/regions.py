"""What generated code calls. Folders that ``to_folder`` has written depend on these signatures."""

from contextlib import AbstractContextManager
from functools import lru_cache

from torch import nn

from ..graph import Pin
from ..manual.blocks import block
from ..options import parse_destination
from ..record.marks import Mark
from ..record.tensors import tensors_in

_destination = lru_cache(parse_destination)


def recording(module: nn.Module, *inputs: object) -> AbstractContextManager[None]:
    """Goes around all regions, so that a tensor which several of them save is held once."""
    return block(Mark(), tensors_in(inputs), module)


def checkpointed(offload_inputs: bool = False, to: str = "auto") -> AbstractContextManager[None]:
    """Recompute what the nodes inside save."""
    inputs = Pin.OFFLOAD if offload_inputs else None
    return block(Mark(recompute=True, inputs=inputs, destination=_destination(to, None)), [])


def offloaded(inputs: bool, intermediates: bool, to: str = "auto") -> AbstractContextManager[None]:
    """Offload what the nodes inside save: of what comes from before, of their own, or both."""
    pins = [Pin.OFFLOAD if wanted else None for wanted in (inputs, intermediates)]
    return block(Mark(inputs=pins[0], results=pins[1], destination=_destination(to, None)), [])
