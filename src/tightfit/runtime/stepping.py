"""What an optimizer holds between steps, and what it needs while it steps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ..record.tensors import bytes_on, leaves, size_of


class _Copies(NamedTuple):
    """Tensors of a weight's size, with default options."""

    state: int
    looping: int
    """The temporaries when it goes weight by weight."""
    foreach: int
    """The temporaries, of every weight at once."""


_COPIES: dict[type, _Copies] = {
    optim.SGD: _Copies(0, 0, 0),
    optim.Adam: _Copies(2, 3, 1),
    optim.AdamW: _Copies(2, 3, 1),
    optim.Adamax: _Copies(2, 3, 1),
    optim.NAdam: _Copies(2, 3, 2),
    optim.RAdam: _Copies(2, 5, 1),
    optim.Adadelta: _Copies(2, 4, 2),
    optim.Rprop: _Copies(2, 3, 2),
    optim.Adagrad: _Copies(1, 3, 2),
    optim.ASGD: _Copies(1, 3, 1),
    optim.RMSprop: _Copies(1, 3, 1),
    optim.Adafactor: _Copies(0, 3, 1),
    optim.Muon: _Copies(1, 4, 4),
}
_UNKNOWN = _COPIES[optim.AdamW]


class Stepping(NamedTuple):
    state_bytes: int
    coming_bytes: int
    """The state that weights will get when they first step."""
    temporary_bytes: int


def innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate, Lightning and ZeroRedundancyOptimizer wrap the one that has the state."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer


def is_known(optimizer: Optimizer) -> bool:
    """Whether its needs are known before it has stepped, and are not a guess."""
    return type(optimizer) in _COPIES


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


def _copies(optimizer: Optimizer) -> _Copies:
    return next((n for kind, n in _COPIES.items() if isinstance(optimizer, kind)), _UNKNOWN)


def _state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    momentum = isinstance(optimizer, optim.SGD | optim.RMSprop) and bool(group["momentum"])
    return _copies(optimizer).state + momentum + bool(group.get("amsgrad") or group.get("centered"))


def _temporary_bytes(optimizer: Optimizer, group: dict[str, Any], trained: list[Tensor]) -> int:
    if not trained or group.get("fused"):
        return 0
    # Each of these makes a copy of the gradients.
    decays = bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
    more = decays + bool(group.get("maximize")) + bool(group.get("nesterov"))
    # Only those that have the option choose it by themselves, and they do on CUDA.
    foreach = group.get("foreach", False)
    if trained[0].is_cuda if foreach is None else foreach:
        return (_copies(optimizer).foreach + more) * sum(map(size_of, trained))
    return (_copies(optimizer).looping + more) * max(map(size_of, trained))
