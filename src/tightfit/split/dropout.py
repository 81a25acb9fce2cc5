"""Dropout inside a region. Its mask is drawn at once, as eager draws it, at a byte an element."""

import math
from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from ..record.routines import Routine
from ..record.state import RandomState, default_generator
from .extend import RULES, require, row_by_row, subject
from .leaves import Leaf
from .nodes import Call, Node


def _piece_elements(device: torch.device) -> int:
    if device.type != "cuda":
        return 2**16
    # The kernel's grid fills the device, and each thread draws up to eight elements at a time.
    card = torch.cuda.get_device_properties(device)
    return int(8 * card.multi_processor_count * card.max_threads_per_multi_processor)


def _drawn(count: int, piece: int, p: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    mask = torch.empty(count, dtype=torch.bool, device=device)
    # The last piece takes the remainder too, so that none gets a smaller grid.
    for start, stop in pairwise([*range(0, max(1, count - piece + 1), piece), count]):
        if device.type == "cuda":
            given = torch.empty(stop - start, dtype=dtype, device=device)
            mask[start:stop] = torch.native_dropout(given, p, True)[1]
        else:
            mask[start:stop].bernoulli_(1 - p)
    return mask


@cache
def _pieces_draw_alike(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether drawing piece by piece gives what one draw gives. It depends on torch's build."""
    piece, generator = _piece_elements(device), default_generator(device)
    start, outcomes = RandomState(generator), []
    for size in (piece, 3 * piece):
        with start.borrowed():
            outcomes.append(
                (_drawn(5 * piece // 2, size, 0.5, dtype, device), generator.get_state())
            )
    return all(map(torch.equal, *outcomes))


def _draw(shape: list[int], p: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    count, piece = math.prod(shape), _piece_elements(device)
    # An odd count makes a CUDA kernel take one element at a time, unlike its even pieces.
    in_pieces = count >= 2 * piece and (device.type != "cuda" or count % 8 == 0)
    if not (in_pieces and _pieces_draw_alike(dtype, device)):
        piece = count
    return _drawn(count, piece, p, dtype, device).view(shape)


draw_mask = Routine("draw_mask", _draw, random=True)


def _drop(tensor: Tensor, mask: Tensor, p: float) -> Tensor:
    """The arithmetic of eager's dropout on this device, bit for bit."""
    if tensor.device.type == "cuda":
        dropped: Tensor = torch.ops.aten.native_dropout_backward(tensor, mask, 1 / (1 - p))
        return dropped
    return tensor * mask.view(torch.uint8).to(tensor.dtype).div_(1 - p)


def _dropout(call: Call) -> Node:
    node, p = subject(call), call.argument(1, "p", 0.5)
    training = call.argument(2, "training", call.kwargs.get("train", True))
    require(isinstance(p, int | float) and not call.argument(3, "inplace"))
    if p == 0 or (not training and 0 <= p <= 1):
        return node
    # The order of the draws follows the order in memory.
    require(0 < p < 1 and node.dense and node.dtype.is_floating_point)
    with _torch.without_function_modes():
        mask = draw_mask(list(node.shape), p, node.dtype, call.device)
    dropped: Node = row_by_row(call.to(_drop, node, Leaf(mask), p), dense=True)
    return dropped


RULES.update(dict.fromkeys((F.dropout, torch.dropout), _dropout))
