"""One call of a torch function on sharded tensors, as rules see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..split.extend import require
from ..split.nodes import flattened, mapped
from .cuts import Cut
from .tensor import Sharded


class Call(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def tensors(self) -> list[Tensor]:
        return [item for item in flattened((self.args, self.kwargs)) if isinstance(item, Tensor)]

    def subject(self) -> tuple[Sharded, Cut]:
        """The first argument, which has to be divided."""
        tensor = self.argument(0, "input")
        require(isinstance(tensor, Sharded) and tensor.cut)
        return tensor, tensor.cut

    def run(self, change: Callable[[Tensor], Any]) -> Any:
        given = self.args, self.kwargs
        args, kwargs = mapped(lambda a: change(a) if isinstance(a, Tensor) else a, given)
        return self.func(*args, **kwargs)

    def on_shapes(self, shape_of: Callable[[Tensor], Any] = lambda tensor: tensor.shape) -> Any:
        """The result for tensors with no data."""
        with _torch.without_function_modes(), _torch.unrecorded():
            return self.run(lambda t: torch.empty(shape_of(t), dtype=t.dtype, device="meta"))


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}
"""By the function's name."""


def rule_for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def like(source: Sharded, local: Tensor, cut: Cut) -> Sharded:
    return source if local is source.local else Sharded.of(local, cut, source.group)
