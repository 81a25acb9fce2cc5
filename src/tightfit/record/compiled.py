"""A graph that Inductor has compiled stands on the tape as one operator.

Its results are the block's outputs and all that it saves for backward. So each of those can be
kept or offloaded, and a replay runs the same kernels again.
"""

import weakref
from typing import Any, Protocol, runtime_checkable

from .. import _torch, _torch_compile
from .._torch_compile import Graph
from .diversion import Diversion

NAMESPACE = "compiled"


@runtime_checkable
class _Recording(Protocol):
    def record_compiled(self, func: "Compiled", args: tuple[Any, ...]) -> Any: ...


class Compiled:
    name = f"{NAMESPACE}.graph"
    """How generated code refers to it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = weakref.ref(graph)
        self.contents = _torch_compile.contents_of(graph)

    def __call__(self, *args: Any, again: Graph = None) -> Any:
        """A replay gets the graph as ``again``, by which its tape also keeps that alive."""
        if again is not None:
            return graph(*args, again=again)
        return _torch_compile.run_graph(self.graph(), list(args))


def graph(*args: Any, again: Graph) -> Any:
    """A replay. What forward wrote to, such as running statistics, must not change twice."""
    inputs = list(args)
    for position in _torch_compile.written_inputs(again):
        given = inputs[position]
        inputs[position] = given.new_empty_strided(given.shape, given.stride()).copy_(given)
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
