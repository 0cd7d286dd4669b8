"""Waiting for MPI without hanging.

MPI's collectives cannot be cancelled and cannot name an absent rank. So every call is non-blocking
and polled against the deadline, and control messages tell who has left and what has failed.
"""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any, NoReturn

from distops._core import Presence
from distops.errors import CollectiveTimeout, PeerLostError
from distops.transport import failures
from distops.transport.mpi import library
from distops.transport.mpi.control import ControlChannel, neighbours
from distops.waits import watch

Failure = PeerLostError | CollectiveTimeout

_QUICK_POLLS = range(64)
_POLL_SECONDS = 0.01  # without sleeping, since even short sleeps cost a transfer dearly
_LONGEST_PAUSE_SECONDS = 0.01
_TICK_SECONDS = 0.02
_LAST_MESSAGE_SECONDS = 0.2  # a goodbye may overtake what its sender sent before


class Monitor:
    def __init__(
        self, control: ControlChannel, key: str, members: Sequence[int], timeout: float
    ) -> None:
        """`members` are ranks of the control."""
        self.control, self.key, self.members, self.timeout = control, key, members, timeout
        self.rank, self.size = members.index(control.comm.rank), len(members)
        self.exchanges = 0  # begun by this rank
        self.ready: set[int] = set()  # the ranks that have sent "ready"
        self.owner = ""  # the key of the transport that it serves
        self.failure: Failure | None = None
        self._left: dict[int, int] = {}  # how many exchanges each had made
        self._gone_since: dict[int, float] = {}
        self._watchers = set(neighbours(self.rank, self.size))  # whom it tells when it leaves
        self._watched: set[int] = set()  # whom it has asked for the same
        control.listen(key, self._read)

    def enter(self) -> None:
        library.check_running()
        self.control.collect_if_due()

    def check(self) -> None:
        if self.failure:
            self._raise()

    def has_left(self, rank: int) -> bool:
        self.check()
        return rank in self._left

    def gone(self, peers: Iterable[int]) -> list[int]:
        """Take in the control messages, and return those of `peers` that can send nothing more."""
        self.control.collect()
        self._ask_to_be_told(peers := list(peers))
        now = time.monotonic()
        since = {rank: self._gone_since.setdefault(rank, now) for rank in self._lost(peers)}
        return [rank for rank in since if now > since[rank] + _LAST_MESSAGE_SECONDS]

    def tell(self, rank: int, kind: str, content: Any = None) -> None:
        self.control.send(self.members[rank], self.key, kind, content)

    def wait(self, done: Callable[[], bool]) -> None:
        """Poll `done`, which is this rank's part in a collective."""
        try:
            for _ in _QUICK_POLLS:
                if done():
                    return
                os.sched_yield()
            self._wait_long(done)
        except self.control.mpi.Exception as error:
            self.fail_in_mpi(error, ())
        except BaseException:
            self.fail(failures.abandoned([self.rank]))
            raise

    def fail_in_mpi(self, error: Exception, peers: Sequence[int]) -> NoReturn:
        self.fail(PeerLostError(f"MPI lost a rank or a link: {error}", peers))
        self._raise()

    def fail(self, error: Failure) -> None:
        """Break the transport for all members, unless it is broken already."""
        if self.failure is None:
            self._adopt(report := failures.encode(error))
            self._tell_all("failed", report)

    def close(self) -> None:
        farewell = None
        if self.failure is None:
            self.failure = failures.lost({self.rank: Presence.CLOSED})  # for this rank's threads
            for rank in list(self._watchers):
                self.tell(rank, "left", self.exchanges)
            if len(self._watchers) < self.size - 1:
                farewell = self.exchanges
        self.control.forget(self.key, farewell)

    def _raise(self) -> NoReturn:
        assert self.failure is not None
        raise watch.own_error(self.owner, copy(self.failure))

    def _wait_long(self, done: Callable[[], bool]) -> None:
        start = ticked_at = time.monotonic()
        hope_until = float("inf")
        while not done():
            now = time.monotonic()
            self.control.collect_if_due()
            if (self._left or self.control.exiting) and (lost := self._lost(None)):
                hope_until = min(hope_until, now + _LAST_MESSAGE_SECONDS)
                if now > hope_until:
                    self.fail(failures.lost(dict.fromkeys(lost, Presence.CLOSED)))
            if now > ticked_at + _TICK_SECONDS or now - start > self.timeout:
                ticked_at = now
                watch.tick(now - start, self.timeout)
            if now - start > self.timeout and self.failure is None:
                self.fail(watch.time_out(self.timeout) or failures.timed_out([], self.timeout))
            self.check()
            if now - start < _POLL_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min((now - start) / 50, _LONGEST_PAUSE_SECONDS))

    def _ask_to_be_told(self, peers: Sequence[int]) -> None:
        for rank in set(peers) - self._watched:
            self._watched.add(rank)
            if self.rank not in (rank, *neighbours(rank, self.size)):
                self.tell(rank, "watching")

    def _lost(self, peers: Sequence[int] | None) -> list[int]:
        # A rank says goodbye to all that it has joined before it exits, so these never joined.
        exiting = set(self.control.exiting)
        left = {rank: -1 for rank, member in enumerate(self.members) if member in exiting}
        left |= self._left
        if peers is None:
            return sorted(rank for rank, exchanges in left.items() if exchanges < self.exchanges)
        return [rank for rank in peers if rank in left]

    def _read(self, sender: int, kind: str, content: Any) -> None:
        rank = self.members.index(sender)
        match kind:
            case "ready":
                self.ready.add(rank)
            case "left":
                self._left[rank] = content
            case "watching":
                self._watchers.add(rank)
            case "failed" if self.failure is None:
                self._adopt(content)

    def _adopt(self, report: bytes) -> None:
        self.failure = failures.decode(report)
        library.note_failure()

    def _tell_all(self, kind: str, content: Any = None) -> None:
        for rank in range(self.size):
            if rank != self.rank:
                self.tell(rank, kind, content)
