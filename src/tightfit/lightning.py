"""The callback for Lightning. Importing this module needs Lightning to be installed."""

import importlib
import os
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import nn

from .api import apply
from .manual.rules import Policy
from .options import parse_options
from .standins import StandIn
from .wrapper import BudgetedForward

# The two distributions have a class each, and a trainer accepts only its own.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_CALLBACKS = [importlib.import_module(m).Callback for p, m in _PACKAGES.items() if find_spec(p)]
if not _CALLBACKS:
    raise ImportError("tightfit.lightning needs Lightning. Run `pip install lightning`.")


class BudgetCallback(*_CALLBACKS):  # type: ignore[misc]
    """Keeps each training step within ``budget``. The arguments are those of ``tightfit.apply``.

    With automatic optimization the whole ``training_step`` is one managed call, so it covers the
    submodules that the step calls and the loss.
    """

    def __init__(
        self,
        budget: int | float | str = "auto",
        *,
        offload: bool | str | os.PathLike[str] = "auto",
        split: bool = True,
        policy: Policy | None = None,
        host_limit: int | str | None = None,
        partition_activations: bool = False,
    ) -> None:
        parse_options(budget, offload, host_limit, split, partition_activations)
        self._apply = partial(
            apply,
            budget=budget,
            offload=offload,
            split=split,
            policy=policy,
            host_limit=host_limit,
            partition_activations=partition_activations,
        )

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        if stage == "fit":
            self._apply(pl_module)

    def on_train_start(self, trainer: Any, pl_module: nn.Module) -> None:
        wrapper = BudgetedForward.of(pl_module)
        if wrapper is None or wrapper.controller is None:
            return
        for optimizer in trainer.optimizers:
            wrapper.controller.declare(optimizer)
        # A manual step holds backward too. There, each submodule that it calls is managed.
        if pl_module.automatic_optimization:
            _Step(pl_module, None).attach()

    def on_train_end(self, trainer: Any, pl_module: nn.Module) -> None:
        step = vars(pl_module).get("training_step")
        if isinstance(step, _Step):
            step.detach()

    def on_exception(self, trainer: Any, pl_module: nn.Module, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


class _Step(StandIn):
    method = "training_step"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(self.__wrapped__, *args, **kwargs)
        wrapper = BudgetedForward.of(self.model)
        if wrapper is None or wrapper.controller is None:
            return run()
        # Only the batch says how large the step is. The number after it is the batch's index.
        return wrapper.controller(self.model, run, args[:1], {}, "training_step", whole_step=True)
