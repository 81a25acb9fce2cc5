"""Decides how each call of a model runs: untouched, on a plan, or cautiously."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from ..options import Options
from ..record.tensors import leaves
from .call import Call
from .footprint import Footprint, Weights
from .forward import ForwardPass
from .program import Program
from .route import Route, Situation
from .site import Outcome, Site

_MOST_SHAPES = 32
_ROUTES_PER_SHAPE = 4
_DEVICE_TYPES = ("cpu", "cuda")

_thread = threading.local()


class Controller:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.site: Site | None = None
        self._routes: OrderedDict[object, list[Route]] = OrderedDict()
        """For each shape of call, the routes that it has taken, latest first."""

    def prepare(self, weights: Weights, device: torch.device) -> Site:
        """Set up for the device that the model is on now."""
        site = self.site
        if site is None or site.device != device or site.process != os.getpid():
            if device.type not in _DEVICE_TYPES:
                raise ValueError(
                    f"tightfit runs on CPU and CUDA, but the model is on {device}. "
                    "Move it to one of those, or call tightfit.remove(model)."
                )
            self._routes.clear()
            site = self.site = Site(self.options, device, weights, self.optimizers)
        return site

    def __call__(
        self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        run = partial(forward, *args, **kwargs)
        # Inside another model's call, that model's budget is the one in force.
        if not torch.is_grad_enabled() or not _torch.hooks_allowed() or vars(_thread).get("busy"):
            return run()
        weights, arguments = Weights(model), leaves((args, kwargs))
        inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
        device = weights.device or next((tensor.device for tensor in inputs), None)
        if device is None or device.type == "meta":
            return run()
        site = self.prepare(weights, device)
        routes = self._routes_for(_shape(model, weights, arguments, kwargs, device))
        footprint = site.footprint(weights)
        plan = _choose(site, routes[0], footprint) if routes and routes[0].exact else None

        _thread.busy = True
        try:
            if plan and _fits_twice(site, *plan):
                return _run_unrecorded(site, run, Outcome(*plan, footprint))
            call = Call(site, weights, footprint)
            output, route = ForwardPass(call, model, weights, plan).execute(run, inputs, routes)
        finally:
            _thread.busy = False
        others = (other for other in routes if other is not route)
        routes[:] = [route, *others][:_ROUTES_PER_SHAPE]
        # Whether the caller keeps large by-products, such as logits, changes the minimum, and
        # shows only when backward begins. Otherwise there is no reason to wait.
        if route.seen or not route.trace.has_by_products:
            call.check_budget()
        route.seen = True
        return output

    def _routes_for(self, shape: object) -> list[Route]:
        routes = self._routes.setdefault(shape, [])
        self._routes.move_to_end(shape)
        if len(self._routes) > _MOST_SHAPES:
            self._routes.popitem(last=False)
        return routes


def _shape(
    model: nn.Module,
    weights: Weights,
    arguments: list[object],
    kwargs: dict[str, Any],
    device: torch.device,
) -> object:
    """All that we can see before a call of what decides its operators."""

    def describe(argument: object) -> object:
        if isinstance(argument, Tensor):
            size = argument.numel() if argument.is_nested else argument.shape
            return size, argument.dtype, argument.requires_grad
        return argument if isinstance(argument, bool | None) else type(argument)

    return (
        tuple(kwargs),
        tuple(map(describe, arguments)),
        bytes(module.training for module in model.modules()),
        bytes(parameter.requires_grad for parameter in weights.parameters),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    )


def _choose(site: Site, route: Route, footprint: Footprint) -> tuple[Route, Program] | None:
    trace = route.trace
    usable = site.limit.usable_bytes(len(trace.signatures))
    base = footprint.base_bytes(trace.outside_bytes)
    accumulating = footprint.gradient_bytes > 0 and not route.clears_gradients_late

    def attempt() -> Program | None:
        situation = Situation(
            base + footprint.gradient_bytes + site.ledger.live_bytes,
            footprint.base_bytes(trace.outside_bytes, accumulating)
            + max(route.extras)
            + site.held_bytes(),
            accumulating,
        )
        program = route.program(situation, site.links(), usable)
        return program if program and site.has_room(program) else None

    # Calls that wait for their backward may keep up to half of the room.
    program = attempt() if site.held_bytes() <= (usable - base) / 2 else None
    if program is None and site.holdings:
        site.give_up()
        program = attempt()
    return (route, program) if program else None


def _fits_twice(site: Site, route: Route, program: Program) -> bool:
    """Whether to switch recording off. Nothing guards such a call, hence the wide margin."""
    if site.limit.minimal or not (route.measured and program.keeps_all):
        return False
    base = min(program.graph.forward_base_bytes, program.graph.backward_base_bytes)
    needed = site.ledger.live_bytes + program.price.peak_bytes - base
    return base + 2 * needed <= site.limit.usable_bytes(len(route.trace.signatures))


class _Charge:
    """Stands in the ledger for an unrecorded call's activations, until its backward begins."""


def _run_unrecorded(site: Site, run: Callable[[], Any], outcome: Outcome) -> Any:
    output = run()
    charge, trace = [_Charge()], outcome.route.trace
    site.ledger.charge(charge[0], trace.saved_bytes + trace.outside_bytes)
    for item in leaves(output):
        if isinstance(item, Tensor) and item.grad_fn is not None:
            item.grad_fn.register_prehook(lambda _: charge.clear())
    site.outcome = outcome
    return output
