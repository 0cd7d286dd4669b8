"""Giving private MPI communicators back. MPICH has about 2,000 contexts for them.

MPI would hand a message that is left in a freed communicator to the next one that gets its context,
which may be the program's. So the ranks count their messages, and free a communicator once all have
finished with it and it is empty. Nobody waits for that: it goes on in later calls, and at exit.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distops.transport.mpi import library

Steps = Iterator[None]  # yields whenever it would have to wait

_PATIENCE_SECONDS = 0.002  # enough for ranks that close together

_unbegun: list["Retirement"] = []
_begun: list["Retirement"] = []
_kept: list[object] = []
_advancing = threading.Lock()


class Context:
    """A private communicator, with what is needed to empty it."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        # The requests that may be unfinished, under keys of the user's choice.
        self.sends: dict[object, list[Any]] = {}  # and collectives
        self.receives: dict[object, list[Any]] = {}
        self._sent: Counter[int] = Counter()
        self._received = 0

    # An interrupt may make these count too many sends or too few receives, which is the safe side.
    def send(self, buffer: Any, rank: int, tag: int) -> Any:
        self._sent[rank] += 1
        return self.comm.Isend(buffer, rank, tag)

    def receive(self, buffer: Any, rank: int, tag: int) -> Any:
        request = self.comm.Irecv(buffer, rank, tag)
        self._received += 1
        return request

    def take(self, message: Any, buffer: Any) -> Any:
        """Receive a message that a probe has matched."""
        request = message.Irecv(buffer)
        self._received += 1
        return request

    def finish(self, request: Any, status: Any = None) -> Steps:
        self.sends["retiring"] = [request]  # it holds its buffers, should the steps be interrupted
        while not request.Test(status):
            yield

    def empty(self, over: Any) -> Steps:
        """Drop the messages that nobody took. `over` has these ranks, and no collective pending."""
        mpi = library.load()
        status = mpi.Status()
        sent = np.array([self._sent[rank] for rank in range(over.size)], np.int64)
        due = np.zeros(1, np.int64)
        yield from self.finish(over.Ireduce_scatter_block(sent, due))
        for requests in list(self.receives.values()):
            # The last first, or it could be matched with the message for one before it.
            for request in filter(None, reversed(requests)):
                request.Cancel()
                yield from self.finish(request, status)
                self._received -= status.Is_cancelled()
        while self._received < due[0]:
            if message := self.comm.Improbe(status=status):
                yield from self.finish(self.take(message, bytearray(status.Get_count())))
            else:
                yield
        for requests in list(self.sends.values()):
            while not mpi.Request.Testall(requests):
                yield


class Retirement:
    """The steps that give contexts back. Every one of their ranks must begin them in the end."""

    def __init__(self, steps: Steps, *contexts: Context) -> None:
        self._steps, self._contexts = steps, contexts
        _unbegun.append(self)

    def begin(self) -> None:
        try:
            _unbegun.remove(self)
        except ValueError:
            return
        _begun.append(self)
        end = time.monotonic() + _PATIENCE_SECONDS
        advance()
        while self in _begun and time.monotonic() < end:
            os.sched_yield()
            advance()

    def _step(self) -> None:
        try:
            next(self._steps)
            return
        except StopIteration:
            pass
        except BaseException:
            library.note_failure()  # the peers would wait for these steps at exit
            _begun.remove(self)
            _kept.append(self)
            raise
        _begun.remove(self)
        _kept.extend(context for context in self._contexts if context.comm)


def keep(context: Context) -> None:
    """Hold for good a context that cannot be emptied, since MPI may still use its buffers."""
    _kept.append(context)


def advance() -> None:
    """Free the contexts that all their ranks have finished with. This never waits."""
    if _advancing.acquire(blocking=False):  # the garbage collector may close a transport in here
        try:
            for retirement in _begun[:]:
                retirement._step()
        finally:
            _advancing.release()


def retire_all(give_up: Callable[[], bool]) -> bool:
    """Leave no message on its way, as MPI_Finalize requires. Like it, this waits for all ranks.

    Tell whether they came before `give_up` gave True.
    """
    while _unbegun:
        _unbegun[-1].begin()
    while _begun and not give_up():
        time.sleep(0.001)
        advance()
    return not _begun
