"""Checks a ``policy=``, and turns it into rules for operators and marks for modules."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Any, NamedTuple, TypeAlias

from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from .. import _torch, policies
from ..graph import Pin
from ..record.marks import Mark, Operation, Rule
from ..record.operators import facts_of
from ..record.tape import Destination
from .selection import select

_One: TypeAlias = Mapping[Any, str] | Callable[[Operation], str | None]
Policy: TypeAlias = _One | Sequence[_One]

_WORDS = '"keep", "recompute" or "offload"'
_EXAMPLES = (
    'Pass a dict such as {torch.ops.aten.mm: "keep", "mlp": "recompute"}, a function of one '
    "operation, one of tightfit.policies, or a list of those."
)
_TORCH_PINS = {"SAVE": Pin.KEEP, "RECOMPUTE": Pin.RECOMPUTE, "OFFLOAD": Pin.OFFLOAD}


class Parsed(NamedTuple):
    mark: Mark
    """It has the rules for operators."""
    modules: dict[nn.Module, Mark]


def parse_policy(
    policy: object, roots: Sequence[nn.Module] | None, destination: Destination
) -> Parsed:
    """``roots`` are the modules whose submodules it may name. A function has none."""
    rules: list[Rule] = []
    pins_matmuls, modules = False, dict[nn.Module, Mark]()
    for part in [] if policy is None else policy if isinstance(policy, list | tuple) else [policy]:
        if not isinstance(part, Mapping):
            rules.append(_FunctionRule(_checked_function(part)))
            pins_matmuls |= part is not policies.keep_float8_scales
            continue
        for keys, pin in _entries(part):
            if operators := list(filter(_torch.is_operator, keys)):
                rules.append(_NamedRule(frozenset(map(_name_of, operators)), pin))
                pins_matmuls |= pin is not Pin.RECOMPUTE and any(map(_is_heavy, operators))
            # Inside a module that is named, only the rules that came before it have a say.
            mark = replace(mark_for(pin, destination), rules=tuple(rules), final=True)
            for key in filterfalse(_torch.is_operator, keys):
                modules = dict.fromkeys(_selected(key, roots), mark) | modules
    whole = Mark(rules=tuple(rules), pins_matmuls=pins_matmuls, destination=destination)
    return Parsed(whole, modules)


def mark_for(pin: Pin, destination: Destination) -> Mark:
    if pin is Pin.RECOMPUTE:
        return Mark(recompute=True, destination=destination)
    return Mark(inputs=pin, results=pin, destination=destination)


def _entries(policy: Mapping[object, object]) -> Iterator[tuple[list[object], Pin]]:
    for keys, word in policy.items():
        if (pin := _pin_of(word)) is None:
            raise ValueError(f"The policy has None for {keys!r:.60}. Use {_WORDS}.")
        yield list(keys) if isinstance(keys, tuple | frozenset) else [keys], pin


def _pin_of(word: object) -> Pin | None:
    if word is None:
        return None
    if isinstance(word, CheckpointPolicy):
        return _TORCH_PINS[word.name.rpartition("_")[2]]
    if not isinstance(word, str) or word.strip().lower() not in tuple(Pin):
        raise ValueError(f"A policy cannot answer {word!r:.60}. Use {_WORDS}.")
    return Pin(word.strip().lower())


def _name_of(operator: Any) -> str:
    overloads = _torch.overloads_of(operator)
    if all(_torch.is_composite(func) or facts_of(func).is_view for func in overloads):
        raise ValueError(
            f"The policy names {operator}, which is a view or runs as other operators, so it would "
            "pin nothing. Name those that it runs, as tightfit.policies.MATMULS and ATTENTION do, "
            "or name its module."
        )
    return str(operator)


def _is_heavy(operator: Any) -> bool:
    return any(facts_of(func).heavy for func in _torch.overloads_of(operator))


def _selected(key: object, roots: Sequence[nn.Module] | None) -> list[nn.Module]:
    if (getattr(key, "__module__", None) or "").startswith("torch") and inspect.isroutine(key):
        raise TypeError(
            f"The policy names the function {key.__name__}. Name an operator such as "
            "torch.ops.aten.mm, a set such as tightfit.policies.MATMULS, or a module."
        )
    if roots is None:
        raise TypeError(
            f"The policy names {key!r:.60}, but a function has no submodules. Name operators, or "
            "checkpoint a module."
        )
    return select(roots, key)


def _checked_function(function: object) -> Callable[[Operation], object]:
    if not callable(function) or isinstance(function, type | nn.Module):
        raise TypeError(f"policy={function!r:.60} is not a policy. {_EXAMPLES}")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise TypeError(
            "A policy function takes one argument, a tightfit.policies.Operation. Give one that "
            "was written for torch to tightfit.checkpoint as "
            "context_fn=functools.partial(create_selective_checkpoint_contexts, function)."
        ) from None
    return function


# Rules are objects and not closures, so that a model that has them can be pickled.


@dataclass(frozen=True)
class _NamedRule:
    names: frozenset[str]
    pin: Pin

    def __call__(self, operation: Operation) -> Pin | None:
        name = facts_of(operation.func).name
        return self.pin if name in self.names or name.rpartition(".")[0] in self.names else None


@dataclass(frozen=True)
class _FunctionRule:
    function: Callable[[Operation], object]

    def __call__(self, operation: Operation) -> Pin | None:
        return _pin_of(self.function(operation))


@dataclass(frozen=True)
class SelectiveRule:
    """A policy function that was written for ``create_selective_checkpoint_contexts``."""

    function: Callable[..., object]

    def __call__(self, operation: Operation) -> Pin | None:
        func, args, kwargs, result = operation
        context: Any = SelectiveCheckpointContext(is_recompute=False)
        context.op_output = result
        answer = self.function(context, func, *args, **kwargs)
        if isinstance(answer, bool):
            return Pin.KEEP if answer else None
        # This one is what a checkpoint does anyway, so it leaves outer policies their say.
        return None if answer is CheckpointPolicy.PREFER_RECOMPUTE else _pin_of(answer)
