"""Every use of torch.compile's private API that lets compiled code run under a budget.

``tests/test_compile_contracts.py`` pins the behaviour that is relied on here.
"""

import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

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
    """Dynamo starts no graph here, and the function finds the callback still in force."""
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


def divert_graphs(divert: Callable[[Graph, list[Any]], Any]) -> Callable[[], None]:
    """Send every call of a graph to ``divert``. Returns the way back."""
    kind = importlib.import_module("torch._inductor.output_code").CompiledFxGraph
    _original[:] = [kind.__call__]
    kind.__call__ = divert
    return lambda: setattr(kind, "__call__", _original[0])


_original: list[Callable[[Graph, list[Any]], Any]] = []


def run_graph(graph: Graph, inputs: list[Any]) -> Any:
    return _original[0](graph, inputs)


def source_of(graph: Graph) -> str:
    return str(graph.source_code)


def written_inputs(graph: Graph) -> list[int]:
    return sorted(graph.mutated_input_idxs)


def devices_of(graph: Graph) -> set[str]:
    return set(graph.device_types)


def uses_cuda_graphs(graph: Graph) -> bool:
    return bool(graph.fx_kwargs.get("cudagraphs")) and "cuda" in devices_of(graph)
