"""The job's communicator."""

import os
import threading
from collections import Counter

from distops import job
from distops.arrays import as_flag
from distops.comm.communicator import Communicator, as_timeout, attribute
from distops.errors import BackendUnavailable
from distops.transport.rendezvous import Meeting
from distops.transport.shm import SharedMemory

_DEFAULT_TIMEOUT = 600.0
_TRANSPORTS = ("auto", "shm", "mpi")

_lock = threading.Lock()
_world: Communicator | None = None
_joins: Counter[str] = Counter()  # by job, since each join needs a meeting of its own


def init(
    transport: str = "auto", *, timeout: float | None = None, exact_order: bool = False
) -> Communicator:
    """Return the job's communicator, the same one until it is closed.

    Without a launcher it has size 1. `timeout` is the seconds that a call waits for a peer: by
    default DISTOPS_TIMEOUT, or 600. DISTOPS_TRANSPORT decides what "auto" means. On one host every
    reduction is the fold in rank order, which is what `exact_order` asks for.
    """
    global _world
    place = job.current()
    with _lock:
        try:
            _check_transport(transport)
            as_flag(exact_order, "exact_order")
            seconds = _default_timeout() if timeout is None else as_timeout(timeout)
            comm = _latest()
            if comm is None or comm.closed:
                _world = comm = _join(place, seconds)
            elif timeout is not None:
                comm.timeout = seconds
        except Exception as error:
            attribute(error, "init", place.rank, range(place.size))
            raise
        return comm


def leave() -> None:
    """Close the job's communicator, if one is open."""
    if comm := _latest():
        comm.close()


def solo() -> Communicator:
    """Return a fresh communicator of this process alone."""
    alone = Meeting(job.new_nonce(), 0, 1, _DEFAULT_TIMEOUT, has_left=lambda rank: False)
    return Communicator(SharedMemory(alone), [0])


def _latest() -> Communicator | None:
    comm = _world
    while comm is not None and comm._successor is not None:
        comm = comm._successor
    return comm


def _join(place: job.Job, timeout: float) -> Communicator:
    place.claim()
    _joins[place.nonce] += 1
    key = f"{place.nonce}#{_joins[place.nonce]}"
    meeting = Meeting(key, place.rank, place.size, timeout, place.is_lost)
    return Communicator(SharedMemory(meeting), range(place.size))


def _check_transport(transport: str) -> None:
    source = "transport"
    if transport == "auto":
        source, transport = "DISTOPS_TRANSPORT", os.environ.get("DISTOPS_TRANSPORT") or "auto"
    if transport not in _TRANSPORTS:
        raise ValueError(f"{source} is {transport!r}. Use one of: {', '.join(_TRANSPORTS)}.")
    if transport == "mpi":
        raise BackendUnavailable(f"{source} is 'mpi', and distops has no MPI transport. Use 'shm'.")


def _default_timeout() -> float:
    text = os.environ.get("DISTOPS_TIMEOUT") or _DEFAULT_TIMEOUT
    try:
        return as_timeout(float(text))
    except ValueError:
        raise ValueError(f"DISTOPS_TIMEOUT is {text!r}. Set it to seconds above 0.") from None
