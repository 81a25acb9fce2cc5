"""A ``GraphModule`` whose code runs the annotations of its nodes."""

import builtins
import copy
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import PythonCode
from torch.fx.node import map_aggregate, map_arg

from .. import _torch
from ..options import parse_destination
from ..standins import ForwardStandIn
from .annotations import CHECKPOINT, OFFLOAD, read_regions
from .code import with_regions

_DESTINATION = "tightfit_offload_to"
"""A key of the module's ``meta``, which is what a deep copy keeps."""


def generate(module: GraphModule, *, to: str | os.PathLike[str] = "auto") -> GraphModule:
    """A module whose ``code`` runs the annotations. It shares the weights and the submodules.

    Args:
        to: Where offloaded tensors go, as for ``tightfit.offload``.

    Raises:
        ValueError: The annotations contradict each other. The message names the node.
    """
    require_graph_module(module)
    if any(kind.of(module) for kind in ForwardStandIn.__subclasses__()):
        raise ValueError(
            "The module itself has a budget, a checkpoint or an offload, which its copy would "
            "lose. Call tightfit.remove(module) first, and set that on the generated module."
        )
    disk, word = parse_destination(to, None).disk, os.fspath(to).strip().lower()
    _torch.load_lazy_parts()
    return _annotated_copy(module, word if word in ("auto", "disk") else str(disk))


def _annotated_copy(module: GraphModule, to: str) -> "AnnotatedModule":
    copied, state = _blank(type(module).__name__), _torch.state_beside_graph(module)
    vars(copied).update({k: copy.copy(v) if _is_table(v) else v for k, v in state.items()})
    copied.meta[_DESTINATION] = to
    copied.graph = copy.deepcopy(module.graph)
    return copied


def require_graph_module(module: object) -> None:
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"Expected a torch.fx.GraphModule, not {type(module).__name__}. Pass "
            "torch.fx.symbolic_trace(model), or use tightfit.apply, which needs no tracing."
        )


def _is_table(item: object) -> bool:
    return isinstance(item, dict | list | set)


class AnnotatedModule(GraphModule):
    """``recompile`` reads the annotations again."""

    @contextmanager
    def _writing_regions(self) -> Iterator[bool]:
        """Yields whether there are any. The graph's own code generator stays as it is."""
        nodes = list(self.graph.nodes)
        to = vars(self).get("meta", {}).get(_DESTINATION, "auto")
        transform = partial(with_regions, nodes, regions := read_regions(nodes), to)

        def after(earlier: Any) -> Any:
            return lambda body: transform(earlier(body) if earlier else body)

        with self.graph.on_generate_code(after):
            yield bool(regions)

    def recompile(self) -> PythonCode:
        with self._writing_regions() as has_regions:
            code = super().recompile()
        if has_regions:  # Dynamo cannot follow them, and would compile the recorder itself.
            type(self).forward = torch.compiler.disable(type(self).forward)
        return code

    def print_readable(self, *args: Any, **kwargs: Any) -> Any:
        with self._writing_regions():
            return super().print_readable(*args, **kwargs)

    def __copy__(self) -> GraphModule:
        return _annotated_copy(self, self.meta[_DESTINATION])

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphModule:
        copied = super().__deepcopy__(memo)
        copied.recompile()  # It has its `meta` only now.
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        """torch would trace the code again when loading, which gives no annotations."""
        nodes = list(map(_flat, self.graph.nodes))
        arguments = type(self).__name__, nodes, _torch.codegen_of(self.graph)
        return unpickle, arguments, _torch.state_beside_graph(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.recompile()


def _blank(name: str) -> AnnotatedModule:
    module = AnnotatedModule.__new__(AnnotatedModule)
    nn.Module.__init__(module)
    type(module).__name__ = name  # Each GraphModule has a class of its own.
    return module


# Pickles refer to `Reference` and `unpickle` by name, and hold the tuples that `_flat` makes.


@dataclass(frozen=True)
class Reference:
    name: str


def _flat(node: Node) -> tuple[Any, ...]:
    target = _torch.importable_name(node.target) if callable(node.target) else node.target
    args, kwargs = map_arg((node.args, node.kwargs), lambda used: Reference(used.name))  # type: ignore[arg-type, return-value]
    meta = {key: node.meta[key] for key in (CHECKPOINT, OFFLOAD, "is_wrapped") if key in node.meta}
    return node.op, target, args, dict(kwargs), node.name, node.type, meta


def unpickle(name: str, nodes: list[tuple[Any, ...]], codegen: Any) -> AnnotatedModule:
    graph, made = Graph(), dict[str, Node]()
    graph.set_codegen(codegen)

    def resolved(item: Any) -> Any:
        return made[item.name] if isinstance(item, Reference) else item

    for op, target, args, kwargs, node_name, annotation, meta in nodes:
        target = _imported(target) if op == "call_function" else target
        args, kwargs = map_aggregate((args, kwargs), resolved)
        made[node_name] = graph.create_node(op, target, args, kwargs, node_name, annotation)
        made[node_name].meta.update(meta)
    module = _blank(name)
    module.graph = graph
    return module


def _imported(name: str) -> Any:
    return getattr(builtins, name) if "." not in name else pkgutil.resolve_name(name)
