"""Lets a library attach itself to a deferred output's gradient without making the output whole.

FSDP2 puts a hook on a module's outputs, and DDP a node. A loss in chunks goes around the output and
straight to the real tensors behind it, so those get the hook or the node in its place.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..record.tensors import is_weight
from .deferred import Deferred
from .leaves import Leaf


def call_in_backward(outputs: Sequence[Tensor], call: Callable[[], None]) -> None:
    """Call it wherever backward passes the outputs. It may be called more than once."""
    with _torch.without_function_modes():
        leaves = _leaves_of(output for output in outputs if output.requires_grad)
        for group in _by_tensor([leaf for leaf in leaves if leaf.requires_grad]):
            if not group[0].waking:
                alias = group[0].tensor.view_as(group[0].tensor)
                _call_before(alias, group[0].waking)
                for leaf in group:
                    leaf.reroute(alias)
        for leaf in leaves:
            leaf.waking.append(call)
        for output in outputs:
            _call_before(output, [call])


def pass_leaves(function: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
    """``function(items)``, which copies tensors, with the deferred ones left as they are."""
    groups = _by_tensor([leaf for leaf in _leaves_of(items) if leaf.requires_grad])
    # One path through the function is enough, and no rows of a weight show that it is used.
    copied = [group for group in groups if not is_weight(group[0].tensor)] or groups
    used = [torch.atleast_1d(group[0].tensor)[:0] for group in groups]
    others = [None if isinstance(item, Deferred) else item for item in items]
    results = function([*others, *(group[0].tensor for group in copied), *used])
    for group, copy in zip(copied, results[len(items) :], strict=False):
        for leaf in group:
            leaf.reroute(copy)
    pairs = zip(items, results, strict=False)
    return [item if isinstance(item, Deferred) else result for item, result in pairs]


def _leaves_of(items: Iterable[object]) -> list[Leaf]:
    nodes = (item.node for item in items if isinstance(item, Deferred))
    return list({leaf: None for node in nodes for leaf in node.leaves})


def _by_tensor(leaves: Sequence[Leaf]) -> list[list[Leaf]]:
    groups: dict[int, list[Leaf]] = {}
    for leaf in leaves:
        groups.setdefault(id(leaf.tensor), []).append(leaf)
    return list(groups.values())


def _call_before(tensor: Tensor, calls: list[Callable[[], None]]) -> None:
    def hook(_: object) -> None:
        for call in calls:
            call()

    if tensor.grad_fn is not None:
        tensor.grad_fn.register_prehook(hook)
