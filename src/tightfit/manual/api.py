"""``checkpoint`` and ``offload``."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, TypeVar, cast

from torch import nn

from .. import _torch
from ..graph import Pin
from ..options import parse_destination
from ..record.contexts import ContextFn
from ..record.marks import Mark
from .rules import Policy, mark_for, parse_policy
from .selection import Selector, callable_parts, select
from .wrapper import marked_function, set_mark, set_marks_within, warn_if_dropped_unused

Target = TypeVar("Target", bound=Callable[..., Any] | list[Any] | tuple[Any, ...])

_FOREIGN_OPTIONS = {
    **dict.fromkeys(
        ("use_reentrant", "checkpoint_impl", "preserve_rng_state"),
        "Leave it out: recompute is never reentrant, and always draws the same random numbers.",
    ),
    "check_fn": "Pass that function as submodules=.",
    "cpu_checkpointing": "Pass offload_inputs=True to tightfit.checkpoint.",
    "offload_level": "Pass level='linear' for level 1, or level='all' for level 2.",
}


def checkpoint(
    module: Target,
    *misplaced: object,
    submodules: Selector | None = None,
    auto_wrap_policy: object = None,
    context_fn: ContextFn | None = None,
    policy: Policy | None = None,
    offload_inputs: bool = False,
    to: str | os.PathLike[str] = "auto",
    host_limit: int | str | None = None,
    **foreign: object,
) -> Target:
    """Recompute a module's activations in backward, and store only its inputs.

    Works in place and returns ``module``. A second call replaces the first. For a ``ModuleList`` or
    a list it takes each item. For a function it returns a checkpointed function.

    Args:
        submodules: Take these and not the module itself: a class, a name such as ``"layers.*"``,
            a function of a module, or a list of those.
        auto_wrap_policy: Or take those that FSDP's kind of policy picks.
        context_fn: As for ``torch.utils.checkpoint.checkpoint``.
        policy: What to keep or offload in place of recomputing it. See ``tightfit.policies``.
        offload_inputs: Offload the inputs too.
        to, host_limit: As for ``offload``.

    Raises:
        TypeError, ValueError: An argument is not valid. The module is left untouched.
    """
    _refuse_others("checkpoint", misplaced, foreign)
    if context_fn is not None and not callable(context_fn):
        raise TypeError(
            f"context_fn={context_fn!r:.60} is not a function. Pass one that returns the two "
            "contexts, such as functools.partial(create_selective_checkpoint_contexts, policy_fn)."
        )
    if not isinstance(offload_inputs, bool):
        raise TypeError(f"offload_inputs={offload_inputs!r:.60} is not valid. Pass True or False.")
    destination = parse_destination(to, host_limit)
    blocks = _blocks_of(module, submodules, auto_wrap_policy)
    mark, inner = parse_policy(policy, blocks, destination)
    inputs = Pin.OFFLOAD if offload_inputs else None
    mark = replace(mark, recompute=True, inputs=inputs, context_fn=context_fn)
    for block in blocks or ():
        set_marks_within(block, "checkpoint", inner)
    return _marked(module, blocks, "checkpoint", mark)


def offload(
    module: Target,
    *misplaced: object,
    submodules: Selector | None = None,
    level: Literal["all", "linear"] = "all",
    to: str | os.PathLike[str] = "auto",
    host_limit: int | str | None = None,
    **foreign: object,
) -> Target:
    """Move what a module saves off the device in the background, and fetch it ahead of backward.

    It takes modules, lists, functions and ``submodules`` as ``checkpoint`` does.

    Args:
        level: ``"all"`` offloads everything, and ``"linear"`` only what linear layers save.
        to: ``"auto"`` is pinned host memory on CUDA and the disk on a CPU. ``"disk"`` or a folder
            is the disk on both.
        host_limit: The most pinned memory to use. By default, half of the available RAM.

    Raises:
        TypeError, ValueError: An argument is not valid. The module is left untouched.
    """
    _refuse_others("offload", misplaced, foreign)
    if level not in ("all", "linear"):
        raise ValueError(
            f"level={level!r:.60} is not valid. Pass 'all', or 'linear' for what those layers save."
        )
    mark = mark_for(Pin.OFFLOAD, parse_destination(to, host_limit))
    if level == "linear":
        mark = replace(mark, inputs=None, results=None, linear=True)
    return _marked(module, _blocks_of(module, submodules, None), "offload", mark)


def _refuse_others(name: str, misplaced: tuple[object, ...], foreign: dict[str, object]) -> None:
    for option in foreign:
        remedy = _FOREIGN_OPTIONS.get(option, f"See help(tightfit.{name}) for those that it has.")
        raise TypeError(f"tightfit.{name} has no option {option!r}. {remedy}")
    if misplaced:
        raise TypeError(
            f"tightfit.{name} takes one positional argument. To call a function, write "
            f"tightfit.{name}(function)(*args, **kwargs). To pick modules, pass submodules=."
        )


def _blocks_of(target: object, selector: object, policy: object) -> list[nn.Module] | None:
    """The modules to mark, or None if the target is a function."""
    roots: list[Any] = list(target) if isinstance(target, list | tuple) else [target]
    if not all(isinstance(root, nn.Module) for root in roots):
        if not callable(target) or isinstance(target, type):
            raise TypeError(
                f"Expected a module, a list of modules or a function, not {target!r:.60}. "
                "Pass the model first, and pick its blocks with submodules=."
            )
        if selector is not None or policy is not None:
            raise TypeError("A function has no submodules to pick. Pass the model, or pick none.")
        return None
    if selector is not None and policy is not None:
        raise TypeError("Pass either submodules= or auto_wrap_policy=, not both.")
    if selector is not None:
        return select(roots, selector)
    if policy is not None:
        roots = [module for root in roots for module in _torch.modules_wrapped_by(policy, root)]
    if not (blocks := callable_parts(roots)):
        cause = "The list is empty" if policy is None else "auto_wrap_policy picks no submodule"
        raise ValueError(f"{cause}, so there is nothing to do. Pass at least one module.")
    if all(getattr(block.forward, "__func__", None) is nn.Module.forward for block in blocks):
        raise TypeError(
            f"A {type(blocks[0]).__name__} has no forward. Pass the module that uses it."
        )
    return blocks


def _marked(target: Target, blocks: list[nn.Module] | None, setter: str, mark: Mark) -> Target:
    _torch.load_lazy_parts()
    if blocks is None:
        return cast(Target, marked_function(cast(Any, target), mark))
    for block in blocks:
        set_mark(block, (setter, ""), mark)
    first: Any = target
    if type(first) is nn.Sequential and blocks[0] is first and len(first):
        warn_if_dropped_unused(first)
    return target
