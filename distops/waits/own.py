"""This process's facts, from its communicators and its threads."""

import math
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from distops import _core
from distops.waits.facts import (
    BOUNDED,
    COLLECTIVE,
    JOIN,
    RECEIVE,
    RUNNING,
    SEND,
    THREAD,
    TIMER,
    Facts,
    Frame,
    Message,
    Place,
    Wait,
    tag_text,
)

_FRESH_SECONDS = 0.25  # a thread that has not looked for so long is not waiting
_ANY_SOURCE, _ANY_TAG = -1, -(1 << 63)  # as the matcher has them
_THE_END = "the program's end"
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = {"distops", "torch", *sys.stdlib_module_names}
_BYSTANDERS = {"pytest_timeout", "tqdm"}  # common, and their threads and timers make no call
_TIMERS = {
    signal.ITIMER_REAL: signal.SIGALRM,
    signal.ITIMER_VIRTUAL: signal.SIGVTALRM,
    signal.ITIMER_PROF: signal.SIGPROF,
}


_Stack = list[tuple[Frame, bool]]  # each with whether it is a library's


class Pulse(NamedTuple):
    """A waiting thread's latest look."""

    looks: int
    at: float
    waited: float
    timeout: float
    site: str


class Join:
    """A call that makes a communicator of `members`, which are ranks of the one keyed `parent`."""

    def __init__(self, call: str, key: str, parent: str, members: Sequence[int]) -> None:
        self.call, self.parent, self.members = call, parent, members
        self.key: str | None = key  # equal on all members. None once they have all come.
        self.began = time.monotonic()


class LibraryThread(threading.Thread):
    """One that makes no call for the program, unless a communicator shows it at work."""


pulses: dict[int, Pulse] = {}  # these three are by thread
joins: dict[int, Join] = {}
bounded: set[int] = set()
jobs: dict[str, tuple[int, int]] = {}  # this process's rank and the size, for joins with no parent


def comm_number(key: str) -> int:
    return _core.digest(key.encode())


def has_other_threads() -> bool:
    """Tell whether the program has more than one, so that a rank could yet send to itself."""
    return sum(each.is_alive() and not _makes_no_calls(each) for each in threading.enumerate()) > 1


def longest_wait() -> float:
    now = time.monotonic()
    return max((p.waited for p in pulses.copy().values() if now < p.at + _FRESH_SECONDS), default=0)


class Observation:
    """`owners` holds each wait's transport or `Join`, and `threads` the thread that is in it."""

    def __init__(self, comms: Iterable[Any], monitor: int, *, in_detail: bool) -> None:
        self.owners: list[Any] = []
        self.threads: list[int] = []
        self._now, self._in_detail = time.monotonic(), in_detail
        self._stacks = _stacks() if in_detail else {}
        threads = _core.current_frames().keys() - {monitor}
        for ended in pulses.keys() - threads:
            pulses.pop(ended, None)
        self._fresh = {t: p for t, p in pulses.copy().items() if self._now < p.at + _FRESH_SECONDS}
        ours = {each.ident for each in threading.enumerate() if _makes_no_calls(each)}
        self._program = threads - ours
        self._facts = Facts(0, 0, {}, {}, [], [], "", 0, [], [], {})
        self._sent: list[Message] = []
        self._unexpected: list[Message] = []
        self._exits: dict[object, list[int]] = defaultdict(list)
        self._blocked: set[int] = set()
        self._at_work: set[int] = set()  # the threads that run a queue or a callback
        self._is_running = False
        self._ranks: dict[int, Sequence[int]] = {}

        seen = [(comm, facts) for comm in comms if (facts := _core.facts_of(comm, in_detail))]
        self._followed = {
            each.queue.runner for _, each in seen if each.queue.followers or each.queue.waiters
        }
        self._in_users_code = {each.queue.runner for _, each in seen if each.queue.runs_users_code}
        for transfers in filter(None, (each.transfers for _, each in seen)):
            self._in_users_code.update(transfers.calling_back)
            self._followed.update(transfers.calling_back if transfers.followers else ())
        parents = {comm_number(join.parent) for join in joins.copy().values()}
        for comm, facts in seen:
            self._see_communicator(comm, facts, parents)
        for key, (rank, size) in jobs.copy().items():
            self._facts.places[comm_number(key)] = Place(rank)
            self._ranks[comm_number(key)] = range(size)
        for thread, join in joins.copy().items():
            self._see_join(thread, join)

    def facts(self, rank: int, size: int) -> Facts:
        blocked = self._blocked & self._fresh.keys()
        facts = self._facts._replace(
            rank=rank,
            size=size,
            members={wait.comm: list(self._ranks[wait.comm]) for wait in self._facts.waits},
            exits=list(self._exits.values()),
            excuse=self._excuse(blocked),
            polls=self._facts.polls | {each: self._fresh[each].looks for each in blocked},
        )
        if not self._in_detail:
            return facts
        main = threading.main_thread().ident or 0
        threads = sorted(self._stacks.keys() & self._program - blocked, key=lambda it: it == main)
        stacks = [[frame for frame, _ in self._stacks[each]] for each in threads]
        facts = facts._replace(sent=self._sent, unexpected=self._unexpected, stacks=stacks)
        if main in blocked:
            return facts
        stack = self._stacks.get(main, [])
        is_at_work = any(file != threading.__file__ for (file, _, _), _ in stack[-1:])
        return facts._replace(line=_line(stack), is_at_work=is_at_work)

    def _excuse(self, blocked: set[int]) -> str:
        if self._is_running or self._at_work - blocked or not self._program & blocked:
            return RUNNING
        if not any(wait.is_awaited for wait in self._facts.waits):
            return RUNNING
        if bounded & blocked:
            return BOUNDED
        if self._program - blocked:
            return THREAD
        handlers = (signal.getsignal(sig) for it, sig in _TIMERS.items() if signal.getitimer(it)[0])
        return TIMER if any(callable(it) and not _is_a_bystanders(it) for it in handlers) else ""

    def _is_awaited(self, thread: int) -> bool:
        return thread in self._fresh and (thread in self._program or thread in self._followed)

    def _add(self, wait: Wait, owner: Any, thread: int, age: float, left: float) -> int:
        self._facts.waits.append(wait)
        self._facts.ages.append(age)
        self._facts.lefts.append(left)
        self.owners.append(owner)
        self.threads.append(thread)
        self._blocked.add(thread)
        return len(self.owners) - 1

    def _times(self, thread: int) -> tuple[str, float, float]:
        """Return the site, the age and the seconds left of a thread's wait."""
        if (pulse := self._fresh.get(thread)) is None:
            return "", 0.0, math.inf
        age = pulse.waited + self._now - pulse.at
        return _THE_END if pulse.site.startswith(_PACKAGE) else pulse.site, age, pulse.timeout - age

    def _see_communicator(self, comm: Any, facts: Any, parents: Collection[int]) -> None:
        number, queue, transfers = comm_number(facts.transport.key), facts.queue, facts.transfers
        place = Place(comm.rank, facts.calls, facts.call is not None)
        if facts.call or number in parents or (transfers and transfers.pending):
            self._ranks[number] = comm.world_ranks
        self._blocked.update(queue.followers, (thread for thread, _ in queue.waiters))
        self._at_work.update(filter(None, [queue.runner]))
        self._is_running |= not queue.runner and bool(
            queue.has_queued or queue.followers or queue.waiters
        )
        if facts.call and (thread := queue.runner) in self._fresh:
            site, age, left = self._times(thread)
            is_awaited = self._is_awaited(thread)
            wait = Wait(COLLECTIVE, facts.call, site, number, (), facts.calls - 1, is_awaited)
            at = self._add(wait, facts.transport, thread, age, left)
            for waiter in {waiter for _, waiter in queue.waiters}:
                self._exits[waiter].append(at)
            if thread in self._program or thread in self._in_users_code or queue.followers:
                self._exits[COLLECTIVE, at].append(at)
        elif facts.call:
            self._facts = self._facts._replace(inside=facts.call)
        if transfers:
            counts = map(dict, (transfers.sent, transfers.finished, transfers.arrived))
            place = Place(*place[:3], transfers.posted, *counts)
            self._see_transfers(comm, number, facts.transport, transfers)
        self._facts.places[number] = place

    def _see_transfers(self, comm: Any, number: int, transport: Any, transfers: Any) -> None:
        self._is_running |= transfers.has_work
        self._at_work.update(transfers.calling_back)
        self._blocked.update(transfers.followers)
        self._sent.extend(Message(number, *each) for each in transfers.latest_sent)
        self._unexpected.extend(Message(number, *each) for each in transfers.unexpected)
        if pending := transfers.pending:
            self._facts.polls[number] = transfers.looks
        for (
            call,
            sends,
            is_receipt,
            peer,
            tag,
            site,
            thread,
            waiter,
            calls_back,
            watched,
        ) in pending:
            peers = [peer]
            if peer == _ANY_SOURCE:
                peers = sorted(set(range(comm.size)) - set(transfers.gone))
            here, age, _ = self._times(thread)
            src = "ANY_SOURCE" if peer == _ANY_SOURCE else peer
            shown = "ANY_TAG" if tag == _ANY_TAG else tag_text(tag)
            where = f"{'dst' if sends or is_receipt else 'src'}={src}"
            wait = Wait(
                SEND if sends else RECEIVE,
                f"{call or 'a GPU transfer'}({where}{f', tag={shown}' * (call != 'Ibarrier')})",
                site or here,
                number,
                peers,
                None if tag == _ANY_TAG or is_receipt else tag,
                self._is_awaited(thread),
                here if site and site != here else "",
                is_receipt,
            )
            left = comm.timeout - watched if watched >= 0 else math.inf
            at = self._add(wait, transport, thread, age if watched < 0 else watched, left)
            if thread:
                self._exits[waiter].append(at)
            if calls_back:
                self._exits[at, "callback"].append(at)

    def _see_join(self, thread: int, join: Join) -> None:
        if (parent := comm_number(join.parent)) not in self._ranks:
            return
        site, _, left = self._times(thread)
        number = None if join.key is None else comm_number(join.key)
        wait = Wait(
            JOIN, join.call, site, parent, list(join.members), number, self._is_awaited(thread)
        )
        at = self._add(wait, join, thread, self._now - join.began, left)
        self._exits[JOIN, at].append(at)
        if thread not in self._fresh:
            self._facts = self._facts._replace(inside=join.call)


def _makes_no_calls(thread: threading.Thread) -> bool:
    work = thread.function if isinstance(thread, threading.Timer) else type(thread)
    return isinstance(thread, LibraryThread) or _is_a_bystanders(work)


def _is_a_bystanders(code: object) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _BYSTANDERS


def _stacks() -> dict[int, _Stack]:
    """No frame is kept, since that would keep the program's objects, and then free them here."""
    return {
        thread: [
            ((each.f_code.co_filename, line or 0, each.f_code.co_name), _is_a_librarys(each))
            for each, line in _walk(frame)
        ][::-1]
        for thread, frame in _core.current_frames().items()
    }


def _walk(frame: FrameType | None) -> Iterator[tuple[FrameType, int | None]]:
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back


def _is_a_librarys(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def _line(stack: _Stack) -> str:
    frames = [frame for frame, is_a_librarys in stack if not is_a_librarys]
    return f"{frames[-1][0]}:{frames[-1][1]}" if frames else _THE_END
