"""The end of a process: submitted calls finish, or the peers hear at once that they will not."""

import atexit
import math
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache
from types import TracebackType
from typing import NoReturn, Protocol, TypeVar
from weakref import WeakSet

from distops import _core, exit_status, job
from distops.comm.timeouts import default_timeout
from distops.errors import BROKEN
from distops.transport.contract import Transport
from distops.transport.mpi import contexts, finalize, library


class _Closable(Protocol):
    _key: str

    @property
    def timeout(self) -> float: ...

    def _drop(self, gpu_seconds: float = ...) -> None: ...

    def _has_used_gpus(self) -> bool: ...

    def _finish_gpu_work(self) -> None: ...

    def _has_unfinished(self) -> bool: ...

    def _finish_for_exit(self) -> bool: ...

    def _forget_submitted(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)

HASTY_SECONDS = 0.5  # that a failing rank gives its GPU work, since its peers must hear within 1 s

enrolled: WeakSet[_Closable] = WeakSet()
last_calls: list[Callable[[], None]] = []  # of a program that ends well, after its exit handlers
_close_fabric: Callable[[], None] | None = None


def enrol(comm: _Closable) -> None:
    """Close `comm` on an uncaught exception, which other threads may keep from ending the rank."""
    enrolled.add(comm)
    _hook_exceptions()


def in_closing_order(comms: Iterable[_C]) -> list[_C]:
    """Destroying NCCL's communicators is collective, so all ranks go in the same order."""
    return sorted(comms, key=lambda comm: comm._key)


def close_all(gpu_seconds: float = HASTY_SECONDS) -> None:
    for comm in in_closing_order(enrolled):
        comm._drop(gpu_seconds)


def finish_submitted() -> None:
    """Wait for all submitted calls and GPU work, and raise an error that nobody has read."""
    # A callback may submit to a communicator that had nothing left.
    while any(comm._finish_for_exit() for comm in list(enrolled)):
        pass
    raise_unread(None)
    for comm in list(enrolled):
        comm._finish_gpu_work()


def raise_unread(comm: _core.Communicator | None) -> None:
    """Raise the first error of `comm`'s, or of any, that the program has not been given."""
    errors = []
    for request, owner in list(_core.unread_failures.items()):
        if comm in (None, owner):
            del _core.unread_failures[request]
            error = request._error
            if error is not None and not (owner._has_given_failure and isinstance(error, BROKEN)):
                errors.append(error)
    if errors:
        others = f" {len(errors) - 1} more failed unread." * (len(errors) > 1)
        errors[0].add_note(f"This is the error of a submitted call, which nobody read.{others}")
        raise errors[0]


class _AfterAllHandlers:
    """Exit handlers may submit too. `atexit` lets go of their arguments once all have run."""

    def __del__(self) -> None:
        _finish_or_fail(last_calls)
        if _close_fabric:
            close_all(math.inf)
            _close_fabric()


@cache
def guard_fabric() -> None:
    """Say goodbye at exit. A far peer that is still receiving would take it for a death."""
    global _close_fabric
    from distops.transport.fabric.control import close_all

    _close_fabric = close_all
    finish_at_exit()


@cache
def finish_at_exit() -> None:
    exit_status.watch()
    atexit.register(lambda _: _finish_or_fail(), _AfterAllHandlers())


def _finish_or_fail(first: Iterable[Callable[[], None]] = ()) -> None:
    try:
        if exit_status.code() == 0:
            for call in first:
                call()
            finish_submitted()
    except BaseException as error:
        import traceback

        traceback.print_exception(error)
        exit_status.fail()
        _core.exit_after_python(1)
    for comm in list(enrolled):
        if comm._has_unfinished():
            comm._drop()


def _after_fork() -> None:
    _core.unread_failures.clear()
    for comm in enrolled:
        comm._forget_submitted()


os.register_at_fork(after_in_child=_after_fork)


@atexit.register
def _close_gpu_users() -> None:
    """Or peers whose GPU work is unfinished would take this exit for a death."""
    if any(comm._has_used_gpus() for comm in list(enrolled)):
        _finish_or_fail()
    for comm in in_closing_order(enrolled):
        if comm._has_used_gpus():
            comm._drop(math.inf)


@cache
def guard_mpi() -> None:
    """See to it that this process's end, which waits in MPI_Finalize, leaves no peer waiting."""

    def close() -> None:
        if library.is_running():
            _finish_or_fail(last_calls)
            timeout = max((comm.timeout for comm in enrolled), default=default_timeout())
            finalize.meet_at_the_end(contexts.retire_all, timeout)
            close_all(math.inf)

    def before_finalize(*_: object) -> None:
        close()
        if library.is_running():
            if library.has_failed():
                finalize.abort(1, with_notice=True)
            contexts.retire_all(lambda: False)

    mpi = library.load()
    _hook_exceptions()
    finalize.watch()
    atexit.register(close)  # later, so that it runs earlier
    # A program's own MPI.Finalize() begins by deleting this attribute.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=before_finalize), True)


def abort(code: int, transport: Transport | None) -> NoReturn:
    job.current().report_abort(code)
    if transport is not None:
        transport.fail(_core.Fault.ABORTED, [transport.rank])
    finalize.abort(code)


@cache
def _hook_exceptions() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        if error is exit_status.uncaught():  # a console or a GUI toolkit goes on
            close_all()
            finalize.after_uncaught_exception()

    sys.excepthook = hook
