"""Joining the job, and leaving it.

Importing the module must wait for no peer, and yet a rank that computes must not keep two others
from talking. So a thread joins, from the import on.
"""

import math
import os
import threading
import warnings
from copy import copy

from distops import job
from distops.comm import extension
from distops.comm import world as native_world
from distops.comm.blame import attribute
from distops.comm.communicator import Communicator
from distops.comm.timeouts import default_timeout
from distops.errors import CollectiveTimeout, DeadlockError, DistopsError
from distops.MPI.errors import retype
from distops.transport.alone import Alone
from distops.waits import own, watch


class _Join:
    def __init__(self) -> None:
        self._comm: Communicator | None = None
        self._error: BaseException | None = None
        self._timeout = math.inf
        self._thread: threading.Thread | None = None
        try:
            self._timeout, place = default_timeout(), job.current()
            self._finish = native_world.prepare_join("MPI.Init", self._timeout)
        except Exception as error:  # it is for the first call that needs a peer
            self._error = error
            return
        if place.under_mpi or place.size == 1:  # MPI must start in the thread that will end it
            self._run()
        else:
            self._thread = own.LibraryThread(target=self._run, name="distops join", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        try:
            self._comm = self._finish(math.inf)
            extension.serve(self._comm, retype)
        except Exception as error:
            self._error = error

    def wait(self) -> Communicator:
        if self._thread and not watch.follow_join(self._thread, self._timeout):
            raise CollectiveTimeout(
                f"not every rank has imported mpi4py.MPI within {self._timeout:g} s. Import it on "
                "all ranks, or raise DISTOPS_TIMEOUT."
            )
        if self._comm is None:
            raise copy(self._error) or DistopsError("joining the job was interrupted.")
        return self._comm


_lock = threading.Lock()
_join: _Join | None = None


def start() -> _Join:
    global _join
    with _lock:
        _join = _join or _Join()
        return _join


def everyone(call: str) -> Communicator:
    try:
        return start().wait()
    except Exception as error:
        place = job.current()
        attribute(error, call, place.rank, range(place.size))
        retype(error)
        raise


def alone(rank: int) -> Communicator:
    return Communicator(Alone(default_timeout()), [rank])


def leave() -> None:
    """Let the messages that are on their way leave, and drop all other requests."""
    if _join:  # the others cannot join without this rank
        try:
            _join.wait()
        except DeadlockError:  # the other ranks are given it too
            pass
        except CollectiveTimeout as error:
            warnings.warn(f"at the program's end: {error}", RuntimeWarning, stacklevel=1)
        except Exception:  # a rank that has left without the import needs no other
            pass
    for comm in extension.served():
        extension.finish_submitted(comm)
    for comm in extension.served():
        extension.drop(comm)


def _after_fork() -> None:
    global _lock, _join
    _lock, _join = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)
