"""How far a call raises a rank's resident memory."""

import re
from pathlib import Path

import numpy as np

import distops
from distops.bench import oracle

DTYPE = np.dtype(np.float32)
PERIOD = 100_003  # of the values; a prime, so that no misplaced chunk lines up with them


def added_memory(comm: distops.Communicator, nbytes: int) -> int:
    """Return how far this rank's peak resident memory rises in its first allreduce."""
    x = np.empty(nbytes // DTYPE.itemsize, DTYPE)
    pieces = np.split(x, range(PERIOD, x.size, PERIOD))
    inputs = [oracle.make_input(rank, PERIOD, DTYPE) for rank in range(comm.size)]
    for piece in pieces:
        piece[:] = inputs[comm.rank][: piece.size]

    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to what is resident now
    # Shared memory that `init` has touched already is the call's staging too, so it is charged.
    before = memory_status("VmRSS") - memory_status("RssShmem")
    comm.allreduce(x, out=x)
    added = memory_status("VmHWM") - before

    expected = np.sum(inputs, axis=0)
    if wrong := sum(oracle.count_wrong(piece, expected[: piece.size]) for piece in pieces):
        raise RuntimeError(f"the allreduce got {wrong} elements wrong")
    return added


def memory_status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
