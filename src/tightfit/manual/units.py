"""FSDP2 units inside a checkpointed block that has no budget.

A block is recomputed all at once, but a unit's weights are whole only in its own backward. So each
unit becomes an inner block.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from .._torch import Storage
from .._torch_distributed import local_of
from .._torch_fsdp import Unit
from ..distributed.gathers import Gathers
from ..distributed.sizes import UnitSizes
from ..record.marks import Mark
from ..record.recorder import Recorder


@contextmanager
def following_units(module: nn.Module, recorder: Recorder) -> Iterator[None]:
    inner = {u: UnitSizes(u, outermost=False) for u in Unit.within(module) if not u.in_forward}
    if not inner:
        yield
        return
    with Gathers(module, inner, recorder, _InnerBlocks(recorder)).following():
        yield


class _InnerBlocks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._blocks: set[Unit] = set()

    def entering(self, unit: Unit) -> None:
        if len(unit.modules) > 1:
            # Its modules' calls need not nest with other blocks, so what they compute is stored.
            storages = (local_of(whole).untyped_storage() for whole, _ in unit.gathered())
            self._recorder.unreadable.update(map(id, storages))
        elif self._recorder.marking.recomputes:
            self._blocks.add(unit)
            self._recorder.marking.enter(Mark(recompute=True))

    def leaving(self, unit: Unit, freed: set[int]) -> None:
        if unit in self._blocks:
            self._blocks.remove(unit)
            self._recorder.marking.leave()

    @staticmethod
    def count(storage: Storage) -> None:
        """With no budget, there is no ledger."""

    def make_room(self, nbytes: int) -> None:
        """Nor is there a limit."""

    def add_weight(self, storage: Storage, shard: Tensor) -> None:
        """Such a call knows a weight by its class."""
