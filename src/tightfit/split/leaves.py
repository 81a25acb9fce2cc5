"""The real tensors that a deferred tensor will be computed from, kept as they were."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from .._torch_distributed import local_of
from ..record.weights import digest_of

_COPY_BYTES = 64 * 1024

_live: "weakref.WeakSet[Leaf]" = weakref.WeakSet()


class Leaf:
    """A write that we see coming gets a copy made first. Any other makes reading an error."""

    __slots__ = ("__weakref__", "_digest", "_state", "tensor", "waking")
    _digest: Tensor | None

    def __init__(self, tensor: Tensor) -> None:
        self._adopt(tensor)
        self.waking: list[Callable[[], None]] = []
        """What has to be called before its gradient goes on, and before it is read once freed."""
        _live.add(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def requires_grad(self) -> bool:
        return self.tensor.requires_grad

    def read(self) -> Tensor:
        if not self._unchanged():
            raise RuntimeError(
                "A model output that tightfit had not computed yet, such as the logits, depends on "
                f"a tensor of shape {list(self.tensor.shape)} that has been modified since. Read "
                "the output before that write, update weights with a torch optimizer, or pass "
                "split=False."
            )
        return self.tensor

    def guard(self) -> None:
        """From here on nobody watches the writes, and some do not count as a version."""
        tensor = self.tensor
        if self._digest is not None or not self._unchanged():
            return
        if tensor.nbytes <= _COPY_BYTES and not tensor.requires_grad:
            self.copy()
        self._digest = digest_of(self.tensor)

    def copy(self, of: Tensor | None = None) -> None:
        """Go on with a copy. It is differentiable, so gradients still reach the original."""
        if self._unchanged():
            with torch.inference_mode(False), torch.enable_grad():
                self._adopt(self.tensor.clone() if of is None else of)

    def reroute(self, alias: Tensor) -> None:
        """Go on with a tensor of the same values, through which its gradient is to pass."""
        if self._unchanged():
            digest = self._digest
            self._adopt(alias)
            self._digest = digest

    def _adopt(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._state = _state_of(tensor)
        self._digest = None

    def _unchanged(self) -> bool:
        if _state_of(self.tensor) != self._state:
            return False
        return self._digest is None or torch.equal(digest_of(self.tensor), self._digest)


def _state_of(tensor: Tensor) -> object:
    storage = tensor.untyped_storage()
    return _torch.version(tensor), tensor.shape, id(storage), storage.nbytes()


def wake_for(results: Iterable[Tensor], leaves: Iterable[Leaf]) -> None:
    """Have the results' backward bring back any leaf that FSDP2 has freed by then."""
    needs = [(leaf.tensor.untyped_storage(), leaf.waking) for leaf in leaves if leaf.waking]

    def wake(_: object) -> None:
        for storage, waking in needs:
            for call in () if storage.nbytes() else waking:
                call()

    for node in {result.grad_fn for result in results} if needs else ():
        if node is not None:
            node.register_prehook(wake)


def copy_before_write(tensors: Iterable[Tensor]) -> list[Storage]:
    """Make every leaf independent of these tensors, and return the copies' storages."""
    if not _live:
        return []
    written = {id(t.untyped_storage()) for t in map(local_of, tensors) if _torch.has_storage(t)}
    copies: dict[int, Tensor] = {}
    for leaf in [leaf for leaf in _live if id(leaf.tensor.untyped_storage()) in written]:
        original = id(leaf.tensor)
        leaf.copy(copies.get(original))
        if id(leaf.tensor) != original:
            copies[original] = leaf.tensor
    return [copy.untyped_storage() for copy in copies.values()]
