"""What `init()` does in a process that holds a rank's variables and is not that rank."""

import errno
import os
import socket
from collections.abc import Callable
from typing import NoReturn, cast

from distops import job, origin
from distops.comm.communicator import Communicator
from distops.errors import DistopsError
from distops.transport.contract import Transport

TRANSPORT = "none"  # of a child's communicator

_locks: dict[job.Job, socket.socket] = {}


def stand_in(place: job.Job, parents: Communicator | None, timeout: float) -> Communicator | None:
    """Return None in the rank, and in its workers a communicator that only tells the rank's place.

    A worker may import a script that calls init() at its top, so it must not fail there, and must
    compute what the rank would from `comm.rank` and `comm.size`. Another program gets an error.
    `parents` is the communicator that a forked child has inherited.
    """
    rank_pid = origin.Origin().rank_pid()
    if rank_pid == os.getpid():
        if parents is None or parents.transport == "shm":
            return None
        rank_pid = os.getppid()  # it uses MPI without a launcher, and MPI does not survive a fork
    elif not origin.is_copy_of_parent():
        raise DistopsError(
            f"this is a child of process {rank_pid}, which is rank {place.rank} of the job. Start "
            "it with `distops run -n 1 ...` to make it a job of its own. If it is meant to be the "
            "rank, its parent must not import distops."
        )
    if parents is not None and not parents.closed:  # it may have shrunk
        ranks, rank, local = parents.world_ranks, parents.rank, _local_place(parents)
    else:
        ranks, rank, local = list(range(place.size)), place.rank, job.on_host(place)
    os.environ.pop("DISTOPS_TRACE", None)  # or each worker would show as one more of the rank
    transport = _NoTransport(rank_pid, rank, len(ranks), local, timeout)
    return Communicator(cast(Transport, transport), ranks)


def occupy(place: job.Job) -> None:
    """Keep out a second process with this place, such as one that the same wrapper has started."""
    if place.size == 1 or place in _locks:
        return
    lock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        lock.bind(f"{place.liveness_socket(place.rank)}-taken")
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise DistopsError(
            "another process has joined the job as this rank, and is still running. Start the "
            "second with `distops run -n 1 ...` to make it a job of its own."
        ) from None
    _locks[place] = lock


def _release_locks() -> None:
    while _locks:
        _locks.popitem()[1].close()


os.register_at_fork(after_in_child=_release_locks)


def _local_place(comm: Communicator) -> tuple[int, int]:
    return comm.local_rank, comm.local_size


class _NoTransport:
    name = key = TRANSPORT
    neighbours = local_peers = ()
    channel = network = None
    only_thread, is_usable = 0, False

    def __init__(
        self, rank_pid: int, rank: int, size: int, local: tuple[int, int], timeout: float
    ) -> None:
        self._rank_pid, self.rank, self.size, self.timeout = rank_pid, rank, size, timeout
        self.local_rank, self.local_size = local

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        return self._refuse

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise DistopsError(
            f"this is a child of the rank (process {self._rank_pid}), and cannot use its "
            "communicator. Make the call in the parent. A worker that is spawned runs the top of "
            "the script again, so put calls there under `if __name__ == '__main__':`."
        )

    def fail(self, fault: object, ranks: object, error: object = None) -> None:
        """There is nothing to break."""

    def close(self) -> None:
        """There is nothing to leave."""
