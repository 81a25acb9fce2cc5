"""`apply` on the stages of `torch.distributed.pipelining`."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import tightfit
from helpers import CountOps
from parallel import SCHEDULES, Pipeline, bytes_of, compare, mesh
from ranks import run_ranks

pytestmark = pytest.mark.sampled


def _same_training(schedule):
    build = partial(Pipeline, schedule)
    for options in ({}, {"offload": True}, {"split": True}, {"budget": "1GiB"}):
        pipeline = compare(Pipeline.start, Pipeline.step, build, steps=3, each_part=True, **options)
        if "budget" not in options:
            stored = (
                bytes_of(pipeline[0], f"activations {k}") for k in ("recomputed", "offloaded")
            )
            assert sum(stored) > 0


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_training_is_the_same(schedule):
    run_ranks(_same_training, 2, schedule)


def _beside_fsdp(schedule):
    def spread(pipeline):
        for part in pipeline:
            for module in (*part.blocks, part):
                fully_shard(module, mesh=both["data"], reshard_after_forward=module is not part)
        return pipeline.start()

    both = mesh(2, 2, names=("pipeline", "data"))
    build = partial(Pipeline, schedule, both.get_group("pipeline"))
    compare(spread, Pipeline.step, build, steps=2, each_part=True, first=True)


@pytest.mark.parametrize("schedule", ["1F1B", "zero bubble"])
def test_beside_fsdp(schedule):
    run_ranks(_beside_fsdp, 4, schedule)


def _matmuls_of_zero_bubble():
    def matmuls(budget):
        torch.manual_seed(0)
        pipeline = Pipeline("zero bubble", depth=6).start()
        for part in pipeline if budget else ():
            tightfit.apply(part, budget, split=False)
        for _ in range(2):
            pipeline.step()
        with CountOps() as ops:
            pipeline.step()
        return ops.counts["addmm"] + ops.counts["mm"]

    return matmuls("40MiB") / matmuls(None)


def test_the_weight_pass_does_not_start_again_for_each_weight():
    assert 1 < max(run_ranks(_matmuls_of_zero_bubble, 2)) < 2
