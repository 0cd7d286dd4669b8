"""Seeing a communicator's GPU work through, while its user may be blocked in a synchronise.

NCCL's kernels spin until their peers come. So a thread looks at the unfinished work: it frees the
buffers of what has finished, and aborts NCCL if a peer is lost, time runs out or NCCL has failed.
"""

import atexit
import logging
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakSet

from distops import cuda
from distops._core import Fault
from distops.errors import DistopsError
from distops.transport.contract import Transport, abort, check
from distops.waits.own import LibraryThread

_LOOK_SECONDS = 0.02
_LINGER_SECONDS = 1.0  # with no work, before the thread ends
_LAUNCH_SECONDS = 0.2  # for a call that is inside NCCL to come out before NCCL is aborted
_END_SECONDS = 5.0  # for NCCL to free its communicators
_NOT_READY = 600  # cudaErrorNotReady

_watchdogs: "WeakSet[Watchdog]" = WeakSet()


class Errand:
    """Makes NCCL calls that block on a peer, in a thread that can be left behind."""

    def __init__(self, device: int, work: Callable[[], None]) -> None:
        self.error: Exception | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(device, work), name="distops NCCL", daemon=True
        )
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        if self._ended.wait(seconds):
            self._thread.join()
        return self.done

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    def _run(self, device: int, work: Callable[[], None]) -> None:
        try:
            cuda.load().cuda.Device(device).use()  # `with` would end by making a context on GPU 0
            work()
        except Exception as error:
            self.error = error
        self._ended.set()


class Watchdog:
    def __init__(self, host: Transport) -> None:
        self._host, self._cuda, self._pid = host, cuda.load().cuda, os.getpid()
        # Held during NCCL calls, since aborting frees what they use.
        self.lock = threading.RLock()
        self.stopped = False
        self.cause: str | None = None  # what failed, if it was NCCL or CUDA on this rank
        self.cut_short = False  # whether work was aborted
        self._comms: list[tuple[int, Any]] = []  # each with its device
        # An event or an errand, its device, the ranks that it needs, and what it keeps alive.
        self._pending: deque[tuple[Any, int, Sequence[int], object]] = deque()
        self._spare_events: defaultdict[int, list[Any]] = defaultdict(list)
        self._progress = 0.0  # when work last finished, or was added to none
        self._reaping, self._stopping = threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None
        _watchdogs.add(self)

    def before_call(self, device: int) -> None:
        """Call this under the lock. Any NCCL call may wait for a peer, to connect in a new way."""
        if self.stopped:
            self.check()
        if self._thread is None:
            self._start(device)

    def follow(self, device: int, stream: Any, peers: Sequence[int], keep: object) -> None:
        """Watch all that is on `stream`, and hold `keep` until it is done. `device` is current."""
        spare = self._spare_events[device]
        with self.lock:
            event = spare.pop() if spare else self._cuda.Event(disable_timing=True)
            event.record(stream)
            self._pending.append((event, device, peers, keep))
            if self._thread is None:
                self._start(device)

    def send_on(self, device: int, peers: Sequence[int], work: Callable[[], None]) -> Errand:
        errand = Errand(device, work)
        with self._reaping:
            self._pending.append((errand, device, peers, None))
            if self._thread is None:
                self._start(device)
        return errand

    def wait_for(self, errand: Errand) -> None:
        while not errand.wait(_LOOK_SECONDS):
            self.check()
        if errand.error:
            self.fail(errand.error)
        self.check()

    def connect(self, size: int, name: bytes, rank: int) -> Any:
        """Return a new NCCL communicator on the current device. This blocks, so it is an errand."""
        comm = cuda.load_nccl().NcclCommunicator(size, name, rank)
        with self._stopping:
            if not self.stopped:
                self._comms.append((self._cuda.runtime.getDevice(), comm))
                return comm
        comm.abort()
        raise DistopsError("the communicator broke while NCCL started.")

    def check(self) -> None:
        if self.stopped:
            check(self._host)
            raise DistopsError("the communicator was closed during the call.")

    def fail(self, error: Exception) -> NoReturn:
        """Break the communicator for an error from NCCL or CUDA, and raise what its calls will."""
        check(self._host, range(self._host.size))  # a death is the likeliest cause
        if not self.stopped:
            self.cause = f"NCCL or CUDA failed on this rank ({type(error).__name__}: {error})"
        abort(self._host)
        check(self._host)
        raise error

    def make_room(self) -> None:
        """Let go of the buffers of finished work now, so that a new result can take their place."""
        try:
            self._reap()
        except Exception as error:
            self.fail(error)

    def _reap(self) -> None:
        with self._reaping:
            pending = self._pending
            while pending and self._has_ended(pending[0][0]):
                marker, device, _, _ = pending.popleft()
                self._progress = time.monotonic()
                if not isinstance(marker, Errand):
                    self._spare_events[device].append(marker)
                elif marker.error:
                    raise marker.error

    def _has_ended(self, marker: Any) -> bool:
        if isinstance(marker, Errand):
            return marker.done
        # After a fault on the device, `Event.done` only stays False for ever.
        status: int = self._cuda.runtime.eventQuery(marker.ptr)
        if status not in (0, _NOT_READY):
            raise self._cuda.runtime.CUDARuntimeError(status)
        return status == 0

    def drain(self, patience: float) -> None:
        end = time.monotonic() + patience
        while os.getpid() == self._pid and self._look() and time.monotonic() < end:
            time.sleep(_LOOK_SECONDS / 20)

    def close(self, patience: float) -> None:
        """Give the work that is enqueued `patience` seconds to finish, and free NCCL."""
        if os.getpid() != self._pid:
            return
        try:
            self.drain(patience)
        finally:
            if self._pending and not self.stopped:
                abort(self._host)  # or the peers' kernels would wait for ours
                self._look()
            self._stop("destroy")
            if (thread := self._thread) and thread is not threading.current_thread():
                thread.join(_END_SECONDS)

    def _start(self, device: int) -> None:
        self._progress = time.monotonic()
        self._thread = LibraryThread(
            target=self._watch, args=(device,), name="distops watchdog", daemon=True
        )
        self._thread.start()

    def _watch(self, device: int) -> None:
        self._cuda.Device(device).use()
        busy_at = time.monotonic()
        while not self.stopped:
            time.sleep(_LOOK_SECONDS)
            if self._look() or not self.lock.acquire(blocking=False):
                busy_at = time.monotonic()
                continue
            try:
                with self._reaping:
                    self._progress = time.monotonic()
                    if not self._pending and self._progress > busy_at + _LINGER_SECONDS:
                        self._thread = None
                        return
            finally:
                self.lock.release()

    def _look(self) -> bool:
        """Return whether work is unfinished, after aborting it if it cannot finish."""
        if self.stopped:
            return False
        try:
            try:
                self._reap()
                return self._check_pending()
            except DistopsError:
                raise
            except Exception as error:
                self.fail(error)
        except DistopsError as error:
            if not self.stopped:
                self.cut_short = True
                logging.getLogger("distops").error(
                    "distops: rank %d aborts its unfinished GPU calls, whose results are "
                    "undefined: %s",
                    self._host.rank,
                    self.cause or error,
                )
            self._stop("abort")
        return False

    def _check_pending(self) -> bool:
        pending = self._pending.copy()
        peers = {peer for _, _, needed, _ in pending for peer in needed}
        if not self.lock.acquire(timeout=_LAUNCH_SECONDS):
            peers = set(range(self._host.size))  # NCCL connects anew for a new algorithm
        else:
            try:
                for _, comm in self._comms if peers else ():
                    comm.check_async_error()
            finally:
                self.lock.release()
        if peers:
            if time.monotonic() > self._progress + self._host.timeout:
                self._host.fail(Fault.TIMEOUT, [])
            check(self._host, peers)
        return bool(pending or peers)

    def _stop(self, how: str) -> None:
        with self._stopping:
            self.stopped = True
            if self.lock.acquire(timeout=_LAUNCH_SECONDS):
                self.lock.release()  # later calls see `stopped`
            # All at once, since freeing one may wait for the kernels of another.
            errands = [Errand(device, getattr(comm, how)) for device, comm in self._comms]
            self._comms = []
            end = time.monotonic() + _END_SECONDS
            for errand in errands:
                errand.wait(max(end - time.monotonic(), 0))
        with suppress(Exception):  # the failure is known already
            self._reap()


@atexit.register
def _drain_all() -> None:
    """Exiting would cut enqueued work short. Registered late, this runs before MPI is left."""
    for watchdog in list(_watchdogs):
        watchdog.drain(math.inf)
