"""What sits on the device whatever the plan: weights, gradients and optimizer state."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch_distributed import local_of
from ..distributed.parallelism import Callers, Communication, Parallelism, communication_of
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
    """Everything else that the device's allocator reports. On a CPU, a pipeline's buffers."""
    waiting_bytes: int
    """The inputs of other calls that wait for their backward."""
    communication: Communication

    def base_bytes(self, outside_bytes: int, accumulating: bool = False) -> int:
        """With ``accumulating``, every gradient counts as existing."""
        gradients = self.trainable_bytes if accumulating else 0
        others = max(self.other_bytes, outside_bytes + self.waiting_bytes)
        own = self.weight_bytes + self.optimizer_bytes + gradients
        return own + self.communication.lasting + others

    @property
    def stepping_bytes(self) -> int:
        """What the optimizer's step needs above the base. Gathered weights are gone by then."""
        return self.optimizer_step_bytes + self.communication.resting - self.communication.lasting


class Weights:
    """A model's parameters and buffers on one device, as they are at the start of a call."""

    def __init__(self, model: nn.Module, callers: Callers | None = None) -> None:
        """``callers`` are by default those that are running the model now."""
        self.parallelism = Parallelism(model, callers)
        self.parameters = self.parallelism.parameters(self.parallelism.model)
        self.buffers = list(self.parallelism.model.buffers())
        self._others: Sequence[Weights] = ()
        # FSDP2 may keep its shards on the CPU.
        devices = [unit.device for unit in self.parallelism.units]
        devices += [tensor.device for tensor in (*self.parameters, *self.buffers)]
        accelerators = (device for device in devices if device.type != "cpu")
        self.device = next(accelerators, devices[0] if devices else None)
        if any(parameter.is_meta for parameter in self.parameters) and self.parallelism.units:
            self.device = torch.device("meta")

    def beside(self, others: "Sequence[Weights]") -> "Weights":
        """These and the other models', with whatever they share counted once."""
        if not others:
            return self
        both, every = copy.copy(self), (self, *others)
        both.parameters = list({id(p): p for own in every for p in own.parameters}.values())
        both.buffers = list({id(b): b for own in every for b in own.buffers}.values())
        both._others = others
        return both

    def by_storage(self) -> dict[int, Tensor | None]:
        """By the ``id`` of its storage: each weight, and None for each buffer that may change.

        A large integer buffer is taken for a quantised weight, which must not be copied.
        """
        storages: dict[int, Tensor | None] = {}
        for buffer in filter(is_plain, self.buffers):
            packed = not buffer.is_floating_point() and buffer.nbytes >= _QUANTIZED_WEIGHT_BYTES
            storages[id(buffer.untyped_storage())] = buffer if packed else None
        parts = ((local_of(parameter), parameter) for parameter in self.parameters)
        return storages | {id(part.untyped_storage()): p for part, p in parts if is_plain(part)}

    def footprint(
        self,
        device: torch.device,
        optimizers: Iterable[Optimizer],
        tracked_bytes: int,
        waiting_bytes: int,
    ) -> Footprint:
        parameters = [p for p in self.parameters if p.device == device]
        weights = sum(map(size_of, parameters)) + bytes_on(device, self.buffers)
        spread = [own.parallelism for own in (self, *self._others)]
        communication = communication_of(spread, device)
        lasting = set().union(*(parallelism.gradients_in_buckets() for parallelism in spread))
        gradients = sum(size_of(p) for p in parameters if p.grad is not None or id(p) in lasting)
        trainable = sum(size_of(p) for p in parameters if p.requires_grad or p.grad is not None)
        steppings = [stepping_of(optimizer, device) for optimizer in optimizers]
        state = sum(stepping.state_bytes for stepping in steppings)
        expected_state = sum(stepping.coming_bytes for stepping in steppings)
        temporaries = max((stepping.temporary_bytes for stepping in steppings), default=0)
        other = communication.received
        if device.type == "cuda":
            known = weights + gradients + state + tracked_bytes + communication.present
            other = max(other, torch.cuda.memory_allocated(device) - known)
        state += expected_state
        return Footprint(
            weights, trainable, gradients, state, temporaries, other, waiting_bytes, communication
        )
