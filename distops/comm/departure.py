"""Leaving a job abruptly, so that the peers hear of it at once."""

import atexit
import math
import os
import sys
from contextlib import suppress
from functools import cache
from types import TracebackType
from typing import NoReturn, Protocol
from weakref import WeakSet

from distops import job
from distops.transport import mpi_library, mpi_post
from distops.transport.contract import Transport


class _Closable(Protocol):
    def _drop(self, gpu_seconds: float = ...) -> None: ...

    def _has_used_gpus(self) -> bool: ...


_GRACE_SECONDS = 1.0  # for the peers to raise and clean up
HASTY_SECONDS = 0.5  # that a failing rank gives its GPU work, since its peers must hear within 1 s

enrolled: WeakSet[_Closable] = WeakSet()


def enrol(comm: _Closable) -> None:
    """Close `comm` on an uncaught exception, which other threads may keep from ending the rank."""
    enrolled.add(comm)
    _hook_exceptions()


def close_all(gpu_seconds: float = HASTY_SECONDS) -> None:
    for comm in list(enrolled):
        comm._drop(gpu_seconds)


@atexit.register
def _close_gpu_users() -> None:
    """Or peers whose GPU work is unfinished would take this exit for a death."""
    for comm in list(enrolled):
        if comm._has_used_gpus():
            comm._drop(math.inf)


@cache
def guard_mpi() -> None:
    """See to it that this process's end, which waits in MPI_Finalize, leaves no peer waiting."""
    _hook_exceptions()
    mpi = mpi_library.load()

    def leave(*_: object) -> None:
        if mpi_library.is_running():
            close_all(math.inf)
            if mpi_library.has_failed():
                _end_mpi_job(1, _GRACE_SECONDS)
            mpi_post.drain()

    atexit.register(leave)
    # A program's own MPI.Finalize() begins by deleting this attribute.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=leave), True)


def abort(code: int, transport: Transport | None) -> NoReturn:
    _flush()
    job.current().report_abort(code)
    if transport is not None:
        transport.abandon(aborting=True)
    _end_mpi_job(code, 0)
    os._exit(code)


def _end_mpi_job(code: int, grace: float) -> None:
    if mpi_library.is_running():
        _flush()
        mpi_library.abort(code, grace)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # nothing may keep the job from ending
            stream.flush()


@cache
def _hook_exceptions() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        if not hasattr(sys, "ps1") and not sys.flags.inspect:  # at a prompt, work goes on
            close_all()
            _end_mpi_job(1, _GRACE_SECONDS)

    sys.excepthook = hook
