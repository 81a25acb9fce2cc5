"""What an optimizer holds between steps, and what it needs while it steps."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from ..record.tensors import leaves

_STATE_COPIES: dict[type, int] = {
    **dict.fromkeys((optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam), 2),
    **dict.fromkeys((optim.Adadelta, optim.Rprop, optim.SparseAdam), 2),
    **dict.fromkeys((optim.Adagrad, optim.ASGD, optim.RMSprop, optim.Muon), 1),
    **dict.fromkeys((optim.SGD, optim.Adafactor), 0),
}
"""Tensors of a weight's size, with default options."""
_UNKNOWN_COPIES = 2
_LOOP_COPIES = 3
"""The temporaries of an update that goes weight by weight, in the size of the largest."""


class Stepping(NamedTuple):
    state_bytes: int
    coming_bytes: int
    """The state that weights will get when they first step."""
    temporary_bytes: int


def innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap an optimizer, and it is the inner one that is seen stepping."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer


def is_known(optimizer: Optimizer) -> bool:
    """Whether its needs are known before it has stepped, and are not a guess."""
    return type(optimizer) in _STATE_COPIES


def size_of(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize


def bytes_on(device: torch.device, items: Iterable[object]) -> int:
    return sum(
        size_of(item) for item in items if isinstance(item, Tensor) and item.device == device
    )


def stepping_of(optimizer: Optimizer, device: torch.device) -> Stepping:
    state = bytes_on(device, leaves(list(optimizer.state.values())))
    # Once some weights have stepped, those that are unfrozen later will get as much as they did.
    stepped = bytes_on(device, (weight for weight, own in optimizer.state.items() if own))
    coming = temporaries = 0
    for group in optimizer.param_groups:
        trained = [p for p in group["params"] if p.requires_grad and p.device == device]
        copies = _state_copies(optimizer, group)
        new = sum(size_of(weight) for weight in trained if not optimizer.state.get(weight))
        if is_known(optimizer) or not stepped:
            coming += copies * new
        else:
            coming += round(min(copies, state / stepped) * new)
        temporaries = max(temporaries, _temporary_bytes(optimizer, group, trained))
    return Stepping(state, coming, temporaries)


def _state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    known = (copies for kind, copies in _STATE_COPIES.items() if isinstance(optimizer, kind))
    momentum = isinstance(optimizer, optim.SGD | optim.RMSprop) and bool(group["momentum"])
    return (
        next(known, _UNKNOWN_COPIES)
        + momentum
        + bool(group.get("amsgrad") or group.get("centered"))
    )


def _temporary_bytes(optimizer: Optimizer, group: dict[str, Any], trained: list[Tensor]) -> int:
    sgd = isinstance(optimizer, optim.SGD)
    copies = bool(group.get("weight_decay")) + bool(group.get("nesterov")) if sgd else _LOOP_COPIES
    if not trained or group.get("fused") or not copies:
        return 0
    foreach = trained[0].is_cuda if group.get("foreach") is None else group["foreach"]
    if not foreach:
        return copies * max(map(size_of, trained))
    # Weight decay that is not decoupled makes a copy of the gradients first.
    coupled = not sgd and group.get("weight_decay") and not group.get("decoupled_weight_decay")
    return (2 if coupled else 1) * sum(map(size_of, trained))
