"""A thread that runs jobs in order, and exists only while it has been busy lately."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from weakref import WeakSet

_LINGER_SECONDS = 1.0  # starting a thread costs as much as dozens of small collectives
# A rank that exits may have failed, and its peers must hear of that within a second.
_EXIT_SECONDS = 0.5

_started: "WeakSet[Lane]" = WeakSet()
_pairing = threading.Lock()  # two lanes that held two jobs in opposite orders would deadlock


class _Loan:
    """A place in one lane's order, which is kept for a job that another lane runs."""

    def __init__(self, borrower: "Lane") -> None:
        self.borrower, self.over = borrower, threading.Event()

    def __call__(self) -> None:
        self.over.wait()


class Lane:
    def __init__(self, name: str, on_busy: Callable[[int], None] = lambda thread: None) -> None:
        """`on_busy` is told whose turn it is while there are jobs, by thread, and then 0."""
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
            if len(self._jobs) == 1:
                self._on_busy(self._thread.ident or 0)
            self._changed.notify_all()

    def add_in_order_of(self, lender: "Lane", job: Callable[[Callable[[], None]], None]) -> None:
        """Add a job that has a place in `lender` too, until it calls its argument.

        Its turn there has come when `lender.finish()` returns to it.
        """
        loan = _Loan(self)

        def give_back() -> None:
            with lender._changed:
                if lender._thread and lender._is_lent_to_caller():
                    lender._on_busy(lender._thread.ident or 0)
                loan.over.set()

        with _pairing:
            try:
                lender.add(loan)
                self.add(partial(job, give_back))
            except BaseException:
                loan.over.set()
                raise

    def add_once(self, job: Callable[[], None]) -> None:
        """Add `job`, unless one is queued already behind the one that is running."""
        with self._changed:
            if len(self._jobs) < 2:
                self.add(job)

    def is_busy(self) -> bool:
        """Return whether there are jobs that the calling thread could wait for."""
        return self._works_elsewhere() and not self._is_lent_to_caller()

    def finish(self, timeout: float | None = None) -> None:
        if self._works_elsewhere():
            with self._changed:
                self._changed.wait_for(lambda: not self._jobs or self._is_lent_to_caller(), timeout)
                if self._is_lent_to_caller():
                    self._on_busy(threading.get_ident())

    def retire(self) -> None:
        """End the thread as soon as it has no job."""
        self._retired = True
        if (thread := self._thread) and thread.is_alive():
            with self._changed:
                self._changed.notify_all()
            if not self._jobs:
                thread.join()

    def _works_elsewhere(self) -> bool:
        thread = self._thread
        if not self._jobs or thread is None:
            return False
        return thread.is_alive() and thread is not threading.current_thread()

    def _is_lent_to_caller(self) -> bool:
        with self._changed:
            job = self._jobs[0] if self._jobs else None
            if not isinstance(job, _Loan) or job.over.is_set():
                return False
            return job.borrower._thread is threading.current_thread()

    def _work(self) -> None:
        while self._await_job():
            self._jobs[0]()
            with self._changed:
                # Told first: `is_busy` may take no lock, and freeing a job may release the GIL.
                is_last = len(self._jobs) == 1
                self._on_busy(0 if is_last else threading.get_ident())
                if is_last or isinstance(self._jobs[1], _Loan):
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
