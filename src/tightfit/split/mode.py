"""The function mode that decides, call by call, which results to defer."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..graph import Source
from ..record.tensors import is_plain
from .attention import Attention, attention_node
from .deferred import Deferred, wrap, wrappers_of
from .extend import require
from .leaves import copy_before_write
from .nodes import Node, UnsupportedError, ancestors, autocast_dtype
from .resolve import chunked, make_whole, realise, sized, sources_of
from .rules_matmul import MATMULS, factors_of, matmul, weight_of, widened_elements
from .scope import Policy, Scope
from .tied import Ties
from .uses import call_of, written_by

_LOSS_CHUNKS = 3
"""A loss outside the model gets room for this many of the least chunks of a plain sum."""


class Splitter(TorchFunctionMode):
    """Enter it inside the call's saved-tensor hooks."""

    def __init__(self, policy: Policy, device: torch.device, weights: Iterable[int]) -> None:
        """``weights`` has the ``id`` of each weight's storage."""
        super().__init__()
        self._weights = {key: position for position, key in enumerate(weights)}
        self._scope = Scope(policy)
        self._device = device
        self._ties = Ties()
        self._source: Source = -1, 0, 0
        self._uses: Counter[tuple[int, int]] = Counter()

    def __enter__(self) -> "Splitter":
        self._scope.hooks = _torch.innermost_saved_tensor_hooks()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)  # type: ignore[no-untyped-call]
        self._ties.clear()
        try:
            if failure[0] is None:
                with _torch.without_function_modes():
                    self._settle()
        finally:
            self._scope.hooks = None

    @_torch.hidden_from_dynamo
    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if any(hasattr(kind, "divides_work") for kind in types):
            return NotImplemented  # It calls the function again on this rank's part.
        if func in _BEGINNINGS:
            self._name_source(args)
            with suppress(UnsupportedError):
                return _BEGINNINGS[func](self, func, args, kwargs)
        elif written := written_by(func, args, kwargs):
            copy_before_write(t for t in written if isinstance(t, Tensor) and is_plain(t))
        return func(*args, **kwargs)

    def add_weight(self, key: int, known_as: int) -> None:
        """A gathered weight is known by its shard, which is there from the first step on."""
        self._weights[key] = self._weights.get(known_as, -1)

    def before_free(self, weights: Set[int]) -> None:
        """Compute what is waiting to read these weights, unless a copy of them is far smaller."""
        with _torch.without_function_modes():
            for node in sorted(self._outputs(), key=lambda node: node.serial):
                storages = {leaf.tensor.untyped_storage() for leaf in node.leaves}
                nbytes = sum(storage.nbytes() for storage in storages if id(storage) in weights)
                if nbytes and wrappers_of(node) and (node.narrow or 2 * node.peak_bytes < nbytes):
                    realise(node, "return")

    def _name_source(self, args: Sequence[Any]) -> None:
        weight = self._source[:2]
        for tensor in args:
            if isinstance(tensor, Tensor) and is_plain(tensor):
                position = self._weights.get(id(tensor.untyped_storage()))
                weight = weight if position is None else (position, int(tensor.storage_offset()))
        self._uses[weight] += 1
        self._source = *weight, self._uses[weight]

    def _can_split(self, tensors: Sequence[Any]) -> bool:
        plain = all(t is None or (is_plain(t) and t.device == self._device) for t in tensors)
        return plain and self._scope.in_force()

    def _wants(self, nbytes: int, tensors: Sequence[Any]) -> bool:
        return self._can_split(tensors) and self._scope.policy.defers(self._source, nbytes)

    def _begin(self, node: Node) -> Node:
        node.scope, node.source = self._scope, self._source
        return node

    def _matmul(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        factors = factors_of(func, args, kwargs)
        require(factors and all(isinstance(t, Tensor) and not t.is_nested for t in factors[:2]))
        assert factors is not None
        weight = weight_of(factors)
        if self._ties and weight is not None and torch.is_grad_enabled() and self._scope.in_force():
            # Only as the weight itself is its gradient sure to be a fresh buffer.
            alias = weight if factors.left is weight else self._ties.take(weight)
            args = tuple(alias if argument is weight else argument for argument in args)
        if elements := widened_elements(factors):
            realise_all(args, "matmul")
            itemsize = (autocast_dtype(self._device) or factors.left.dtype).itemsize
            if self._wants(elements * itemsize, factors[:3]):
                with suppress(UnsupportedError), _torch.without_function_modes():
                    node = matmul(call_of(func, args, kwargs, self._device))
                    assert isinstance(node, Node)
                    return wrap(self._begin(node))
        return func(*args, **kwargs)

    def _attention(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        realise_all([*args, *kwargs.values()], "attention")
        given = Attention(*args, **kwargs)
        require(all(t is None or is_plain(t) for t in given[:4]) and given.is_regular())
        require(given.query.is_floating_point() and given.is_unfused())
        nbytes = math.prod(given.scores_shape) * given.scores_dtype.itemsize
        require(nbytes > given.query.nbytes and self._wants(nbytes, given[:4]))
        with _torch.without_function_modes():
            call = call_of(func, args, kwargs, self._device)
            extent = sized([attention_node(call, given, for_real=False)])
            chunk_rows = self._scope.policy.chunk_rows([self._source], extent, repeats=True)
            require(chunk_rows)
            node = self._begin(attention_node(call, given, for_real=True))
            results = chunked([node], chunk_rows=chunk_rows)
            assert results is not None
            return results[0].view(*given.query.shape[:-1], -1)

    def _embedding(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ids, weight = args
        special = ("max_norm", "scale_grad_by_freq", "sparse")
        require(not any(kwargs.get(name) for name in special) and torch.is_grad_enabled())
        require(weight.is_leaf and weight.requires_grad and weight.ndim == 2)
        padding = kwargs.get("padding_idx")
        require(padding is None or -len(weight) <= padding < len(weight))
        require(self._can_split(args) and self._scope.policy.ties(self._source, weight.nbytes))
        with _torch.without_function_modes():
            return self._ties.look_up(ids, weight, padding)

    def _settle(self) -> None:
        """Of what outlives forward, leave deferred only what is too large to be real."""
        scope = self._scope
        for node in sorted(scope.nodes, key=lambda node: node.serial):
            if not wrappers_of(node):
                continue
            if node.narrow:
                realise(node, "return")
                continue
            members = ancestors([node])
            split = any(member.bypassed for member in members)
            if not scope.policy.stays_deferred(sources_of(members, scope), node.peak_bytes, split):
                make_whole([node], "return")
        for node in self._outputs():
            for leaf in node.leaves:
                leaf.guard()

    def _outputs(self) -> list[Node]:
        return [node for node in self._scope.nodes if wrappers_of(node)]

    def pending(self) -> list[tuple[_torch.Node, int]]:
        """For each deferred output that a loss may yet come from: its node, and the loss's room."""
        found = []
        with _torch.without_function_modes():
            for node in sorted(self._outputs(), key=lambda node: node.serial):
                if node.requires_grad and not any(member.bypassed for member in ancestors([node])):
                    extent = sized([], node if node.chunk else node.parents[0])
                    nbytes = extent.chunked_bytes(_LOSS_CHUNKS * extent.least_rows)
                    found.append((wrappers_of(node)[0].grad_fn, nbytes))
        return found

    def weight_bytes(self, frozen_too: bool = False) -> int:
        """What has to be copied if an optimizer steps while the deferred outputs are still held."""
        leaves = (leaf.tensor for node in self._outputs() for leaf in node.leaves)
        sizes = {t.untyped_storage(): t.nbytes for t in leaves if t.requires_grad or frozen_too}
        return sum(nbytes for storage, nbytes in sizes.items() if id(storage) in self._weights)


class _Never:
    def defers(self, *_: object) -> bool:
        return False

    ties = defers


def idle_splitter(device: torch.device) -> Splitter:
    """For Dynamo, which would compile again for a step that has other function modes."""
    return Splitter(cast(Policy, _Never()), device, ())


def realise_all(arguments: Sequence[Any], cause: str) -> None:
    for argument in arguments:
        if isinstance(argument, Deferred):
            with _torch.without_function_modes():
                realise(argument.node, cause)


_BEGINNINGS: dict[Any, Any] = {
    **dict.fromkeys(MATMULS, Splitter._matmul),
    F.scaled_dot_product_attention: Splitter._attention,
    F.embedding: Splitter._embedding,
}
