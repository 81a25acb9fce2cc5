"""What sits on the device whatever the plan: weights, gradients and optimizer state."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..record.tensors import bytes_on, is_plain, size_of
from .stepping import stepping_of

_QUANTIZED_WEIGHT_BYTES = 2**16


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    """Parameters and buffers."""
    trainable_bytes: int
    gradient_bytes: int
    """The gradients that exist right now."""
    optimizer_bytes: int
    """Its state, including what its first step will create."""
    optimizer_step_bytes: int
    other_bytes: int
    """Everything else that the device's allocator reports. A CPU's allocator reports nothing."""
    waiting_bytes: int
    """The inputs of other calls that wait for their backward."""

    def base_bytes(self, outside_bytes: int, accumulating: bool = False) -> int:
        """With ``accumulating``, every gradient counts as existing."""
        gradients = self.trainable_bytes if accumulating else 0
        others = max(self.other_bytes, outside_bytes + self.waiting_bytes)
        return self.weight_bytes + self.optimizer_bytes + gradients + others


class Weights:
    """A model's parameters and buffers on one device, as they are at the start of a call."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = list(model.parameters())
        self.buffers = list(model.buffers())
        devices = [tensor.device for tensor in (*self.parameters, *self.buffers)]
        accelerators = (device for device in devices if device.type != "cpu")
        self.device = next(accelerators, devices[0] if devices else None)

    def beside(self, models: Sequence[nn.Module]) -> "Weights":
        """These and the other models', with whatever they share counted once."""
        if not models:
            return self
        both = copy.copy(self)
        parameters = chain(self.parameters, *(model.parameters() for model in models))
        buffers = chain(self.buffers, *(model.buffers() for model in models))
        both.parameters, both.buffers = list(set(parameters)), list(set(buffers))
        return both

    def by_storage(self) -> dict[int, Tensor | None]:
        """By the ``id`` of its storage: each weight, and None for each buffer that may change.

        A large integer buffer is taken for a quantised weight, which must not be copied.
        """
        storages: dict[int, Tensor | None] = {}
        for buffer in filter(is_plain, self.buffers):
            packed = not buffer.is_floating_point() and buffer.nbytes >= _QUANTIZED_WEIGHT_BYTES
            storages[id(buffer.untyped_storage())] = buffer if packed else None
        return storages | {id(p.untyped_storage()): p for p in filter(is_plain, self.parameters)}

    def footprint(
        self,
        device: torch.device,
        optimizers: Iterable[Optimizer],
        tracked_bytes: int,
        waiting_bytes: int,
    ) -> Footprint:
        parameters = [p for p in self.parameters if p.device == device]
        weights = sum(map(size_of, parameters)) + bytes_on(device, self.buffers)
        gradients = sum(size_of(p) for p in parameters if p.grad is not None)
        trainable = sum(size_of(p) for p in parameters if p.requires_grad or p.grad is not None)
        steppings = [stepping_of(optimizer, device) for optimizer in optimizers]
        state = sum(stepping.state_bytes for stepping in steppings)
        expected_state = sum(stepping.coming_bytes for stepping in steppings)
        temporaries = max((stepping.temporary_bytes for stepping in steppings), default=0)
        other = 0
        if device.type == "cuda":
            known = weights + gradients + state + tracked_bytes
            other = max(0, torch.cuda.memory_allocated(device) - known)
        return Footprint(
            weights, trainable, gradients, state + expected_state, temporaries, other, waiting_bytes
        )
