"""Writing the ranks' output in a thread, so that a stalled reader cannot stall the launcher."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Self

RETRY_SECONDS = 0.02  # between looks for room

_QUEUE_BYTES = 1 << 20
_ENTRY_BYTES = 128  # that an entry of the queue takes beside its text
_STALL_SECONDS = 2.0  # for one write, after which a lossy writer gives its reader up


def start_helper(work: Callable[[], None]) -> threading.Thread:
    """Start a thread that leaves signals to the main one, whose waits they must end."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        (thread := threading.Thread(target=work, name="distops launcher", daemon=True)).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


class Writer:
    """A queue before `write`, whose first error comes back from `has_room` and `drain`.

    Once `is_lossy`, errors and a stalled reader cost only the output.
    """

    def __init__(self, write: Callable[[int, bytes], None]) -> None:
        self.is_lossy = False
        self.has_dropped = False
        self._write = write
        self._changed = threading.Condition()
        self._queue: deque[tuple[int, bytes] | None] = deque()  # the first is being written
        self._bytes = 0
        self._writing_since = math.inf
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.drain()
        finally:
            with self._changed:
                is_idle = not self._queue
                self._queue.append(None)
                self._changed.notify_all()
            if self._thread and is_idle:
                self._thread.join()

    def put(self, stream: int, text: bytes) -> None:
        if self._bytes >= _QUEUE_BYTES and self._is_given_up():
            self.has_dropped = True
            return
        with self._changed:
            self._queue.append((stream, text))
            self._bytes += len(text) + _ENTRY_BYTES
            self._changed.notify_all()
        self._thread = self._thread or start_helper(self._work)

    def has_room(self) -> bool:
        return self._wait(lambda: self._bytes < _QUEUE_BYTES)

    def drain(self, chore: Callable[[], None] = lambda: None) -> None:
        """Wait until all is written, calling `chore` now and then."""
        while not self._wait(lambda: not self._queue):
            chore()
        self.has_dropped |= bool(self._queue)

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        with self._changed:
            done = self._is_given_up() or self._changed.wait_for(is_done, RETRY_SECONDS)
        if self._error and not self.is_lossy:
            raise self._error
        return done

    def _is_given_up(self) -> bool:
        return self.is_lossy and time.monotonic() - self._writing_since > _STALL_SECONDS

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
            if (entry := self._queue[0]) is None:
                return
            self._writing_since = time.monotonic()
            try:
                self._write(*entry)
            except Exception as error:
                self._error = self._error or error
            self._writing_since = math.inf
            with self._changed:
                self._queue.popleft()
                self._bytes -= len(entry[1]) + _ENTRY_BYTES
                self._changed.notify_all()
