"""A rank's Python stack and last traceback, which `startup/sitecustomize.py` sends down a pipe.

An exception stands between two NULs, as JSON. Everything else is written by `faulthandler`.
"""

import os
import signal
from collections.abc import Mapping

from distops.launcher.events import Dumped, Event, Raised

DESCRIPTOR = 4  # where a rank finds its end
STACK_SIGNAL = signal.SIGURG  # ignored by default, so it cannot kill a rank that has no handler

_STARTUP = os.path.abspath(os.path.join(__file__, "..", "startup"))  # as sys.path will spell it
_READ_BYTES = 1 << 16


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make a rank write diagnostics. It removes them as it starts."""
    path = os.pathsep.join(filter(None, [_STARTUP, environment.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "DISTOPS_DIAGNOSTICS": f"{DESCRIPTOR} {STACK_SIGNAL:d}"}


class DiagnosticsPipe:
    def __init__(self, rank: int, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.ended = False
        self._rank = rank
        self._exception: bytearray | None = None  # while its second NUL is awaited

    def read(self) -> list[Event]:
        events: list[Event] = []
        try:
            while chunk := os.read(self.descriptor, _READ_BYTES):
                first, *rest = chunk.split(b"\0")
                events += self._take(first)
                for part in rest:
                    events += self._turn() + self._take(part)
            self.ended = True
        except BlockingIOError:
            pass
        return events

    def _take(self, part: bytes) -> list[Event]:
        if self._exception is not None:
            self._exception += part
        elif part:
            return [Dumped(self._rank, part.decode(errors="replace"))]
        return []

    def _turn(self) -> list[Event]:
        body, self._exception = self._exception, bytearray() if self._exception is None else None
        if body is None:
            return []
        import json  # a job that succeeds does without

        try:
            return [Raised(self._rank, *json.loads(body))]
        except (ValueError, TypeError):  # a stack came in its midst; the exit still tells
            return []
