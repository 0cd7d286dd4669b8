"""Seeing a communicator's NCCL work through, while its user may be blocked in a synchronise.

NCCL's kernels spin until their peers come. So a thread watches for a lost peer, the deadline and
NCCL's errors. It never calls CUDA, which could block it. An aborted kernel leaves garbage that a
synchronise accepts, so work that cannot finish ends the process, unless the user has chosen to
recover.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

from distops import cuda
from distops._core import Fault, Presence
from distops.errors import DistopsError, PeerLostError
from distops.transport.contract import Transport, abort, check
from distops.transport.gpu import launch_order, threads
from distops.transport.gpu.launch_order import LaunchOrder, Ticket, order_of
from distops.transport.gpu.pending import LINGER_SECONDS, LOOK_SECONDS, Pending

RECOVER = "DISTOPS_RECOVER_GPUS"

_GRACE_SECONDS = 1.0  # after a failure, for work whose peers had done their part
_LAUNCH_SECONDS = 0.2  # for a call that is inside NCCL to come out
_END_SECONDS = 5.0  # for NCCL to free its communicators
_STUCK = "a call is stuck inside NCCL, which cannot be aborted under it."

# Takes the cause, why the rank cannot go on, and any exception that was leaving the communicator.
EndProcess = Callable[[DistopsError, str, BaseException | None], NoReturn]


class _Comm(NamedTuple):
    nccl: Any
    device: int
    peers: Sequence[int]


@dataclass(eq=False, slots=True)
class _Running:
    """A call that is inside NCCL."""

    order: LaunchOrder
    may_be_left: bool  # its thread is not the program's


class Watchdog:
    def __init__(self, host: Transport, end_process: EndProcess) -> None:
        self._host, self._end_process = host, end_process
        self.timeout = host.timeout  # the communicator's, which a later call's own does not change
        self.stopped = False
        self.cut_short = False  # whether results are undefined
        self._cause: str | None = None  # what failed, if it was NCCL or CUDA on this rank
        self._failure: DistopsError | None = None
        self._leaving: BaseException | None = None
        self._pending = Pending(self._check_nccl)
        self._sound = 0  # of its finished work, as much as no peer can have aborted
        self._comms: list[_Comm] = []
        self._tickets: dict[Ticket, Sequence[int]] = {}  # each with the ranks that it needs
        self._running: set[_Running] = set()
        self._left_behind: set[_Running] = set()  # which end NCCL themselves, if they come out
        self._busy_at = 0.0
        self._starting, self._stopping = threading.Lock(), threading.RLock()
        self._thread: threading.Thread | None = None

    def draw(self, order: LaunchOrder, peers: Sequence[int]) -> Ticket:
        """Return a ticket for a launch, which is watched until it is given back."""
        with launch_order.guard:
            if self.stopped:
                self.check()
            if not self._tickets:
                self._busy_at = time.monotonic()
            # Here first, so that Ctrl-C leaves no ticket that nobody will give back.
            self._tickets[ticket := Ticket(order)] = peers
            if self._thread is None:
                self._start()
            order.tickets.add(ticket)
            return ticket

    def give_back(self, ticket: Ticket) -> None:
        self._busy_at = time.monotonic()
        ticket.give_back()
        self._tickets.pop(ticket, None)

    def inside_nccl(
        self, order: LaunchOrder, may_be_left: bool, call: Callable[..., Any], *args: Any
    ) -> Any:
        """Make the calls of a ticket whose turn it is. Any may wait for a peer, to connect.

        This is no context manager, since Ctrl-C can keep one that is Python from ending.
        """
        running = _Running(order, may_be_left)
        try:
            return order.run_locked(self.check, self._run, running, call, args)
        except DistopsError:
            raise
        except Exception as error:
            self.fail(error)
        finally:
            if self.stopped:
                self._come_out(running)

    def connect(self, size: int, name: bytes, rank: int, peers: Sequence[int]) -> Any:
        """Return a new NCCL communicator on the current device. Call it `inside_nccl`."""
        comm = cuda.load_nccl().NcclCommunicator(size, name, rank)
        self._comms.append(_Comm(comm, cuda.load().cuda.runtime.getDevice(), peers))
        self.check()
        return comm

    def follow(self, device: int, stream: Any, peers: Sequence[int], keep: object) -> None:
        """Watch all that is on `stream`, and hold `keep` until it is done. `device` is current."""
        self._pending.add(device, stream, peers, keep)
        if self._thread is None:
            self._start()

    def check(self) -> None:
        if self.stopped:
            check(self._host)
            raise DistopsError("the communicator was closed during the call.")

    def fail(self, error: Exception) -> NoReturn:
        """Break the communicator for an error from NCCL or CUDA, and raise what its calls will."""
        check(self._host, range(self._host.size))  # a death is the likeliest cause
        if not self.stopped:
            self._cause = f"NCCL or CUDA failed on this rank ({type(error).__name__}: {error})"
        abort(self._host)
        check(self._host)
        raise error

    def explain(self, error: Exception) -> None:
        """The host knows only that this rank broke the communicator. Say why it did."""
        if self._cause and isinstance(error, PeerLostError):
            error.args = (
                f"{self._cause}. The communicator is broken. Run with NCCL_DEBUG=WARN for NCCL's "
                "own account.",
            )

    def drain(self, patience: float) -> None:
        """Give the work `patience` seconds to finish or fail."""
        if not self.is_idle():
            self._start()  # it keeps the deadline, and Ctrl-C may have cut its start short
        self._wait_while(lambda: not (self.stopped or self.is_idle()), patience)
        with self._stopping:  # until then, a failure is still being dealt with
            self._look()

    def close(self, patience: float) -> None:
        """Free NCCL. With a finite `patience` the rank is failing, and so leaves alone."""
        is_alone = patience < float("inf")
        self._leaving = sys.exception() if is_alone else None
        try:
            self.drain(patience)
        finally:
            if self._peers() and not self.stopped:
                abort(self._host)  # or the peers' kernels would wait for ours
            with self._stopping:
                self._look()
                if not self.stopped:
                    self.stopped = True
                    self._free([] if is_alone else self._shared(), _END_SECONDS)
            self._leaving = None
            self._pending.retire(_LAUNCH_SECONDS)
            if thread := self._thread:
                thread.join(_END_SECONDS)

    def is_idle(self) -> bool:
        return not (self._tickets or self._pending)

    def _run(self, running: _Running, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            with launch_order.guard:  # `_stop` sees this call, or this sees `stopped`
                if self.stopped:
                    self.check()
                self._running.add(running)
            return call(*args)
        finally:
            self._running.discard(running)

    def _come_out(self, running: _Running) -> None:
        with launch_order.guard:
            was_left = running in self._left_behind
            self._left_behind.discard(running)
        if was_left and self._failure:
            self._stop(self._failure)

    def _peers(self) -> set[int]:
        # A launch adds its work before it gives back its ticket, so tickets are read first.
        return {peer for peers in self._tickets.copy().values() for peer in peers}.union(
            self._pending.peers()
        )

    def _shared(self) -> list[_Comm]:
        """Return the NCCL communicators that have a peer left, and have lost none."""
        try:
            gone = self._host.poll(range(self._host.size))
        except DistopsError:
            return []
        lost = {rank for rank, how in gone.items() if how is not Presence.CLOSED}
        return [it for it in self._comms if it.peers - gone.keys() and lost.isdisjoint(it.peers)]

    def _wait_while(self, condition: Callable[[], object], seconds: float) -> None:
        end = time.monotonic() + seconds
        while condition() and time.monotonic() < end:
            self._pending.hurry()
            time.sleep(LOOK_SECONDS / 20)

    def _start(self) -> None:
        with self._starting:
            if self._thread is None and not self.stopped:
                self._thread = threads.start("watchdog", self._watch)

    def _watch(self) -> None:
        while not self.stopped:
            time.sleep(LOOK_SECONDS)
            with self._stopping:
                self._look()
            with self._starting:
                if self.is_idle() and self._waited() > LINGER_SECONDS:
                    # New work looks for the thread without the lock, so it sees none or is seen.
                    thread, self._thread = self._thread, None
                    if self.is_idle():
                        return
                    self._thread = thread

    def _waited(self) -> float:
        """The seconds since anything moved. New launches do not count while older work is stuck."""
        moved_at = self._pending.moved_at
        return time.monotonic() - (moved_at if self._pending else max(moved_at, self._busy_at))

    def _look(self) -> None:
        if self.stopped:
            return
        try:
            if error := self._pending.error:
                self.fail(error)
            peers, finished = self._peers(), self._pending.finished_with_peers
            if peers and self._waited() > self.timeout:
                self._host.fail(Fault.TIMEOUT, [])
            if peers or finished > self._sound:
                check(self._host, peers)
            self._sound = finished  # a rank breaks the communicator before it aborts
        except DistopsError as error:
            self.explain(error)
            self._stop(error)

    def _check_nccl(self) -> None:
        for comm in self._comms:
            if (lock := order_of(comm.device).lock).acquire(blocking=False):
                try:
                    if not self.stopped:
                        comm.nccl.check_async_error()
                finally:
                    lock.release()

    def _stop(self, failure: DistopsError) -> None:
        """End NCCL after a failure, but never under a running call."""
        with self._stopping:
            with launch_order.guard:
                self.stopped, self._failure = True, failure
                launch_order.changed.notify_all()
            self._wait_while(lambda: self._running, _LAUNCH_SECONDS)
            self._wait_while(
                lambda: any(not call.may_be_left for call in self._running.copy()), _END_SECONDS
            )
            if os.environ.get(RECOVER) != "1":
                self._wait_while(self._pending.peers, 0 if self._cause else _GRACE_SECONDS)
                if self._pending.peers():
                    way_out = f"To catch the error and go on instead, set {RECOVER}=1."
                    reason = f"its unfinished GPU calls would leave garbage. {way_out}"
                    self._end_process(failure, reason, self._leaving)
            elif self._pending.peers() or self._pending.finished_with_peers > self._sound:
                self.cut_short = True
                logging.getLogger("distops").error(
                    "distops: rank %d aborts its unfinished GPU calls, whose results are "
                    "undefined: %s",
                    self._host.rank,
                    failure,
                )
            self.cut_short |= bool(self._pending.error and self._pending)
            with launch_order.guard:
                self._left_behind |= (running := self._running.copy())
            for call in running:
                if self._pending.peers() or not call.may_be_left:
                    self._end_process(failure, _STUCK, self._leaving)
                call.order.replace_lock()
            for ticket in self._tickets.copy():
                self.give_back(ticket)
            # Another communicator's call may have the device. Unfinished work needs the abort.
            seconds = _END_SECONDS + (self.timeout if self._pending.peers() else 0)
            if not (running or self._free([], seconds)) and self._pending.peers():
                self._end_process(failure, _STUCK, self._leaving)

    def _free(self, destroyed: list[_Comm], seconds: float) -> bool:
        """Abort the other NCCL communicators. Return whether all have ended within `seconds`.

        Destroying lets the network finish what this rank has sent, but waits for the host's other
        ranks. So it needs a thread that can be left behind, which keeps the device until it is out.
        """
        comms, self._comms = self._comms, []
        enders = []
        for device in {comm.device for comm in comms}:
            own = [it for it in comms if it.device == device]
            ends = [it.nccl.destroy if it in destroyed else it.nccl.abort for it in own]
            end = partial(order_of(device).run_locked, lambda: None, _end_all, device, ends)
            enders.append(threads.start("NCCL", end))
        self._wait_while(lambda: any(thread.is_alive() for thread in enders), seconds)
        return not any(thread.is_alive() for thread in enders)


def _end_all(device: int, ends: list[Callable[[], None]]) -> None:
    """In one group, since ending one may wait for the kernels or the peers of another."""
    nccl = cuda.load_nccl()
    with suppress(Exception):  # nothing more can be done with them
        cuda.load().cuda.Device(device).use()  # `with` would end by making a context on GPU 0
        nccl.groupStart()
        try:
            for end in ends:
                end()
        finally:
            nccl.groupEnd()
