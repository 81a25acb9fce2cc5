"""Runs a function on real gloo ranks over loopback, under a time limit."""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preloaded"])
# The server is a new interpreter, and takes no notice of pytest's path.
_paths = str(Path(__file__).parent), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


class RankError(Exception):
    """A rank raised or died. The message has its traceback."""


def run_ranks(function, world_size, *args, seconds=120, backend="gloo", **kwargs):
    """What `function(*args, **kwargs)` returns on each rank. It must be a module's own function."""
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        job = folder, world_size, backend, seconds, function, args, kwargs
        ranks = [_context.Process(target=_rank, args=(n, *job)) for n in range(world_size)]
        try:
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.is_alive()]:
                if any(process.exitcode for process in ranks):
                    break
                if not wait(running, deadline - time.monotonic()):
                    raise TimeoutError(f"The ranks did not end within {seconds} s.")
            if any(codes := [process.exitcode for process in ranks]):
                failures = sorted(folder.glob("*.error"), key=os.path.getmtime)
                raise RankError("\n".join([f"Exit codes: {codes}", *map(Path.read_text, failures)]))
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [torch.load(folder / f"{n}.result", weights_only=False) for n in range(world_size)]


def _rank(rank, folder, world_size, backend, seconds, function, args, kwargs):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            # NCCL lets ranks share a GPU only if it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group(
            backend,
            store=store,
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=seconds),
        )
        torch.save(function(*args, **kwargs), folder / f"{rank}.result")
        # A rank that left early would close connections that the others still read from.
        store.set(f"ended {rank}", "")
        store.wait([f"ended {n}" for n in range(world_size)], timedelta(seconds=seconds))
    except BaseException:
        (folder / f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
