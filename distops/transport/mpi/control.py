"""Control messages between ranks, apart from all data: who has left, who waits, what failed."""

import marshal
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakMethod

from distops.transport import failures
from distops.transport.mpi import library
from distops.transport.mpi.contexts import Context, Retirement, Steps
from distops.waits import watch

Reader = Callable[[int, str, Any], None]  # takes the sender, the kind and the content


_NEIGHBOURS = 16
_POLL_SECONDS, _PAUSE_SECONDS = 0.02, 0.002
_COLLECT_SECONDS = 0.015


class ControlChannel:
    """One for each MPI communicator that distops is given, shared by all that is made from it.

    It is given back once that communicator is freed, and all that was made from it is closed.
    It is also the `Carrier` of the questions of distops/waits/ between hosts.
    """

    def __init__(self, comm: Any, timeout: float) -> None:
        self.mpi = library.load()
        self.joins = 0
        self.exiting: set[int] = set()  # the ranks that will join nothing more
        self.comm, request = comm.Idup()
        start = time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) > timeout:
                raise failures.timed_out([], timeout)
            if waited < _POLL_SECONDS:
                os.sched_yield()
            else:
                watch.tick(waited, timeout)
                time.sleep(_PAUSE_SECONDS)
        takes_threads = self.mpi.Query_thread() >= self.mpi.THREAD_MULTIPLE
        self.only_thread = 0 if takes_threads else threading.get_ident()
        self._far: dict[str, int] = {}  # the ranks on other hosts, by address
        self._packets: deque[tuple[int, bytes]] = deque()
        self._arriving: list[tuple[int, Any, bytearray]] = []
        self._collected_at = 0.0
        self._lock = threading.RLock()  # a reader may send
        self._context = Context(self.comm)
        self._outgoing = self._context.sends.setdefault("control messages", [])
        self._retirement = Retirement(self._retire(), self._context)
        self._is_forsaken = self._is_over = False
        self._farewells: dict[str, int] = {}
        self._readers: dict[str, WeakMethod[Reader]] = {}
        self._early: defaultdict[str, list[tuple[int, str, Any]]] = defaultdict(list)

    @classmethod
    def of(cls, comm: Any, timeout: float) -> "ControlChannel":
        control: ControlChannel | None = comm.Get_attr(_attribute())
        if control is None:
            control = cls(comm, timeout)
            comm.Set_attr(_attribute(), control)
        return control

    def listen(self, key: str, reader: Reader) -> None:
        with self._lock:
            self._readers[key] = WeakMethod(reader)
            for message in self._early.pop(key, ()):
                reader(*message)
        self.collect()

    def forget(self, key: str, farewell: int | None = None) -> None:
        """`farewell` is what a "left" message says to those who ask for one from now on."""
        with self._lock:
            self._readers.pop(key, None)
            if farewell is not None:
                self._farewells[key] = farewell
        self._retire_if_unused()

    def send(self, rank: int, key: str, kind: str, content: Any = None) -> None:
        with self._lock:
            if not self._is_over:
                message = marshal.dumps((key, kind, content), 2)
                self._outgoing.append(self._context.send(message, rank, 0))

    def takes_this_thread(self) -> bool:
        return self.only_thread in (0, threading.get_ident())

    def meet(self, addresses: Sequence[str], is_far: Sequence[bool]) -> None:
        self._far = {address: rank for rank, address in enumerate(addresses) if is_far[rank]}
        watch.meet(addresses)
        watch.use_carrier(self, bool(self._far))

    def reaches(self, address: str) -> bool:
        return address in self._far

    def carry(self, address: str, packet: bytes) -> bool:
        """It leaves at the next `collect`, since the caller's thread may not use MPI."""
        if (rank := self._far.get(address)) is not None:
            self._packets.append((rank, packet))
        return rank is not None

    def pump(self) -> None:
        if library.is_running() and self.takes_this_thread():
            self.collect_if_due()

    def collect_if_due(self) -> None:
        if self._packets or time.monotonic() > self._collected_at + _COLLECT_SECONDS:
            self.collect()

    def collect(self) -> None:
        """Hand the control messages that have come to their readers."""
        self._collected_at = time.monotonic()
        with self._lock:
            while self._packets:
                rank, packet = self._packets.popleft()
                self.send(rank, "", "packet", packet)
            while not self._is_over and (message := self._next_message()):
                source, received = message
                key, kind, content = marshal.loads(received)
                if kind == "exiting":
                    self.exiting.add(source)
                elif kind == "packet":
                    watch.deliver(content)
                elif key in self._readers and (reader := self._readers[key]()):
                    reader(source, kind, content)
                elif kind == "watching" and key in self._farewells:
                    self.send(source, key, "left", self._farewells[key])
                elif kind in ("ready", "failed", "watching"):  # its sender has joined first
                    self._early[key].append((source, kind, content))
            self._outgoing[:] = [request for request in self._outgoing if not request.Test()]

    def _next_message(self) -> tuple[int, bytearray] | None:
        """Never waits: the rest of a long message comes only while its sender is in MPI."""
        status = self.mpi.Status()
        # Only tag 0: Open MPI makes groups by messages on this communicator, under other tags.
        probe = partial(self.comm.Improbe, tag=0, status=status)
        # A probe that finds nothing may itself have brought something in.
        while message := probe() or probe():
            received = bytearray(status.Get_count())
            self._arriving.append((status.source, self._context.take(message, received), received))
        stalled = set()
        for at, (source, request, received) in enumerate(self._arriving):
            if source not in stalled and request.Test():
                del self._arriving[at]
                return source, received
            stalled.add(source)
        return None

    def _retire_if_unused(self) -> None:
        if self._is_forsaken and not self._readers and library.is_running():
            self._retirement.begin()

    def _retire(self) -> Steps:
        watch.use_carrier(self, False)
        for rank in neighbours(self.comm.rank, self.comm.size):
            self.send(rank, "", "exiting")
        for _ in self._context.finish(self.comm.Ibarrier()):
            self.collect()  # those who have not come may have questions
            yield
        self._is_over = True
        self._context.receives["control messages"] = [each[1] for each in self._arriving]
        yield from self._context.empty(self.comm)
        self.comm.Free()


def neighbours(rank: int, size: int) -> list[int]:
    """Return those whom a leaving rank tells, so that leaving takes no message between every pair.

    Whichever of them waits for it in a collective tells the rest. Others ask to be told.
    """
    return [(rank + hop) % size for hop in range(1, min(size, _NEIGHBOURS + 1))]


@cache
def _attribute() -> int:
    def forsake(comm: Any, key: int, control: ControlChannel) -> None:
        control._is_forsaken = True
        control._retire_if_unused()

    return int(library.load().Comm.Create_keyval(delete_fn=forsake))
