"""The stacks of a rank that holds the GIL in C code, and so cannot answer a question.

faulthandler writes them to a memfd on a signal. Only the rank's monitor thread is sent it, so no
call of the program's is interrupted.
"""

import faulthandler
import fcntl
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

SIGNAL = signal.SIGRTMAX - 3

_NAME = "distops-stacks-"
_WRITE_SECONDS = 0.05


def listen(thread: int) -> int:
    from distops._core import new_memfd

    descriptor = new_memfd(f"{_NAME}{thread}")
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)  # so that a reader can empty it
    faulthandler.register(SIGNAL, descriptor)
    return descriptor


def stop(descriptor: int) -> None:
    faulthandler.unregister(SIGNAL)
    os.close(descriptor)


def ask(pids: list[int]) -> dict[int, str]:
    """Return what faulthandler writes in each process. Threads that run would make that unsafe."""
    import ctypes

    files = {}
    for pid in pids:
        with suppress(OSError):  # it has ended
            caught = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
            for file in (
                Path(f"/proc/{pid}/fd").iterdir() if int(caught[0], 16) >> SIGNAL - 1 & 1 else ()
            ):
                if thread := re.search(rf"{_NAME}(\d+)", os.path.realpath(file)):
                    os.truncate(file, 0)
                    ctypes.CDLL(None).tgkill(pid, int(thread[1]), SIGNAL)
                    files[pid] = file
    time.sleep(_WRITE_SECONDS * bool(files))
    dumps = {}
    for pid, file in files.items():
        with suppress(OSError):
            dumps[pid] = file.read_text()
    return dumps
