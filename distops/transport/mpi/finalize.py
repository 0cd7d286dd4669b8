"""How a process that has started MPI ends: MPI_Finalize waits for every rank, which may never come.

Under our launcher the rank says how it is ending, and the launcher stops the job. Under a bare
mpiexec only MPI_Abort can. Either way Python first ends as usual, so files are flushed.

A program that uses only mpi4py loads this too, so it imports the core only when it must.
"""

import atexit
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.util import find_spec
from typing import Any, NoReturn

from distops import exit_status, job, mpi4py_alias
from distops.transport.mpi import library

_NOTICE_SECONDS = 1.0  # for the peers to hear why the job ends, and clean up
_THREADS_SECONDS = 2.0  # that other threads may keep a process whose main one has raised
_ABORT_SECONDS = 5.0  # MPI_Abort itself hangs when a link is down

# Waits for all ranks until its argument gives True, and tells whether they came.
Gather = Callable[[Callable[[], bool]], bool]

_gather: Gather | None = None
_timeout = math.inf
_is_watching = False
_is_forked = False  # MPI is the parent's


def watch(at_exit: Callable[[Callable[[], None]], object] = atexit.register) -> None:
    """See to this process's end, once. The later `at_exit` runs its handler, the better."""
    global _is_watching
    if not _is_watching:
        _is_watching = True
        exit_status.watch()
        os.register_at_fork(after_in_child=_note_fork)
        at_exit(_finish)


def watch_import(name: str, at_exit: Callable[[Callable[[], None]], object]) -> Any:
    """As `watch`, and return a spec of mpi4py's MPI that tells the launcher when MPI starts.

    Open MPI's mpiexec misses a rank that exits before another starts MPI.
    """
    watch(at_exit)
    if _starts_on_import():
        job.current().report_starting_mpi()
        return None
    spec: Any = find_spec(name)
    if spec is None:  # the import is about to say so
        return None
    execute = spec.loader.exec_module

    def reporting(start: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start)
        def call(*arguments: Any, **options: Any) -> Any:
            job.current().report_starting_mpi()
            return start(*arguments, **options)

        return call

    def exec_module(mpi: Any) -> None:
        execute(mpi)
        mpi.Init, mpi.Init_thread = reporting(mpi.Init), reporting(mpi.Init_thread)

    spec.loader.exec_module = exec_module
    return spec


def _starts_on_import() -> bool:
    wish = os.environ.get("MPI4PY_RC_INITIALIZE", sys.modules["mpi4py"].rc.initialize)
    return str(wish).lower() in ("true", "yes", "on", "y", "1")


def meet_at_the_end(gather: Gather, timeout: float) -> None:
    """Call `gather` before MPI is finalised. A rank that fails waits at most `timeout` seconds."""
    global _gather, _timeout
    _gather, _timeout = gather, timeout


def after_uncaught_exception() -> None:
    """See to it that the program's other threads do not keep the job waiting."""
    if _running() and not _is_forked and not _is_supervised():
        timer = threading.Timer(_THREADS_SECONDS, abort, [1])
        timer.daemon = True
        timer.start()


def abort(code: int, *, with_notice: bool = False) -> NoReturn:
    """Exit at once, and end the job."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # nothing may keep the job from ending
            stream.flush()
    try:
        if (mpi := _running()) and not _is_forked:
            if with_notice:
                _give_notice(mpi)
            if not _is_supervised():
                _prepare_abort(code)
                mpi.COMM_WORLD.Abort(code)
    finally:
        os._exit(code)


def _running() -> Any:
    mpi = mpi4py_alias.real_mpi()
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _is_supervised() -> bool:
    place = job.launched()
    return place is not None and place.has_liveness_sockets and place.under_mpi


def _note_fork() -> None:
    global _is_forked
    _is_forked = _running() is not None


def _finish() -> None:
    if not (mpi := _running()):
        return
    code = exit_status.code()
    if _is_forked:
        _skip_finalize(code)
        return
    has_failed = library.has_failed()
    code = code or int(has_failed)
    if _is_supervised():
        job.current().report_finishing(code)
        if has_failed:
            _give_notice(mpi)
        if has_failed or not _meet_unless_stopped():
            _skip_finalize(code)
    elif has_failed or exit_status.uncaught() or not _meet(_timeout if code else math.inf):
        _give_notice(mpi)
        _prepare_abort(code)
        library.abort_at_exit(code)


def _meet(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    return _gather is None or _gather(lambda: time.monotonic() > deadline)


def _meet_unless_stopped() -> bool:
    if _gather is None:
        return True
    signals: list[int] = []
    for sig in job.ENDING:
        signal.signal(sig, lambda number, _: signals.append(number))
    return _gather(lambda: bool(signals))


def _give_notice(mpi: Any) -> None:
    end = time.monotonic() + _NOTICE_SECONDS
    with suppress(Exception):
        while time.monotonic() < end:
            mpi.COMM_WORLD.Iprobe()  # drives the messages that are on their way out
            time.sleep(0.005)


def _prepare_abort(code: int) -> None:
    from distops._core import set_deadline, unlink_mpi_files

    unlink_mpi_files()
    set_deadline(_ABORT_SECONDS, code, "")


def _skip_finalize(code: int) -> None:
    from distops._core import exit_after_python

    exit_after_python(code)
