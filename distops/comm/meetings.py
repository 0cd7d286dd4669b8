"""The transport of ranks that no mpiexec has started: shared memory, and libfabric between hosts.

All that concerns libfabric is imported only by a job that may need it.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from distops import job
from distops.comm import shutdown
from distops.transport import failures
from distops.transport.contract import LeftAmong, Transport, none_left, share
from distops.transport.shm.bootstrap import Bootstrap, agree_on_settings
from distops.transport.shm.transport import SharedMemory
from distops.waits import watch

if TYPE_CHECKING:
    from distops.transport.fabric.rendezvous import Meeting
    from distops.transport.fabric.store import StoreMeeting

_TICK_SECONDS = 0.02

_meeting = threading.Lock()  # `distops.MPI` joins in a thread of its own
_met: dict[job.Job, "Meeting"] = {}  # a job's ranks meet once, and keep their connections


class Settings(NamedTuple):
    transport: str
    timeout: float
    exact_order: bool


def join_job(place: job.Job, key: str, settings: Settings) -> Transport:
    """`key` is equal on the job's ranks, and used once."""
    meeting: Meeting = place.nonce
    left_among = partial(filter, place.is_lost)
    if place.address and place.size > 1:
        with _in_turn(settings.timeout):
            if place not in _met:
                _met[place] = _meet(place, settings.timeout, left_among)
        meeting = _met[place]
    return _join(meeting, key, place.rank, place.size, settings, left_among)


def join_at(
    address: str, rank: int, size: int, secret: bytes | None, settings: Settings
) -> Transport:
    from distops.transport.fabric import addresses
    from distops.transport.fabric.rendezvous import Rendezvous

    addresses.split(address)
    rendezvous = Rendezvous(address, rank, size, settings.timeout, secret)
    return _join_once(rendezvous.meet() if size > 1 else job.new_nonce(), rank, size, settings)


def join_in_store(meeting: "StoreMeeting", rank: int, size: int, settings: Settings) -> Transport:
    return _join_once(_conclude(meeting, size), rank, size, settings)


def _meet(place: job.Job, timeout: float, left_among: LeftAmong) -> "Meeting":
    from distops.transport.fabric import store
    from distops.transport.fabric.rendezvous import Rendezvous

    if place.meets_in_store or _has_pytorch_taken(place.address):
        served = store.served_at(place.address, timeout)
        return _conclude(store.StoreMeeting(served, place.rank, place.size, timeout), place.size)
    where = place.address, place.rank, place.size
    return Rendezvous(*where, timeout, None, left_among, job.made_by_variables()).meet()


def _has_pytorch_taken(address: str) -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return False
    store = dist.distributed_c10d._get_default_store()._underlying_non_prefix_store
    return address.endswith(f":{getattr(store, 'port', '')}")


def _conclude(meeting: "StoreMeeting", size: int) -> "Meeting":
    if meeting.elsewhere:
        return meeting.connect()
    if size > job.MAX_RANKS:
        meeting.dismiss()
    return meeting.key


def _join_once(meeting: "Meeting", rank: int, size: int, settings: Settings) -> Transport:
    """Its connections end with the last communicator that uses them."""
    try:
        return _join(meeting, "", rank, size, settings, none_left)
    finally:
        if not isinstance(meeting, str):
            meeting.release()


def _join(
    meeting: "Meeting",
    key: str,
    rank: int,
    size: int,
    settings: Settings,
    left_among: LeftAmong,
) -> Transport:
    if not isinstance(meeting, str):
        from distops.transport.hosts import joining

        shutdown.guard_fabric()
        return joining.join(meeting, f"job{key}", *settings, left_among)
    job.check_ranks_on_host(size)
    shared = SharedMemory.join(Bootstrap(meeting + key, rank, size, settings.timeout, left_among))
    try:
        agree_on_settings(partial(share, shared), settings.transport, settings.exact_order)
    except BaseException:
        shared.close()
        raise
    return shared


@contextmanager
def _in_turn(timeout: float) -> Iterator[None]:
    start = time.monotonic()
    while not _meeting.acquire(timeout=_TICK_SECONDS):
        if time.monotonic() > start + timeout:
            raise failures.timed_out([], timeout)
        watch.tick_since(start, timeout)
    try:
        yield
    finally:
        _meeting.release()


def _after_fork() -> None:
    global _meeting
    _meeting = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
