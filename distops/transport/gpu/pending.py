"""A communicator's unfinished GPU work, and the thread that asks CUDA how far it has come."""

import threading
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from distops import cuda
from distops.transport.gpu import driver, threads

LOOK_SECONDS = 0.02
LINGER_SECONDS = 1.0  # with no work, before a thread ends
_PER_THREAD = 2  # cudaStreamPerThread, which is another stream in each thread


@dataclass(slots=True)
class _Work:
    event: Any
    device: int
    stream: Any  # held, so that no other stream gets its handle
    peers: Sequence[int]  # that its NCCL kernel waits for
    keep: object

    def queue(self) -> object:
        """Work that gives the same finishes in order."""
        return id(self) if self.stream.ptr == _PER_THREAD else (self.device, self.stream.ptr)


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
        with self._lock:
            event.record(stream)  # in here, so that a stream's work is listed in its order
            if not self._work:
                self.moved_at = time.monotonic()
            self._work.append(_Work(event, device, stream, peers, keep))
            if self._thread is None:
                self._thread = threads.start("GPU events", partial(self._poll, device))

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
        """Each query hands the GIL to and fro, so it takes few for a run of work on one stream."""
        for _, same in groupby(self._work.copy(), _Work.queue):
            run = list(same)
            finished = bisect_left(run, True, key=lambda work: not driver.has_passed(work.event))
            for work in run[:finished]:
                self.finished_with_peers += bool(work.peers)
                self.moved_at = time.monotonic()
                self._spare_events[work.device].append(self._work.popleft().event)
            if finished < len(run):
                return
