"""A backward in two parts, as zero-bubble pipelines run it.

The *input pass* is an ordinary backward that keeps its graph. Each node that also feeds a weight
has its incoming gradient put aside. The *weight pass* later runs those nodes again, each in a
backward of its own and roughly in forward's order, so no plan fits it. Their values are rebuilt
on demand, each from what the one before has left.
"""

from collections.abc import Callable
from functools import cached_property

from .. import _torch
from .._torch import Storage
from ..record.trace import Trace
from .holdings import Holdings


class _Gradients:
    """Stands in the ledger for those that the pipeline has put aside."""


class WeightPass:
    def __init__(self, holdings: Holdings, trace: Trace) -> None:
        """Make it when the input pass begins."""
        self._holdings = holdings
        self._wanted = {value for node in trace.weight_nodes for value in node.uses}
        self._spared: dict[int, Storage] = {}
        self._gradients = _Gradients()
        holdings.ledger.charge(self._gradients, trace.parked_bytes)

    def spare(self, value: int, storage: Storage) -> None:
        """The input pass is done with a value, and there is room to keep it."""
        if value in self._wanted and not _torch.may_overwrite_saved(_torch.running_node()):
            self._spared[value] = storage

    def forget_spared(self) -> None:
        self._spared.clear()

    def end_input_pass(self) -> None:
        """From here on the call holds them, and gives them up when another needs the room."""
        for value, storage in self._spared.items():
            if not self._holdings.has(value):
                self._holdings.hold(value, storage)
        self.forget_spared()

    def storage_for(
        self,
        value: int,
        room_bytes: Callable[[], float],
        rebuild: Callable[[int, dict[int, Storage], Callable[[int], bool]], Storage],
    ) -> Storage:
        holdings, values = self._holdings, self._holdings.tape.values
        born = values[value].born
        if not holdings.has(value):
            # Earlier values make way, but leave room for a chain that has to start further back.
            earlier = [v for v in sorted(holdings.held) if values[v].producer is not None]
            for other in earlier:
                if room_bytes() < holdings.held_bytes and self._last_reads.get(other, -1) < born:
                    holdings.discard(other)

        def keeps(made: int) -> bool:
            useful = made in self._wanted or self._last_reads.get(made, -1) > born
            return useful and room_bytes() > values[made].nbytes

        known: dict[int, Storage] = {}
        storage = rebuild(value, known, keeps)
        for made, kept in known.items():
            if made != value or room_bytes() > 0:
                holdings.hold(made, kept)
        return storage

    @cached_property
    def _last_reads(self) -> dict[int, int]:
        return self._holdings.tape.last_reads()
