"""Runs in each rank before its program, so that the launcher can learn where it is and why it died.

The launcher puts this folder first on PYTHONPATH. That, unlike a wrapper script, leaves the program
exactly as `python` would run it. `diagnostics.py` reads what is written here.
"""

from __future__ import annotations  # a wrapper may start an older Python

import atexit
import faulthandler
import io
import os
import stat
import sys
from types import TracebackType

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any
else:  # these two would slow every rank's start
    import _signal as signal

_KEPT_CHARACTERS = 1 << 18  # of each end of a traceback
_RANK_PID = os.getpid()
_SIZE = int(os.environ.get("DISTOPS_SIZE", 1))
_DIAGNOSTICS, _STACK_SIGNAL = map(int, os.environ.pop("DISTOPS_DIAGNOSTICS").split())


def _on_exception(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    # Consoles and GUI toolkits call the hook too, from within a program that goes on.
    is_inner = frames is not None and frames.tb_frame.f_back is not None
    is_the_end = getattr(sys, "last_value", None) is error and not is_inner
    was_sent = is_the_end and os.getpid() == _RANK_PID and _send(error)
    if not was_sent or sys.stderr is not sys.__stderr__:  # the program keeps a log of its own
        sys.__excepthook__(kind, error, frames)


def _send(error: BaseException) -> bool:
    stderr, sys.stderr = sys.stderr, (text := io.StringIO())
    sys.__excepthook__(type(error), error, error.__traceback__)
    sys.stderr = stderr
    errors = sys.modules.get("distops.errors")  # without it, no error is one of ours
    is_secondary = errors is not None and errors.is_secondary(error)
    try:
        import json

        report = text.getvalue()
        if alias := sys.modules.get("distops.mpi4py_alias"):
            report += alias.advice(report)
        if len(report) > 2 * _KEPT_CHARACTERS:
            report = f"{report[:_KEPT_CHARACTERS]}\n[cut]\n{report[-_KEPT_CHARACTERS:]}"
        body = json.dumps([report, type(error).__name__, is_secondary]).encode()
        # The program may have closed the descriptor, and its number may be a file's by now.
        if not _DIAGNOSTICS_PIPE or not os.path.samestat(os.fstat(_DIAGNOSTICS), _DIAGNOSTICS_PIPE):
            return False
        with open(_DIAGNOSTICS, "wb", closefd=False) as diagnostics:
            diagnostics.write(b"\0" + body + b"\0")
    except Exception:  # Python then prints it
        return False
    return True


def _step_aside() -> None:
    """Restore the import path, and run the `sitecustomize` that this one hid, if any."""
    folder = os.path.dirname(__file__)  # a wrapper may have put others before it
    if theirs := [
        each for each in os.environ.pop("PYTHONPATH").split(os.pathsep) if each != folder
    ]:
        os.environ["PYTHONPATH"] = os.pathsep.join(theirs)
    sys.path.remove(folder)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _find_diagnostics() -> os.stat_result | None:
    try:
        status = os.fstat(_DIAGNOSTICS)
    except OSError:  # a wrapper has closed it
        return None
    return status if stat.S_ISFIFO(status.st_mode) else None


def _complete_writes(raw: Any) -> None:
    """Unbuffered, Python drops the rest of a write that a signal cuts short."""
    once, view_of, length = raw.write, memoryview, len  # builtins are gone late in the exit

    def write(data: bytes) -> int:
        done, view = once(data), view_of(data).cast("B")
        while done is not None and done < length(view):
            done += once(view[done:])
        return done  # type: ignore[no-any-return]

    raw.write = write


class _MpiWatch:
    """Sees a program that uses MPI before it imports distops, or without."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "mpi4py.MPI":
            return None
        sys.meta_path.remove(self)
        try:
            from distops.transport.mpi import finalize
        except ImportError:  # a wrapper has started another Python
            return None
        return finalize.watch_import(name, _last_handlers.append)


class _LoneWorldWatch:
    """Sees the real mpi4py in a job without MPI. Ours is found before this is asked."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name != "mpi4py.MPI":
            return
        sys.meta_path = [each for each in sys.meta_path if each is not self]  # it is being iterated
        try:
            from distops.mpi4py_alias import explain_lone_worlds
        except ImportError:  # a wrapper has started another Python
            print("distops: this Python lacks distops, so COMM_WORLD has size 1", file=sys.stderr)
        else:
            print(f"distops: {explain_lone_worlds(_SIZE)}", file=sys.stderr)


def _at_the_very_end() -> None:
    # Python is about to drop their handlers, and they ask nothing of a rank that has finished.
    for sig in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(sig, signal.SIG_IGN)
    for handler in _last_handlers:
        handler()


_last_handlers: list[Any] = []
atexit.register(_at_the_very_end)
for _stream in (sys.stdout, sys.stderr):
    if isinstance(getattr(_stream, "buffer", None), io.FileIO):
        _complete_writes(_stream.buffer)
_DIAGNOSTICS_PIPE = _find_diagnostics()
if _DIAGNOSTICS_PIPE:
    os.set_inheritable(_DIAGNOSTICS, False)
    # These handlers are in C, so they work while the rank holds the GIL in C code.
    faulthandler.register(_STACK_SIGNAL, _DIAGNOSTICS)
try:
    _step_aside()
finally:
    # The end of a Python that a wrapper script runs need not be the rank's.
    if _DIAGNOSTICS_PIPE and os.getpgrp() == _RANK_PID:
        faulthandler.enable(_DIAGNOSTICS)
        sys.excepthook = _on_exception
    if os.environ.pop("DISTOPS_WATCH_MPI", None):
        sys.meta_path.insert(0, _MpiWatch())
    elif _SIZE > 1 and os.environ.get("DISTOPS_RANK") == "0":
        sys.meta_path.insert(0, _LoneWorldWatch())
