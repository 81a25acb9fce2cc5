"""What a torch function does with a sharded tensor: follow a rule, or gather it first."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from .. import _torch
from ..record.operators import names
from ..record.tensors import is_plain, watch_of
from ..split.extend import require
from ..split.nodes import UnsupportedError, reachable
from ..split.uses import SHAPE_QUERIES, name_of, written_by
from . import layers, rules_loss, rules_math, rules_shape  # noqa: F401  They register rules.
from .calls import RULES, Call, like, rule_for
from .tensor import Sharded, Weight, local_part, part, refuse, whole

LOCAL_QUERIES = names("""
    requires_grad grad_fn is_leaf output_nr _version _base is_contiguous stride retain_grad
    retains_grad new_empty new_zeros new_ones new_full new_tensor
""")


def use(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call, name = Call(func, tuple(args), kwargs), name_of(func)
    with _torch.without_function_modes():
        if name in SHAPE_QUERIES:
            return func(*args, **kwargs)
        if name in LOCAL_QUERIES:
            return call.run(local_part)
        divided = [item for item in reachable((args, kwargs)) if isinstance(item, Sharded)]
        if any(tensor.grad_fn is not None for tensor in divided):
            refuse("a custom autograd Function")
        for tensor in divided:
            tensor.require_current()
    with suppress(UnsupportedError):
        return by_rule(call)
    if name == "__set__" or any(isinstance(t, Sharded) for t in written_by(func, args, kwargs)):
        refuse(f"{name}, which writes in place")
    copies = {id(tensor): whole(tensor) for tensor in divided}
    args, kwargs = _torch.map_tensors(lambda t: copies.get(id(t), t), (args, kwargs))
    result = func(*args, **kwargs)
    for tensor in divided:
        _note_views(tensor, copies[id(tensor)], result)
    return result


def _note_views(tensor: Sharded, copy: Tensor, result: Any) -> None:
    """A write to a view of the copy would be lost to the tensor."""
    with _torch.without_function_modes(), _torch.unrecorded():
        if copy is tensor.local or not is_plain(copy) or copy.is_inference():
            return
        results = (item for item in reachable(result) if isinstance(item, Tensor))
        if any(is_plain(r) and r.untyped_storage() is copy.untyped_storage() for r in results):
            tensor.lent.append((watch_of(copy), _torch.version(copy)))


@rule_for("register_hook")
def register_hook(call: Call) -> Any:
    (tensor, cut), hook = call.subject(), call.argument(1, "hook")
    group = tensor.group

    def on_part(gradient: Tensor | None) -> Tensor | None:
        changed = hook(None if gradient is None else Sharded.of(gradient, cut, group))
        return None if changed is None else part(changed, cut, group)

    return tensor.local.register_hook(on_part)


@rule_for("grad")
def gradient_of(call: Call) -> Tensor | None:
    tensor, cut = call.subject()
    return None if tensor.local.grad is None else like(tensor, tensor.local.grad, cut)


Sharded.use = staticmethod(use)


def by_rule(call: Call) -> Any:
    """Raises ``UnsupportedError`` if the call needs whole tensors."""
    if (layer := layers.layer_of(call)) and isinstance(layer.weight, Weight):
        return layers.run(layer)
    name = name_of(call.func)
    require(name in RULES and call.kwargs.get("out") is None)
    return RULES[name](call)
