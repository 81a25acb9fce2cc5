"""Holds what the user has pinned in a call that has a budget. The planner does the rest."""

from .._torch import Storage
from ..graph import Pin
from ..record.marks import Mark
from ..record.storages import Storages
from ..record.tape import Cell
from .call import Call


class Pins:
    def __init__(self, call: Call, storages: Storages) -> None:
        self._call, self._storages = call, storages

    def entered(self, mark: Mark) -> None:
        # Keeping all that autograd saves would go against the mark.
        if self._call.holdings.keeps_saved:
            self._call.holdings.give_up()

    def pinned(self, cell: Cell, storage: Storage) -> None:
        call, value = self._call, cell.value
        contents = call.tape.values[value]
        if contents.producer is not None and not call.holdings.has(value):
            call.holdings.hold(value, storage)
            self._storages.watch(storage)
        if contents.pin is Pin.OFFLOAD:
            contents.store = call.site.request(contents.destination)
            if call.program is None:
                call.holdings.send(value)
