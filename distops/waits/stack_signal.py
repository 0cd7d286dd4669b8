"""The stacks of a rank that holds the GIL in C code, and so cannot answer a question.

faulthandler writes them on a signal, to a memfd whose name gives the monitor thread. Only that
thread is sent the signal, so no call of the program's is interrupted. It reads the frames without
the GIL, which would crash a rank in which they change.
"""

import faulthandler
import os
import re
import signal
import struct
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

SIGNAL = signal.SIGRTMAX - 3

_NAME = "distops-stacks-"
# The file begins with when the monitor last had the GIL. Its own times would also move with the
# stacks that another onlooker has asked for.
_LAST_GIL = struct.Struct("d")
_WATCH_SECONDS, _WRITE_SECONDS = 0.3, 0.05
_LOOK_SECONDS = 0.002  # between looks at a monitor, which wakes every few to ask for the GIL
_CROWDED_SECONDS = 1.0  # that a monitor may wait for a core
_STRAY_TICKS = 1  # of the clock, which threads that wait for the GIL may use meanwhile


def listen(thread: int) -> int:
    from distops._core import new_memfd

    descriptor = new_memfd(f"{_NAME}{thread}")
    os.write(descriptor, _LAST_GIL.pack(time.time()))
    faulthandler.register(SIGNAL, descriptor)
    return descriptor


def stop(descriptor: int) -> None:
    faulthandler.unregister(SIGNAL)
    os.close(descriptor)


def note_gil(descriptor: int) -> None:
    """The monitor has got the GIL, which shows that Python runs."""
    with suppress(OSError):
        os.pwrite(descriptor, _LAST_GIL.pack(time.time()), 0)


def ask(pids: Iterable[int], silent_seconds: float) -> dict[int, str]:
    """Return what faulthandler writes in each process, of those in which no Python runs."""
    since = time.time() - silent_seconds - _WRITE_SECONDS
    before, files = {pid: _ticks(pid) for pid in pids}, {}
    dumps: dict[int, str] = {}
    time.sleep(_WATCH_SECONDS * bool(before))
    for pid in before:
        with suppress(OSError):  # it has ended
            for file in Path(f"/proc/{pid}/fd").iterdir():
                if not (name := re.search(rf"{_NAME}(\d+)", os.path.realpath(file))):
                    continue
                if _is_held(pid, name[1], before[pid]) and _last_gil(file) < since:
                    files[pid] = file, file.stat().st_size
                    os.kill(int(name[1]), SIGNAL)  # Linux gives it to the thread that is named
    deadline, settled = time.monotonic() + _CROWDED_SECONDS, not files
    while not settled and time.monotonic() < deadline:
        time.sleep(_WRITE_SECONDS)
        earlier = dumps.copy()
        for pid, (file, start) in files.items():
            with suppress(OSError):
                dumps[pid] = file.read_bytes()[start:].decode()
        settled = dumps == earlier and all(dumps.values())
    return dumps


def _last_gil(file: Path) -> float:
    with file.open("rb") as opened:
        header = opened.read(_LAST_GIL.size)
    return _LAST_GIL.unpack(header)[0] if header else time.time()  # it is just being made


def _ticks(pid: int) -> Counter[str]:
    """Return the processor time of each thread."""
    ticks: Counter[str] = Counter()
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            fields = (thread / "stat").read_bytes().rpartition(b") ")[2].split()
            ticks[thread.name] = int(fields[11]) + int(fields[12])
    return ticks


def _is_held(pid: int, monitor: str, before: Counter[str]) -> bool:
    """Tell the GIL's being held from its passing between threads that keep the monitor out."""
    used = _ticks(pid) - before
    others = used.total() - max(used.values(), default=0)
    deadline = time.monotonic() + _CROWDED_SECONDS
    while others <= _STRAY_TICKS and time.monotonic() < deadline:
        status = Path(f"/proc/{pid}/task/{monitor}/status").read_text(errors="replace")
        fields = dict(re.findall(r"^(\w+):\s*(\w+)", status, re.MULTILINE))
        if fields["State"] == "S":  # so it lacks the GIL, and not a core
            return bool(int(fields["SigCgt"], 16) >> SIGNAL - 1 & 1)
        if fields["State"] in "Tt":
            break
        time.sleep(_LOOK_SECONDS)
    return False
