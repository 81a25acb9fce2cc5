"""Records a model's flow without allocating it, and leaves the model as it was."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from ..communication.sharding import find_blocks
from ..record.tensors import bytes_on, differentiable, leaves
from ..runtime.checkpoints import skipping_checkpoints
from ..runtime.dry import Speeds, record_on
from ..runtime.recording import current_recording
from ..sharded.calls import Call
from ..sharded.layers import layer_of
from ..sharded.local import has_loss
from ..split.nodes import autocast_dtype, flattened, mapped
from ..split.uses import SHAPE_QUERIES, name_of
from .batches import Example
from .flow import Flow, Kind, LayerUse, Operand, Step, UnitInfo, WeightInfo, returned

_CPU = torch.device("cpu")
_CONTAINERS = dict, OrderedDict, defaultdict, list, set
_QUERIES = SHAPE_QUERIES | {"requires_grad"}


def flow_of(
    model: nn.Module, example: Example, device: torch.device, speeds: Speeds, mp_policy: Any
) -> Flow:
    """Only the weights are fake, so the model's Python can still read its inputs and masks."""
    trace = partial(_trace, model, example, device, speeds, mp_policy)
    try:
        with _torch.quiet_fakes():
            flow = trace(real_on=None)
    except Exception as error:  # Code that needs values fails in many ways.
        if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            raise ValueError(
                f"The model's forward failed on the example ({type(error).__name__}: "
                f"{error!s:.300}). Correct the example. If forward needs real values, as one that "
                "routes tokens may, pass a model whose weights are not on the meta device."
            ) from error
        flow = None
    flow = flow or trace(real_on=next(model.parameters()).device)
    for name in flow.held_elsewhere:
        raise ValueError(
            f"The model's forward reads {name} through a reference outside its modules, such as a "
            "plain list. Sharding replaces weights, so read it from its module instead."
        )
    if not flow.backward.nodes:
        raise ValueError(
            "Nothing that the model returns for the example has a gradient. Unfreeze some "
            "weights, and return tensors in tuples, lists, dicts or dataclasses."
        )
    return flow


def _trace(
    model: nn.Module,
    example: Example,
    device: torch.device,
    speeds: Speeds,
    mp_policy: Any,
    real_on: torch.device | None,
) -> Flow:
    mode, place = _torch.fake_mode(), real_on or _CPU
    compute = getattr(mp_policy, "param_dtype", None)

    def dtype_of(tensor: Tensor) -> torch.dtype:
        return compute if compute and tensor.is_floating_point() else tensor.dtype

    def copied(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.is_meta:
            return _torch.fake_like(mode, tensor, dtype)
        return tensor.detach().to(place, dtype, copy=True).requires_grad_(tensor.requires_grad)

    weights, infos = {}, []
    for name, weight in model.named_parameters():
        dtype, trained = dtype_of(weight), weight.requires_grad
        data = weight.detach().to(dtype) if real_on else _torch.fake_like(mode, weight, dtype)
        weights[name] = nn.Parameter(data, trained)
        reduced = getattr(mp_policy, "reduce_dtype", None) or dtype
        sizes = weight.itemsize, dtype.itemsize, trained * reduced.itemsize
        infos.append(WeightInfo(name, tuple(weight.shape), *sizes))
    buffers = {name: copied(buffer, buffer.dtype) for name, buffer in model.named_buffers()}
    args, kwargs = example.mapped(lambda tensor: copied(tensor, dtype_of(tensor)))
    watcher = _Watcher(list(weights.values()), fuses_dropout=device.type != place.type)
    autocast = autocast_dtype(device)
    blocks = find_blocks(model)

    def run(*_: object) -> Any:
        with watcher:
            output = model(*args, **kwargs)
            for tensor in () if has_loss(output) else differentiable(leaves(output)):
                watcher.__torch_function__(returned, (), (tensor,))
        return output

    with ExitStack() as stack:
        stack.enter_context(_left_as_it_is(model))
        stack.enter_context(torch.random.fork_rng([] if place == _CPU else [place]))
        stack.enter_context(torch.autocast(place.type, autocast, enabled=bool(autocast)))
        stack.enter_context(skipping_checkpoints(lambda: None))
        model.train()
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(watcher.mark, prepend=True))
            stack.enter_context(block.register_forward_hook(watcher.mark))
        recorded = record_on(weights | buffers, model, run, (args, kwargs), place, speeds)
    reached = {
        edge.target for n in recorded.backward.nodes for edge in n.edges if edge.to_parameter
    }
    return Flow(
        example.rows,
        watcher.steps,
        infos,
        _units(model, blocks, watcher, len(recorded.tape.ops)),
        bytes_on(place, buffers.values()),
        bool(autocast),
        bool(real_on) or len(reached) < sum(bool(info.reduce_itemsize) for info in infos),
        [name for name, weight in model.named_parameters() if watcher.has_seen(weight)],
        *recorded,
    )


@contextmanager
def _left_as_it_is(model: nn.Module) -> Iterator[None]:
    """A forward may leave caches on its modules, and those would hold fake tensors."""
    states = [vars(module) for module in model.modules()]
    holders = (item for state in states for item in state.values())
    containers: list[Any] = [*states, *(c for c in holders if type(c) in _CONTAINERS)]
    contents = [copy.copy(container) for container in containers]
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


def _units(
    model: nn.Module, blocks: Sequence[nn.Module], watcher: "_Watcher", ops: int
) -> list[UnitInfo]:
    numbers = {id(weight): number for number, weight in enumerate(model.parameters())}
    names = {module: name for name, module in model.named_modules()}
    readers: dict[int, list[int]] = {number: [] for number in numbers.values()}
    for index, step in enumerate(watcher.steps):
        for tensor in step.reads:
            if tensor in readers:
                readers[tensor].append(index)
    units = []
    for block in blocks:
        if len(marks := watcher.marks.get(block, [])) == 2:
            spans = [range(*ends) for ends in zip(*marks, strict=True)]
            own = tuple(numbers[id(weight)] for weight in block.parameters())
            if spans[1] and all(index in spans[0] for n in own for index in readers[n]):
                units.append(UnitInfo(names[block], own, *spans))
    units.sort(key=lambda unit: unit.steps.start)
    rest = tuple(sorted(readers.keys() - {number for unit in units for number in unit.weights}))
    whole = range(len(watcher.steps)), range(ops), range(-1, _torch.sequence_number())
    return [UnitInfo("", rest, *whole), *units]


class _Watcher(TorchFunctionMode):
    def __init__(self, weights: Sequence[Tensor], fuses_dropout: bool) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.marks: dict[nn.Module, list[tuple[int, int, int]]] = {}
        """The step, operator and node at each start and end of a block."""
        self._fuses_dropout = fuses_dropout
        self._weights = self._count = len(weights)
        self._numbers = WeakIdKeyDictionary({weight: n for n, weight in enumerate(weights)})
        self._kinds: dict[object, Kind] = {}

    def has_seen(self, tensor: Tensor) -> bool:
        return tensor in self._numbers

    def mark(self, block: nn.Module, *_: object) -> None:
        self.marks.setdefault(block, []).append((len(self.steps), *_position()))

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(func, tuple(args), kwargs or {})
        if name_of(func) in _QUERIES:
            return func(*call.args, **call.kwargs)
        tensors, start = call.tensors(), _position()
        reads, operands = tuple(map(self._number, tensors)), tuple(map(self._describe, tensors))
        values = tuple(map(_value_of, tensors))
        if self._fuses_dropout and func is F.scaled_dot_product_attention:
            # A GPU's kernel draws inside, where the CPU's would keep all the scores.
            given = {name: a for name, a in call.kwargs.items() if name != "dropout_p"}
            result = func(*args[:4], *[0.0][: len(args[4:])], *args[5:], **given)
        else:
            result = func(*call.args, **call.kwargs)
        results = [item for item in _items(result) if isinstance(item, Tensor)]
        if tensors or results:
            made = set(map(_value_of, results)) - {None}
            views = tuple(at for at, value in enumerate(values) if value in made)
            makes = tuple(map(self._number, results))
            kind = self._kind(call, operands, tuple(map(self._describe, results)))
            self.steps.append(Step(kind, reads, makes, values, views, *start))
        return result

    def _kind(
        self, call: Call, operands: tuple[Operand, ...], results: tuple[Operand, ...]
    ) -> Kind:
        coming, custom = iter(operands), not _torch.outside_custom_forward()
        described = mapped(lambda a: next(coming) if isinstance(a, Tensor) else a, call[1:])
        key = call.func, repr(described), results, custom
        if key not in self._kinds:
            use = None
            if not custom and (layer := layer_of(call)):
                ids = list(map(id, call.tensors()))
                positions = ids.index(id(layer.input)), ids.index(id(layer.weight))
                use = LayerUse(*positions, layer.out_dim, layer.looks_up)
            self._kinds[key] = Kind(Call(call.func, *described), operands, results, use, custom)
        return self._kinds[key]

    def _number(self, tensor: Tensor) -> int:
        number: int = self._numbers.setdefault(tensor, self._count)
        self._count += number == self._count
        return number

    def _describe(self, tensor: Tensor) -> Operand:
        needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
        shape, is_weight = tuple(tensor.shape), self._number(tensor) < self._weights
        stride = tensor.stride() if tensor.layout is torch.strided else ()
        return Operand(shape, stride, tensor.dtype, needs_gradient, is_weight)


def _items(result: Any) -> list[Any]:
    return flattened(tuple(result) if isinstance(result, tuple) else result)


def _position() -> tuple[int, int]:
    recording = current_recording()
    assert recording is not None
    return len(recording.recorder.tape.ops), _torch.sequence_number()


def _value_of(tensor: Tensor) -> int | None:
    recording = current_recording()
    assert recording is not None
    storage = recording.recorder.storage_of(tensor)
    cell = None if storage is None else recording.recorder.storages.cell_of(storage)
    return cell.value if cell else None
