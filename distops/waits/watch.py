"""What waiting threads and joining ranks tell the process's monitor, and get from it."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from types import TracebackType
from typing import Any, Self, TypeVar

from distops import _core
from distops.errors import CollectiveTimeout, DeadlockError, DistopsError
from distops.waits import own
from distops.waits.facts import JOIN, RECEIVE, SEND
from distops.waits.messenger import Carrier
from distops.waits.monitor import Monitor
from distops.waits.overdue import error_of

Error = TypeVar("Error", bound=Exception)

# The ranks are first asked ahead of a deadline, so that those that never answer do not delay it.
_AHEAD_SECONDS = 0.5
_SILENCE_SECONDS = 0.3
_PAUSE_SECONDS, _FOLLOW_SECONDS = 0.002, 0.02
_MOST_SHOWN = 16

_starting = threading.Lock()
_monitor: Monitor | None = None


def start(job: str, rank: int, size: int, comms: Iterable[Any]) -> None:
    """Begin to answer for this process, which is about to join. `comms` are all that it has."""
    global _monitor
    with _starting:
        _monitor = _monitor or Monitor(job, rank, size, comms)
        if size >= _monitor.size:
            _monitor.rank, _monitor.size = rank, size


def address() -> str:
    assert _monitor is not None
    return _monitor.messenger.address


def meet(addresses: Sequence[str]) -> None:
    """Note the processes that have joined something with this one."""
    assert _monitor is not None
    _monitor.census.meet(addresses)


def use_carrier(carrier: Carrier, is_used: bool) -> None:
    assert _monitor is not None
    others = [each for each in _monitor.messenger.carriers if each is not carrier]
    _monitor.messenger.carriers = others + [carrier] * is_used


def deliver(packet: bytes) -> None:
    assert _monitor is not None
    _monitor.messenger.deliver(packet)


def tick(waited: float, timeout: float = math.inf) -> None:
    """Show that this thread has looked and must go on waiting. Every wait calls this."""
    now, thread = time.monotonic(), threading.get_ident()
    looks = before.looks + 1 if (before := own.pulses.get(thread)) else 0
    own.pulses[thread] = own.Pulse(looks, now, waited, timeout, _core.call_site())
    if (monitor := _monitor) is None:
        return
    for carrier in monitor.messenger.carriers:
        carrier.pump()
    monitor.note_wait(now, waited)
    is_near = timeout - waited < min(_AHEAD_SECONDS, timeout / 2)
    if is_near and now > monitor.wanted_at + _AHEAD_SECONDS:
        monitor.wanted_at = now
        monitor.messenger.ring()
    while order := monitor.take_order(now):
        order()
    if (verdict := monitor.verdicts.get(own.joins.get(thread))) and now >= verdict[1]:
        raise copy(verdict[0])


def tick_since(start: float, timeout: float) -> None:
    tick(time.monotonic() - start, timeout)


def note_timeout() -> None:
    """The program is being given a CollectiveTimeout."""
    if _monitor:
        _monitor.timed_out_at = time.monotonic()


def own_error(key: str, error: Error) -> Error | DeadlockError:
    """Return what this rank raises for a transport that `error` broke.

    A rank of a deadlock has its own verdict, whichever of them has been the first to leave.
    """
    verdict = _monitor.verdicts.get(key) if _monitor else None
    return copy(verdict[0]) if verdict else error


def time_out(
    seconds: float,
    late: Sequence[int] | None = None,
    last_call: Callable[[int], str] = lambda rank: "",
    *,
    transfers_of: object = None,
) -> CollectiveTimeout | None:
    """Ask the ranks, and return the error of this thread's collective or join, which is overdue.

    Or of the overdue transfers of a transport. Return None if there is nothing to tell.
    """
    if (monitor := _monitor) is None:
        return None
    thread, began = threading.get_ident(), time.monotonic()
    monitor.wanted_at = began
    monitor.messenger.ring()
    pulse = own.pulses.get(thread) or own.Pulse(0, began, 0.0, math.inf, "")
    while time.monotonic() < began + _AHEAD_SECONDS:
        if monitor.census.is_complete(began, _SILENCE_SECONDS):
            break
        time.sleep(_PAUSE_SECONDS)
        tick_since(pulse.at - pulse.waited, pulse.timeout)
    seen, facts = monitor.observe(in_detail=True)
    waits = list(zip(facts.waits, seen.owners, seen.threads, facts.lefts, strict=True))
    if transfers_of is None:
        overdue = [w for w, _, t, _ in waits if t == thread and w.kind not in (SEND, RECEIVE)][-1:]
    else:
        overdue = [
            w
            for w, o, _, left in waits
            if o is transfers_of and w.kind in (SEND, RECEIVE) and left <= 0
        ]
    # Before a first join is over, nobody can be asked.
    if not overdue or (
        late is None
        and overdue[0].kind == JOIN
        and len(monitor.census.paths) < len(overdue[0].peers)
    ):
        return None
    everyone = monitor.census.facts(began - _AHEAD_SECONDS) | {address(): facts}
    return error_of(everyone, address(), overdue, seconds, late, last_call)


class Joining(own.Join):
    """The time in which this thread waits for the members. Errors count in the parent's ranks."""

    def __init__(
        self, call: str, key: str, parent: str, members: Sequence[int], timeout: float
    ) -> None:
        super().__init__(call, key, parent, members)
        self._timeout = timeout

    def __enter__(self) -> Self:
        self._outer = own.joins.get(threading.get_ident())
        own.joins[threading.get_ident()] = self
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if isinstance(error, DistopsError) and (better := self._restate(error)):
                raise better from None
        finally:
            if _monitor:
                _monitor.verdicts.pop(self, None)
            own.joins.pop(threading.get_ident(), None)
            if self._outer:
                own.joins[threading.get_ident()] = self._outer

    def _restate(self, error: DistopsError) -> CollectiveTimeout | None:
        if _monitor and (verdict := _monitor.verdicts.get(self)):
            return verdict[0]
        if (
            isinstance(error, CollectiveTimeout)
            and error.held_up_by is None
            and error.ranks
            and self.key
        ):
            tick(self._timeout, self._timeout)
            return time_out(self._timeout, error.ranks, lambda rank: "has not joined")
        return None


def joining_group(key: str, parent: str, members: Sequence[int], timeout: float) -> Joining:
    shown = ", ".join(map(str, members[:_MOST_SHOWN])) + ", ..." * (len(members) > _MOST_SHOWN)
    return Joining(f"group([{shown}])", key, parent, members, timeout)


def joining_job(
    call: str, key: str, job: str, rank: int, size: int, members: Sequence[int], timeout: float
) -> Joining:
    """For a join with no parent. `job` is equal on the processes that share this numbering."""
    own.jobs[job] = rank, size
    return Joining(call, key, job, members, timeout)


def follow_join(thread: threading.Thread, timeout: float) -> bool:
    """Wait for a thread that joins, as if this one did. Return whether it has ended in time."""
    start, me = time.monotonic(), threading.get_ident()
    try:
        while thread.is_alive() and time.monotonic() < start + timeout:
            if join := own.joins.get(thread.ident or 0):
                own.joins[me] = join
            tick_since(start, timeout)
            thread.join(_FOLLOW_SECONDS)
    finally:
        own.joins.pop(me, None)
    return not thread.is_alive()


def note_all_have_come() -> None:
    """From here on this thread's join waits for nobody's program."""
    if join := own.joins.get(threading.get_ident()):
        join.key = None


def _after_fork() -> None:
    global _monitor, _starting
    if _monitor:
        _monitor.close_in_child()
    _monitor, _starting = None, threading.Lock()
    for table in (own.pulses, own.joins, own.bounded, own.jobs):
        table.clear()


os.register_at_fork(after_in_child=_after_fork)
