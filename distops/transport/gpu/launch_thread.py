"""The thread that makes those of a communicator's NCCL calls that no other may wait in.

Connecting waits for a peer, and only a thread of our own can be left behind in that. A transfer
waits for its turn, which a thread that moves messages cannot, since turns depend on them.
"""

import threading
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from distops import cuda
from distops.transport.gpu import threads
from distops.transport.gpu.launch_order import Ticket, changed, guard
from distops.transport.gpu.pending import LOOK_SECONDS
from distops.transport.gpu.promise import Promise
from distops.transport.gpu.watchdog import Watchdog

_LINGER_SECONDS = 0.25  # short, since no deadlock is named while this thread could free it


class _Job(NamedTuple):
    launch: Callable[[list[Any]], Any]
    item: Any
    outcome: Promise
    is_last: bool  # of its ticket


class LaunchThread:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._jobs: dict[Ticket, _Job] = {}
        self._thread: threading.Thread | None = None

    def submit(self, ticket: Ticket, launch: Callable[[list[Any]], Any], item: Any) -> Promise:
        """Call `launch([item])` in the ticket's turn, and then give the ticket back.

        Tickets that follow each other and have the same `launch` share one call of it.
        """
        return self._add(ticket, _Job(launch, item, Promise(), is_last=True))

    def run(self, ticket: Ticket, launch: Callable[[], None]) -> None:
        """Make a call for the thread whose turn it is."""
        outcome = self._add(ticket, _Job(lambda _: launch(), None, Promise(), is_last=False))
        (unfinished := threading.Lock()).acquire()
        outcome.add_done_callback(lambda _: unfinished.release())
        while not unfinished.acquire(timeout=LOOK_SECONDS):
            self._watchdog.check()
        outcome.result()

    def retire(self) -> None:
        """Wait for the thread, once the watchdog has stopped."""
        with guard:
            changed.notify_all()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join(_LINGER_SECONDS)

    def _add(self, ticket: Ticket, job: _Job) -> Promise:
        with guard:
            self._jobs[ticket], ticket.is_awaited = job, True
            changed.notify_all()
            if self._thread is None:
                self._thread = threads.start("NCCL", self._serve, threading.Thread)
        return job.outcome

    def _serve(self) -> None:
        while True:
            with guard:
                changed.wait_for(lambda: self._due() or self._watchdog.stopped, _LINGER_SECONDS)
                if not self._jobs:
                    self._thread = None
                    return
                jobs = {ticket: self._jobs.pop(ticket) for ticket in self._due()}
            if jobs:
                self._launch(jobs)
            del jobs  # and with them their arrays

    def _due(self) -> list[Ticket]:
        if self._watchdog.stopped:
            return list(self._jobs)[:1]  # to fail
        for order in {ticket.order for ticket in self._jobs}:
            if due := list(takewhile(self._jobs.__contains__, order.due())):
                return list(next(groupby(due, lambda ticket: self._jobs[ticket].launch))[1])
        return []

    def _launch(self, jobs: dict[Ticket, _Job]) -> None:
        ticket, first = next(iter(jobs.items()))
        device, result, error = ticket.order.device, None, None

        def launch() -> Any:
            cuda.load().cuda.Device(device).use()
            return first.launch([job.item for job in jobs.values()])

        try:
            result = self._watchdog.inside_nccl(ticket.order, True, launch)
        except Exception as raised:
            error = raised
        for ticket, job in jobs.items():
            if job.is_last:
                self._watchdog.give_back(ticket)
        for job in jobs.values():
            job.outcome.finish(result, error)
