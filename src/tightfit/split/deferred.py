"""The tensor that stands for a node. When it must be real, it turns into a real one in place."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _torch
from .._torch_compile import passed_over, swap_callback
from .nodes import Node, mapped
from .whole import computed, gradients_of

_UNCOMPILED = (
    "A compiled function was given a tensor that tightfit evaluates in chunks, such as logits. "
    "What it does with that tensor runs uncompiled. Pass split=False to compile that too."
)


class Deferred(Tensor):
    """Has a shape, a type and a ``grad_fn``, but no data."""

    node: Node
    use: ClassVar[Callable[[Any, Any, dict[str, Any]], Any]]
    """What a torch function does with one. ``uses.py`` provides it."""

    @classmethod
    @passed_over
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        callback = swap_callback(None)
        try:
            if callback:
                warnings.warn(_UNCOMPILED, stacklevel=1)
            return cls.use(func, args, kwargs or {})
        finally:
            swap_callback(callback)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """For C++ and TorchScript, which call no torch functions. ``_Link`` carries gradients."""
        with _torch.without_function_modes():
            if func is torch.ops.aten.detach.default:
                return _shell(args[0].node)
            return func(*mapped(_values_of, args), **mapped(_values_of, kwargs or {}))


def _values_of(item: Any) -> Any:
    if not isinstance(item, Deferred):
        return item
    if "values_" not in vars(item):
        *_, (_, value) = computed([item.node], {}, lambda leaf: leaf.read().detach())
        vars(item)["values_"] = value.contiguous()
    return vars(item)["values_"]


def _shell(node: Node) -> Deferred:
    with torch.inference_mode(False):
        shell = _torch.tensor_without_data(Deferred, node.shape, node.dtype, node.whole.device)
    shell.node = node
    node.wrappers.append(weakref.ref(shell))
    return shell


def wrap(node: Node) -> Deferred:
    node.scope.nodes.add(node)
    if not node.requires_grad:
        return _shell(node)
    linked: Deferred = _Link.apply(node, *(leaf.tensor for leaf in node.leaves))  # type: ignore[no-untyped-call]
    return linked


def wrappers_of(node: Node) -> list[Deferred]:
    alive = (reference() for reference in node.wrappers)
    return [w for w in alive if isinstance(w, Deferred) and w.node is node]


def node_of(wrapper: Deferred) -> Node:
    if any(_torch.version(w) for alias in wrapper.node.aliases() for w in wrappers_of(alias)):
        raise RuntimeError(
            "TorchScript or C++ wrote in place to a tensor that tightfit had not computed yet. "
            "Write to a clone of it, or pass split=False."
        )
    return wrapper.node


def become(wrapper: Deferred, other: Tensor) -> Tensor:
    """Make the object ``wrapper`` be ``other``, which must not be used afterwards."""
    _torch.swap(wrapper, other)
    for name in ("node", "values_"):
        mine, theirs = vars(wrapper).pop(name, None), vars(other).pop(name, None)
        for tensor, value in ((wrapper, theirs), (other, mine)):
            if value is not None:
                vars(tensor)[name] = value
    for tensor in (wrapper, other):
        if isinstance(tensor, Deferred):
            tensor.node.wrappers.append(weakref.ref(tensor))
    return wrapper


class _Link(torch.autograd.Function):
    """Only code that bypasses torch functions, such as a custom Function, leads backward here."""

    @staticmethod
    def forward(ctx: Any, node: Node, *_: Tensor) -> Deferred:
        ctx.expression = node
        return _shell(node)

    @staticmethod
    @_torch.hidden_from_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        node = ctx.expression

        def compute(views: list[Tensor]) -> list[Tensor]:
            read = dict(zip(node.leaves, views, strict=True)).__getitem__
            *_, (_, value) = computed([node], {}, read)
            return [value]

        inputs = [leaf.read() for leaf in node.leaves]
        with _torch.only_saved_tensor_hooks(None):
            return None, *gradients_of(compute, inputs, ctx.needs_input_grad[1:], [gradient])
