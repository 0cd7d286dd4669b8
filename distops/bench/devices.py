"""Where the timed arrays live. A call on a GPU is done only when its stream has drained."""

from __future__ import annotations

import platform
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from distops import cuda
from distops.arrays import Array
from distops.bench.timing import Action

if TYPE_CHECKING:
    from distops import Communicator

NAMES = ("cpu", "cuda")


class Host:
    xp: Any = np  # the module that makes the arrays

    def finishing(self, call: Action) -> Action:
        return call

    def to_host(self, array: Array) -> Array:
        return array


class Gpu:
    """CuPy's current device and stream."""

    def __init__(self) -> None:
        self.xp = cuda.load("--device cuda")
        self.drain: Action = self.xp.cuda.get_current_stream().synchronize
        properties = self.xp.cuda.runtime.getDeviceProperties(self.xp.cuda.Device().id)
        self.name: str = properties["name"].decode()
        self.memory_bytes: int = properties["totalGlobalMem"]

    @classmethod
    def of_rank(cls, comm: Communicator) -> Gpu:
        cuda.load("--device cuda").cuda.Device(comm.device_index).use()
        return cls()

    def finishing(self, call: Action) -> Action:
        """Return a call that also waits for the work that `call` enqueues."""
        drain = self.drain
        return lambda: (call(), drain())

    def to_host(self, array: Any) -> Array:
        copy: Array = cuda.to_host(array)
        return copy


def select(comm: Communicator, name: str) -> Host | Gpu:
    return Gpu.of_rank(comm) if name == "cuda" else Host()


def describe_gpus(comm: Communicator) -> str:
    """Return which GPUs the ranks use, and say so if they share. All ranks call it."""
    gpu = Gpu.of_rank(comm)
    place = platform.node(), gpu.xp.cuda.Device().pci_bus_id
    names = dict(comm.allgather_object((place, gpu.name)))
    models = " and ".join(f"{count} of {name}" for name, count in Counter(names.values()).items())
    return f"GPUs: {models}" + (", more ranks than GPUs" if comm.size > len(names) else "")
