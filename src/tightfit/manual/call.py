"""A marked block that runs with no budget: it has a tape of its own, and needs no plan."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._torch import Storage
from ..graph import SMALLEST_TRANSFER_BYTES, Block, Pin, ancestry
from ..record.marks import Mark
from ..record.recorder import Recorder
from ..record.replay import rebuild, replaying
from ..record.storages import Storages
from ..record.tape import Cell, Contents, Tape, TapeOp
from ..record.tensors import is_weight, size_of, watch_of
from ..runtime.handles import Handle
from ..runtime.recording import Recording, forget_recording
from ..runtime.stores import store_for
from .slots import Guard, Refill, Slot
from .traffic import traffic_on

_KEEP_THE_REST = Mark(inputs=Pin.KEEP, results=Pin.KEEP)
_SUMMARY_RATIO = 128


@contextmanager
def manual_call(mark: Mark, inputs: list[Tensor], device: torch.device) -> Iterator[Recording]:
    """Record the outermost block, which has this mark. It empties ``inputs``."""
    call = _Call(device, size_of(inputs[0]) // _SUMMARY_RATIO if inputs else 0)
    storages = Storages(call.tape, call, {}, call.traffic.before_outside_write, in_place=True)
    recorder = Recorder(call.tape, storages, call, call, device)
    recording, restore = Recording(recorder, call), _torch.thread_state()
    if not mark.recompute:
        recorder.marking.enter(_KEEP_THE_REST)
        recorder.captures = not (mark.results or mark.linear)
    with _torch.without_function_modes():
        while inputs:
            if (storage := recorder.storage_of(inputs[-1])) is not None:
                storages.borrow(inputs[-1], storage)
            inputs.pop()
        storage = None
    try:
        with recording.running():
            yield recording
    except BaseException:
        forget_recording()
        restore()
        raise
    finally:
        escaped = storages.close()
    with _torch.without_function_modes(), _torch.unrecorded():
        for value in recorder.marking.close(escaped, call.slots.__contains__):
            call.overwritten(value)
        call.finish(recorder.marking.whole, recording.handles(), escaped)


def _is_data(contents: Contents) -> bool:
    """Whether it is a batch or a mask. A slice of a whole data set is too much to read through."""
    assert contents.guard is not None
    tensor = contents.guard[0]
    return not (tensor.requires_grad or is_weight(tensor)) and 2 * tensor.nbytes >= contents.nbytes


class _Call:
    """Holds what forward stores, and then leaves it to the handles."""

    def __init__(self, device: torch.device, summary_bytes: int) -> None:
        self.tape = Tape()
        self.slots: dict[int, Slot] = {}
        self._device = device
        self.traffic = traffic_on(device)
        self.traffic.begin_block()
        self._outbound: list[int] = []
        self._summary_bytes = summary_bytes
        self._summaries: dict[int, Storage] = {}
        """Saved values that are tiny beside the first input, such as a norm's statistics."""

    # What the recorder tells us.

    def run(self, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return op.func(*args, **kwargs)

    def recorded(self, op: TapeOp) -> None:
        # Not before now, since an operator may fill in a tensor after autograd has saved it.
        if self._outbound:
            self._send()

    def saved(self, value: int, storage: Storage) -> None:
        contents = self.tape.values[value]
        if contents.producer is None:
            self._hold(value, storage)
        elif contents.nbytes <= self._summary_bytes and not contents.pin:
            self._summaries[value] = storage

    def pinned(self, cell: Cell, storage: Storage) -> None:
        contents = self.tape.values[cell.value]
        if contents.producer is not None:
            self._hold(cell.value, storage)
        if contents.pin is Pin.OFFLOAD:
            self._outbound.append(cell.value)

    def preserve(self, value: int, data: Tensor) -> None:
        self.slots.pop(value, None)
        self._hold(value, data.clone().untyped_storage())

    def overwritten(self, value: int) -> None:
        self._summaries.pop(value, None)
        self.slots.pop(value, None)

    def counts(self, storage: Storage) -> bool:
        return True

    def allocated(self, storage: Storage) -> None:
        """With no budget, nothing is counted."""

    def let_go(self, value: int) -> None:
        """A slot lets go of its storage by itself."""

    def entered(self, mark: Mark) -> None:
        """A nested block needs nothing of its own."""

    def storage_for(self, handle: Handle) -> Storage:
        """Serve a backward that runs inside the block, or after it has failed."""
        tape, value = self.tape, handle.save.cell.value
        if (weight := tape.values[value].weight) is not None:
            return weight
        made: dict[int, Storage] = {}
        with _torch.unrecorded(), replaying(tape):
            rebuild(tape, [value], made, self._stored, self.slots)
            storage = made[value] if value in made else self._stored(value).clone()
        return storage

    def _stored(self, value: int) -> Storage:
        return self.slots[value].contents()

    def _hold(self, value: int, storage: Storage) -> None:
        if value not in self.slots:
            self.slots[value] = Slot(self.traffic, storage.nbytes(), storage)
            if self.tape.values[value].pin is Pin.OFFLOAD:
                self._outbound.append(value)

    def _send(self) -> None:
        values, self._outbound = self._outbound, []
        for value in values:
            slot, destination = self.slots.get(value), self.tape.values[value].destination
            if slot and slot.nbytes >= SMALLEST_TRANSFER_BYTES:
                self.traffic.offload(slot, store_for(destination, self._device))

    # The end of forward.

    def finish(self, whole: Block, handles: list[Handle], escaped: list[Cell]) -> None:
        handles = [handle for handle in handles if not handle.save.cell.exposed]
        for handle in handles:
            (handle.save.block or whole).wanted.add(handle.save.cell.value)
        self._keep_summaries(handles, escaped)
        whole.connect(self.tape.ops, self.tape.values)
        values = self.tape.values
        in_place = {v: weight for v in whole.inputs if (weight := values[v].weight) is not None}
        data = {value for value in in_place if _is_data(values[value])}
        guards = self._take_inputs(whole.inputs)
        self.tape.weights = {id(s): values[v] for v, s in in_place.items() if v not in guards}
        for block, refill in self._refills(whole, handles, guards).items():
            refill.sample(
                {value: in_place[value] for value in block.inputs & in_place.keys()}, data
            )
            self.traffic.reads_weights(refill)

        outputs = {cell.value: cell.storage() for cell in escaped}
        for handle in handles:
            save, value = handle.save, handle.save.cell.value
            handle.source = self.slots[value]
            if (storage := outputs.get(value)) is not None:
                guards[value] = Guard(save.watch, save.version)
                self.traffic.share(storage, self.slots[value], guards[value])
        self._outbound = [value for value in self._outbound if value in whole.inputs]
        self._send()
        self.slots.clear()

    def _keep_summaries(self, handles: list[Handle], escaped: list[Cell]) -> None:
        """Keep those that would take a pass over a large tensor which nothing else needs."""
        tape, summaries, self._summaries = self.tape, self._summaries, {}
        # A later block mostly holds this one's output, and then that needs no replay either.
        others = {h.save.cell.value for h in handles} - {cell.value for cell in escaped}
        anyway = set(ancestry(tape.ops, tape.values, others - summaries.keys(), summaries))
        for value in summaries.keys() & others:
            contents = tape.values[value]
            if contents.producer is not None and contents.producer not in anyway:
                contents.producer = None
                self._hold(value, summaries[value])

    def _take_inputs(self, needed: set[int]) -> dict[int, Guard]:
        """Move what was read in place to slots, so that the tape holds nothing but weights."""
        guards = {}
        for value, contents in enumerate(self.tape.values):
            if contents.weight is None or contents.guard is None or is_weight(contents.guard[0]):
                continue
            storage, (tensor, version) = contents.weight, contents.guard
            contents.weight = contents.guard = None
            if value not in needed:
                continue
            guard = Guard(tensor if tensor.is_inference() else watch_of(tensor), version)
            guards[value] = guard
            if (slot := self.traffic.shared(storage)) is None:
                slot = Slot(self.traffic, contents.nbytes, storage)
                self.traffic.share(storage, slot, guard)
            elif not slot.parcel:
                slot.storage, slot.refill = storage, None
            self.slots[value] = slot
            if contents.pin is Pin.OFFLOAD:
                self._outbound.append(value)
        return guards

    def _refills(
        self, whole: Block, handles: list[Handle], guards: dict[int, Guard]
    ) -> dict[Block, Refill]:
        """Give each dropped value a slot, which the outermost block that wants it fills."""
        tape, slots, refills = self.tape, self.slots, {}
        for block in whole.outside_in():
            if not block.wanted:
                continue
            refills[block] = refill = Refill(tape, block, guards, self.traffic)
            for value in block.wanted:
                if value not in slots:
                    slots[value] = Slot(self.traffic, tape.values[value].nbytes)
                    slots[value].refill = refill
                else:
                    slots[value].readers.append(weakref.ref(refill))
                refill.outputs[value] = slots[value]
            refill.inputs = {value: slots[value] for value in block.inputs if value in slots}
        for handle in handles:
            node = handle.save.node_number
            slots[handle.save.cell.value].needed_by(node, node)
        for refill in reversed(refills.values()):
            outputs = list(refill.outputs.values())
            nodes = min(s.first_node for s in outputs), max(s.last_node for s in outputs)
            for slot in refill.inputs.values():
                slot.needed_by(*nodes)
                slot.readers.append(weakref.ref(refill))
        return refills
