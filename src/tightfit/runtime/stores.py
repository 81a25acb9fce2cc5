"""Opens the places to offload to."""

import os
from functools import cache

import torch

from ..options import Options
from ..record.tape import Destination
from ..transfer import CudaStreams, DiskStore, HostStore, Store, Streams, spill_folder
from .limits import resolve_host_limit


def streams_of(device: torch.device) -> Streams | None:
    return CudaStreams(device) if device.type == "cuda" else None


def open_stores(options: Options, device: torch.device) -> list[Store]:
    """Those of one budget, fastest first."""
    streams = streams_of(device)
    stores: list[Store] = []
    if streams and options.host:
        stores.append(HostStore(streams, resolve_host_limit(options.host_limit)))
    if options.disk:
        stores.append(DiskStore(options.disk, streams))
    return stores


def store_for(destination: Destination, device: torch.device) -> Store:
    """The store that all manual offloads to this destination share, from step to step."""
    return _shared_store(destination, device, os.getpid())


@cache
def _shared_store(destination: Destination, device: torch.device, process: int) -> Store:
    streams = streams_of(device)
    if streams and destination.disk is None:
        store: Store = HostStore(streams, resolve_host_limit(destination.host_limit))
        store.remedy = "Raise host_limit, pass to='disk', or offload fewer blocks."
    else:
        store = DiskStore(folder := destination.disk or spill_folder(None), streams)
        store.remedy = f"Free space in {folder}, or pass to= another folder."
    return store


def close_shared_stores() -> None:
    """Each closes when its last parcel is gone, and opens again if it is asked for."""
    _shared_store.cache_clear()
