"""All that a training step may change, kept so that it can be put back."""

import copy
import random
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch_distributed import local_of
from .._torch_fsdp import Unit
from ..communication.reduce import Reduce

_DEPTH = 4
_CONTAINERS = (dict, list, set, OrderedDict, defaultdict, Counter)


def on_host(tensor: Tensor) -> Tensor:
    """A copy of this rank's part, which stays out of the device's budget."""
    return local_of(tensor, wait=True).detach().to("cpu", copy=True)


def random_states() -> dict[str, Any]:
    states: dict[str, Any] = {"torch": torch.get_rng_state(), "Python": random.getstate()}
    states["NumPy"] = np.random.get_state()
    if torch.cuda.is_initialized():
        states["CUDA"] = torch.stack(torch.cuda.get_rng_state_all())
    return states


class Snapshot:
    """Every object keeps its identity, so optimizers and the user's references stay valid."""

    def __init__(self, model: nn.Module) -> None:
        self._random = random_states()
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._generators: dict[torch.Generator, Tensor] = {}
        self._optimizers: set[Optimizer] = set()
        self._modules: set[nn.Module] = set()
        self._gradients: dict[Tensor, Tensor | None] = {}
        self.add_module(model)

    def add_module(self, model: nn.Module) -> None:
        """Call this before it runs. Its gradients are put aside until the last ``restore``."""
        if model in self._modules:
            return
        for module in set(model.modules()) - self._modules:
            self._modules.add(module)
            self._keep(vars(module), _DEPTH)
        for unit in Unit.within(model):
            if isinstance(reduce := unit.collectives[1], Reduce):
                self._keep(reduce.residuals, _DEPTH)
        self.add_leaves(model.parameters())

    def add_leaves(self, tensors: Iterable[Tensor]) -> None:
        for weight in tensors:
            if (weight.requires_grad or weight.grad is not None) and weight not in self._gradients:
                self._gradients[weight], weight.grad = weight.grad, None

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Call this before it steps. It may train other weights than the model's."""
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._keep(optimizer.state, _DEPTH)
            self._keep(optimizer.param_groups, _DEPTH)

    def restore(self, gradients: bool) -> None:
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for tensor, (data, values) in self._tensors.items():
            data.copy_(values)
            tensor.data = data
        for weight, gradient in self._gradients.items():
            weight.grad = gradient if gradients else None
        for generator, state in self._generators.items():
            generator.set_state(state)
        torch.set_rng_state(self._random["torch"])
        random.setstate(self._random["Python"])
        np.random.set_state(self._random["NumPy"])
        if "CUDA" in self._random:
            torch.cuda.set_rng_state_all([state.clone() for state in self._random["CUDA"]])

    def _keep(self, item: object, depth: int) -> None:
        if isinstance(item, Tensor):
            item = local_of(item, wait=True)
            # Nothing can write to a broadcast tensor.
            writable = item.layout is torch.strided and not item.is_inference()
            pairs = zip(item.shape, item.stride(), strict=True) if writable else ()
            broadcast = any(size > 1 and not stride for size, stride in pairs)
            if writable and not broadcast and item not in self._tensors:
                self._tensors[item] = item.data, on_host(item)
        elif isinstance(item, torch.Generator):
            self._generators[item] = item.get_state()
        elif isinstance(item, dict | list | set) and depth:
            if type(item) in _CONTAINERS:  # Subclasses may refuse to be changed.
                self._containers.append((item, copy.copy(item)))
            for part in item.values() if isinstance(item, dict) else item:
                self._keep(part, depth - 1)
