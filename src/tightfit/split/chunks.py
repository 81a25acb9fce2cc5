"""Runs a region chunk by chunk, for its values, its gradients, or both in one pass."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .product import UNREAD, Factor, is_column_major, product, times
from .region import OWN_ROWS, Apply, Region, Slot, Take, Whole, wide_dtype
from .rows import RowReader, Rows, coordinates
from .whole import gradients_of


def values(
    region: Region, chunk_rows: int, inputs: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    """The outputs, and then the first one's gradient for each ``wanted`` input."""
    device = _device_of(region)
    with apart(device):
        results = [
            (torch.empty if output.shape else torch.zeros)(
                output.shape, dtype=output.dtype, device=device
            )
            for output in region.outputs
        ]
        run = Pass(region, inputs, wanted)
        for rows in _slices(region, chunk_rows):
            chunks = run.forward(rows)
            for result, chunk in zip(results, chunks, strict=True):
                if result.ndim:
                    result.view(region.rows, *chunk.shape[1:])[rows] = chunk.detach()
                else:
                    result += chunk.detach()
            del chunk
            if any(wanted):
                run.backward(chunks[:1], [torch.ones_like(chunks[0])])
            del chunks
        found = zip(inputs, wanted, run.gradients(), strict=True)
        return results + [torch.zeros_like(t) if g is None else g for t, w, g in found if w]


def gradients(
    region: Region,
    chunk_rows: int,
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    seeds: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradient of each input, given those of the outputs."""
    batched = any(seed is not None and not _torch.has_storage(seed) for seed in seeds)
    if torch.is_grad_enabled() or batched:
        # A double backward's graph would hold every chunk anyway.
        every_row = slice(0, region.rows)
        return gradients_of(
            lambda views: Pass(region, views, None).forward(every_row), inputs, wanted, seeds
        )
    with apart(_device_of(region)):
        run = Pass(region, inputs, wanted, values_unread=True)
        given = {
            at: RowReader(seed, _lead_dims(seed.shape, region.rows)) if seed.ndim else seed
            for at, seed in enumerate(seeds)
            if seed is not None
        }
        for rows in _slices(region, chunk_rows):
            chunks = run.forward(rows)
            parts = [
                seed if isinstance(seed, Tensor) else seed[rows].reshape(chunks[at].shape)
                for at, seed in given.items()
            ]
            run.backward([chunks[at] for at in given], parts)
            del chunks, parts
        return run.gradients()


@contextmanager
def apart(device: torch.device) -> Iterator[None]:
    """Keep a chunk's short-lived graph away from the caller's hooks and modes."""
    with (
        _torch.without_function_modes(),
        _torch.only_saved_tensor_hooks(None),
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
    ):
        yield


def _lead_dims(shape: Sequence[int], rows: int) -> int:
    return next(dims for dims in range(1, len(shape) + 1) if math.prod(shape[:dims]) == rows)


def _device_of(region: Region) -> torch.device:
    return next(step.call.device for step in region.steps if isinstance(step, Apply))


def _slices(region: Region, chunk_rows: int) -> Iterator[slice]:
    """Chunks of even size, since a short last one wastes a pass over the weights."""
    size = math.ceil(region.rows / math.ceil(region.rows / chunk_rows))
    for at in range(0, region.rows, size):
        yield slice(at, min(at + size, region.rows))
        _torch.compact_cpu_allocation_log()


class Pass:
    """One sweep over a region's chunks. With ``wanted=None``, autograd sees plain operators."""

    def __init__(
        self,
        region: Region,
        inputs: Sequence[Tensor],
        wanted: Sequence[bool] | None,
        values_unread: bool = False,
    ) -> None:
        self._region, self._plain = region, wanted is None
        self._wanted = wanted or [False] * len(inputs)
        self._grad = self._plain or any(self._wanted)
        self._inputs = list(inputs) if self._plain else [tensor.detach() for tensor in inputs]
        self._unread = len(region.steps) - 1 if values_unread else None
        self._anchor = torch.empty(0, device=_device_of(region), requires_grad=True)
        self._factors: dict[int, Factor] = {}
        self._wholes: dict[int, Tensor] = {}
        self._readers: dict[Take, RowReader] = {}
        self._taken: list[tuple[Take, Rows, Tensor]] = []
        self._sums: dict[int, Tensor] = {}
        takes = [step for step in region.steps if isinstance(step, Take)]
        uses = Counter([*(take.input for take in takes), *region.whole_inputs])
        self._written_once = {
            take.input
            for take in takes
            if uses[take.input] == 1 and take.path == OWN_ROWS and _own_lead(take) == take.lead
        }

    def forward(self, rows: slice) -> list[Tensor]:
        """Each output's chunk, or its share of the sum."""
        region, count = self._region, rows.stop - rows.start
        paths: dict[int, Rows] = {OWN_ROWS: rows}
        for number, path in enumerate(region.paths):
            paths[number] = self._inputs[path.input].reshape(-1)[paths[path.parent]]
        slots: dict[int, Tensor] = {}
        self._taken = []
        with torch.set_grad_enabled(self._grad):
            for number, step in enumerate(region.steps):
                if isinstance(step, Take):
                    slots[number] = self._take(step, paths[step.path])
                else:
                    slots[number] = self._apply(number, step, slots).reshape(count, *step.trail)
                for done in region.last_reads[number]:
                    del slots[done]
            return [
                slots[output.step] if output.shape else slots[output.step].sum(dtype=output.dtype)
                for output in region.outputs
            ]

    def backward(self, chunks: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
        """Add the gradients of the chunk that ``forward`` has just made."""
        pairs = [pair for pair in zip(chunks, seeds, strict=True) if pair[0].requires_grad]
        if not pairs:
            return
        wholes = {n: whole for n, whole in self._wholes.items() if whole.requires_grad}
        targets = [*wholes.values(), *(chunk for _, _, chunk in self._taken), self._anchor]
        outputs, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, targets, given, allow_unused=True)
        for number, gradient in zip(wholes, found, strict=False):
            if gradient is not None:
                self._sum_for(number).add_(gradient)
        for (take, rows, _), gradient in zip(self._taken, found[len(wholes) :], strict=False):
            if gradient is not None:
                self._add_rows(take, rows, gradient)
        self._taken = []

    def gradients(self) -> list[Tensor | None]:
        for number, factor in self._factors.items():
            if factor.gradient is not None:
                earlier = self._sums.get(number)
                self._sums[number] = (
                    factor.gradient if earlier is None else earlier + factor.gradient
                )
        for number, total in self._sums.items():
            if is_column_major(self._inputs[number]):
                self._sums[number] = total.T.contiguous().T
        return [self._sums.get(number) for number in range(len(self._inputs))]

    def _apply(self, number: int, step: Apply, slots: dict[int, Tensor]) -> Tensor:
        def resolve(item: Any) -> Any:
            if isinstance(item, Slot):
                chunk = slots[item.step]
                return chunk.view(len(chunk), *[1] * (item.lead_dims - 1), *chunk.shape[1:])
            if item is UNREAD:
                return number == self._unread
            return self._whole(item.input) if isinstance(item, Whole) else item

        call = step.call
        if call.func is product and not self._plain:
            rows, (weight,), bias, transposed = call.args
            if weight not in self._factors:
                self._factors[weight] = Factor(self._inputs[weight], self._wanted[weight])
            call = call.to(
                times, rows, self._factors[weight], bias, transposed, self._anchor, UNREAD
            )
        return call.picked(call.run(resolve, self._grad))

    def _whole(self, number: int) -> Tensor:
        if number not in self._wholes:
            tensor = self._inputs[number]
            self._wholes[number] = (
                tensor.detach().requires_grad_() if self._wanted[number] else tensor
            )
        return self._wholes[number]

    def _take(self, take: Take, rows: Rows) -> Tensor:
        if take not in self._readers:
            spread = self._inputs[take.input].reshape(take.shape).expand(*take.lead, *take.trail)
            self._readers[take] = RowReader(spread, len(take.lead))
        chunk = self._readers[take][rows]
        if self._wanted[take.input]:
            chunk = chunk.detach().requires_grad_()
            self._taken.append((take, rows, chunk))
        return chunk

    def _sum_for(self, number: int) -> Tensor:
        if number not in self._sums:
            like = self._inputs[number]
            if number in self._written_once:
                self._sums[number] = like.new_empty(like.shape)
            else:
                self._sums[number] = like.new_zeros(like.shape, dtype=wide_dtype(like.dtype))
        return self._sums[number]

    def _add_rows(self, take: Take, rows: Rows, gradient: Tensor) -> None:
        own = _own_lead(take)
        total = self._sum_for(take.input).view(math.prod(own), *take.trail)
        if own != take.lead:
            at = coordinates(rows, take.lead, total.device)
            parts = (at[d] * math.prod(own[d + 1 :]) for d, size in enumerate(own) if size > 1)
            rows = sum(parts, torch.zeros_like(at[0]))
        if take.input in self._written_once:
            total[rows] = gradient
        elif isinstance(rows, slice):
            total[rows].add_(gradient)
        else:
            total.index_add_(0, rows, gradient.to(total.dtype))


def _own_lead(take: Take) -> tuple[int, ...]:
    return take.shape[: len(take.lead)]
