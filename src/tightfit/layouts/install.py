"""Puts a layout on a model, with DTensor, and with FSDP2 or DDP."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._torch_distributed import replicate
from .._torch_fsdp import Unit
from ..communication.api import connect_units
from ..communication.config import Settings
from ..sharded import Group
from ..sharded.local import Crossing, LocalForward, Slot
from .layout import Layout
from .levels import Level, Scheme
from .replicas import EqualiseWhileTraining, FirstCall, Lockstep

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def install(model: nn.Module, layout: Layout, device: torch.device, mp_policy: Any) -> None:
    """Block by block, so that a model in host memory never has to fit on the device."""
    _Installer(model, layout, device, mp_policy).run()


class _Installer:
    def __init__(
        self, model: nn.Module, layout: Layout, device: torch.device, mp_policy: Any
    ) -> None:
        self._model, self._layout, self._device, self._policy = model, layout, device, mp_policy
        self._fsdp = Scheme(layout.mesh, mixed_precision=mp_policy is not None).uses_fsdp
        replicas, shards, tensors = layout.mesh
        self._meshes = {shards: self._mesh(replicas, shards, tensors)}
        """By the number of shards. Replicated blocks are FSDP2's too, with one shard."""
        if shards > 1 and Level.REPLICATED in layout.levels.values():
            self._meshes[1] = self._mesh(replicas * shards, 1, tensors)
        self._ranks = self._meshes[shards]["tensor"].get_group()
        self._group = Group(tensors, dist.get_rank(self._ranks), self._ranks.group_name)
        self._names = {id(weight): name for name, weight in model.named_parameters()}

    def _mesh(self, *shape: int) -> "DeviceMesh":
        from torch.distributed.device_mesh import init_device_mesh

        names = "replicate", "shard", "tensor"
        return init_device_mesh(self._device.type, shape, mesh_dim_names=names)

    def run(self) -> None:
        model, layout = self._model, self._layout
        from_meta = any(weight.is_meta for weight in model.parameters())
        for buffer in model.buffers():
            buffer.data = self._from_first_rank(buffer)
        units = {model.get_submodule(name): level for name, level in layout.levels.items() if name}
        done: set[nn.Module] = set()
        for unit, level in (units | {model: layout.levels[""]}).items():
            modules = [module for module in unit.modules() if module not in done]
            done.update(modules)
            mesh = self._meshes[1 if level is Level.REPLICATED else layout.mesh.shard]
            slots = list(self._placed(modules, mesh["tensor"]))
            if self._group.size > 1:
                LocalForward(unit, slots, self._group, root=unit is model).attach(innermost=True)
            if self._fsdp:
                self._shard(unit, level, mesh)
        if self._fsdp:
            self._finish_units(units)
        elif layout.data_ranks > 1:
            options = {"find_unused_parameters": layout.skips_weights}
            replicate(model, gradient_as_bucket_view=True, **options)
        if self._group.size > 1:
            lockstep = Lockstep(self._ranks, self._device)
            model.register_forward_pre_hook(lockstep, prepend=True, with_kwargs=True)
            EqualiseWhileTraining(model)
        FirstCall(model, from_meta)

    def _from_first_rank(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return tensor.data
        data = tensor.detach().to(self._device)
        dist.broadcast(flat := data.contiguous(), src=0)
        return data if flat is data else data.copy_(flat)

    def _placed(self, modules: list[nn.Module], mesh: "DeviceMesh") -> Iterator[Slot]:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        owners = defaultdict(list)
        for module in modules:
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                owners[weight].append((module, name))
        while owners:
            weight, places = owners.popitem()
            data = self._from_first_rank(weight)
            if self._group.size == 1:
                weight.data = data
                continue
            layer = self._layout.layers.get(self._names[id(weight)])
            placement = layer.placement if layer else None
            way: Replicate | Shard = Replicate()
            if placement and placement.dim is not None:
                way, part = Shard(placement.dim), data.chunk(self._group.size, placement.dim)
                data = part[self._group.rank].clone(memory_format=torch.contiguous_format)
            divided = nn.Parameter(DTensor.from_local(data, mesh, [way]), weight.requires_grad)
            for module, name in places:
                setattr(module, name, divided)
                yield Slot(module, name, placement)

    def _shard(self, unit: nn.Module, level: Level, mesh: "DeviceMesh") -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        crossing = Crossing(self._group)
        unit.register_forward_hook(crossing.leaving)
        if self._group.size > 1:
            unit.register_forward_pre_hook(crossing.after, prepend=True, with_kwargs=True)
        fully_shard(
            unit,
            mesh=mesh["replicate", "shard"] if mesh.size(0) > 1 else mesh["shard"],
            reshard_after_forward=unit is not self._model and level is not Level.GATHERED,
            mp_policy=self._policy or MixedPrecisionPolicy(),
        )
        if self._group.size > 1:
            unit.register_forward_pre_hook(crossing.before, prepend=True, with_kwargs=True)

    def _finish_units(self, blocks: dict[nn.Module, Level]) -> None:
        from torch.distributed.tensor import Replicate

        model, layout = self._model, self._layout
        units = Unit.within(model)
        sharded = [unit for unit in units if unit.process_group and unit.process_group.size() > 1]
        if sharded:
            first: Any = sharded[0].weights[0].parameter
            tensor_dims = int(self._group.size > 1)
            whole = (Replicate(),) * (first.device_mesh.ndim - tensor_dims)
            for unit in units:
                if unit not in sharded:
                    unit.relabel(
                        first.device_mesh, lambda old: whole + old[len(old) - tensor_dims :]
                    )
        local = {block for block, level in blocks.items() if level is Level.NODE_LOCAL}
        quantizers = layout.quantize_weights, layout.quantize_gradients
        if local or any(quantizers):
            connect_units(model, Settings(layout.node_size, *quantizers, bool(local), False), local)
        # Ranks that skip different weights would reduce buffers of different sizes.
        if layout.skips_weights and hasattr(model, "set_reduce_scatter_unused_params"):
            model.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
