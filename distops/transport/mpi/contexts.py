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

from distops._core import MpiTraffic
from distops.transport.mpi import library

Steps = Iterator[None]  # yields whenever it would have to wait

_PATIENCE_SECONDS = 0.002  # enough for ranks that close together

_unbegun: list["Retirement"] = []
_begun: list["Retirement"] = []
_kept: list["Retirement"] = []  # that were cut short, since MPI may still use their buffers
_advancing = threading.Lock()


class Context:
    """A private communicator, with what is needed to empty it."""

    def __init__(self, comm: Any, traffic: MpiTraffic) -> None:
        """`traffic` has the core's messages on it, and this the control messages."""
        self.comm, self._traffic = comm, traffic
        self._sends: list[Any] = []
        self._awaited: Any = None  # it holds its buffers, should the steps be interrupted
        self._sent: Counter[int] = Counter()
        self._received = 0

    # An interrupt may make these count too many sends or too few receives, which is the safe side.
    def send(self, buffer: Any, rank: int, tag: int) -> None:
        self._sent[rank] += 1
        self._sends.append(self.comm.Isend(buffer, rank, tag))

    def take(self, message: Any, buffer: Any) -> Any:
        """Receive a message that a probe has matched."""
        request = message.Irecv(buffer)
        self._received += 1
        return request

    def forget_sent(self) -> None:
        self._sends = [request for request in self._sends if not _is_over(request)]

    def finish(self, request: Any) -> Steps:
        self._awaited = request
        while not request.Test():
            yield

    def empty(self, receives: list[Any]) -> Steps:
        """Drop the messages that nobody took. `receives` are of those that were matched."""
        status = library.load().Status()
        sent = np.array(self._traffic.sent(), np.int64)
        sent += [self._sent[rank] for rank in range(len(sent))]
        due = np.zeros(1, np.int64)
        yield from self.finish(self.comm.Ireduce_scatter_block(sent, due))
        for request in receives:
            yield from self.finish(request)
        while True:
            self.forget_sent()
            is_busy = self._traffic.settle() or self._sends
            if not is_busy and self._received + self._traffic.received() >= due[0]:
                return
            if message := self.comm.Improbe(status=status):
                yield from self.finish(self.take(message, bytearray(status.Get_count())))
            else:
                yield


def _is_over(send: Any) -> bool:
    """One to a dead rank fails, which is for the waits to report."""
    try:
        return bool(send.Test())
    except library.load().Exception:
        return True


class Retirement:
    """The steps that give a context back. Every one of its ranks must begin them in the end."""

    def __init__(self, steps: Steps, context: Context) -> None:
        self._steps, self._context = steps, context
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
