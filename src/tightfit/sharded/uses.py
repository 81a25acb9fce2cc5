"""What a torch function does with a sharded tensor: follow a rule, or gather it first."""

from contextlib import suppress
from typing import Any

from .. import _torch
from ..record.operators import names
from ..split.extend import require
from ..split.nodes import UnsupportedError, reachable
from ..split.uses import SHAPE_QUERIES, name_of, written_by
from . import layers, rules_loss, rules_math, rules_shape  # noqa: F401  They register rules.
from .calls import RULES, Call
from .tensor import Sharded, Weight, local_part, refuse, whole

LOCAL_QUERIES = names("""
    requires_grad grad_fn is_leaf output_nr _version _base is_contiguous stride register_hook
    new_empty new_zeros new_ones new_full new_tensor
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
    with suppress(UnsupportedError):
        return by_rule(call)
    if name == "__set__" or any(isinstance(t, Sharded) for t in written_by(func, args, kwargs)):
        refuse(f"{name}, which writes in place")
    return func(*_torch.map_tensors(whole, args), **_torch.map_tensors(whole, kwargs))


Sharded.use = staticmethod(use)


def by_rule(call: Call) -> Any:
    """Raises ``UnsupportedError`` if the call needs whole tensors."""
    if (layer := layers.layer_of(call)) and isinstance(layer.weight, Weight):
        return layers.run(layer)
    name = name_of(call.func)
    require(name in RULES and call.kwargs.get("out") is None)
    return RULES[name](call)
