"""Runs the step plainly, and then under the budget until it has run on a plan."""

import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch
from .._torch_distributed import is_running, local_of
from ..errors import VerificationError
from ..manual.blocks import marks_suspended
from ..record.tensors import leaves
from ..runtime.controller import Controller
from ..wrapper import BudgetedForward
from .compare import Observed, first_difference
from .snapshot import Snapshot, on_host, random_states

_RUNS = 3
"""A first step, one with revised splits, and one on a plan."""
_FULL_PRECISION_TOLERANCE = 1e-4
_HALF_PRECISION_EPSILONS = 8


@dataclass(frozen=True)
class Verification:
    """What ``tightfit.verify`` returns when the runs agree."""

    tolerance: float
    """A share of each tensor's largest element. 0 unless something was split."""
    calls_by_mode: dict[str, int]
    """How the model's calls ran under the budget."""

    def __str__(self) -> str:
        how = f"to {self.tolerance:.0e}, as splitting allows" if self.tolerance else "bit for bit"
        calls = ", ".join(f"{count} {mode}" for mode, count in self.calls_by_mode.items())
        return f"Results, gradients, buffers and random state agree {how}. Calls: {calls}."


def verified(
    wrapper: BudgetedForward, controller: Controller, step: Callable[[Any], Any]
) -> Verification:
    model = wrapper.model
    owns = {wrapper: None} | {other: other.controller for other in BudgetedForward.within(model)}
    snapshot = Snapshot(model)

    def run(under: Controller | None) -> Observed:
        snapshot.restore(gradients=False)
        wrapper.use(under)
        with nullcontext() if under else marks_suspended():
            return _observe(model, step, snapshot)

    try:
        for other in owns:
            other.use(None)
        plain = run(None)
        if all(gradient is None for gradient in plain.gradients.values()):
            raise ValueError(
                "step(model) left no gradients. Make it run forward and backward, or return the "
                "loss, and leave zero_grad() out of its end."
            )
        for number in range(1, _RUNS + 1):
            ours = run(controller)
            if controller.site is None:
                raise ValueError(
                    "step(model) did not train through the model that it was given, so there is "
                    "nothing to compare. Call that model, or its parts, with gradients on."
                )
            tolerance = _tolerance(controller.site.split_epsilon)
            if difference := first_difference(ours, plain, tolerance):
                # The other ranks may have found no difference, and would not join another run.
                unsteady = not is_running() and first_difference(run(None), plain, tolerance)
                if unsteady:
                    raise VerificationError(
                        f"Two plain runs of the step disagree: {unsteady}. Give it the same batch "
                        "each time, keep no state outside modules and optimizers, and on CUDA call "
                        "torch.use_deterministic_algorithms(True)."
                    )
                message = f"Run {number} under tightfit is not the plain run: {difference}."
                if controller.skips_checkpoints:
                    message += " Only the plain run used the model's checkpointing. Turn that off."
                raise VerificationError(message)
        assert controller.site is not None
        return Verification(tolerance, dict(controller.site.tally.calls))
    finally:
        for other, own in owns.items():
            other.use(own)
        snapshot.restore(gradients=True)


def _tolerance(epsilon: float) -> float:
    return epsilon and max(_FULL_PRECISION_TOLERANCE, _HALF_PRECISION_EPSILONS * epsilon)


def _observe(model: nn.Module, step: Callable[[Any], Any], snapshot: Snapshot) -> Observed:
    gradients: dict[str, Tensor | None] = {}

    def take_gradients() -> None:
        for name, weight in model.named_parameters():
            key = f"the gradient of {name}"
            if gradients.get(key) is None:
                gradients[key] = (
                    None if weight.grad is None else on_host(local_of(weight.grad).to_dense())
                )

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() == thread:
            snapshot.add_optimizer(optimizer)
            take_gradients()

    @_torch.hidden_from_dynamo
    def before_call(module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            snapshot.add_module(module)
            snapshot.add_leaves(x for x in leaves(args) if type(x) is Tensor and x.is_leaf)

    thread = threading.get_ident()
    with (
        register_optimizer_step_pre_hook(before_step),
        register_module_forward_pre_hook(before_call),
        torch.enable_grad(),
    ):
        result = step(model)
        take_gradients()
        loss: Any = (
            result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        )
        trainable = isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1
        if trainable and all(gradient is None for gradient in gradients.values()):
            loss.backward()
            take_gradients()
    # `leaves` goes from last to first.
    items = [x for x in reversed(leaves(result)) if isinstance(x, Tensor | int | float)]
    results = {
        "the loss" if item is loss else f"result {at} of the step": on_host(torch.as_tensor(item))
        for at, item in enumerate(items)
    }
    buffers = {
        f"the buffer {name}": on_host(local_of(b).to_dense()) for name, b in model.named_buffers()
    }
    random = {f"the random state of {name}": state for name, state in random_states().items()}
    return Observed(results, gradients, buffers, random)
