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
_HOLD_UP_SECONDS = 1.0  # after `give_way`, for which a reader may still hold up the ranks
_DRAIN_SECONDS = 2.0  # and for which it is waited for at the end


def start_helper(work: Callable[[], None]) -> threading.Thread:
    """Start a thread that leaves signals to the main one, whose waits they must end."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        (thread := threading.Thread(target=work, name="distops launcher", daemon=True)).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


class Writer:
    """A queue before `write`, whose first error is kept in `error`."""

    def __init__(self, write: Callable[[int, bytes], None]) -> None:
        self.error: Exception | None = None
        self.has_dropped = False
        self._write = write
        self._changed = threading.Condition()
        self._queue: deque[tuple[int, bytes] | None] = deque()  # the first is being written
        self._bytes = 0
        self._drop_from = math.inf
        self._drain_by = math.inf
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

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def give_way(self) -> None:
        """From now on a slow reader costs output, and not the time that ranks have to save."""
        self._drop_from = min(self._drop_from, time.monotonic() + _HOLD_UP_SECONDS)

    def put(self, stream: int, text: bytes, *, is_vital: bool = False) -> None:
        if self._bytes >= _QUEUE_BYTES and time.monotonic() >= self._drop_from and not is_vital:
            self.has_dropped = True
            return
        with self._changed:
            self._queue.append((stream, text))
            self._bytes += len(text) + _ENTRY_BYTES
            self._changed.notify_all()
        self._thread = self._thread or start_helper(self._work)

    def has_room(self) -> bool:
        return time.monotonic() >= self._drop_from or self._wait(lambda: self._bytes < _QUEUE_BYTES)

    def drain(self, chore: Callable[[], object] = lambda: None) -> None:
        """Wait until all is written, calling `chore` now and then."""
        while not self._wait(lambda: not self._queue) and time.monotonic() < self._drain_by:
            chore()
            if self._drop_from < math.inf:
                self._drain_by = min(self._drain_by, time.monotonic() + _DRAIN_SECONDS)
        self.has_dropped |= bool(self._queue)

    def _wait(self, is_done: Callable[[], bool]) -> bool:
        with self._changed:
            return self._changed.wait_for(is_done, RETRY_SECONDS)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
            if (entry := self._queue[0]) is None:
                return
            try:
                self._write(*entry)
            except Exception as error:
                self.error = self.error or error
            with self._changed:
                self._queue.popleft()
                self._bytes -= len(entry[1]) + _ENTRY_BYTES
                self._changed.notify_all()
