"""Traces a forward call on fake tensors, which allocates nothing and changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import flop_counter

from .. import _torch
from .._torch import Storage
from ..record.backward import Backward, read_backward
from ..record.measure import Cost
from ..record.operators import ATTENTION
from ..record.recorder import Recorder
from ..record.storages import Storages
from ..record.tape import Origin, Save, Tape, TapeOp
from ..record.tensors import (
    arguments_tensors,
    differentiable,
    is_plain,
    leaves,
    size_of,
    tensors_in,
)
from ..record.trace import Signature, Trace, signature
from .recording import Recording


class Speeds(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


class Recorded(NamedTuple):
    tape: Tape
    signatures: list[Signature]
    saves: list[Save]
    backward: Backward


_NOMINAL = {"cpu": Speeds(1e11, 1e10), "cuda": Speeds(2e14, 2e12)}
"""Only their ratio matters to a solver."""


def dry_trace(
    model: nn.Module, run: Callable[..., Any], inputs: Sequence[Any], device: torch.device
) -> Trace:
    """The trace of ``run(*inputs)``, which uses the model. Its costs are estimates from above."""
    mode = _torch.fake_mode()
    tensors = (*model.named_parameters(), *model.named_buffers())
    fakes = {name: mode.from_tensor(tensor) for name, tensor in tensors}
    inputs = _torch.map_tensors(mode.from_tensor, list(inputs))
    with mode:
        recorded = record_on(fakes, model, run, inputs, device, _NOMINAL[device.type])
    tape, signatures, saves, backward = recorded
    return Trace(tape, signatures, None, saves, backward)


def record_on(
    stand_ins: Mapping[str, Tensor],
    model: nn.Module,
    run: Callable[..., Any],
    inputs: Sequence[Any],
    device: torch.device,
    speeds: Speeds,
) -> Recorded:
    """The same with these in place of the model's weights and buffers. Some may be real."""
    tape = Tape()
    estimator = _Estimator(tape, speeds)
    weights = {id(tensor.untyped_storage()): tensor for tensor in stand_ins.values()}
    storages = _DryStorages(tape, estimator, weights, estimator.allocated, in_place=True)
    recording = Recording(_DryRecorder(tape, storages, estimator, estimator, device), estimator)
    for tensor in tensors_in(inputs):
        storages.count_outside(tensor, tensor.untyped_storage())

    def recorded() -> Recorded:
        first_node = _torch.sequence_number()
        with recording.running():
            output = run(*inputs)
        storages.close()
        saves = [handle.save for handle in recording.handles()]
        outputs = differentiable(leaves(output))
        backward, _ = read_backward(
            outputs, [], [], tape, saves, first_node, device, lambda _: Cost()
        )
        return Recorded(tape, estimator.signatures, saves, backward)

    named = {f"model.{name}": tensor for name, tensor in stand_ins.items()}
    with torch.enable_grad():
        result: Recorded = torch.func.functional_call(_Runner(model, recorded), named, ())
    return result


class _Runner(nn.Module):
    def __init__(self, model: nn.Module, run: Callable[[], Recorded]) -> None:
        super().__init__()
        self.model, self.forward = model, run


class _DryStorages(Storages):
    """Nothing can write to a fake tensor through a pointer."""

    arm = disarm = staticmethod(lambda _: None)
    is_armed = staticmethod(lambda _: True)


class _DryRecorder(Recorder):
    def storage_of(self, tensor: Tensor) -> Storage | None:
        followed = tensor.layout is torch.strided and tensor.device == self.device
        known = _torch.is_fake(tensor) or (is_plain(tensor) and not _torch.is_faking())
        return tensor.untyped_storage() if followed and known else None

    def watch_of(self, tensor: Tensor) -> Tensor:
        return _NO_WATCH


_NO_WATCH = torch.empty(0, device="cpu")


class _Estimator:
    """Prices each operator, and holds nothing."""

    def __init__(self, tape: Tape, speeds: Speeds) -> None:
        self.signatures: list[Signature] = []
        self._tape = tape
        self._flops_per_second, self._bytes_per_second = speeds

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
