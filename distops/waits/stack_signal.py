"""The stacks of a rank that cannot answer: it holds the GIL in C code, or has not joined.

faulthandler writes them on a signal, to a memfd whose name gives the thread to send that to. Once a
rank has joined, it is the monitor's, so that no call of the program's is interrupted.
launcher/startup/sitecustomize.py arranges the same for the time before.
"""

import faulthandler
import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

SIGNAL = signal.SIGRTMAX - 3

_NAME = "distops-stacks-"
_WRITE_SECONDS = 0.05


def listen(thread: int) -> int:
    from distops._core import new_memfd

    descriptor = new_memfd(f"{_NAME}{thread}")
    faulthandler.register(SIGNAL, descriptor)
    return descriptor


def stop(descriptor: int) -> None:
    faulthandler.unregister(SIGNAL)
    os.close(descriptor)


def listener(pid: int) -> tuple[int, Path] | None:
    """Return the thread of `pid` that takes the signal, and the file that it writes."""
    found = {}
    with suppress(OSError):  # it has ended, or is another user's
        for file in Path(f"/proc/{pid}/fd").iterdir():
            name = re.search(rf"{_NAME}(\d+)", os.path.realpath(file))
            if name and os.path.exists(f"/proc/{pid}/task/{name[1]}"):  # or a fork inherited it
                found[int(name[1])] = file
    return max(found.items(), key=lambda each: each[0] != pid, default=None)


def ask(pids: Iterable[int]) -> dict[int, str]:
    """Return what faulthandler writes in each process, of those where that is safe."""
    import ctypes

    files = {}
    for pid in pids:
        with suppress(OSError):
            if (found := listener(pid)) and _is_safe(pid, found[0]):
                files[pid] = found[1], found[1].stat().st_size
                ctypes.CDLL(None).tgkill(pid, found[0], SIGNAL)
    time.sleep(_WRITE_SECONDS * bool(files))
    dumps = {}
    for pid, (file, start) in files.items():
        with suppress(OSError):
            dumps[pid] = file.read_text()[start:]
    return dumps


def _is_safe(pid: int, thread: int) -> bool:
    """Frames that change as they are read could crash it. A monitor sleeps if it lacks the GIL."""
    status = Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace")
    fields = dict(re.findall(r"^(\w+):\s*(\w+)", status, re.MULTILINE))
    return fields["State"] in "SD" and bool(int(fields["SigCgt"], 16) >> SIGNAL - 1 & 1)
