"""Measures the seconds and the peak bytes of operators and backward nodes as they really run."""

import gc
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _torch
from .compiled import Compiled
from .routines import Routine
from .tensors import arguments_tensors, is_plain, is_weight, size_of

T = TypeVar("T")

_MOST_COSTS = 8192
_SAVED_COPIES = 16
"""A guess at a compiled block's results, in the size of its largest input."""


@dataclass(slots=True)
class Cost:
    seconds: float = float("inf")
    """The fastest run seen: a first run also pays for compiling and loading its kernel."""
    peak_bytes: int | None = None
    """The most that it had allocated at once, its results included."""
    sizes: tuple[int, ...] = ()
    """The bytes of each operand, and then of all results together."""
    basis: "Cost | None" = None
    """The measurement that it was scaled from, so that errors do not add up."""
    loose: bool = False
    """The peak is only a bound, which counts a buffer again each time that it is reused."""
    readings: int = 0

    def growth(self, sizes: Sequence[int]) -> float:
        """The largest ratio of ``sizes`` to its own. They may leave the results out."""
        if not 0 <= len(self.sizes) - len(sizes) <= 1:
            return math.inf
        return max(map(_ratio, sizes, self.sizes), default=1.0)

    def scaled(self, sizes: tuple[int, ...]) -> "Cost":
        """The same work on other sizes. Temporaries follow the operand that has grown most."""
        if sizes == self.sizes or self.peak_bytes is None:
            return self
        ratios = list(map(_ratio, sizes, self.sizes))
        growth, temporaries = max(ratios), max(0, self.peak_bytes - self.sizes[-1])
        peak = min(self.peak_bytes * growth, sizes[-1] + temporaries * growth)
        seconds = self.seconds * (growth if growth > 1 else min(ratios))
        return Cost(seconds, math.ceil(peak), sizes, self, self.loose)


def _ratio(now: int, then: int) -> float:
    return (now or 1) / (then or 1)


_costs: OrderedDict[object, Cost] = OrderedDict()


def cost_of(key: object) -> Cost:
    """The shared record for one kind of work. Equal blocks share theirs, so they plan alike."""
    if key not in _costs:
        _costs[key] = Cost()
        if len(_costs) > _MOST_COSTS:
            _costs.popitem(last=False)
    return _costs[key]


def operator_key(func: _torch.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    return func, _describe(args), _describe(list(kwargs.values()))


def _describe(argument: Any) -> object:
    if isinstance(argument, Tensor):
        if not is_plain(argument):
            return type(argument), argument.numel()
        return argument.device, argument.dtype, argument.shape, argument.stride()
    if isinstance(argument, list | tuple):
        return tuple(map(_describe, argument))
    return argument if isinstance(argument, int | torch.dtype | torch.device) else None


def _on_meta(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return torch.empty_like(argument, device="meta")
    if isinstance(argument, list | tuple):
        return [_on_meta(item) for item in argument]
    return None if isinstance(argument, torch.Generator) else argument


def predicted_bytes(
    func: _torch.Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> int | None:
    """The size of an operator's results, found without running it, if torch can tell."""
    if isinstance(func, Routine):
        return None
    if isinstance(func, Compiled):
        activations = (t for t in arguments_tensors(args) if not is_weight(t))
        return _SAVED_COPIES * max(map(size_of, activations), default=0)
    try:
        meta_kwargs = {name: _on_meta(argument) for name, argument in kwargs.items()}
        if "device" in kwargs:
            meta_kwargs["device"] = torch.device("meta")
        results = arguments_tensors([func(*_on_meta(args), **meta_kwargs)])
    except Exception:  # Meta kernels fail in many ways; the real call will report a real error.
        return None
    return sum(result.numel() * result.itemsize for result in results)


class Counters(NamedTuple):
    live: int
    highest: int
    total: int
    """All that has ever been allocated."""


def _collected() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())


@contextmanager
def not_collecting() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def read_counters(cost: Cost, before: Counters, after: Counters) -> None:
    """Take a peak from the CUDA allocator, whose record we must not reset."""
    peak, loose = after.highest - before.live, after.highest == before.highest
    if loose and not after.total:  # cudaMallocAsync keeps no total.
        return
    peak = min(peak, after.total - before.total) if loose else peak
    cost.readings += 1
    # A first run may also tune its kernel, or create a library's workspace.
    choose = min if cost.readings == 2 else max
    known = (peak, loose) if cost.peak_bytes is None else (cost.peak_bytes, cost.loose)
    cost.peak_bytes, cost.loose = choose(known, (peak, loose))


class Probe:
    """Measures one stretch of work at a time, and leaves the user's peak statistics alone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._logging = False
        self._counters: Counters | None = None
        self._started = 0.0
        self._collected = 0

    def start(self, memory: bool) -> None:
        self._logging, self._counters = False, None
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
            self._counters = self._cuda_counters() if memory else None
        elif memory:
            self._logging, self._collected = _torch.start_cpu_allocation_log(), _collected()
        self._started = time.perf_counter()

    def stop(self, cost: Cost) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        cost.seconds = min(cost.seconds, time.perf_counter() - self._started)
        if self._logging:
            self._logging = False
            live = peak = 0
            for nbytes in _torch.stop_cpu_allocation_log():
                live += nbytes
                peak = max(peak, live)
            if _collected() != self._collected:  # What the collector freed has hidden the peak.
                return
            cost.peak_bytes = max(cost.peak_bytes or 0, peak)
        elif self._counters:
            read_counters(cost, self._counters, self._cuda_counters())

    def measure(self, cost: Cost, work: Callable[[], T]) -> T:
        with not_collecting():
            self.start(memory=cost.peak_bytes is None or cost.readings == 1)
            try:
                with _torch.compactable_cpu_allocation_log(self._logging):
                    result = work()
            except BaseException:
                self.stop(Cost())
                raise
            self.stop(cost)
        return result

    def _cuda_counters(self) -> Counters:
        counters = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
        return Counters(counters["current"], counters["peak"], counters["allocated"])


class Stopwatch:
    """Adds up stretches of the device's time without making the host wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def mark(self) -> None:
        """Start a stretch, or end the running one."""
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append(torch.cuda.current_stream(self._device).record_event(event))
        else:
            self._marks.append(time.perf_counter())

    def seconds(self) -> float:
        stretches = list(zip(self._marks[::2], self._marks[1::2], strict=False))
        if self._device.type != "cuda":
            return float(sum(end - start for start, end in stretches))
        for _, end in stretches:
            end.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in stretches)) / 1000
