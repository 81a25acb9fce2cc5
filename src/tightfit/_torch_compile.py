"""Every use of torch.compile's private API that lets compiled code run under a budget.

``tests/test_compile_contracts.py`` pins the behaviour that is relied on here.
"""

import importlib
import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import nn

from ._torch_distributed import loaded_class

F = TypeVar("F", bound=Callable[..., Any])

_FRAMES: Any = torch._C._dynamo.eval_frame

# Dynamo. While a compiled callable runs, a callback gets each Python frame that starts.

Callback: TypeAlias = Any
swap_callback: Callable[[Callback], Callback] = _FRAMES.set_eval_frame
"""Returns the one before. None means that nothing is being compiled."""

NODE_NAME = "CompiledFunctionBackward"


def passed_over(function: F) -> F:
    """Dynamo starts no graph here, and the function finds the callback still in force.

    It is for what stands between ``torch.compile`` and the user's code. What only calls our own
    code is ``_torch.hidden_from_dynamo``, or ``_torch.never_compiled`` if traced code may call it.
    """
    actions = _FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT
    _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(*actions))
    return function


def is_wrapper(module: object) -> bool:
    """Whether it is what ``torch.compile`` returns for a module."""
    return isinstance(module, loaded_class("torch._dynamo.eval_frame", "OptimizedModule"))


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or is_wrapper(module)


def inner_module(wrapper: nn.Module) -> nn.Module:
    return wrapper.get_submodule("_orig_mod")


def rewrap(module: Any) -> None:
    """A wrapper chooses how to enter its module by the ``forward`` that it finds there."""
    if is_wrapper(module):
        module._initialize()


def taken_apart(function: Any) -> tuple[Callable[[F], F], Callable[..., Any]] | None:
    """For a compiled function: what compiles another in the same way, and the original."""
    if getattr(function, "__name__", None) and hasattr(function, "get_compiler_config"):
        context = inspect.getclosurevars(function).nonlocals.get("self")
        return (context, function._torchdynamo_orig_callable) if context else None
    return None


def more_recompiles(factor: int) -> AbstractContextManager[None]:
    """Past a limit on one function's graphs, Dynamo would leave it uncompiled."""
    config: Any = torch._dynamo.config
    names = "recompile_limit", "accumulated_recompile_limit"
    patch: AbstractContextManager[None] = config.patch(
        {name: factor * getattr(config, name) for name in names}
    )
    return patch


# Inductor. Its setting to show a graph to dispatch modes would have to be made before compiling.

Graph: TypeAlias = Any
"""The generated code for one forward or backward. Calling it with a list empties the list."""


@cache
def _graph_class() -> tuple[Any, Callable[[Graph, list[Any]], Any]]:
    """With its own way of being called."""
    kind = importlib.import_module("torch._inductor.output_code").CompiledFxGraph
    return kind, kind.__call__


def divert_graphs(divert: Callable[[Graph, list[Any]], Any]) -> Callable[[], None]:
    """Send every call of a graph to ``divert``. Returns the way back."""
    kind, original = _graph_class()
    kind.__call__ = divert
    return lambda: setattr(kind, "__call__", original)


def run_graph(graph: Graph, inputs: list[Any]) -> Any:
    return _graph_class()[1](graph, inputs)


class Contents(NamedTuple):
    """What a graph does beside its own kernels. Only its source says so, on a warm cache."""

    readable: bool
    """False for a wrapper in another language than Python. The other fields then mean nothing."""
    calls: frozenset[tuple[str, str]]
    """The namespace and name of each operator."""
    library_calls: int
    """How many matmuls, convolutions and other operators it runs."""
    adds_in_any_order: bool
    reads_sizes: bool
    written: tuple[int, ...]
    """The positions of the inputs that it writes to."""
    devices: frozenset[str]
    on_cuda_graphs: bool


_CALL = re.compile(r"(?m)^[^#\n]*?\b(?:torch\.ops\.(\w+)|(aten))\.(\w+)[.\w]*\(")


def contents_of(graph: Graph) -> Contents:
    source, devices = str(graph.source_code), frozenset(graph.device_types)
    calls = [(space or aten, name) for space, aten, name in _CALL.findall(source)]
    return Contents(
        readable="def call(" in source and "CppWrapperCodeCache" not in source,
        calls=frozenset(calls),
        library_calls=len(calls) + source.count("extern_kernels."),
        adds_in_any_order=bool(re.search(r"\batomic_\w+\(", source)),
        reads_sizes=".item()" in source,
        written=written_inputs(graph),
        devices=devices,
        on_cuda_graphs=bool(graph.fx_kwargs.get("cudagraphs")) and "cuda" in devices,
    )


def written_inputs(graph: Graph) -> tuple[int, ...]:
    return tuple(sorted(graph.mutated_input_idxs))
