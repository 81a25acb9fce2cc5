"""Operations that treat each element on its own."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .extend import RULES, functions, require, row_by_row, rule_for, subject
from .leaves import Leaf
from .nodes import Call, Node

_NAMES = """
    abs neg negative sign square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p pow
    sin cos tan tanh atan erf erfc sigmoid logit floor ceil round trunc nan_to_num
    add sub subtract mul multiply div divide true_divide addcmul addcdiv lerp xlogy logaddexp
    clamp clip clamp_min clamp_max minimum maximum where masked_fill clone
    eq ne lt le gt ge isnan isinf isfinite logical_not logical_and logical_or
    relu relu6 gelu silu mish elu selu celu leaky_relu softplus softsign logsigmoid threshold
    hardtanh hardswish hardsigmoid
""".split()  # noqa: SIM905
_OPERATORS = "add sub mul truediv div pow and or".split()  # noqa: SIM905
_OTHER_OPERATORS = "neg abs invert eq ne lt le gt ge".split()  # noqa: SIM905
_ADDITIONS = frozenset(functions(["add", "add_", "__add__", "__radd__", "__iadd__"]))

IN_PLACE = frozenset(
    functions([*(f"{name}_" for name in _NAMES), *(f"__i{name}__" for name in _OPERATORS)])
)


@rule_for(
    [
        *_NAMES,
        *(f"__{name}__" for name in (*_OPERATORS, *_OTHER_OPERATORS)),
        *(f"__r{name}__" for name in _OPERATORS),
    ]
)
def elementwise(call: Call) -> Node:
    operands = [item for item in call.items() if isinstance(item, Node | Leaf)]
    first = next(operand for operand in operands if isinstance(operand, Node))
    full = [o for o in operands if isinstance(o, Leaf) and o.shape == first.shape]
    # A sum with a real tensor of its own size, as in a residual stream, saves nothing by waiting.
    require(not (call.func in _ADDITIONS and full and len(first.trail) == 1 and not first.narrow))
    if call.func in IN_PLACE or call.kwargs.get("inplace"):
        call = call.to(_on_a_copy(call.func), *call.args, **call.kwargs)
    node = row_by_row(call)
    require(isinstance(node, Node))
    # The first operand decides the layout of the result.
    same = operands[0] is first and first.shape == node.shape
    node.dense = first.dense and (same or all(map(_is_dense, operands)))
    assert isinstance(node, Node)
    return node


RULES.update(dict.fromkeys(IN_PLACE, elementwise))


def _is_dense(operand: Node | Leaf) -> bool:
    return operand.dense if isinstance(operand, Node) else operand.tensor.is_contiguous()


@cache
def _on_a_copy(func: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda target, *args, **kwargs: func(target.clone(), *args, **kwargs)


@rule_for("to type type_as float double half bfloat16 long int bool cpu cuda")
def cast(call: Call) -> Node:
    node = subject(call)

    def sample(item: Any) -> Any:
        if isinstance(item, Node):
            return torch.empty(0, dtype=item.dtype, device=item.whole.device)
        return item.tensor if isinstance(item, Leaf) else item

    require("memory_format" not in call.kwargs)
    with _torch.unrecorded():
        given = sample(node)
        result = call.to(call.func, given, *call.args[1:], **call.kwargs).run(sample, grad=False)
    require(isinstance(result, Tensor) and result.device == given.device)
    if result is given:
        return node
    converted: Node = row_by_row(
        call.to(Tensor.to, node, result.dtype, copy=True), dense=node.dense
    )
    return converted


@rule_for("contiguous")
def contiguous(call: Call) -> Node:
    node = subject(call)
    require(len(call.args) == 1 and not call.kwargs)
    return node if node.dense else row_by_row(call, dense=True)


@rule_for("detach")
def detach(call: Call) -> Node:
    node: Node = row_by_row(call, dense=subject(call).dense)
    node.requires_grad = False
    return node
