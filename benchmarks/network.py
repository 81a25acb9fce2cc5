"""Real gloo ranks, the kernel's count of what they send, and a slow link between two of them."""

import ctypes
import multiprocessing
import os
import socket
import struct
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

_LINK = "link0"
_CLONE_NEWNET = 0x40000000
_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received in Linux's struct tcp_info


def launch(function, world_size, *args, seconds, namespaces=None):
    """What ``function(*args)`` returns on each rank: on loopback, or each in its namespace."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as name:
        job = Path(name), world_size, seconds, namespaces, function, args
        ranks = [context.Process(target=_rank, args=(n, *job)) for n in range(world_size)]
        try:
            for process in ranks:
                process.start()
            running = {process.sentinel: process for process in ranks}
            while running:
                if not (ended := wait(running, deadline - time.monotonic())):
                    raise TimeoutError(f"The ranks did not end within {seconds} s.")
                for process in map(running.pop, ended):
                    process.join()
                    if process.exitcode:
                        raise RuntimeError(f"A rank ended with exit code {process.exitcode}.")
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [torch.load(Path(name, f"{n}.result")) for n in range(world_size)]


def _rank(rank, folder, world_size, seconds, namespaces, function, args):
    if namespaces:
        with open(namespaces[rank], "rb") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "Cannot enter the network namespace")
    os.environ["GLOO_SOCKET_IFNAME"] = _LINK if namespaces else "lo"
    torch.set_num_threads(1)
    timeout, store = timedelta(seconds=seconds), dist.FileStore(str(folder / "store"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)
    torch.save(function(*args), folder / f"{rank}.result")
    # A rank that left early would close connections that the others still read from.
    store.set(f"ended {rank}", "")
    store.wait([f"ended {n}" for n in range(world_size)], timeout)
    os._exit(0)


def received_bytes():
    """What each TCP connection of this process has received, by its own and its peer's port."""
    counts = {}
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            with socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                info = duplicate.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            counts[connection.laddr.port, connection.raddr.port] = _BYTES_RECEIVED.unpack(info)[0]
    return counts


def crossing_bytes(counts_by_rank, node_size):
    """The sum over connections whose two ends are on different nodes."""
    node_of = {ends: n // node_size for n, counts in enumerate(counts_by_rank) for ends in counts}
    return sum(
        nbytes
        for counts in counts_by_rank
        for (own, peer), nbytes in counts.items()
        if node_of[own, peer] != node_of[peer, own]
    )


@contextmanager
def slow_link(megabits):
    """Two network namespaces, joined only to each other at this rate a second. Needs root."""

    def run(command):
        subprocess.run(command.split(), check=True, timeout=30)

    names = [f"tightfit-{os.getpid()}-{n}" for n in range(2)]
    with ExitStack() as handles:
        # The names go at once. Open files keep the namespaces, so even a kill leaves nothing.
        with ExitStack() as named:
            for name in names:
                run(f"ip netns add {name}")
                named.callback(run, f"ip netns delete {name}")
            run(f"ip -n {names[0]} link add {_LINK} type veth peer name {_LINK} netns {names[1]}")
            for host, name in enumerate(names, 1):
                run(f"ip -n {name} address add 10.0.0.{host}/30 dev {_LINK}")
                run(f"ip -n {name} link set {_LINK} up")
                run(f"ip -n {name} link set lo up")
                limit = f"rate {megabits}mbit burst 128kb latency 100ms"
                run(f"tc -n {name} qdisc add dev {_LINK} root tbf {limit}")
            files = [handles.enter_context(open(f"/run/netns/{name}", "rb")) for name in names]
        yield [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files]
