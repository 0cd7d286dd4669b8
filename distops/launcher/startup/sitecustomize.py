"""Runs in each rank before its program, so that the launcher can learn where it is and why it died.

The launcher puts this folder first on PYTHONPATH. That, unlike a wrapper script, leaves the program
exactly as `python` would run it. `notes.py` reads what is written here.
"""

import faulthandler
import io
import os
import sys
from types import TracebackType

_RANK_PID = os.getpid()
_NOTES, _STACK_SIGNAL = map(int, os.environ.pop("DISTOPS_NOTES").split())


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
    body = text.getvalue().replace("\0", r"\0").encode(errors="backslashreplace")
    try:
        # The program may have closed the descriptor, and its number may be a file's by now.
        if not os.path.samestat(os.fstat(_NOTES), _NOTES_PIPE):
            return False
        with open(_NOTES, "wb", closefd=False) as notes:
            notes.write(b"\0" + body + b"\0")
    except OSError:
        return False
    return True


def _step_aside() -> None:
    """Restore the import path, and run the `sitecustomize` that this one hid, if any."""
    folder, _, theirs = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if theirs:
        os.environ["PYTHONPATH"] = theirs
    sys.path.remove(folder)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_NOTES_PIPE = os.fstat(_NOTES)
os.set_inheritable(_NOTES, False)
# These handlers are in C, so they work while the rank holds the GIL in C code.
faulthandler.enable(_NOTES)
faulthandler.register(_STACK_SIGNAL, _NOTES)
try:
    _step_aside()
finally:
    sys.excepthook = _on_exception
