"""A rank's Python stack and last traceback, which `startup/sitecustomize.py` sends down a pipe.

A traceback stands between two NULs. Everything else is written by `faulthandler`.
"""

import os
import signal
from collections.abc import Mapping

DESCRIPTOR = 4  # where a rank finds its end
STACK_SIGNAL = signal.SIGURG  # ignored by default, so it cannot kill a rank that has no handler

_STARTUP = os.path.abspath(os.path.join(__file__, "..", "startup"))  # as sys.path will spell it
_READ_BYTES = 1 << 16


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make a rank write notes. It removes them as it starts."""
    path = os.pathsep.join(filter(None, [_STARTUP, environment.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "DISTOPS_NOTES": f"{DESCRIPTOR} {STACK_SIGNAL:d}"}


class NotePipe:
    def __init__(self, rank: int, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.rank = rank
        self.ended = False
        self.dump = ""  # the stacks written since the launcher last asked, or in a crash
        self._descriptor = descriptor
        self._unread = bytearray()

    def read(self) -> list[str]:
        """Add to `dump`, and return the tracebacks that have arrived whole."""
        try:
            while chunk := os.read(self._descriptor, _READ_BYTES):
                self._unread += chunk
            self.ended = True
        except BlockingIOError:
            pass
        parts = self._unread.split(b"\0")
        self._unread = bytearray(b"\0") + parts.pop() if len(parts) % 2 == 0 else bytearray()
        texts = [part.decode(errors="replace") for part in parts]
        self.dump += "".join(texts[::2])
        return texts[1::2]
