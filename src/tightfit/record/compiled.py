"""A graph that Inductor has compiled stands on the tape as one operator.

Its results are the block's outputs and all that it saves for backward. So each of those can be
kept or offloaded, and a replay runs the same kernels again.
"""

import re
import weakref
from typing import Any, Protocol, runtime_checkable

from .. import _torch, _torch_compile
from .._torch_compile import Graph
from .diversion import Diversion

NAMESPACE = "compiled"

_CALL = re.compile(r"(?m)^[^#\n]*?\b(?:torch\.ops\.(\w+)|(aten))\.(\w+)[.\w]*\(")
_ATOMIC = re.compile(r"\batomic_\w+\(")


@runtime_checkable
class _Recording(Protocol):
    def record_compiled(self, func: "Compiled", args: tuple[Any, ...]) -> Any: ...


class Compiled:
    name = f"{NAMESPACE}.graph"
    """How generated code refers to it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = weakref.ref(graph)
        self.written = _torch_compile.written_inputs(graph)
        self.on_cuda_graphs = _torch_compile.uses_cuda_graphs(graph)
        source = _torch_compile.source_of(graph)
        self.calls = {(space or aten, name) for space, aten, name in _CALL.findall(source)}
        """The namespace and name of each operator that it calls beside its own kernels."""
        self.adds_in_any_order = bool(_ATOMIC.search(source))
        draws = any("rand" in name or "bernoulli" in name for _, name in self.calls)
        self.draws_on_two_devices = draws and len(_torch_compile.devices_of(graph)) > 1

    def __call__(self, *args: Any, again: Graph = None) -> Any:
        if again is not None:
            return graph(*args, again=again)
        return _torch_compile.run_graph(self.graph(), list(args))


def graph(*args: Any, again: Graph) -> Any:
    """A replay. What forward wrote to, such as running statistics, must not change twice."""
    inputs = list(args)
    for position in _torch_compile.written_inputs(again):
        inputs[position] = inputs[position].clone()
    return _torch_compile.run_graph(again, inputs)


@_torch.hidden_from_dynamo
def _diverted(graph: Graph, inputs: list[Any]) -> Any:
    # The first call of a graph has a mode of torch's own above the recorder.
    recorder = next(
        (mode for mode in _torch.dispatch_modes() if isinstance(mode, _Recording)), None
    )
    if recorder is None or _torch.backward_id() >= 0:
        return _torch_compile.run_graph(graph, inputs)
    if (func := _known.get(id(graph))) is None:
        func = _known[id(graph)] = Compiled(graph)
        weakref.finalize(graph, _known.pop, id(graph), None)
    args = tuple(inputs)
    inputs.clear()
    with _torch.modes_lifted(0), _torch.without_function_modes():
        return recorder.record_compiled(func, args)


_known: dict[int, Compiled] = {}
DIVERSION = Diversion(lambda: _torch_compile.divert_graphs(_diverted))
