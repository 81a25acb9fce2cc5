"""What an optimizer will cost, found by trying it on two matrices."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..runtime.stepping import stepping_of
from .machine import Machine
from .measuring import MATRIX_SIDE, median_seconds

OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer]


class OptimizerCosts(NamedTuple):
    """Each is for a byte of trained weights."""

    state_bytes: float = 0.0
    largest_bytes: float = 0.0
    """The temporaries that go by the largest weight."""
    every_bytes: float = 0.0
    """Those that go by all weights together."""
    seconds: float = 0.0


def optimizer_costs(
    factory: OptimizerFactory | None, machine: Machine, live: bool
) -> OptimizerCosts:
    if factory is None:
        return OptimizerCosts()
    device = machine.device if live else torch.device("cpu")
    side = MATRIX_SIDE[device.type] * (2 if device.type == "cpu" else 1)  # Beyond the caches.
    weights = [nn.Parameter(torch.ones(side, side, device=device)) for _ in range(2)]
    nbytes, temporaries = weights[0].nbytes, []
    for count in (2, 1):
        optimizer = factory(weights[:count])
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer= made a {type(optimizer).__name__}. Pass a function from weights to a "
                "torch optimizer, such as torch.optim.AdamW."
            )
        held = [weight for group in optimizer.param_groups for weight in group["params"]]
        if set(map(id, held)) != set(map(id, weights[:count])):
            raise ValueError(
                "optimizer= has to make an optimizer for the weights that it is given, as "
                "lambda weights: torch.optim.SGD(weights, momentum=0.9) does."
            )
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None:  # What it would choose on the real device.
                group["foreach"] = machine.device.type == "cuda" and not group.get("fused")
        temporaries.append(stepping_of(optimizer, weights[0].device).temporary_bytes / nbytes)
    weights[0].grad = torch.ones_like(weights[0])
    seconds = median_seconds(optimizer.step, device) / nbytes
    state = stepping_of(optimizer, weights[0].device).state_bytes / nbytes
    two, one = temporaries
    if not live:  # Each copy is read and written, and more often if the step is not fused.
        seconds = (3 + 2 * state) * (3 if one else 1) / machine.speeds.bytes_per_second
    return OptimizerCosts(state, 2 * one - two, two - one, seconds)
