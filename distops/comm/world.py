"""The job's communicator."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from distops import job
from distops.arguments import as_flag
from distops.comm import departure
from distops.comm.blame import attribute
from distops.comm.communicator import Communicator
from distops.comm.timeouts import DEFAULT_TIMEOUT, as_timeout, default_timeout
from distops.errors import BackendUnavailable, in_call
from distops.transport.rendezvous import Meeting
from distops.transport.shm import SharedMemory

_TRANSPORTS = ("auto", "shm", "mpi")

_lock = threading.Lock()
_world: Communicator | None = None
_joins: Counter[str] = Counter()  # by job, since each join needs a meeting of its own


class _Settings(NamedTuple):
    transport: str
    timeout: float
    exact_order: bool


def init(
    transport: str = "auto", *, timeout: float | None = None, exact_order: bool = False
) -> Communicator:
    """Return the job's communicator, the same one until it is closed.

    Without a launcher it has size 1. `timeout` is the seconds that a call waits for a peer: by
    default DISTOPS_TIMEOUT, or 600. DISTOPS_TRANSPORT decides what "auto" means. With
    `exact_order`, float sums across hosts and on GPUs are the fold in rank order too.
    """
    global _world
    place = job.current()
    with _lock:
        try:
            settings = _settings(transport, timeout, exact_order)
            comm = _latest()
            if comm is None or comm.closed:
                _world = comm = _join(place, settings)
            elif timeout is not None:
                comm.timeout = settings.timeout
        except Exception as error:
            attribute(error, "init", place.rank, range(place.size))
            raise
        return comm


def from_mpi(
    comm: Any, transport: str = "auto", *, timeout: float | None = None, exact_order: bool = False
) -> Communicator:
    """Return a new communicator with the ranks of an mpi4py one. All of them call this.

    It works on a private duplicate, so the program's own MPI calls are not disturbed.
    """
    from distops.transport import mpi_library

    rank = job.current().rank
    try:
        settings = _settings(transport, timeout, exact_order)
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None or not isinstance(comm, mpi.Intracomm) or not comm:
            raise TypeError(f"comm is {comm!r}. Pass an mpi4py intracommunicator, not COMM_NULL.")
        world = mpi_library.load().COMM_WORLD
        rank = comm.rank
        groups = comm.Get_group(), world.Get_group()
        world_ranks = groups[0].Translate_ranks(None, groups[1])
        for group in groups:
            group.Free()
        return _over_mpi(comm, settings, world_ranks)
    except Exception as error:
        in_call(error, "from_mpi", rank)
        raise


def join_apart(timeout: float) -> Communicator:
    """Return a new communicator of the job, which has nothing to do with the one of `init()`."""
    with _lock:
        return _join(job.current(), _settings("auto", timeout, exact_order=False))


def leave() -> None:
    """Close the job's communicator, if one is open."""
    if comm := _latest():
        comm.close()


def solo() -> Communicator:
    """Return a fresh communicator of this process alone."""
    alone = Meeting(job.new_nonce(), 0, 1, DEFAULT_TIMEOUT, has_left=lambda rank: False)
    return Communicator(SharedMemory(alone), [0])


def _latest() -> Communicator | None:
    comm = _world
    while comm is not None and comm._successor is not None:
        comm = comm._successor
    return comm


def _over_mpi(comm: Any, settings: _Settings, world_ranks: Iterable[int]) -> Communicator:
    from distops.transport import placement

    departure.guard_mpi()
    return Communicator(placement.join(comm, *settings), world_ranks, settings.exact_order)


def _join(place: job.Job, settings: _Settings) -> Communicator:
    place.claim()
    if settings.transport == "mpi" or (place.under_mpi and place.size > 1):
        if place.size > 1 and not place.under_mpi:
            raise BackendUnavailable(
                "the transport is 'mpi', but no mpiexec started this job. Use `distops run --mpi`."
            )
        from distops.transport import mpi_library

        return _over_mpi(
            mpi_library.world(place.size, settings.timeout), settings, range(place.size)
        )
    _joins[place.nonce] += 1
    key = f"{place.nonce}#{_joins[place.nonce]}"
    meeting = Meeting(key, place.rank, place.size, settings.timeout, place.is_lost)
    return Communicator(SharedMemory(meeting), range(place.size), settings.exact_order)


def _settings(transport: str, timeout: float | None, exact_order: bool) -> _Settings:
    source = "transport"
    if transport == "auto":
        source, transport = "DISTOPS_TRANSPORT", os.environ.get("DISTOPS_TRANSPORT") or "auto"
    if transport not in _TRANSPORTS:
        raise ValueError(f"{source} is {transport!r}. Use one of: {', '.join(_TRANSPORTS)}.")
    seconds = default_timeout() if timeout is None else as_timeout(timeout)
    return _Settings(transport, seconds, as_flag(exact_order, "exact_order"))
