"""Decides how each call of a model runs: untouched, on a plan, or cautiously."""

import math
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from ..graph import SplitChoices
from ..options import Options
from ..record.tensors import differentiable, leaves
from .arguments import Arguments
from .call import Call
from .footprint import Footprint, Weights
from .forward import ForwardPass
from .program import Program
from .route import Route, Situation
from .site import Outcome, Site

T = TypeVar("T")

_MOST_SHAPES = 32
_ROUTES_PER_SHAPE = 4
_DEVICE_TYPES = ("cpu", "cuda")

_thread = threading.local()


class Controller:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.site: Site | None = None
        self._routes: dict[object, list[Route]] = {}
        """For each shape of call, the routes that it has taken, latest first."""
        self._latest: dict[object, tuple[Arguments, Route]] = {}
        """For each kind of call, the latest recorded one."""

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
            self._latest.clear()
            site = self.site = Site(self.options, device, weights, self.optimizers)
        return site

    def __call__(
        self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        run = partial(forward, *args, **kwargs)
        # Inside another model's call, that model's budget is the one in force.
        if not torch.is_grad_enabled() or not _torch.hooks_allowed() or vars(_thread).get("busy"):
            return run()
        weights, items = Weights(model), leaves((args, kwargs))
        inputs = [item for item in items if isinstance(item, Tensor)]
        device = weights.device or next((tensor.device for tensor in inputs), None)
        if device is None or device.type == "meta":
            return run()
        site = self.prepare(weights, device)
        footprint = site.footprint(weights)
        arguments = Arguments.of(model, weights.parameters, items, kwargs, device)

        _thread.busy = True
        try:
            if latest := self._latest.get(arguments.kind):
                growth = arguments.growth_over(latest[0])
                if _fits_twice(site, footprint, latest[1], growth):
                    return _run_unrecorded(site, run, Outcome(latest[1], footprint), growth)
            routes = self._routes.get((arguments.kind, arguments.shapes), [])
            plan = trial = None
            if routes and routes[0].exact:
                trial = _revise(site, routes[0], footprint)
                plan = None if trial else _choose(site, routes[0], footprint)
            call = Call(site, weights, footprint)
            forward_pass = ForwardPass(call, model, weights, plan)
            if self.options.split:
                forward_pass.allow_splitting(trial)
            output, route = forward_pass.execute(run, inputs, routes)
        finally:
            _thread.busy = False

        known = route in routes
        routes = [route, *(other for other in routes if other is not route)][:_ROUTES_PER_SHAPE]
        _remember(self._routes, (arguments.kind, arguments.shapes), routes)
        _remember(self._latest, arguments.kind, (arguments, route))
        # Whether the caller keeps large by-products, such as logits, changes the minimum, and
        # shows only when backward begins. Otherwise there is no reason to wait.
        if known or not route.trace.has_by_products:
            call.check_budget()
        return output


def _remember(table: dict[object, T], key: object, entry: T) -> None:
    table.pop(key, None)
    table[key] = entry
    if len(table) > _MOST_SHAPES:
        del table[next(iter(table))]


def _situation(site: Site, route: Route, footprint: Footprint, accumulating: bool) -> Situation:
    outside = route.trace.outside_bytes
    return Situation(
        footprint.base_bytes(outside) + footprint.gradient_bytes + site.ledger.live_bytes,
        footprint.base_bytes(outside, accumulating) + max(route.extras) + site.held_bytes(),
        accumulating,
    )


def _accumulates(route: Route, footprint: Footprint) -> bool:
    existing = footprint.gradient_bytes > 0 and not route.clears_gradients_late
    return existing or not route.trace.backward.complete


def _revise(site: Site, route: Route, footprint: Footprint) -> SplitChoices | None:
    if not (route.revisable and route.measured):
        return None
    accumulating = route.has_accumulated or _accumulates(route, footprint)
    situation = _situation(site, route, footprint, accumulating)
    usable = site.limit.usable_bytes(len(route.trace.signatures), measured=False)
    return route.revised_choices(situation, site.links(), usable)


def _choose(site: Site, route: Route, footprint: Footprint) -> tuple[Route, Program] | None:
    trace = route.trace
    usable = site.limit.usable_bytes(len(trace.signatures), route.measured)
    base = footprint.base_bytes(trace.outside_bytes)

    def attempt() -> Program | None:
        situation = _situation(site, route, footprint, _accumulates(route, footprint))
        program = route.program(situation, site.links(), usable)
        return program if program and site.has_room(program) else None

    # Calls that wait for their backward may keep up to half of the room.
    program = attempt() if site.held_bytes() <= (usable - base) / 2 else None
    if program is None and site.holdings:
        site.give_up()
        program = attempt()
    return (route, program) if program else None


def _fits_twice(site: Site, footprint: Footprint, route: Route, growth: float) -> bool:
    """Whether to switch recording off. Nothing guards such a call, hence the wide margin."""
    trace = route.trace
    if site.limit.minimal or route.choices.saves_memory:
        return False
    if not (route.measured and route.exact and trace.predictable):
        return False
    needed = site.ledger.live_bytes + (route.plain_bytes + trace.outside_bytes) * growth
    base = footprint.base_bytes(0, accumulating=True) + max(route.extras)
    usable = site.limit.usable_bytes(len(trace.signatures), route.measured)
    return base + max(2 * needed, footprint.optimizer_step_bytes) <= usable and math.isfinite(
        growth
    )


class _Charge:
    """Stands in the ledger for an unrecorded call's activations, until its backward begins."""


def _run_unrecorded(site: Site, run: Callable[[], Any], outcome: Outcome, growth: float) -> Any:
    output = run()
    charge, trace = [_Charge()], outcome.route.trace
    site.ledger.charge(charge[0], round((trace.saved_bytes + trace.outside_bytes) * growth))
    for tensor in differentiable(leaves(output)):
        assert tensor.grad_fn is not None
        tensor.grad_fn.register_prehook(lambda _: charge.clear())
    site.outcome = outcome
    return output
