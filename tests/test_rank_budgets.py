"""Each rank's budget, what the ranks of a machine share, and how an error ends the job."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import tightfit
from benchmarks import meter
from parallel import Language, Pipeline, built, ddp, fsdp, local, tensor_parallel, tokens
from ranks import run_ranks
from tightfit.distributed import alarm
from tightfit.distributed.node import ranks_on_node
from tightfit.runtime import limits, stores
from tightfit.transfer import Store

pytestmark = pytest.mark.sampled

MIB = 2**20
WIDE = partial(Language, width=256, depth=4, dropout=0.0)


def language_step(model):
    model(tokens(0, 256))["loss"].backward()


SETUPS = {
    "ddp": lambda: (ddp(built(WIDE)), language_step),
    "fsdp": lambda: (fsdp(built(WIDE), head=True), language_step),
    "tensor parallel": lambda: (tensor_parallel(built(WIDE)), language_step),
    "GPipe": lambda: (Pipeline("GPipe", width=192, length=128).start(), Pipeline.step),
    "zero bubble": lambda: (
        Pipeline("zero bubble", width=192, depth=1, length=128).start(),
        Pipeline.step,
    ),
}


def _peaks(name, share):
    """The peak without tightfit, the budget, and the peak under it, as the kernel sees them."""
    meter.exact_allocator()

    def peak(budget):
        model, step = SETUPS[name]()
        for part in (model if isinstance(model, Pipeline) else [model]) if budget else ():
            tightfit.apply(part, budget)
        own = sum(local(weight).nbytes for weight in model.parameters())
        start, highest = meter.reset_peak(), 0
        for _ in range(3):
            model.zero_grad()
            meter.reset_peak()
            step(model)
            highest = max(highest, meter.peak() - start)
        return own + highest

    peak("min")  # It loads the code that a first step needs.
    plain = peak(None)
    return plain, int(share * plain), peak(int(share * plain))


@pytest.mark.parametrize("name", SETUPS)
def test_the_budget_holds_on_each_rank(name):
    for plain, budget, peak in run_ranks(_peaks, 2, name, 0.7):
        assert peak <= budget < plain


def _minimum():
    # Every rank fails at the end of its forward, so they are all still in step.
    model = tightfit.apply(fsdp(built(WIDE)), 1)
    with pytest.raises(tightfit.BudgetError) as caught:
        model(tokens(0, 256), with_loss=False).sum().backward()
    model = tightfit.apply(fsdp(built(WIDE)), caught.value.minimum_bytes)
    for _ in range(3):
        model.zero_grad()
        model(tokens(0, 256), with_loss=False).sum().backward()
    return tightfit.report(model).measured_peak_bytes, caught.value.minimum_bytes


def test_the_reported_minimum_works_under_fsdp():
    assert all(peak <= minimum for peak, minimum in run_ranks(_minimum, 2))


@pytest.mark.parametrize(
    ("name", "value", "ranks"),
    [
        ("LOCAL_WORLD_SIZE", "8", 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", " 4 ", 4),
        ("SLURM_STEP_TASKS_PER_NODE", "4(x16),6", 6),
        ("LOCAL_WORLD_SIZE", "", 1),
    ],
)
def test_the_launcher_says_how_many_ranks_share_the_machine(monkeypatch, name, value, ranks):
    monkeypatch.setenv(name, value)
    assert ranks_on_node() == ranks


def test_ranks_on_one_machine_share_its_memory_and_its_disk(monkeypatch):
    monkeypatch.setattr(limits, "host_memory", lambda: (64 * MIB, 40 * MIB))
    monkeypatch.setattr(Store, "_round_trip", lambda *_: (1e-3, 1e-3, 0.0))
    options, cpu = tightfit.options.parse_options("auto", True, None, True), torch.device("cpu")
    shares = []
    for ranks in ("1", "4"):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        link = stores.open_stores(options, cpu)[0].link
        budget = limits.resolve_limit("auto", cpu, 0).budget_bytes
        pinned = limits.resolve_host_limit(8 * MIB)
        shares.append([budget, pinned, link.capacity_bytes, link.out_bytes_per_second])
    assert shares[0] == pytest.approx([4 * share for share in shares[1]], rel=0.05)


def test_ranks_with_no_launcher_are_taken_to_share_the_machine():
    assert run_ranks(ranks_on_node, 2) == [min(2, torch.cuda.device_count() or 2)] * 2


SCRIPT = """
    import torch, torch.distributed as dist, tightfit
    from tightfit.distributed import alarm

    alarm.POLL_SECONDS, alarm.STUCK_SECONDS = 0.1, 0.5
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))

    def train(budget):
        tightfit.apply(model, budget)
        for _ in range(2):
            model(torch.ones(8, 64)).sum().backward()
"""


def launch(folder, ending):
    """Each rank's exit code and messages, with no launcher that would end the others."""
    script = folder / "train.py"
    script.write_text(textwrap.dedent(SCRIPT) + textwrap.dedent(ending))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, script],
            env=os.environ | shared | {"WORLD_SIZE": "2", "RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        return [(rank.communicate(timeout=60)[1], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_one_ranks_error_ends_the_others_with_its_message(tmp_path):
    for messages, code in launch(tmp_path, "train(1000 if dist.get_rank() == 0 else '1GiB')"):
        assert code and "BudgetError: The budget is 1000 B" in messages


def test_that_holds_if_the_rank_is_stuck_in_its_clean_up(tmp_path):
    ending = """
        try:
            train(1000 if dist.get_rank() else "1GiB")
        finally:
            dist.barrier()
    """
    for messages, code in launch(tmp_path, ending):
        assert code and "BudgetError: The budget is 1000 B" in messages


def _recovering():
    alarm.POLL_SECONDS, alarm.STUCK_SECONDS = 0.02, 0.3

    def steps():
        for _ in range(100):
            time.sleep(0 if dist.get_rank() else 0.005)
            dist.barrier()

    model = tightfit.apply(built(), 1 if dist.get_rank() else "1GiB")
    try:
        language_step(model)
    except tightfit.BudgetError:
        # It goes on without tightfit, inside the handler and for longer than a stuck rank may.
        steps()
        return True
    steps()
    return False


def test_an_error_that_is_handled_ends_nothing():
    assert run_ranks(_recovering, 2) == [False, True]
