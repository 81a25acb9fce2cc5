"""The two uses of a weight that can be divided: a product with it, and a lookup in it.

| The weight is divided by | It reads its input | Its result is |
|---|---|---|
| what it makes: columns | whole | divided by features |
| what it reads: rows, or a vocabulary | divided by features | a partial sum |
| nothing | whole, or divided by tokens | like its input |

The result then moves to the form that the weight's placement asks for.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..split.extend import require
from ..split.product import product
from ..split.rules_matmul import MATMULS, factors_of
from .calls import Call
from .cuts import Axis, Cut, Placement
from .group import Group, Move
from .rules_loss import own_indices
from .tensor import Sharded, Weight, part, shared, whole

_SPECIAL_LOOKUPS = ("max_norm", "scale_grad_by_freq", "sparse")


class Layer(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    out_dim: int
    """The weight's dimension that the result's features come from."""
    looks_up: bool = False
    padding: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        lead = self.input.shape if self.looks_up else self.input.shape[:-1]
        return (*lead, self.weight.shape[self.out_dim])

    def result_cut(self, placement: Placement, ranks: int) -> Cut | None:
        form = placement.form(self.looks_up)
        return form.cut_for(self.shape, ranks)

    def by_tokens(self, placement: Placement, ranks: int) -> bool:
        form = placement.form(self.looks_up)
        whole_weight = placement.dim is None and form.axis is Axis.TOKENS
        return whole_weight and self.result_cut(placement, ranks) is not None


def layer_of(call: Call) -> Layer | None:
    if call.func is F.embedding:
        ids, weight = call.args[:2]
        if len(call.args) > 2 or any(call.kwargs.get(name) for name in _SPECIAL_LOOKUPS):
            return None
        return Layer(ids, weight, None, 1, True, call.kwargs.get("padding_idx"))
    factors = factors_of(*call) if call.func in MATMULS else None
    if factors is None or not isinstance(factors.right, Tensor) or factors.right.ndim != 2:
        return None
    layer = Layer(*factors[:3], out_dim=int(not factors.transposed))
    regular = layer.bias is None or layer.bias.shape == layer.shape[-1:]
    return layer if regular and layer.input.ndim else None


def run(layer: Layer) -> Tensor:
    return computed(layer, entered(layer))


def entered(layer: Layer) -> Tensor:
    """The input as this rank reads it."""
    weight = layer.weight
    require(isinstance(weight, Weight))
    assert isinstance(weight, Weight)
    placement, group = weight.placement, weight.group
    if layer.by_tokens(placement, group.size):
        cut = layer.result_cut(placement, group.size)
        assert cut is not None
        return part(layer.input, cut, group)
    if placement.dim is None or layer.looks_up:
        return whole(layer.input)  # type: ignore[no-any-return]
    if placement.dim == layer.out_dim:
        return shared(layer.input, group)
    return part(layer.input, Cut(layer.input.ndim - 1), group)


def computed(layer: Layer, rows: Tensor) -> Tensor:
    weight, bias, last = layer.weight, whole(layer.bias), len(layer.shape) - 1
    assert isinstance(weight, Weight)
    placement, group, matrix = weight.placement, weight.group, weight.local
    wanted = layer.result_cut(placement, group.size)
    if layer.by_tokens(placement, group.size):
        bias = None if bias is None else shared(bias, group)
        return Sharded.of(_applied(layer, rows, shared(weight, group), bias), wanted, group)
    if placement.dim is None:
        return _as(_applied(layer, rows, matrix, bias), wanted, group)
    if placement.dim == layer.out_dim:
        cut = wanted if wanted and wanted.dim == last else Cut(last)
        if cut.groups > 1:  # Checkpoints and optimizers know a weight only as one run per rank.
            matrix = group.move(matrix, Cut(layer.out_dim, cut.groups), Move.GROUP, Move.UNGROUP)
        bias = None if bias is None else part(bias, Cut(0, cut.groups), group)
        result = Sharded.of(_applied(layer, rows, matrix, bias), cut, group)
        return result if cut == wanted else _as(whole(result), wanted, group)
    term = _own_rows(layer, rows, weight) if layer.looks_up else _applied(layer, rows, matrix, None)
    if wanted:
        total: Tensor = Sharded.of(
            group.move(term, wanted, Move.SCATTER, Move.GATHER), wanted, group
        )
    else:
        total = group.move(term, None, Move.SUM, Move.NOTHING)
    return total if bias is None else total + bias.to(total.dtype)


def _applied(layer: Layer, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if layer.looks_up:
        return F.embedding(rows, matrix, layer.padding)
    return product(rows, matrix, bias, transposed=not layer.out_dim)


def _own_rows(layer: Layer, ids: Tensor, weight: Weight) -> Tensor:
    count, padding = len(weight.local), None
    if layer.padding is not None:
        owner, own = divmod(layer.padding % len(weight), count)
        padding = own if owner == weight.group.rank else None
    indices, foreign = own_indices(ids, count, weight.group)
    return F.embedding(indices, weight.local, padding).masked_fill_(foreign[..., None], 0)


def _as(tensor: Tensor, cut: Cut | None, group: Group) -> Tensor:
    if cut is None:
        return tensor
    return Sharded.of(group.move(tensor, cut, Move.SLICE, Move.GATHER), cut, group)
