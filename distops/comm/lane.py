"""A thread that runs jobs in order, and exists only while it has been busy lately."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache
from weakref import WeakSet

_LINGER_SECONDS = 1.0  # starting a thread costs as much as dozens of small collectives
# A rank that exits may have failed, and its peers must hear of that within a second.
_EXIT_SECONDS = 0.5

_started: "WeakSet[Lane]" = WeakSet()


class Lane:
    def __init__(self, name: str, on_busy: Callable[[int], None] = lambda thread: None) -> None:
        """`on_busy` is told the thread's identity while there are jobs, and then 0."""
        self._name, self._on_busy = name, on_busy
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], None]] = deque()  # the first is running
        self._thread: threading.Thread | None = None
        self._retired = False

    def add(self, job: Callable[[], None]) -> None:
        with self._changed:
            if self._thread is None or not self._thread.is_alive():
                self._jobs.clear()  # in a forked child, they are the parent's
                self._thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                self._thread.start()
                _started.add(self)
                _finish_at_exit()
            self._jobs.append(job)
            self._on_busy(self._thread.ident or 0)
            self._changed.notify_all()

    def add_once(self, job: Callable[[], None]) -> None:
        """Add `job`, unless one is queued already behind the one that is running."""
        with self._changed:
            if len(self._jobs) < 2:
                self.add(job)

    def is_busy(self) -> bool:
        """Return whether there are jobs that the calling thread could wait for."""
        thread = self._thread
        if not self._jobs or thread is None:
            return False
        return thread.is_alive() and thread is not threading.current_thread()

    def finish(self, timeout: float | None = None) -> None:
        if self.is_busy():
            with self._changed:
                self._changed.wait_for(lambda: not self._jobs, timeout)

    def retire(self) -> None:
        """End the thread as soon as it has no job."""
        self._retired = True
        if (thread := self._thread) and thread.is_alive():
            with self._changed:
                self._changed.notify_all()
            if not self._jobs:
                thread.join()

    def _work(self) -> None:
        while self._await_job():
            self._jobs[0]()
            with self._changed:
                # Told first: `is_busy` takes no lock, and freeing a job may release the GIL.
                if len(self._jobs) == 1:
                    self._on_busy(0)
                    self._changed.notify_all()
                self._jobs.popleft()

    def _await_job(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._retired, _LINGER_SECONDS)
            if not self._jobs:
                self._thread = None
            return bool(self._jobs)


@cache
def _finish_at_exit() -> None:
    @atexit.register
    def finish() -> None:
        end = time.monotonic() + _EXIT_SECONDS
        for lane in list(_started):
            lane.finish(end - time.monotonic())
