"""How far a call raises a rank's resident memory."""

import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import distops
from distops.arrays import Array
from distops.bench import oracle

DTYPE = np.dtype(np.float32)
PERIOD = 100_003  # of the values; a prime, so that no misplaced chunk lines up with them


def added_memory(comm: distops.Communicator, nbytes: int, stride: int = 1) -> int:
    """Return how far this rank's peak resident memory rises in its first, in-place allreduce."""
    x = np.empty(stride * (nbytes // DTYPE.itemsize), DTYPE)[::stride]
    inputs = [oracle.make_input(rank, PERIOD, DTYPE) for rank in range(comm.size)]
    _fill(x, inputs[comm.rank])
    added, _ = rise(lambda: comm.allreduce(x, out=x))
    _check(x, np.sum(inputs, axis=0), "allreduce")
    return added


def added_by_object(comm: distops.Communicator, nbytes: int) -> int:
    """The same for `broadcast_object` of an array's holder. Off the root, the result counts."""
    period, checkpoint = oracle.make_input(0, PERIOD, DTYPE), None
    if comm.rank == 0:
        weights = np.empty(nbytes // DTYPE.itemsize, DTYPE)
        _fill(weights, period)
        checkpoint = SimpleNamespace(step=1, weights=weights)
    added, received = rise(lambda: comm.broadcast_object(checkpoint))
    _check(received.weights, period, "broadcast_object")
    return added


def rise(call: Callable[[], Any]) -> tuple[int, Any]:
    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to what is resident now
    # Shared memory that `init` has touched already is the call's staging too, so it is charged.
    before = memory_status("VmRSS") - memory_status("RssShmem")
    result = call()
    return memory_status("VmHWM") - before, result


def _periods(x: Array) -> list[Array]:
    return np.split(x, range(PERIOD, x.size, PERIOD))


def _fill(x: Array, period: Array) -> None:
    for piece in _periods(x):
        piece[:] = period[: piece.size]


def _check(x: Array, period: Array, name: str) -> None:
    if wrong := sum(oracle.count_wrong(piece, period[: piece.size]) for piece in _periods(x)):
        raise RuntimeError(f"{name} got {wrong} elements wrong")


def memory_status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
