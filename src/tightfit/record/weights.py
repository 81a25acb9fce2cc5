"""Guards the weights that a tape's replays read in place against changes before backward.

A visible write shows in the weight's version. Writes through ``.data``, fused optimizers and raw
pointers do not, so a few bytes from all over each weight are also compared.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from .tape import Contents, Tape
from .tensors import View, extent

_SAMPLE_BYTES = 64
_DIGEST_BLOCKS = 61
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def storage_of_weight(contents: Contents) -> Storage:
    """The storage for a replay to read, provided that it is as forward saw it."""
    assert contents.weight is not None
    if contents.guard and not _unchanged(contents):
        raise RuntimeError(
            f"A weight or input of shape {list(contents.guard[0].shape)} has been modified by an "
            "inplace operation, or freed, since the forward pass that used it, so activations "
            "cannot be recomputed from it. Call backward() before the optimizer step or the write."
        )
    return contents.weight


def forbid(tape: Tape, weights: Iterable[Tensor]) -> None:
    """Make replays refuse these weights, which are about to be written unseen."""
    changing = set(map(id, weights))
    for contents in tape.values:
        if contents.guard and id(contents.guard[0]) in changing:
            _forbid(contents)


def switch_to_copy(tapes: Iterable[Tape], storage: Storage) -> Storage | None:
    """Before a write to the storage, point the tapes that read it at one copy, and return that."""
    copy = None
    for tape in tapes:
        contents = tape.weights.get(id(storage))
        if contents and contents.weight is storage and _unchanged(contents):
            contents.weight = copy = storage.clone() if copy is None else copy
            contents.guard = None
    return copy


class WeightSample:
    """Taken when forward ends."""

    def __init__(self, tape: Tape) -> None:
        weights = [contents for contents in tape.values if contents.weight is not None]
        tape.weights = {id(contents.weight): contents for contents in weights}
        self._weights = [w for w in weights if w.nbytes and _unchanged(w)]
        self._views = [sample_of(w.weight) for w in self._weights if w.weight is not None]
        self._then = torch.stack(self._views) if self._views else None

    def forbid_changed(self) -> None:
        # A weight that was resized is refused anyway, and its view is no longer safe to read.
        rows = [n for n, w in enumerate(self._weights) if w.guard and _unchanged(w)]
        if rows and self._then is not None:
            now = torch.stack([self._views[row] for row in rows])
            for row, changed in zip(rows, (now != self._then[rows]).any(1).tolist(), strict=True):
                if changed:
                    _forbid(self._weights[row])


def sample_of(storage: Storage) -> Tensor:
    """A view of a few bytes from all over the storage."""
    # An odd stride meets every byte position of a number, the fast-changing low ones included.
    stride = max(0, storage.nbytes() - 1) // (_SAMPLE_BYTES - 1)
    stride -= stride > 0 and stride % 2 == 0
    size = _SAMPLE_BYTES if storage.nbytes() else 0
    return View(torch.uint8, 0, (size,), (stride,), False, False).on(storage)


def digest_of(tensor: Tensor) -> Tensor:
    """Sums over every byte, block by block. It costs one read, and allocates next to nothing."""
    reach, word = extent(tensor), _WORDS.get(tensor.itemsize, torch.int64)
    start, count = reach.start // word.itemsize, len(reach) // word.itemsize
    with _torch.unrecorded(), _torch.without_function_modes():
        words = View(word, start, (count,), (1,), False, False).on(tensor.untyped_storage())
        rest = count % _DIGEST_BLOCKS
        blocks = words[rest:].view(_DIGEST_BLOCKS, count // _DIGEST_BLOCKS)
        return torch.cat([words[:rest], blocks.sum(1, dtype=word)])


def checksum_of(storage: Storage) -> Tensor:
    """The digest of a whole storage, as bytes."""
    words = View(torch.int64, 0, (storage.nbytes() // 8,), (1,), False, False).on(storage)
    return digest_of(words).view(torch.uint8)


def _unchanged(contents: Contents) -> bool:
    assert contents.weight is not None and contents.guard is not None
    tensor, version = contents.guard
    return _torch.version(tensor) == version and contents.weight.nbytes() == contents.nbytes


def _forbid(contents: Contents) -> None:
    assert contents.guard is not None
    contents.guard = contents.guard[0], -1
