"""What sits on the device whatever the plan: weights, gradients and optimizer state."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from ..record.tensors import is_plain, leaves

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
        weights = sum(map(_size, parameters)) + _bytes_on(device, self.buffers)
        gradients = sum(_size(p) for p in parameters if p.grad is not None)
        trainable = sum(_size(p) for p in parameters if p.requires_grad or p.grad is not None)
        state = expected_state = temporaries = 0
        for optimizer in optimizers:
            state += _bytes_on(device, leaves(list(optimizer.state.values())))
            for group in optimizer.param_groups:
                trained = [p for p in group["params"] if p.requires_grad and p.device == device]
                copies = _state_copies(optimizer, group)
                expected_state += 0 if optimizer.state else copies * sum(map(_size, trained))
                temporaries = max(temporaries, _step_temporaries(group, trained, copies))
        other = 0
        if device.type == "cuda":
            known = weights + gradients + state + tracked_bytes
            other = max(0, torch.cuda.memory_allocated(device) - known)
        return Footprint(
            weights, trainable, gradients, state + expected_state, temporaries, other, waiting_bytes
        )


def _size(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor):
        return 0
    return tensor.numel() * tensor.itemsize


def _bytes_on(device: torch.device, items: Iterable[object]) -> int:
    return sum(_size(item) for item in items if isinstance(item, Tensor) and item.device == device)


def _state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """How many weight-sized tensors to expect before the first step shows the truth."""
    if isinstance(getattr(optimizer, "optimizer", optimizer), SGD):
        return 1 if group["momentum"] else 0
    return 3 if group.get("amsgrad") or group.get("centered") else 2


def _step_temporaries(group: dict[str, Any], trained: list[Tensor], copies: int) -> int:
    if not trained or group.get("fused") or not (copies or group.get("weight_decay")):
        return 0
    foreach = trained[0].is_cuda if group.get("foreach") is None else group["foreach"]
    return sum(map(_size, trained)) if foreach else 3 * max(map(_size, trained))
