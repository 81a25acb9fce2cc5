"""The public functions."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from . import _torch
from ._torch_compile import rewrap
from ._torch_fsdp import unwatch
from .distributed.parallelism import unwrapped
from .manual.rules import Policy, parse_policy
from .manual.wrapper import clear_marks, set_marks_within
from .options import parse_budget, parse_options, require_optimizer
from .record.tape import Destination
from .reporting import Report, build_report
from .runtime.controller import Controller
from .runtime.footprint import Weights
from .runtime.stores import close_shared_stores
from .verifying import Verification, verified
from .wrapper import BudgetedForward

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model,
    budget: int | float | str = "auto",
    *,
    optimizer: Optimizer | None = None,
    offload: bool | str | os.PathLike[str] = "auto",
    split: bool = True,
    policy: Policy | None = None,
    host_limit: int | str | None = None,
    partition_activations: bool = False,
) -> Model:
    """Keep every training step of ``model`` within ``budget``, in the least time.

    Works in place and returns ``model``. A second call replaces the first.

    Args:
        budget: Bytes as an int, text such as ``"20GiB"`` or ``"90%"`` of the device, ``"auto"``
            for what is free, or ``"min"`` for as little as possible. It covers weights,
            gradients, optimizer state, inputs, activations and temporaries.
        optimizer: Counts its state from the first step on. Without it, the state counts from
            when the optimizer first steps.
        offload: ``"auto"`` uses pinned host memory on CUDA and nothing on a CPU. ``True`` adds
            the disk, a folder adds the disk there, and ``False`` turns offloading off.
        split: ``True`` lets oversized tensors be evaluated in chunks where the budget needs it,
            so results agree with plain training to rounding. ``False`` keeps them bit-identical.
            It also lets a model that is compiled as a whole be cut into blocks.
        policy: What to keep, recompute or offload whatever the plan, by operator or module. See
            ``tightfit.policies``.
        host_limit: The most pinned memory for the ranks of one machine to use together. By
            default, half of the available RAM.
        partition_activations: Under tensor parallelism, store each replicated activation as one
            slice per rank, and gather it for backward. Every rank has to pass the same.

    Raises:
        TypeError, ValueError: An argument is not valid. The model is left untouched.
    """
    require_module(model)
    require_optimizer(optimizer)
    options = parse_options(budget, offload, host_limit, split, partition_activations)
    mark, marks = parse_policy(policy, [model], Destination(host_limit=options.host_limit))
    controller = Controller(replace(options, mark=mark if mark.rules else None))
    if optimizer is not None:
        controller.declare(optimizer)
    _torch.load_lazy_parts()
    managed = unwrapped(model)
    weights = Weights(managed)
    # Setting up now reports a bad disk here, and keeps the probing out of the first step.
    if weights.device is not None and weights.device.type != "meta":
        controller.prepare(managed, weights.device)
    BudgetedForward.install(managed).use(controller)
    rewrap(model)
    set_marks_within(model, "apply", marks)
    return model


def remove(model: Model) -> Model:
    """Take away the model's budget, and every checkpoint and offload within it.

    Its sharding stays, and so does what ``zeropp`` has set.
    """
    if not isinstance(model, torch.jit.ScriptModule):
        require_module(model)
    if wrapper := BudgetedForward.of(unwrapped(model)):
        wrapper.uninstall()
    rewrap(model)
    unwatch(model)
    clear_marks(model.modules())
    close_shared_stores()
    return model


def report(model: nn.Module) -> Report:
    """Describe the plan that the model's latest training step ran."""
    require_module(model)
    wrapper = next(iter(BudgetedForward.within(model)), None)
    if wrapper is None or wrapper.controller is None:
        raise ValueError("This model has no budget. Call tightfit.apply(model, budget) first.")
    site = wrapper.controller.site
    if site is None or site.outcome is None:
        raise ValueError("There is no plan yet. Run a forward and a backward pass first.")
    return build_report(site.outcome, site.limit.budget_bytes, site.tally)


def verify(
    model: Model, step: Callable[[Model], object], *, budget: int | float | str | None = None
) -> Verification:
    """Check that ``step(model)`` trains the same with and without tightfit, and leave no trace.

    The step runs once plainly and three times under the budget, each time from the same state.
    What it returns, the gradients, the buffers and the random state must agree: bit for bit, or to
    rounding if something was split.

    Args:
        step: Runs forward and backward on one fixed batch, or returns the loss.
        budget: By default the model's own, or ``"min"`` if it has none.

    Raises:
        VerificationError: The runs differ. The message names the first difference.
    """
    require_module(model)
    if not callable(step):
        raise TypeError(
            f"step must be a function, not {type(step).__name__}. "
            "Pass one such as lambda model: model(**batch).loss."
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The model has lazy weights. Run one forward pass before verifying.")
    applied = BudgetedForward.of(model)
    own = next((wrapper.controller for wrapper in BudgetedForward.within(model)), None)
    options = own.options if own else parse_options("min", "auto", None, True)
    controller = Controller(
        options if budget is None else replace(options, budget=parse_budget(budget))
    )
    for optimizer in own.optimizers if own else ():
        controller.declare(optimizer)
    wrapper = BudgetedForward.install(model)
    try:
        return verified(wrapper, controller, step)
    finally:
        if applied is None:
            wrapper.uninstall()


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, not {type(model).__name__}. "
            'Pass the model first, as in tightfit.apply(model, "20GiB").'
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module cannot be wrapped. Pass the module before scripting.")
