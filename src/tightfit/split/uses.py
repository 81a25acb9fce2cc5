"""What a torch function does with a deferred tensor: extend it, reduce it, or make it real."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..record.operators import names
from ..record.tensors import is_plain
from . import dropout, rules_along, rules_loss, rules_matmul  # noqa: F401  They register rules.
from .bypassed import observed_by, refuse
from .deferred import Deferred, become, node_of, wrap, wrappers_of
from .extend import RULES, End, require
from .leaves import Leaf
from .nodes import Call, Node, UnsupportedError, autocast_dtype, flattened, mapped, reachable
from .resolve import chunked, make_whole, realise, total_of
from .rules_elementwise import IN_PLACE

_DEEPEST = 64
_NUMPY_NAMES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}
"""Torch's built-in functions take these too, and rules know only the usual names."""
SHAPE_QUERIES = names("""
    shape size dim ndim ndimension numel nelement __len__ dtype device layout itemsize nbytes
    element_size is_floating_point is_complex is_signed is_cuda is_cpu is_meta is_mps is_xpu is_xla
    is_nested is_sparse is_sparse_csr is_quantized is_mkldnn is_conj is_neg is_inference get_device
    names has_names __hash__ result_type
""")
_METADATA = SHAPE_QUERIES | names("requires_grad grad_fn is_leaf grad retains_grad output_nr")
_LAYOUT = names("stride is_contiguous")
_LIKE = names("""
    empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full new_tensor
""")
_AS = names("to type_as view_as reshape_as expand_as")
_EXPOSING = names("""
    numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr storage untyped_storage
    _typed_storage storage_offset stride is_contiguous is_set_to _base _is_view _version
    __setitem__ __set__ __reduce_ex__ __deepcopy__ retain_grad register_hook grad backward
""")
"""These write to a tensor, or ask about its memory or its place in the graph."""


@lru_cache(4096)
def name_of(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


@lru_cache(4096)
def _always_writes(func: Callable[..., Any]) -> bool:
    name = name_of(func).partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__")
    augmented = name.startswith("__i") and f"__{name[3:]}" in dir(Tensor)
    return in_place or augmented or name == "__setitem__"


def written_by(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the call writes to, going by torch's conventions."""
    if _always_writes(func) or kwargs.get("inplace"):
        return flattened(args[:1])
    return flattened(kwargs["out"]) if kwargs.get("out") is not None else []


def call_of(func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Call:
    def describe(item: Any) -> Any:
        if isinstance(item, Deferred):
            return node_of(item)
        if not isinstance(item, Tensor):
            return item
        require(is_plain(item) and (item.device == device or not item.ndim))
        return Leaf(item)

    if not inspect.isfunction(func):
        kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    described = mapped(describe, tuple(args)), mapped(describe, kwargs)
    return Call(func, *described, device, torch.is_grad_enabled(), autocast_dtype(device))


def use(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    with _torch.without_function_modes():
        if name in _METADATA and func is not torch.autograd.grad:
            return func(*args, **kwargs)
        deferred = _deferred_among((args, kwargs))
        if name in _LAYOUT and deferred[0].node.dense:
            return func(*args, **kwargs)
        if name in _LIKE or (name in _AS and not isinstance(args[0], Deferred)):
            return func(*mapped(_stand_in, args), **mapped(_stand_in, kwargs))
        if func is torch.broadcast_tensors:
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in args))
            if all(wrapper.shape == shape for wrapper in deferred):
                return tuple(t if t.shape == shape else t.expand(shape) for t in args)
        if any(w.node.bypassed for w in _deferred_among(observed_by(name, args, kwargs))):
            refuse()
        rule = Tensor.detach if name == "data" else func
        if rule in RULES and "out" not in kwargs and deferred[0].node.scope.in_force():
            with suppress(UnsupportedError):
                return _by_rule(rule, args, kwargs, deferred)
    return _on_real_tensors(func, args, kwargs, deferred)


def _on_real_tensors(func: Any, args: Any, kwargs: dict[str, Any], deferred: list[Deferred]) -> Any:
    name = name_of(func)
    with _torch.without_function_modes():
        exposing = name in _EXPOSING or bool(written_by(func, args, kwargs))
        parts = {} if exposing else _small_parts(_deferred_among(deferred))
        for wrapper in deferred:
            if isinstance(wrapper, Deferred) and id(wrapper) not in parts:
                realise(node_of(wrapper), name)
    if parts:
        given, named = mapped(lambda item: parts.get(id(item), item), (args, kwargs))
        result = func(*given, **named)
        storages = [part.untyped_storage() for part in parts.values()]
        tensors = [t for t in reachable(result) if isinstance(t, Tensor) and is_plain(t)]
        if not any(tensor.untyped_storage() is s for tensor in tensors for s in storages):
            return result
        # A view has to write through to the whole tensor.
        with _torch.without_function_modes():
            make_whole([w.node for w in _deferred_among(deferred)], name)
    return func(*args, **kwargs)


Deferred.use = staticmethod(use)


def _deferred_among(item: Any) -> list[Deferred]:
    return [part for part in reachable(item) if isinstance(part, Deferred)]


def _stand_in(item: Any) -> Any:
    if not isinstance(item, Deferred):
        return item
    return torch.empty((), dtype=item.dtype, device=item.device).expand(item.shape)


def _small_parts(deferred: list[Deferred]) -> dict[int, Tensor]:
    """The values of those that are a small part of something large, such as the last token's."""
    parts = {}
    for wrapper in deferred:
        node = node_of(wrapper)
        small = 4 * node.rows * node.row_bytes <= node.peak_bytes and not node.narrow
        if small and node.chunk and node.scope.in_force() and (values := chunked([node])):
            parts[id(wrapper)] = values[0]
            node.bypassed |= node.requires_grad
    return parts


def _by_rule(func: Any, args: Any, kwargs: dict[str, Any], deferred: list[Deferred]) -> Any:
    require(all(wrapper.node.depth < _DEEPEST for wrapper in deferred))
    call = call_of(func, args, kwargs, deferred[0].device)
    in_place = func in IN_PLACE or bool(kwargs.get("inplace"))
    if in_place:
        # Nothing else may be able to see the write.
        require(isinstance(args[0], Deferred) and call.grad >= args[0].requires_grad)
        require(sum(len(wrappers_of(alias)) for alias in args[0].node.aliases()) == 1)
    result = RULES[func](call)
    if isinstance(result, End):
        return _ended(result, call)
    if result is call.argument(0, "input"):
        return deferred[0]
    nodes = list(result) if isinstance(result, tuple) else [result]
    # What has no gradient gains nothing from waiting for a scalar.
    if all(node.is_waist and not node.requires_grad for node in nodes) and not in_place:
        return _ended(End(nodes, finish=lambda *values: _like(result, values)), call)
    if nodes[0].scope.hooks is None:
        for leaf in nodes[0].leaves:
            leaf.guard()
    wrappers = [wrap(node) for node in nodes]
    return become(args[0], wrappers[0]) if in_place else _like(result, wrappers)


def _like(result: Node | tuple[Node, ...], tensors: Any) -> Any:
    return type(result)(tensors) if isinstance(result, tuple) else tensors[0]


def _ended(end: End, call: Call) -> Any:
    values: Any = [total_of(end.total)] if end.total else chunked(end.nodes)
    if values is None or values[0] is None:
        make_whole([item for item in call.items() if isinstance(item, Node)], name_of(call.func))
        raise UnsupportedError
    return end.finish(*values)
