"""A rank without memory for its result raises MemoryError, and the communicator lives."""

import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support.collectives import assert_usable

from distops import MismatchError

pytestmark = [pytest.mark.only_on("shm", "mpi", "fabric"), pytest.mark.ranks(2)]

NBYTES = 130 << 20  # more than the freed results that a rank keeps


@contextmanager
def short_of_memory(is_short):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if is_short:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + NBYTES // 4, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_the_other_ranks_of_a_collective_get_a_mismatch(comm):
    whole = np.zeros(2 * NBYTES, "uint8")  # its pages are never touched
    large = whole[:NBYTES]
    uneven = large[: 1 if comm.rank else None]
    for number, call in enumerate(
        (
            lambda: comm.broadcast(None if comm.rank else large),
            lambda: comm.broadcast(None if comm.rank else whole[::2]),
            lambda: comm.broadcast(None if comm.rank else {"w": large, "name": "w"}),
            lambda: comm.scatter(None if comm.rank else whole),
            lambda: comm.allreduce(large),
            lambda: comm.allgather(uneven),
            lambda: comm.allgather([uneven]),
            lambda: comm.gather(uneven, root=1),
            lambda: comm.alltoall([whole[:1], uneven]),
            lambda: comm.alltoall(uneven, counts=[0, len(uneven)]),
            lambda: comm.broadcast_object(uneven),
            lambda: comm.allgather_object(uneven),
            lambda: comm.gather_object(uneven, root=1),
            lambda: comm.scatter_object([None, uneven]),
        )
    ):
        expected = MemoryError if comm.rank else MismatchError
        with short_of_memory(comm.rank), pytest.raises(expected):
            call()
            pytest.fail(f"call {number} returned")
        assert_usable(comm)


@pytest.mark.parametrize("suffix", ["", "_object"])
def test_a_message_is_kept_until_there_is_memory_for_it(comm, suffix):
    if comm.rank == 0:
        x = np.zeros(NBYTES, "uint8")
        x[::1_000_003] = 1
        comm.barrier()
        getattr(comm, f"send{suffix}")(x, 1)
        comm.send(5, 1)
    else:
        receive = getattr(comm, f"recv{suffix}")
        with short_of_memory(True), pytest.raises(MemoryError, match="kept for the next recv"):
            comm.barrier()
            receive(0)
        assert np.array_equal(np.flatnonzero(receive(0)), range(0, NBYTES, 1_000_003))
        assert comm.recv(0) == 5
    assert_usable(comm)
