"""MPI as the engine between hosts. One private duplicate carries all that is joined over it."""

import marshal
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from distops._core import MpiTraffic, Wire, unlink_mpi_files
from distops.transport import failures
from distops.transport.contract import Transport
from distops.transport.hosts import joining
from distops.transport.hosts.control import Control
from distops.transport.mpi import contexts, library
from distops.transport.mpi.contexts import Context, Retirement, Steps
from distops.waits import watch

_NEIGHBOURS = 16  # that a rank tells of its exit, beside the first
_POLL_SECONDS = 0.01  # without sleeping, since MPI moves only while it is asked
_LONGEST_PAUSE_SECONDS = 0.01
_COLLECT_SECONDS = 0.015
_CONTROL_TAG, _LANES = 0, 2


def join(comm: Any, transport: str, timeout: float, exact_order: bool) -> Transport:
    """Return the transport for an mpi4py communicator. All its ranks call this."""
    contexts.advance()
    control: MpiControl | None = comm.Get_attr(_attribute())
    if control is None:
        comm.Set_attr(_attribute(), control := MpiControl(comm, timeout))
    joined = joining.join(control, f"#{next(control.joins)}", transport, timeout, exact_order)
    contexts.advance()  # all have come here, so they have closed what they closed before
    if comm.size == control.mpi.COMM_WORLD.size:  # so all have opened them
        unlink_mpi_files()
    return joined


class MpiControl(Control):
    """It is given back once the program's communicator is freed, and all on it is closed."""

    name, outlives_a_rank = "mpi", False

    def __init__(self, comm: Any, timeout: float) -> None:
        super().__init__(comm.rank, comm.size)
        self.mpi = mpi = library.load()
        self._comm, request = comm.Idup()
        start = time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) > timeout:
                raise failures.timed_out([], timeout)
            if waited > _POLL_SECONDS:
                watch.tick(waited, timeout)
            self.pause(waited)
        self._comm.Set_errhandler(mpi.ERRORS_RETURN)
        self.only_thread = 0 if mpi.Query_thread() >= mpi.THREAD_MULTIPLE else threading.get_ident()
        self._most_wires = (mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) - 1) // _LANES
        self._traffic = MpiTraffic(mpi.__file__, self._comm.handle, mpi.BYTE.handle, self.size)
        self._context = Context(self._comm, self._traffic)
        self._unsent: deque[tuple[int, bytes]] = deque()
        self._arriving: list[tuple[int, Any, bytearray]] = []
        self._collected_at = 0.0
        self._is_over = False
        self._retirement = Retirement(self._retire(), self._context)

    def is_running(self) -> bool:
        return library.is_running()

    def open_wire(self, rank: int, members: Sequence[int], numbers: Sequence[int]) -> Wire:
        tags = [1 + number % self._most_wires * _LANES for number in numbers]
        return self._traffic.wire(rank, list(members), tags)

    def close_wire(self, number: int) -> None:
        self.collect()  # which withdraws its receives

    def pause(self, waited: float) -> None:
        if waited < _POLL_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, _LONGEST_PAUSE_SECONDS))

    def note_failure(self) -> None:
        library.note_failure()

    def pump(self) -> None:
        if self._unsent or time.monotonic() > self._collected_at + _COLLECT_SECONDS:
            self.collect()

    def collect(self) -> None:
        if not self._may_call():
            return
        self._collected_at = time.monotonic()
        with self._lock:
            self._post_unsent()
            self._traffic.settle()
            while not self._is_over and (message := self._next_message()):
                self._read(message[0], *marshal.loads(message[1]))
            self._context.forget_sent()

    def carry(self, address: str, packet: bytes) -> bool:
        """It leaves at the next `collect`: the asking thread must not be in MPI as it ends."""
        if (rank := self._far.get(address)) is not None:
            self._unsent.append((rank, marshal.dumps(("", "packet", (rank, packet)), 2)))
        return rank is not None

    def _send(self, rank: int, message: bytes) -> None:
        self._unsent.append((rank, message))
        if self._may_call():
            self._post_unsent()

    def _may_call(self) -> bool:
        """The collector may close a transport in any thread."""
        return library.is_running() and self.only_thread in (0, threading.get_ident())

    def _post_unsent(self) -> None:
        while self._unsent and not self._is_over:
            rank, message = self._unsent.popleft()
            try:
                self._context.send(message, rank, _CONTROL_TAG)
            except self.mpi.Exception:
                self._note_death(rank)

    def _next_message(self) -> tuple[int, bytearray] | None:
        """Never waits: the rest of a long message comes only while its sender is in MPI."""
        status = self.mpi.Status()
        probe = partial(self._comm.Improbe, tag=_CONTROL_TAG, status=status)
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

    def _end(self) -> None:
        if self._may_call():  # or else it is given back at exit
            self._retirement.begin()

    def _retire(self) -> Steps:
        watch.use_carrier(self, False)
        # Whichever of them waits for this rank in a join tells the rest.
        hops = range(1, min(self.size, _NEIGHBOURS + 1))
        self.send(
            {0, *((self.rank + hop) % self.size for hop in hops)} - {self.rank}, "", "exiting"
        )
        for _ in self._context.finish(self._comm.Ibarrier()):
            self.collect()  # those who have not come may have questions
            yield
        self._is_over = True
        yield from self._context.empty([request for _, request, _ in self._arriving])
        self._comm.Free()


@cache
def _attribute() -> int:
    def forsake(comm: Any, key: int, control: MpiControl) -> None:
        control.release()

    return int(library.load().Comm.Create_keyval(delete_fn=forsake))
