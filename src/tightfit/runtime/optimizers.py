"""Notices optimizers when they step, so that their state counts without being declared."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ..errors import BudgetError
from ..record.weights import forbid
from ..split import copy_before_write
from .controller import Controller
from .footprint import Weights
from .needs import STEPPING_PLACE, Need
from .route import Situation
from .site import Site
from .splitting import refusal
from .stepping import innermost, is_known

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
    optimizer = innermost(optimizer)
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    copies = copy_before_write(p for p in stepped if p.grad is not None)
    for controller, reference in list(_watched.items()):
        model, site = reference(), controller.site
        if model is None or site is None:
            continue
        if first := optimizer not in controller.optimizers:
            if set(map(id, stepped)).isdisjoint(map(id, model.parameters())):
                continue
            controller.optimizers.add(optimizer)
        for copy in copies:
            site.ledger.track(copy)
        if first and is_known(optimizer):
            try:
                _check_first_step(site, model)
            except BudgetError:
                controller.optimizers.discard(optimizer)  # So that another try is checked too.
                raise
        # A fused step does not count as a write, so a replay would not notice it by itself.
        for holdings in list(site.holdings):
            forbid(holdings.tape, (p for p in stepped if p.grad is not None))


def _check_first_step(site: Site, model: nn.Module) -> None:
    """No plan has counted this optimizer, so its step may be what does not fit."""
    if site.outcome is None or site.limit.minimal:
        return
    route, footprint = site.outcome.route, site.footprint(Weights(model, site.callers))
    ops, outside = len(route.trace.signatures), route.trace.outside_bytes
    usable = site.limit.usable_bytes(ops, measured=True)
    own = footprint.base_bytes(outside) + footprint.gradient_bytes + footprint.stepping_bytes
    if own + site.ledger.live_bytes > usable:
        site.give_up()
    if (nbytes := own + site.ledger.live_bytes) > usable:
        accumulating = route.family.has_accumulated
        base = footprint.base_bytes(outside, accumulating) + max(route.extras)
        # The minimum has to hold for the next forward and backward too, beside the new state.
        backward = route.backward_need(Situation(0, base, accumulating, restart_at=0), site.links())
        forward = route.forward_need(bool(site.stores)).nbytes + base
        nbytes += footprint.trainable_bytes - footprint.gradient_bytes
        need = Need(max(nbytes, backward.nbytes, forward), STEPPING_PLACE)
        raise refusal(site, route, footprint, need)
