"""Opens the places to offload to."""

import os
from functools import cache

import torch

from ..distributed.node import ranks_on_node
from ..options import Options, Size
from ..record.tape import Destination
from ..transfer import CudaStreams, DiskStore, HostStore, Store, Streams, spill_folder
from .limits import resolve_host_limit

_GPUS_PER_LINK = 2
"""Servers put their GPUs behind PCIe switches in pairs."""


def streams_of(device: torch.device) -> Streams | None:
    return CudaStreams(device) if device.type == "cuda" else None


def open_stores(options: Options, device: torch.device) -> list[Store]:
    """Those of one budget, fastest first."""
    streams = streams_of(device)
    stores: list[Store] = []
    if streams and options.host:
        stores.append(_host_store(streams, options.host_limit))
    if options.disk:
        stores.append(DiskStore(options.disk, streams, ranks_on_node()))
    return stores


def _host_store(streams: Streams, limit: Size | None) -> Store:
    return HostStore(streams, resolve_host_limit(limit), min(ranks_on_node(), _GPUS_PER_LINK))


def store_for(destination: Destination, device: torch.device) -> Store:
    """The store that all manual offloads to this destination share, from step to step."""
    return _shared_store(destination, device, os.getpid())


@cache
def _shared_store(destination: Destination, device: torch.device, process: int) -> Store:
    streams = streams_of(device)
    if streams and destination.disk is None:
        store: Store = _host_store(streams, destination.host_limit)
        store.remedy = "Raise host_limit, pass to='disk', or offload fewer blocks."
    else:
        folder = destination.disk or spill_folder(None)
        store = DiskStore(folder, streams, ranks_on_node())
        store.remedy = f"Free space in {folder}, or pass to= another folder."
    return store


def close_shared_stores() -> None:
    """Each closes when its last parcel is gone, and opens again if it is asked for."""
    _shared_store.cache_clear()
