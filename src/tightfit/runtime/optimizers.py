"""Notices optimizers when they step, so that their state counts without being declared."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ..record.weights import forbid
from ..split import copy_before_write
from .controller import Controller

_watched: "weakref.WeakKeyDictionary[Controller, weakref.ref[nn.Module]]" = (
    weakref.WeakKeyDictionary()
)
_hook: list[RemovableHandle] = []


def watch(controller: Controller, model: nn.Module) -> None:
    _watched[controller] = weakref.ref(model)
    if not _hook:
        _hook.append(register_optimizer_step_pre_hook(torch.compiler.disable(_before_step)))


def unwatch(controller: Controller) -> None:
    _watched.pop(controller, None)
    if _hook and not _watched:
        _hook.pop().remove()


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    copies = copy_before_write(p for p in stepped if p.grad is not None)
    for controller, reference in list(_watched.items()):
        model, site = reference(), controller.site
        if model is None or site is None:
            continue
        if optimizer not in controller.optimizers:
            if set(map(id, stepped)).isdisjoint(map(id, model.parameters())):
                continue
            controller.optimizers.add(optimizer)
        for copy in copies:
            site.ledger.track(copy)
        # A fused step does not count as a write, so a replay would not notice it by itself.
        for holdings in list(site.holdings):
            forbid(holdings.tape, (p for p in stepped if p.grad is not None))
