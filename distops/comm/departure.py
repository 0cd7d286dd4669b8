"""Leaving a job abruptly, so that the peers hear of it at once."""

import os
import sys
from contextlib import suppress
from functools import cache
from types import TracebackType
from typing import NoReturn, Protocol
from weakref import WeakSet

from distops import job
from distops.transport.contract import Transport


class _Closable(Protocol):
    def close(self) -> None: ...


enrolled: WeakSet[_Closable] = WeakSet()


def enrol(comm: _Closable) -> None:
    """Close `comm` on an uncaught exception, which other threads may keep from ending the rank."""
    enrolled.add(comm)
    _hook_exceptions()


def close_all() -> None:
    for comm in list(enrolled):
        comm.close()


def abort(code: int, transport: Transport | None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # nothing may keep the job from ending
            stream.flush()
    job.current().report_abort(code)
    if transport is not None:
        transport.abandon(aborting=True)
    os._exit(code)


@cache
def _hook_exceptions() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        if not hasattr(sys, "ps1") and not sys.flags.inspect:  # at a prompt, work goes on
            close_all()

    sys.excepthook = hook
