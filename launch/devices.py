"""Giving each rank a GPU, and moving arrays to it and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import distops

Move = Callable[[Any], Any]


class Device(NamedTuple):
    put: Move
    get: Move
    in_collectives: str  # what the time inside a collective call is spent on


HOST = Device(np.asarray, np.asarray, "communicating or waiting for other ranks")


def gpu(comm: distops.Communicator) -> Device:
    cupy = use_gpu(comm)
    return Device(cupy.asarray, cupy.asnumpy, "enqueuing collectives or waiting for other ranks")


def use_gpu(comm: distops.Communicator) -> Any:
    """Make this rank's GPU the current one, and return the cupy module."""
    index = comm.device_index  # first: with no GPU or no CuPy, its error gives the cure
    import cupy

    cupy.cuda.Device(index).use()
    return cupy
