"""Decides how each call of a model runs: untouched, on a plan, or cautiously."""

import math
import os
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from ..distributed import alarm
from ..distributed.partition import Agreement
from ..options import Options
from ..record.tensors import differentiable, leaves
from ..split import idle_splitter
from .advice import Adviser
from .arguments import Arguments
from .atlas import Atlas
from .call import Call
from .checkpoints import skipping_checkpoints
from .footprint import Footprint, Weights
from .forward import ForwardPass
from .recording import current_recording, forget_recording
from .route import Route
from .site import Outcome, Site
from .stepping import innermost

_DEVICE_TYPES = ("cpu", "cuda")

_thread = threading.local()


def require_supported(device: torch.device) -> None:
    if device.type not in _DEVICE_TYPES:
        raise ValueError(
            f"tightfit runs on CPU and CUDA, but the model is on {device}. "
            "Move it to one of those, or call tightfit.remove(model)."
        )


class Controller:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.site: Site | None = None
        self.atlases: defaultdict[object, Atlas] = defaultdict(Atlas)
        """One for each way into the model."""
        self.skips_checkpoints = False
        self._partition = Agreement()

    def prepare(self, model: nn.Module, device: torch.device) -> Site:
        """Set up for the device that the model is on now."""
        site = self.site
        if site is None or site.device != device or site.process != os.getpid():
            require_supported(device)
            self.atlases.clear()
            site = self.site = Site(self.options, device, model, self.optimizers)
        return site

    def declare(self, optimizer: Optimizer) -> None:
        self.optimizers.add(innermost(optimizer))

    def __call__(
        self,
        model: nn.Module,
        run: Callable[[], Any],
        args: Any,
        kwargs: dict[str, Any],
        entry: object,
        whole_step: bool = False,
    ) -> Any:
        """Manage ``run``, a call with these arguments. ``entry`` tells the ways in apart.

        A ``whole_step`` may call the model any number of times, whatever its arguments.
        """
        # Inside another model's call, that model's budget is the one in force.
        if vars(_thread).get("busy") or not torch.is_grad_enabled():
            return run()
        if not _torch.hooks_allowed() or _torch.is_tracing():
            return run()
        if current_recording():
            raise RuntimeError(
                f"This {type(model).__name__} has a budget, but is called inside a block of "
                "tightfit.checkpoint or tightfit.offload, where that cannot hold. Apply the budget "
                "to the outer model, or checkpoint the modules inside this one."
            )
        weights, items = Weights(model), leaves((args, kwargs))
        inputs = [item for item in items if isinstance(item, Tensor)]
        device = weights.device or next((tensor.device for tensor in inputs), None)
        if device is None or device.type == "meta":
            return run()
        site = self.prepare(model, device)
        site.callers = weights.parallelism.callers
        alarm.listen()
        arguments = Arguments.of(model, weights.parameters, items, kwargs, device)
        atlas, restore = self.atlases[entry], _torch.thread_state()
        try:
            _thread.busy = True
            with skipping_checkpoints(self._tell_of_checkpoints):
                return self._manage(site, atlas, model, weights, arguments, inputs, run, whole_step)
        except BaseException:
            forget_recording()
            restore()
            raise
        finally:
            _thread.busy = False

    def _manage(
        self,
        site: Site,
        atlas: Atlas,
        model: nn.Module,
        weights: Weights,
        arguments: Arguments,
        inputs: list[Tensor],
        run: Callable[[], Any],
        whole_step: bool,
    ) -> Any:
        share = site.pool.enter()
        footprint = site.footprint(weights)
        site.follow_free_memory(footprint)
        routes = atlas.of_kind(arguments)
        partitioned = self._partition.blocks(weights.parallelism, self.options.partition)
        for route in () if partitioned else routes:
            growth = arguments.growth_over(route.arguments)
            if _fits_twice(site, footprint, route, growth):
                if self.options.split and route.trace.is_compiled:
                    run = partial(_with_idle_splitter, site.device, run)
                if whole_step:  # Each call inside it will be judged on its own.
                    site.outcome, _thread.busy = Outcome(route, footprint), False
                    return run()
                return _run_unrecorded(site, run, Outcome(route, footprint), growth)

        covering = atlas.covering(arguments, routes)
        advice = trial = None
        if start := covering or atlas.nearest(arguments, routes):
            growth = arguments.ratios_over(start.arguments)[1]
            in_flight = site.pool.crowd() if weights.parallelism.stage else []
            adviser = Adviser(site, footprint, share, start, growth, bool(covering), in_flight)
            with site.tally.planning():
                trial = adviser.better_splits()
                advice = None if trial else adviser.advice()
        call = Call(site, weights, footprint)
        forward_pass = ForwardPass(call, model, weights, arguments, advice, self.options.mark)
        forward_pass.partitioned = partitioned
        if self.options.split:
            forward_pass.allow_splitting(trial)
        same = [route for route in routes if route.arguments.shapes == arguments.shapes]
        output, route = forward_pass.execute(run, inputs, same)

        if start and trial:
            start.family.successor = route.family
        if covering and forward_pass.advice and route is not covering:
            atlas.note_departure(covering, route)
        else:
            atlas.use(route)
        # Whether the caller keeps large by-products, such as logits, changes the minimum, and
        # shows only when backward begins. Otherwise there is no reason to wait.
        if route in routes or not route.trace.has_by_products:
            call.check_budget()
        site.pool.wait(call, route, 1.0)
        weights.parallelism.hand_back(output)
        return output

    def _tell_of_checkpoints(self) -> None:
        if not self.skips_checkpoints:
            self.skips_checkpoints = True
            warnings.warn(
                "This model's own gradient checkpointing is on. tightfit skips it and recomputes "
                "only what the budget needs, so nothing is recomputed twice. Turn it off to "
                "silence this.",
                stacklevel=1,
            )


def _fits_twice(site: Site, footprint: Footprint, route: Route, growth: float) -> bool:
    """Whether to switch recording off. Nothing guards such a call, hence the wide margin."""
    trace = route.trace
    if site.limit.minimal or route.choices.saves_memory or trace.pinned:
        return False
    if not (route.measured and trace.predictable and math.isfinite(growth)):
        return False
    base = footprint.base_bytes(0, accumulating=True) + max(route.extras)
    room = site.limit.usable_bytes(len(trace.signatures), route.measured) - base
    # An unrecorded call cannot give memory up for the calls that come after it.
    saved_bytes = max(route.saved_bytes * growth, site.pool.crowd_bytes())
    if max(2 * saved_bytes, footprint.optimizer_step_bytes) > room:
        return False
    own_bytes = route.plain_bytes + route.new_graph_bytes + trace.outside_bytes
    return 2 * (site.ledger.live_bytes + own_bytes * growth) <= room


def _with_idle_splitter(device: torch.device, run: Callable[[], Any]) -> Any:
    with idle_splitter(device):
        return run()


class _Charge:
    """Stands in the ledger for an unrecorded call's activations, until its backward begins."""


def _run_unrecorded(site: Site, run: Callable[[], Any], outcome: Outcome, growth: float) -> Any:
    output = run()
    charge = [_Charge()]
    site.ledger.charge(charge[0], round(outcome.route.saved_bytes * growth))
    for tensor in differentiable(leaves(output)):
        assert tensor.grad_fn is not None
        tensor.grad_fn.register_prehook(lambda _: charge.clear())
    site.pool.wait(charge[0], outcome.route, growth)
    site.publish(outcome)
    return output
