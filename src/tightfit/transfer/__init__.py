"""Moves storages off the training device and back, in the background."""

from .disk import DiskStore, spill_folder
from .host import HostStore
from .store import Parcel, Store
from .streams import CudaStreams, Streams

__all__ = ["CudaStreams", "DiskStore", "HostStore", "Parcel", "Store", "Streams", "spill_folder"]
