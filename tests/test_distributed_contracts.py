"""What tightfit assumes of torch.distributed. A failure here says which assumption has gone."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from parallel import Pipeline, built, ddp, fsdp, mesh, plain_step, tokens
from ranks import run_ranks
from tightfit import _torch, _torch_distributed, _torch_fsdp
from tightfit._torch_fsdp import Unit


class Log:
    def __init__(self):
        self.events = []

    def __getattr__(self, name):
        def method(unit, run, *rest):
            self.events.append((name, unit))
            return run(*rest) if name == "hook_outputs" else run()

        return method


def _fsdp():
    model, log = fsdp(built()), Log()
    root, first, *_ = Unit.within(model)
    assert root.undecided
    _torch_fsdp.watch(model, log)
    loss = model(tokens())["loss"]
    order = [name for name, unit in log.events if unit == first]
    assert order == ["enter", "gather", "copy_out", "leave", "free"]
    assert root.is_gathered and not (root.reshards_after_forward or first.is_gathered)

    # A gathered weight keeps its storage and its version, and comes back only for its backward.
    whole, shard = first.gathered()[-1]
    storage, version, sizes = whole.untyped_storage(), _torch.version(whole), []
    assert storage.nbytes() == 0 and shard is model.blocks[0].down.bias
    whole.register_hook(lambda _: sizes.append(storage.nbytes()))
    loss.backward()
    assert (sizes, storage.nbytes(), _torch.version(whole)) == ([whole.nbytes], 0, version)

    _torch_fsdp.unwatch(model)
    log.events.clear()
    plain_step(model)
    assert not log.events


def test_fsdp_gathers_into_the_same_storage_through_methods_that_can_be_watched():
    run_ranks(_fsdp, 2)


def _dtensor():
    tensor = DTensor.from_local(torch.ones(3, requires_grad=True) * 2, mesh(), [Shard(0)])
    assert _torch_distributed.keeps_local_size(tensor.grad_fn)
    assert _torch.gradient_bytes(tensor.grad_fn) == [4 * 3 * dist.get_world_size()]
    watch, local = _torch.hollow(tensor), _torch_distributed.local_of(tensor)
    tensor.mul_(2)
    assert type(watch) is torch.Tensor and _torch.version(watch) == _torch.version(tensor) > 0
    again = _torch_distributed.rewrapping(tensor)(local.detach())
    assert again.placements == tensor.placements and again.full_tensor().tolist() == [4] * 6


def test_a_dtensor_can_be_taken_apart_and_watched():
    run_ranks(_dtensor, 2)


def _callers():
    seen = []
    model = ddp(built(), find_unused_parameters=True)
    model.module.register_forward_hook(lambda *_: seen.append(_torch_distributed.running_ddp()))
    plain_step(model)
    assert seen == [model] and _torch_distributed.copies_outputs(model)

    pipeline = Pipeline("GPipe").start()
    pipeline[0].register_forward_hook(lambda *_: seen.append(_torch_distributed.running_stage()))
    pipeline.step()
    assert seen[-1].submod is pipeline[0]
    assert [tuple(b.shape) for b in _torch_distributed.receive_buffers(seen[-1])] == [
        (4, 64, 64)
    ] * 4


def test_a_model_can_find_the_ddp_or_the_stage_that_calls_it():
    run_ranks(_callers, 2)
