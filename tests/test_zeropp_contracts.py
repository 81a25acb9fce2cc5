"""What zeropp assumes of FSDP2, checked with collectives that only watch."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ranks import run_ranks
from tightfit._torch_distributed import premultiplier, timeout_of
from tightfit._torch_fsdp import Unit, before_reduction, is_stock


class Watcher:
    def __init__(self, unit, inner):
        self.unit, self.inner, self.allocate, self.calls = unit, inner, inner.allocate, []

    def __call__(self, **arguments):
        state = {"grad": torch.is_grad_enabled(), "backward": self.unit.in_backward}
        self.calls.append(arguments | state | {"input": arguments["input_tensor"].clone()})
        if "op" in arguments:
            arguments["op"] = dist.ReduceOp.SUM  # gloo has no PREMUL_SUM.
        return self.inner(**arguments)


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.full((3, n), float(n))) for n in (1, 2, 3))

    def forward(self):
        return 5 * self.a.sum() + 7 * self.c.sum()


def watched(model, **options):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    [unit] = Unit.within(fully_shard(model, mesh=mesh, reshard_after_forward=True, **options))
    assert all(map(is_stock, unit.collectives))
    unit.collectives = gather, reduce = [Watcher(unit, inner) for inner in unit.collectives]
    return unit, gather.calls, reduce.calls


def gathers_hold_padded_shards_in_order():
    model = Three()
    unit, gathers, _ = watched(model)
    model().backward()
    assert [(call["grad"], call["backward"]) for call in gathers] == [(False, False), (False, True)]
    rows = [[1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3], [1, 0, 2, 2, 0, 0, 3, 3, 3, 0, 0, 0]]
    assert gathers[0]["input"].tolist() == rows[dist.get_rank()]
    assert gathers[0]["output_tensor"].view(2, -1).tolist() == rows
    assert unit.reshards_after_backward and not unit.ranks_between_passes


def mixed_dtypes_are_gathered_as_bytes_with_no_alignment():
    model = Three()
    model.b = nn.Parameter(torch.ones(2, 3, dtype=torch.int8), requires_grad=False)
    _, gathers, _ = watched(model)
    model()
    assert (gathers[0]["input"].dtype, len(gathers[0]["input"])) == (torch.uint8, 8 + 3 + 24)


def reductions_hold_only_weights_with_gradients():
    model, heard = Three(), []
    unit, _, reductions = watched(model)
    undo = before_reduction(unit, heard.append)
    model().backward()
    assert heard == [[True, False, True]]
    assert reductions[0]["input"].tolist() == [5, 5, *[7] * 6, 5, 0, 7, 7, 7, 0, 0, 0]
    if hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)
        model().backward()
        assert heard.pop() == [True] * 3 and len(reductions[1]["input"]) == 24
    undo()
    model().backward()
    assert len(heard) == 1


def the_operator_carries_the_division():
    model = Three()
    _, _, reductions = watched(model)
    model().backward()
    model.set_gradient_divide_factor(8)
    model().backward()
    assert reductions[0]["op"] == dist.ReduceOp.AVG
    assert [premultiplier(call["op"]) for call in reductions] == [None, 1 / 8]

    model, policy = Three(), MixedPrecisionPolicy(torch.float16)
    unit, _, reductions = watched(model, mp_policy=policy)
    model().backward()
    assert reductions[0]["op"] == dist.ReduceOp.SUM and reductions[0]["input"][0] == 5 / 2
    assert unit.precision_policy is policy


def contracts():
    gathers_hold_padded_shards_in_order()
    mixed_dtypes_are_gathered_as_bytes_with_no_alignment()
    reductions_hold_only_weights_with_gradients()
    the_operator_carries_the_division()
    return timeout_of(dist.group.WORLD, torch.device("cpu"))


def test_fsdp2_calls_its_collectives_as_assumed():
    assert run_ranks(contracts, 2, seconds=77) == [timedelta(seconds=77)] * 2
