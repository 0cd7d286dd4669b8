"""The code that this process is about to exit with, for its exit handlers.

Python tells them nothing, and by the time that C's handlers hear it, mpi4py has waited in
MPI_Finalize. Wrapping `sys.exit` alone would miss `raise SystemExit`, so this watches for the one
reading of `SystemExit.code` that comes from no Python frame: the interpreter's own, as it exits.
tests/test_exit_status.py fails if a Python does otherwise.
"""

import ctypes
import gc
import signal
import sys
from functools import cache, wraps
from typing import NoReturn

_requested: int | None = None


@cache
def watch() -> None:
    member = vars(SystemExit)["code"]

    def read(error: SystemExit) -> object:
        global _requested
        code = member.__get__(error)
        if sys._getframe().f_back is None:
            _requested = code % 256 if isinstance(code, int) else int(code is not None)
        return code

    [attributes] = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, member.__set__, member.__delete__, member.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _make_exit_raise_an_instance()


def _make_exit_raise_an_instance() -> None:
    """Python 3.11's `sys.exit` raises a bare number, of which there is no `code` to read."""
    builtin = sys.exit

    @wraps(builtin)
    def exit(status: object = None, /) -> NoReturn:
        try:
            builtin(status)  # type: ignore[arg-type]
        except SystemExit as error:
            raise error

    for names in gc.get_referrers(builtin):  # sys, and whatever has imported it by name
        if isinstance(names, dict) and "__name__" in names:
            names |= {name: exit for name, value in list(names.items()) if value is builtin}


def uncaught() -> BaseException | None:
    """Return the exception that has ended the program, if one has."""
    trace = getattr(sys, "last_traceback", None)  # consoles and pytest set it too, further in
    is_at_a_prompt = hasattr(sys, "ps1") or sys.flags.inspect
    if trace is None or trace.tb_frame.f_back is not None or is_at_a_prompt:
        return None
    return sys.last_value


def fail() -> None:
    """An exit handler has found that the program failed after all."""
    global _requested
    _requested = 1


def code() -> int:
    if _requested is not None:
        return _requested
    if isinstance(error := uncaught(), KeyboardInterrupt):
        return 128 + signal.SIGINT
    return int(error is not None)
