"""What we know about each operator: whether it is a view, what it writes, whether it replays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from .. import _torch
from .._torch_compile import Contents
from .compiled import Compiled
from .routines import Routine


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Replay is by allowlist: these, and whatever torch tags as pointwise. Each gives the same bits
# when it runs again on the same inputs. That leaves out scatters, index_add and cumsum, which
# use atomics on CUDA, and operators whose result's size depends on the data.
LINEAR = names("mm addmm _addmm_activation _scaled_mm _int_mm _grouped_mm")
MATMULS = LINEAR | names("bmm baddbmm addbmm mv addmv dot")
CONVOLUTIONS = names("convolution _convolution")
ATTENTION = names("""
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
""")
_HEAVY = MATMULS | CONVOLUTIONS | ATTENTION | names("_trilinear mkldnn_rnn_layer")
_BATCH_NORMS = names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
_BLANK = names("empty empty_like empty_strided new_empty new_empty_strided")
_FULL_OVERWRITES = names("fill_ zero_ copy_ bernoulli_ uniform_ normal_ exponential_ random_")
_OTHER_REPLAYABLE = names("""
    native_layer_norm native_group_norm _fused_rms_norm _weight_norm_interface
    _native_batch_norm_legit_no_training _softmax _safe_softmax _log_softmax
    gelu silu mish elu celu softplus hardswish hardsigmoid hardtanh leaky_relu threshold glu
    softshrink hardshrink log_sigmoid_forward _prelu_kernel floor_divide complex polar
    sum mean amax amin max min argmax argmin var std var_mean std_mean prod any all
    logsumexp linalg_vector_norm topk sort
    _to_copy clone cat stack repeat roll flip tril triu where masked_fill
    embedding index index_select gather slice_scatter select_scatter diag_embed
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im grid_sampler_2d grid_sampler_3d
    _fft_r2c _fft_c2r _fft_c2c _thnn_fused_lstm_cell _thnn_fused_gru_cell
    nll_loss_forward mse_loss smooth_l1_loss binary_cross_entropy_with_logits
    zeros ones full arange linspace eye scalar_tensor zeros_like ones_like full_like
    new_zeros new_ones new_full
    native_dropout bernoulli rand randn randint rand_like randn_like randint_like
""")
_REPLAYABLE = _HEAVY | _BATCH_NORMS | _BLANK | _FULL_OVERWRITES | _OTHER_REPLAYABLE

# These return their input's storage although their schemas do not say so.
_UNDECLARED_VIEWS = names("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")

# The positions of running statistics that are updated although the schema does not say so.
_UNDECLARED_WRITES = {
    **dict.fromkeys(_BATCH_NORMS, (3, 4)),
    "batch_norm_update_stats": (1, 2),
    "batch_norm_gather_stats": (3, 4),
    "batch_norm_gather_stats_with_counts": (3, 4),
}

# On CUDA, torch has kernels for these that it passes over if an input's tripwire is armed.
_SHY = names("_fused_rms_norm bmm topk")

# Collectives go on using their tensors from other threads and streams after they return.
_ASYNCHRONOUS_NAMESPACES = names("c10d _c10d_functional c10d_functional _dtensor fsdp symm_mem")
# What Inductor itself puts in place of aten's matmuls, convolutions, views and random seeds.
_INDUCTORS_NAMESPACES = names("inductor mkl mkldnn prims")
_SIZED_BY_DATA = names("nonzero masked_select repeat_interleave unique_dim _unique2 bincount")


@dataclass(frozen=True, slots=True)
class Facts:
    name: str
    is_view: bool = False
    may_copy: bool = False
    """Such as ``to``. Autograd takes these apart, but a subclass's own dispatch lies below that."""
    replayable: bool = False
    writes: tuple[tuple[int, str], ...] = ()
    """The position and name of each argument that it may write to."""
    random: bool = False
    heavy: bool = False
    linear: bool = False
    """The matmul of a linear layer."""
    saves_result: bool = False
    """It may be given logits, and its backward reads only its result, which is as large."""
    blank: bool = False
    """Its result is uninitialised memory."""
    full_overwrite: bool = False
    """It writes every element of its first argument, and reads none."""
    batch_norm: bool = False
    shy: bool = False
    """Its inputs have to be disarmed, or it may run another kernel than in plain training."""
    breaks_ties: bool = False
    """On CUDA, not always in the same way."""
    asynchronous: bool = False
    awaits: bool = False
    """It ends a functional collective."""
    routine: bool = False
    compiled: bool = False
    obstacle: str = ""
    """Why a compiled graph cannot be replayed, with what the user can do about it."""
    dynamic: bool = False
    """The data may decide its result's size, or it hands a number to Python."""

    @property
    def writes_result(self) -> bool:
        """Otherwise its writes are side effects, which a replay goes without."""
        return bool(self.writes) and not (self.batch_norm or self.compiled)


@cache
def facts_of(func: _torch.Operator) -> Facts:
    if isinstance(func, Routine):
        return Facts(func.name, replayable=True, random=func.random, heavy=True, routine=True)
    if isinstance(func, Compiled):
        return _facts_of_graph(func)
    schema = _torch.schema(func)
    if schema is None:
        return Facts(str(func))
    namespace, _, name = schema.name.partition("::")
    if namespace != "aten":
        name = schema.name
    declared = [
        position
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    aliases = any(result.alias_info is not None for result in schema.returns)
    relabels = torch.Tag.inplace_view in func.tags and not name.startswith("resize")
    if (aliases and not declared) or relabels or name in _UNDECLARED_VIEWS or namespace == "prim":
        return Facts(str(func), is_view=True, may_copy=_torch.is_composite(func))

    known = name in _REPLAYABLE or name.removesuffix("_") in _REPLAYABLE
    known |= namespace == "aten" and torch.Tag.pointwise in func.tags
    written = [*declared, *_UNDECLARED_WRITES.get(name, ())]
    return Facts(
        str(func),
        replayable=known and declared in ([], [0]),
        writes=tuple((position, schema.arguments[position].name) for position in written),
        random=torch.Tag.nondeterministic_seeded in func.tags,
        heavy=name in _HEAVY,
        linear=name in LINEAR,
        saves_result=name in ("_softmax", "_log_softmax"),
        blank=name in _BLANK,
        full_overwrite=name in _FULL_OVERWRITES,
        batch_norm=name in _BATCH_NORMS,
        shy=name in _SHY,
        breaks_ties=name == "topk",
        asynchronous=namespace in _ASYNCHRONOUS_NAMESPACES,
        awaits=name == "_c10d_functional::wait_tensor",
        dynamic=torch.Tag.dynamic_output_shape in func.tags or name == "_local_scalar_dense",
    )


def _facts_of_graph(func: Compiled) -> Facts:
    contents, obstacle = func.contents, _obstacle_in(func.contents)
    communicates = any(space in _ASYNCHRONOUS_NAMESPACES for space, _ in contents.calls)
    sized_by_data = contents.reads_sizes or any(
        name in _SIZED_BY_DATA for _, name in contents.calls
    )
    return Facts(
        func.name,
        replayable=not obstacle,
        writes=tuple((position, "") for position in contents.written),
        random=True,
        heavy=True,
        asynchronous=communicates or contents.on_cuda_graphs or not contents.readable,
        compiled=True,
        obstacle=obstacle,
        dynamic=sized_by_data or not contents.readable,
    )


def _obstacle_in(contents: Contents) -> str:
    if contents.on_cuda_graphs:
        return (
            'CUDA graphs, which mode="reduce-overhead" and "max-autotune" turn on, keep all that '
            'compiled code saves. Use the default mode or "max-autotune-no-cudagraphs".'
        )
    if not contents.readable:
        return "With cpp_wrapper or fx_wrapper, all that compiled code saves is kept. Turn it off."
    causes = sorted(f"calls {'.'.join(c)}" for c in contents.calls if not _is_replayable_call(*c))
    causes += ["adds in no fixed order"] * contents.adds_in_any_order
    draws = any("rand" in name or "bernoulli" in name for _, name in contents.calls)
    causes += ["draws on two devices"] * (draws and len(contents.devices) > 1)
    if not causes:
        return ""
    return (
        f"A compiled graph {causes[0]}, so nothing in it can be recomputed. Allow offloading, or "
        "keep that part out of the graph with torch.compiler.disable."
    )


def _is_replayable_call(namespace: str, name: str) -> bool:
    if namespace != "aten":
        return namespace in _INDUCTORS_NAMESPACES
    overloads = _torch.overloads_of(getattr(torch.ops.aten, name))
    return all(facts.replayable or facts.is_view for facts in map(facts_of, overloads))


def is_dynamic(facts: Facts, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether this call of a ``dynamic`` operator can really change how much memory is needed."""
    if facts.name.startswith("aten.index."):
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
    # A bool only picks one of two branches, and mostly it is an assertion or a mask check.
    return not (facts.name.startswith("aten._local_scalar") and tensors[0].dtype is torch.bool)
