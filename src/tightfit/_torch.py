"""Every use of private torch API outside torch.distributed, each with its reason.

``tests/test_torch_contracts.py`` pins the behaviour that is relied on here.
"""

import importlib
import logging
import re
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.attention
import torch.utils.checkpoint
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_map_only

_C: Any = torch._C
T = TypeVar("T", bound=torch.Tensor)
F = TypeVar("F", bound=Callable[..., Any])

_VMAP_MODE = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))  # Batched backward sets it.

REPLICATE_METHOD = "_replicate_for_data_parallel"
"""How ``nn.DataParallel`` makes the shallow copies of a module that it runs."""

CALL_METHOD = "_call_impl"
"""What calling a module looks up on the instance. It runs the hooks and ``forward``."""

Operator: TypeAlias = Any
"""An overload such as ``aten.addmm.default``."""
Node: TypeAlias = Any
"""A node of the autograd graph."""
Storage: TypeAlias = torch.UntypedStorage


def hidden_from_dynamo(callback: F) -> F:
    """Keep Dynamo from compiling what C++ calls back inside a compiled module, at no cost."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(callback.__code__, frames._FrameExecStrategy(skip, skip))
    return callback


class DispatchMode(TorchDispatchMode):
    """Sees each operator after autograd and autocast, which is the level that replay works at."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise Dynamo leaves any compiled code that runs under the mode eager for good.
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper costs microseconds for each operator.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        hidden_from_dynamo(cls.__torch_dispatch__)


def current_stream_id(device: torch.device) -> int:
    """Read for every operator, where building a ``Stream`` would cost too much."""
    return int(_C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else 0


def load_lazy_parts() -> None:
    """Import what a dispatch mode imports on first use, so that no training step pays for it."""
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch._inductor.output_code")


def never_compiled(function: F) -> F:
    """``torch.compiler.disable``, without importing Dynamo before the first call."""
    disabled: F = torch._disable_dynamo(function)  # type: ignore[attr-defined, assignment]
    return disabled


def vary_length(tensor: torch.Tensor, dim: int) -> None:
    """Compile for any length at once. ``dynamic=True`` would unfix the block's size too."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compiler_error() -> type[Exception]:
    """What a missing Triton or C compiler raises."""
    return torch._dynamo.exc.ShortenTraceback


def is_tracing() -> bool:
    """Whether ``torch.fx`` or TorchScript is tracing the running code."""
    return bool(torch.fx._symbolic_trace.is_fx_symbolic_tracing() or _C._is_tracing())


def schema(func: Operator) -> Any:
    """The operator's signature, which says what it writes; None for a higher-order operator."""
    return getattr(func, "_schema", None)


def is_operator(item: object) -> bool:
    return isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def overloads_of(operator: Any) -> list[Operator]:
    """The overload itself, or all of a packet's such as ``aten.mm``, without the ``out=`` forms."""
    if isinstance(operator, torch._ops.OpOverload):
        return [operator]
    overloads = [getattr(operator, name) for name in operator.overloads()]
    known = [func for func in overloads if _C._dispatch_has_kernel(func.name())]
    return [func for func in known if not any(a.is_out for a in func._schema.arguments)]


def is_composite(func: Operator) -> bool:
    """Whether autograd takes it apart, so that no dispatch mode sees it, as with ``linear``."""
    if not _C._dispatch_has_kernel(func.name()):
        return False
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, func.name())
    return bool(has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))


def run_in_parts(func: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator's own kernel, so that a mode sees the operators that it calls."""
    return func._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def unrecorded() -> AbstractContextManager[Any]:
    """Hide our own tensor operations from every dispatch mode."""
    guard: AbstractContextManager[Any] = _C._DisableTorchDispatch()
    return guard


innermost_mode: Callable[[], object] = _get_current_dispatch_mode
outside_innermost_mode: Callable[[], AbstractContextManager[Any]] = _pop_mode_temporarily
without_function_modes: Callable[[], AbstractContextManager[Any]] = _C.DisableTorchFunction
"""Also switches off the ``__torch_function__`` of tensor subclasses."""


dispatch_modes: Callable[[], list[Any]] = _get_current_dispatch_mode_stack
dispatch_depth: Callable[[], int] = _C._len_torch_dispatch_stack


@contextmanager
def modes_lifted(depth: int) -> Iterator[list[object]]:
    """Take off the dispatch modes above ``depth`` for a while. Yields them, outermost first."""
    modes = [_C._pop_torch_dispatch_stack(None) for _ in range(dispatch_depth() - depth)][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            _C._push_on_torch_dispatch_stack(mode)


@contextmanager
def modes_pushed(modes: list[object]) -> Iterator[None]:
    """Put lifted modes back for a while, without their ``__enter__``, which may reset them."""
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        for _ in modes:
            _C._pop_torch_dispatch_stack(None)


@contextmanager
def as_recorded() -> Iterator[None]:
    """Switch off the layers above the recorder, which the recorded operators already passed."""
    with (
        _C._DisableAutocast(),
        _C.DisableTorchFunction(),
        _C._DisableFuncTorch(),
        _C._ExcludeDispatchKeyGuard(_VMAP_MODE),
    ):
        yield


def thread_state() -> Callable[[], None]:
    """Returns what takes off the modes, hooks and log that are set after this call.

    A Ctrl-C that lands inside ``__enter__`` or ``__exit__`` leaves them on for the whole thread.
    """
    dispatch, function = _C._len_torch_dispatch_stack(), _C._len_torch_function_stack()
    hooks, grad = innermost_saved_tensor_hooks(), torch.is_grad_enabled()
    profiling = _C._autograd._profiler_enabled()

    def restore() -> None:
        while _C._len_torch_dispatch_stack() > dispatch:
            _C._pop_torch_dispatch_stack(None)
        while _C._len_torch_function_stack() > function:
            _C._pop_torch_function_stack()
        while innermost_saved_tensor_hooks() not in (hooks, None):
            _C._autograd._pop_saved_tensors_default_hooks()
        if _C._autograd._profiler_enabled() and not profiling:
            with suppress(RuntimeError):  # The model has started a profiler of another kind.
                stop_cpu_allocation_log()
        torch.set_grad_enabled(grad)

    return restore


# Storages and the tripwire.
#
# A lazy clone makes a storage copy-on-write, and taking a writable pointer makes it ordinary
# again. So "still copy-on-write" proves that no kernel, numpy array or extension could have
# written to it. An armed storage must be disarmed before a resize, which otherwise asserts.

arm: Callable[[torch.Tensor], torch.Tensor] = torch._lazy_clone
is_armed: Callable[[torch.Tensor], bool] = _C._is_cow_tensor


def has_storage(tensor: torch.Tensor) -> bool:
    """False for ``torch.vmap``'s wrappers, and for the symbolic zeros of forward-mode AD."""
    return _C._has_storage(tensor) and not tensor._is_zerotensor()


def wrapped_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors inside a wrapper subclass that names them. Nothing for any other tensor."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    parts = (getattr(tensor, name) for name in flatten()[0]) if flatten else ()
    return [part for part in parts if isinstance(part, torch.Tensor)]


def hollow(wrapper: torch.Tensor) -> torch.Tensor:
    """A tensor that shares a wrapper subclass's count of writes, and holds none of its data."""
    with unrecorded(), without_function_modes():
        return wrapper.detach()


def disarm(storage: Storage) -> None:
    storage.data_ptr()


def read_only_address(tensor: torch.Tensor) -> int:
    """The address of the tensor's storage, taken without disarming it."""
    address: int = _C._data_address(tensor)
    return address


def has_tensors(storage: Storage) -> bool:
    """Whether any tensor still uses the storage, beside the Python object that we hold."""
    count: int = _C._storage_Use_Count(storage._cdata)
    return count > 1


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    _C._set_conj(tensor, conj)
    _C._set_neg(tensor, neg)


def version(tensor: torch.Tensor) -> int:
    """The count of visible in-place writes. Saved-tensor hooks turn autograd's own check off."""
    return 0 if tensor.is_inference() else tensor._version


# Autograd.

sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""The number that the next node will get. Backward runs nodes from the highest down."""
backward_id: Callable[[], int] = _C._current_graph_task_id
"""Identifies the running backward pass; -1 outside one."""
retains_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
hooks_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled
"""False under ``torch.func`` transforms, which reject saved-tensor hooks."""
outside_custom_forward: Callable[[], bool] = _C._is_fwd_grad_enabled
"""False inside a custom ``autograd.Function``'s forward, which turns forward-mode AD off."""


def node_number(node: Node) -> int:
    number: int = node._sequence_nr()
    return number


def gradient_bytes(node: Node) -> list[int]:
    """The size of each gradient that the node takes, known before backward runs."""
    return [
        0 if meta.is_nested_tensor else torch.Size(meta.shape).numel() * meta.dtype.itemsize
        for meta in node._input_metadata
    ]


def is_custom(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def may_overwrite_saved(node: Node) -> bool:
    """A custom backward may, through a raw pointer. Our own say when they do not."""
    return is_custom(node) and not getattr(node, "reads_only", False)


running_node: Callable[[], Node] = _C._current_autograd_node


def innermost_saved_tensor_hooks() -> tuple[Any, Any] | None:
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


@contextmanager
def only_saved_tensor_hooks(hooks: tuple[Any, Any] | None) -> Iterator[None]:
    """Hooks can be shadowed in public, but not switched off."""
    stack = []
    while top := innermost_saved_tensor_hooks():
        stack.append(top)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        with torch.autograd.graph.saved_tensors_hooks(*hooks) if hooks else nullcontext():
            yield
    finally:
        for top in reversed(stack):
            _C._autograd._push_saved_tensors_default_hooks(*top)


def hook_running_node(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
    """Set saved-tensor hooks, unless there are some. Backward takes them off after each node."""
    if hooks_allowed() and innermost_saved_tensor_hooks() is None:
        _C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def as_outside_custom_forward() -> AbstractContextManager[Any]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def divert_checkpoints(skips: Callable[[], bool]) -> Callable[[], None]:
    """Make ``checkpoint`` just call its function whenever ``skips()``. Returns the way back.

    Models import ``checkpoint`` by name, so the two helpers that it looks up are replaced.
    """
    helpers = vars(torch.utils.checkpoint)
    names = "CheckpointFunction", "_checkpoint_without_reentrant_generator"
    reentrant, around = originals = [helpers[name] for name in names]

    def apply(function: Callable[..., Any], preserve: bool, *args: Any) -> Any:
        return function(*args) if skips() else reentrant.apply(function, preserve, *args)

    def diverted(*args: Any, **kwargs: Any) -> Iterator[None]:
        if not (torch.is_grad_enabled() and skips()):
            yield from around(*args, **kwargs)
            return
        forward_context, _ = args[2]()  # It may change what the function computes.
        with forward_context:
            yield

    helpers.update(zip(names, (SimpleNamespace(apply=apply), diverted), strict=True))
    return lambda: helpers.update(zip(names, originals, strict=True))


def selective_policy(context: object) -> Callable[..., Any] | None:
    """The policy function, if the context comes from ``create_selective_checkpoint_contexts``."""
    selective = isinstance(context, torch.utils.checkpoint._CachingTorchDispatchMode)
    return getattr(context, "policy_fn") if selective else None  # noqa: B009


def modules_wrapped_by(policy: Any, model: torch.nn.Module) -> list[torch.nn.Module]:
    """What an ``auto_wrap_policy`` picks. torch's walk is run with a wrapper that only looks."""
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

    picked: list[torch.nn.Module] = []

    def note(module: torch.nn.Module, **_: Any) -> torch.nn.Module:
        picked.append(module)
        return module

    checkpoint_wrapper.apply_activation_checkpointing(model, note, auto_wrap_policy=policy)
    return picked


# torch.fx and fake tensors.

FAKE_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


def fake_mode() -> Any:
    """A mode that also takes the real tensors which a module holds as plain attributes."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def fake_like(mode: Any, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """On the CPU, wherever the tensor is. The mode's own conversion would keep the meta device."""
    with mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="cpu")


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log a traceback for an error that they also raise."""
    logger = logging.getLogger(fake_tensor.__name__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def is_faking() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def map_tensors(function: Callable[[torch.Tensor], Any], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, function, nested)


def code_by_node(body: list[str]) -> list[str]:
    """Cut what ``on_generate_code`` is given at the comment that begins each node's code."""
    return re.split(r"(?m)^(?=# COUNTER: \d+$)", "".join(body))[1:]


def state_beside_graph(module: torch.fx.GraphModule) -> dict[str, Any]:
    return {name: item for name, item in vars(module).items() if name != "_graph"}


def codegen_of(graph: torch.fx.Graph) -> object:
    """It holds the calling convention, such as that of nested inputs."""
    return graph._codegen


def importable_name(function: Callable[..., Any]) -> str:
    """The name by which generated code calls it. Pickle cannot find all of torch's own."""
    return torch.fx.node._get_qualified_name(function)


# Deferred tensors.


def tensor_without_data(
    kind: type[T], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> T:
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def swap(one: torch.Tensor, other: torch.Tensor) -> None:
    """As ``torch.utils.swap_tensors``, which refuses tensors that a view or a node refers to."""
    _C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = other.__class__, one.__class__


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def attention_is_unfused(*args: Any, scale: float | None, enable_gqa: bool) -> bool:
    choice = torch._fused_sdp_choice(*args, scale=scale, enable_gqa=enable_gqa)
    return bool(choice == torch.nn.attention.SDPBackend.MATH.value)


# The CPU allocator keeps no counters. The legacy profiler reports its calls, for this thread
# only and with no set-up cost, which is how allocations inside kernels are seen.

_log = threading.local()


def start_cpu_allocation_log() -> bool:
    """Start logging, unless a profiler is running already."""
    if _C._autograd._profiler_enabled():
        return False
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    _C._autograd._enable_profiler_legacy(config)
    _log.changes = array("q")
    return True


@contextmanager
def compactable_cpu_allocation_log(owned: bool) -> Iterator[None]:
    """Only the scope that started a log can restart it: backward swaps the thread's state."""
    before, _log.owned = getattr(_log, "owned", False), owned
    try:
        yield
    finally:
        _log.owned = before


def compact_cpu_allocation_log() -> None:
    """Call this during long work. The profiler takes kilobytes for each operator that it sees."""
    if getattr(_log, "owned", False):
        changes = stop_cpu_allocation_log()
        start_cpu_allocation_log()
        _log.changes = changes


def stop_cpu_allocation_log() -> "array[int]":
    """The bytes of each allocation in order, with frees negative."""
    changes: array[int] = vars(_log).pop("changes", array("q"))
    threads = _C._autograd._disable_profiler_legacy()
    events = sorted(
        (event for thread in threads for event in thread if event.kind() == "memory_alloc"),
        key=lambda event: event.start_us(),
    )
    changes.extend(event.cpu_memory_usage() for event in events)
    return changes
