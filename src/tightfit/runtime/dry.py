"""Traces a forward call on fake tensors, which allocates nothing and changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import flop_counter

from .. import _torch
from .._torch import Storage
from ..record.backward import read_backward
from ..record.measure import Cost
from ..record.operators import ATTENTION
from ..record.recorder import Recorder
from ..record.storages import Storages
from ..record.tape import Origin, Tape, TapeOp
from ..record.tensors import arguments_tensors, differentiable, leaves, size_of, tensors_in
from ..record.trace import Signature, Trace, ending, signature
from .recording import Recording

_SPEEDS = {"cpu": (1e11, 1e10), "cuda": (2e14, 2e12)}
"""Nominal FLOPs and bytes per second. Only their ratio matters to a solver."""


def dry_trace(
    model: nn.Module, run: Callable[..., Any], inputs: Sequence[Any], device: torch.device
) -> Trace:
    """The trace of ``run(*inputs)``, which uses the model. Its costs are estimates from above."""
    mode, tape = _torch.fake_mode(), Tape()
    tensors = (*model.named_parameters(), *model.named_buffers())
    fakes = {f"model.{name}": mode.from_tensor(tensor) for name, tensor in tensors}
    inputs = _torch.map_tensors(mode.from_tensor, list(inputs))
    estimator = _Estimator(tape, device)
    weights = {id(fake.untyped_storage()): fake for fake in fakes.values()}
    storages = _DryStorages(tape, estimator, weights, estimator.allocated, in_place=True)
    recording = Recording(_DryRecorder(tape, storages, estimator, estimator, device), estimator)
    for tensor in tensors_in(inputs):
        storages.count_outside(tensor, tensor.untyped_storage())

    def recorded() -> Trace:
        first_node = _torch.sequence_number()
        with recording.running():
            output = run(*inputs)
        escaped, saves = storages.close(), [handle.save for handle in recording.handles()]
        outputs = differentiable(leaves(output))
        backward, _ = read_backward(
            outputs, [], [], tape, saves, first_node, device, lambda _: Cost()
        )
        return Trace(tape, estimator.signatures, ending(tape, saves, escaped), saves, backward)

    with mode, torch.enable_grad():
        trace: Trace = torch.func.functional_call(_Runner(model, recorded), fakes, ())
    return trace


class _Runner(nn.Module):
    def __init__(self, model: nn.Module, run: Callable[[], Trace]) -> None:
        super().__init__()
        self.model, self.forward = model, run


class _DryStorages(Storages):
    """Nothing can write to a fake tensor through a pointer."""

    arm = disarm = staticmethod(lambda _: None)
    is_armed = staticmethod(lambda _: True)


class _DryRecorder(Recorder):
    def storage_of(self, tensor: Tensor) -> Storage | None:
        followed = tensor.layout is torch.strided and tensor.device == self.device
        return tensor.untyped_storage() if followed and _torch.is_fake(tensor) else None

    def watch_of(self, tensor: Tensor) -> Tensor:
        return _NO_WATCH


_NO_WATCH = torch.empty(0, device="cpu")


class _Estimator:
    """Prices each operator, and holds nothing."""

    def __init__(self, tape: Tape, device: torch.device) -> None:
        self.signatures: list[Signature] = []
        self._tape = tape
        self._flops_per_second, self._bytes_per_second = _SPEEDS[device.type]

    def run(self, op: TapeOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op.func(*args, **kwargs)
        nbytes = sum(map(size_of, [*arguments_tensors(args), *arguments_tensors([result])]))
        seconds = _flops(op.func, args, kwargs, result) / self._flops_per_second
        op.origin = Origin("", "", Cost(seconds + nbytes / self._bytes_per_second))
        return result

    def recorded(self, op: TapeOp) -> None:
        self.signatures.append(signature(self._tape, op))

    def counts(self, storage: Storage) -> bool:
        return False

    def storage_for(self, handle: object) -> NoReturn:
        raise ValueError("The model runs a backward inside its forward. Pass measure=True.")

    def _ignore(self, *_: object, **__: object) -> None:
        """The tape has all that a trace needs."""

    allocated = saved = preserve = overwritten = let_go = entered = pinned = _ignore


def _flops(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> float:
    packet = getattr(func, "overloadpacket", None)
    if getattr(packet, "__name__", None) in ATTENTION:
        return float(flop_counter.sdpa_flop_count(*(tensor.shape for tensor in args[:3])))
    formula = flop_counter.flop_registry.get(packet)
    return float(formula(*args, **kwargs, out_val=result)) if formula else 0.0
