"""The second context of a user's ``context_fn``, which goes around recompute.

The tape already holds whatever the first context made of forward, so the second may watch a replay
but must not change it. A dispatch mode that scales results would otherwise scale them twice.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .. import _torch
from .._torch import Operator
from .operators import facts_of
from .tensors import arguments_tensors, is_plain

Context = AbstractContextManager[Any]
ContextFn = Callable[[], tuple[Context, Context]]


class RecomputeContext:
    def __init__(self, first: Context, context_fn: ContextFn) -> None:
        self._unused = [first]
        self._context_fn = context_fn
        self._modes: list[object] | None = None
        """While it is entered: the dispatch modes that it has pushed."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self._modes is not None:
            yield
            return
        depth = _torch.dispatch_depth()
        # Many contexts can be entered only once.
        context = self._unused.pop() if self._unused else self._context_fn()[1]
        with context, _torch.modes_lifted(depth) as self._modes:
            try:
                yield
            finally:
                self._modes = None

    def call(self, func: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call this inside ``entered``."""
        if self._modes and not facts_of(func).routine:
            with _Witness(func, args) as witness, _torch.modes_pushed(self._modes):
                func(*args, **kwargs)
            if witness.results:
                return witness.results[0]
        return func(*args, **kwargs)


class _Witness(_torch.DispatchMode):
    """Lies beneath the user's modes, and takes the result that the operator really gave."""

    def __init__(self, func: Operator, args: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.results: list[Any] = []
        self._func, self._args = func, args

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is self._func and not self.results and _same(args, self._args):
            self.results.append(func(*args, **(kwargs or {})))
            return self.results[0]
        ours = {t.untyped_storage() for t in arguments_tensors([*self._args, *self.results])}
        target = args[0] if facts_of(func).writes else None
        if any(is_plain(t) and t.untyped_storage() in ours for t in arguments_tensors([target])):
            args = [args[0].clone(), *args[1:]]
        return func(*args, **(kwargs or {}))


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return ours is theirs or (not arguments_tensors([ours, theirs]) and bool(ours == theirs))
