"""Symmetric integer codes for blocks of 64 values, with one bf16 scale each.

A scale is the block's largest magnitude over the largest code. Zeros therefore change no scale,
and a block that holds an infinity or a NaN has no finite value after decoding.

Without feedback, every step is either exact or rounded once as IEEE 754 prescribes. So eager and
compiled code give the same bits, and it does not matter which of them a call gets.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch

BLOCK = 64
SCALE = torch.bfloat16
TEMPORARY_BYTES = 20
"""The most that eager work on a piece allocates for each value, its input and result included."""

_RESIDUAL_STEPS = 254
_SMALLEST_SCALE = 2.0**-120
_compiled_on = {"cuda"}


def piece_values(device: torch.device) -> int:
    """A CPU wants a piece to stay in its cache, and a GPU wants few launches."""
    return 2**17 if device.type == "cpu" else 2**23


def encode(
    blocks: Tensor, bits: int, residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and the new residual for ``[blocks, BLOCK]`` values.

    A residual is what rounding left over, as int8 fractions of its block's step. Having no unit,
    it stays right when the loss scale changes, and a spike does not spill into later steps.
    """
    result: tuple[Tensor, Tensor, Tensor | None] = _run(_encode, 0, blocks, residual, bits == 4)
    return result


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    result: Tensor = _run(_decode, 0, codes, scales, dtype)
    return result


def decode_sum(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 sum over a first dimension of senders."""
    result: Tensor = _run(_decode_sum, 1, codes, scales)
    return result


def _encode(
    blocks: Tensor, residual: Tensor | None, packed: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    top, values = 7 if packed else 127, blocks.float()
    scales = values.abs().amax(-1, keepdim=True) * (1 / top)
    # Cut to bf16 by its bits, since Inductor drops a cast there and back. Rounding up could
    # decode fp16's largest value as an infinity.
    scales = (scales.view(torch.int32) & -0x10000).view(torch.float32)
    scales = scales.masked_fill(scales < _SMALLEST_SCALE, 0)
    # Triton's fp32 division is approximate.
    steps = values * scales.double().reciprocal().float()
    if residual is not None:
        steps.add_(residual, alpha=1 / _RESIDUAL_STEPS)
    codes = steps.nan_to_num_(0).round().clamp_(-top, top)
    if residual is not None:
        left = steps.sub_(codes).clamp_(-0.5, 0.5).mul_(_RESIDUAL_STEPS).round_().to(torch.int8)
        residual = torch.where(scales.isfinite() & (scales > 0), left, residual)
    if packed:
        codes = codes[:, : BLOCK // 2].add(codes[:, BLOCK // 2 :], alpha=16)
    return codes.to(torch.int8), scales.squeeze(-1).to(SCALE), residual


def _decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if codes.shape[-1] < BLOCK:
        high = (codes + 8) >> 4
        codes = torch.cat([codes - 16 * high, high], -1)
    return codes.float().mul_(scales.float().unsqueeze(-1)).to(dtype)


def _decode_sum(codes: Tensor, scales: Tensor) -> Tensor:
    return _decode(codes, scales, torch.float32).sum(0)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def _run(function: Callable[..., Any], blocks_dim: int, *args: Any) -> Any:
    device_type = args[0].device.type
    # The compiler would specialise on a single block.
    if device_type not in _compiled_on or args[0].shape[blocks_dim] < 2:
        return function(*args)
    # Detached, so that it does not specialise on what they are views of either.
    args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
    for arg in args:
        if isinstance(arg, Tensor):
            _torch.vary_length(arg, blocks_dim)
    try:
        return _compiled(function)(*args)
    except _torch.compiler_error() as error:
        _compiled_on.discard(device_type)
        warnings.warn(
            f"zeropp's quantiser runs uncompiled, and so more slowly: {error!s:.300}", stacklevel=2
        )
        return function(*args)
