"""Picks submodules by class, name or predicate."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TypeAlias

import torch
from torch import nn

One: TypeAlias = type[nn.Module] | str | re.Pattern[str] | nn.Module | Callable[[nn.Module], bool]
Selector: TypeAlias = One | Collection[One]

_LISTS = (nn.ModuleList, nn.ModuleDict)
_EXAMPLES = 'Pass a module class, a name such as "layers.*", a function of a module, or a list.'


def select(roots: Iterable[nn.Module], selector: object) -> list[nn.Module]:
    """The modules beneath ``roots`` that match. Each part of a selector has to match something."""
    named = [pair for root in roots for pair in list(root.named_modules())[1:]]
    parts = selector if isinstance(selector, list | tuple | set | frozenset) else [selector]
    if not parts:
        raise ValueError(f"The list of submodules is empty. {_EXAMPLES}")
    chosen = []
    for part in parts:
        matches = _matcher(part)
        if not (found := [module for name, module in named if matches(name, module)]):
            raise ValueError(f"No submodule matches {_describe(part)}. {_hint(part, named)}")
        chosen += found
    return callable_parts(chosen)


def callable_parts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The same, each once, with a ``ModuleList`` or ``ModuleDict`` standing for its items."""
    return list(dict.fromkeys(part for module in modules for part in _opened(module)))


def _opened(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, _LISTS) and type(module).forward is nn.Module.forward:
        for child in module.children():
            yield from _opened(child)
    elif isinstance(module, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module cannot be wrapped. Pass the module before scripting.")
    else:
        yield module


def _matcher(part: object) -> Callable[[str, nn.Module], bool]:
    if isinstance(part, nn.Module):
        return lambda _, module: module is part
    if isinstance(part, type) and issubclass(part, nn.Module):
        return lambda _, module: isinstance(module, part)
    if isinstance(part, re.Pattern):
        return lambda name, _: part.fullmatch(name) is not None
    if isinstance(part, str):
        patterns = part.strip().split(".")
        return lambda name, module: _ends_with(name, patterns) or _is_a(module, part.strip())
    if callable(part) and not isinstance(part, type):
        return lambda _, module: bool(part(module))
    raise TypeError(f"{_describe(part)} does not select submodules. {_EXAMPLES}")


def _ends_with(name: str, patterns: list[str]) -> bool:
    """A star stays between two dots, so that ``layers.*`` leaves the layers' own parts alone."""
    words = name.split(".")[-len(patterns) :]
    return len(words) == len(patterns) and all(map(fnmatchcase, words, patterns))


def _is_a(module: nn.Module, class_name: str) -> bool:
    """Hugging Face names its blocks by class, and FSDP2 puts a subclass in each one's place."""
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def _describe(part: object) -> str:
    return getattr(part, "__name__", None) or f"{part!r:.60}"


def _hint(part: object, named: list[tuple[str, nn.Module]]) -> str:
    if not named:
        return "The module has no submodules. Leave the selection out to take the module itself."
    classes = [type(module).__name__ for _, module in named]
    names = [re.sub(r"\b\d+\b", "*", name) for name, _ in named]
    known = list(dict.fromkeys(classes if isinstance(part, type) else names + classes))
    wanted = part if isinstance(part, str) else _describe(part)
    close = get_close_matches(wanted[:200], known, cutoff=0.5) or known[:5]
    return f"The model has {', '.join(map(repr, close))}."
