"""A communicator's unfinished GPU work, and the thread that asks CUDA how far it has come."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from distops import cuda
from distops.transport.gpu import driver
from distops.waits.own import LibraryThread

LOOK_SECONDS = 0.02
LINGER_SECONDS = 1.0  # with no work, before a thread ends


class _Work(NamedTuple):
    event: Any
    device: int
    peers: Sequence[int]  # that its NCCL kernel waits for
    keep: object


class Pending:
    def __init__(self, check_nccl: Callable[[], None]) -> None:
        self.error: Exception | None = None  # the first that CUDA or NCCL has reported
        self.moved_at = 0.0  # when work last finished, or was added to none
        self.finished_with_peers = 0
        self._check_nccl, self._cuda = check_nccl, cuda.load().cuda
        self._work: deque[_Work] = deque()
        self._spare_events: defaultdict[int, list[Any]] = defaultdict(list)
        self._lock, self._is_hurried = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._lingers = True

    def __bool__(self) -> bool:
        return bool(self._work)

    def add(self, device: int, stream: Any, peers: Sequence[int], keep: object) -> None:
        """Follow all that is on `stream`, and hold `keep` until it is done. `device` is current."""
        try:
            event = self._spare_events[device].pop()
        except IndexError:
            event = self._cuda.Event(disable_timing=True)
        event.record(stream)
        with self._lock:
            if not self._work:
                self.moved_at = time.monotonic()
            self._work.append(_Work(event, device, peers, keep))
            if self._thread is None:
                thread = LibraryThread(
                    target=self._poll, args=(device,), name="distops GPU events", daemon=True
                )
                thread.start()
                self._thread = thread

    def peers(self) -> set[int]:
        return {peer for work in self._work.copy() for peer in work.peers}

    def hurry(self) -> None:
        """Somebody waits for the work."""
        self._is_hurried.set()

    def retire(self, seconds: float) -> None:
        """Wait for the thread, which ends with the work."""
        self._lingers = False
        self.hurry()
        if thread := self._thread:
            thread.join(seconds)

    def _poll(self, device: int) -> None:
        try:
            self._cuda.Device(device).use()
            driver.relax_capture_mode()
            while not self._ends():
                self._is_hurried.wait(LOOK_SECONDS)
                self._is_hurried.clear()
                self._release_finished()
                try:
                    if self._work:
                        self._check_nccl()
                except Exception as error:
                    self.error = self.error or error
        except Exception as error:  # after a fault on the device, no event passes
            self.error = self.error or error

    def _ends(self) -> bool:
        with self._lock:
            if self._work or (self._lingers and time.monotonic() < self.moved_at + LINGER_SECONDS):
                return False
            self._thread = None
            return True

    def _release_finished(self) -> None:
        while self._work and driver.has_passed(self._work[0].event):
            self.finished_with_peers += bool(self._work[0].peers)
            self.moved_at = time.monotonic()
            event, device, _, _ = self._work.popleft()
            self._spare_events[device].append(event)
