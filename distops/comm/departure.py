"""Leaving a job abruptly, so that the peers hear of it at once."""

import atexit
import math
import sys
from functools import cache
from types import TracebackType
from typing import NoReturn, Protocol
from weakref import WeakSet

from distops import exit_status, job
from distops.comm.timeouts import default_timeout
from distops.transport import mpi_context, mpi_exit, mpi_library
from distops.transport.contract import Transport


class _Closable(Protocol):
    @property
    def timeout(self) -> float: ...

    def _drop(self, gpu_seconds: float = ...) -> None: ...

    def _has_used_gpus(self) -> bool: ...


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

    def close() -> None:
        if mpi_library.is_running():
            timeout = max((comm.timeout for comm in enrolled), default=default_timeout())
            mpi_exit.meet_at_the_end(mpi_context.retire_all, timeout)
            close_all(math.inf)

    def before_finalize(*_: object) -> None:
        close()
        if mpi_library.is_running():
            if mpi_library.has_failed():
                mpi_exit.abort(1, with_notice=True)
            mpi_context.retire_all(lambda: False)

    mpi = mpi_library.load()
    _hook_exceptions()
    mpi_exit.watch()
    atexit.register(close)  # later, so that it runs earlier
    # A program's own MPI.Finalize() begins by deleting this attribute.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=before_finalize), True)


def abort(code: int, transport: Transport | None) -> NoReturn:
    job.current().report_abort(code)
    if transport is not None:
        transport.abandon(aborting=True)
    mpi_exit.abort(code)


@cache
def _hook_exceptions() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        if error is exit_status.uncaught():  # a console or a GUI toolkit goes on
            close_all()
            mpi_exit.after_uncaught_exception()

    sys.excepthook = hook
