"""How the ranks that are left after a loss agree on who they are, with control messages.

They hold rounds. In each, all report to the first member that is not gone, which decides once every
other has reported or is gone. If it goes too, the next takes over, and first asks the others: one
that has heard a decision answers with that, even if its program has gone on. What a rank says after
the news of its death is not heard, so no decision comes late.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from distops._core import Presence
from distops.errors import PeerLostError
from distops.transport import failures
from distops.transport.contract import LeftAmong
from distops.transport.family import Family
from distops.transport.hosts.monitor import Monitor
from distops.waits import watch


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=_Closable)
Form = Callable[[str, Sequence[int], LeftAmong], T]
Reports = dict[int, bool]  # each member that is present, and whether it has joined

_NEWS_SECONDS = 0.5  # the loss may have been seen sooner on another communicator


def regroup(
    monitor: Monitor, form: Form[T], family: Family, is_busy: Callable[[], bool]
) -> tuple[T, list[int]]:
    """Return what `form(key, members, left_among)` made, and the members."""
    rounds = _Rounds(monitor)
    members = rounds.staying(range(monitor.size))
    with watch.Joining(
        "shrink", f"{monitor.owner}/survivors", monitor.owner, members, monitor.timeout
    ):
        _await_loss(monitor, rounds)
        joined = None
        try:
            # No sooner, or a call that finds no loss would take the reports of a later one.
            monitor.control.listen(monitor.rounds_key, rounds.read)
            reports = family.gather(is_busy, partial(rounds.hold, list(range(monitor.size)), False))
            while True:
                members, joined = sorted(reports), None
                with suppress(PeerLostError):
                    joined = form(f"{monitor.rounds_key}#{rounds.number}", members, rounds.gone)
                reports = rounds.hold(members, joined is not None)
                if joined is not None and reports == dict.fromkeys(members, True):
                    monitor.says_goodbye = False  # those who lag would take it for a loss
                    survivors = [monitor.members[rank] for rank in members]
                    monitor.control.part(monitor.rounds_key, survivors, rounds.read)
                    return joined, members
                if joined is not None:
                    joined.close()
        except BaseException:
            if joined is not None:
                joined.close()
            monitor.close()  # or the others would wait for this rank's next report
            raise


def _await_loss(monitor: Monitor, rounds: "_Rounds") -> None:
    start = time.monotonic()
    while monitor.failure is None:
        if gone := rounds.gone(range(monitor.size)):
            monitor.fail(
                failures.lost({rank: monitor.presence(rank) or Presence.DEAD for rank in gone})
            )
        elif (waited := time.monotonic() - start) > _NEWS_SECONDS:
            raise failures.none_lost()
        else:
            monitor.control.pause(waited)


class _Rounds:
    def __init__(self, monitor: Monitor) -> None:
        self.number = 0
        self._monitor, self._key = monitor, monitor.rounds_key
        self._reports: defaultdict[int, Reports] = defaultdict(dict)
        self._decisions: dict[int, Reports] = {}

    def gone(self, ranks: Iterable[int]) -> list[int]:
        ends = Presence.CLOSED, Presence.DEAD
        return [rank for rank in ranks if self._monitor.presence(rank) in ends]

    def staying(self, ranks: Sequence[int]) -> list[int]:
        return sorted(set(ranks).difference(self.gone(ranks)))

    def hold(
        self, members: list[int], has_joined: bool, meanwhile: Callable[[], None] = lambda: None
    ) -> Reports:
        self.number = number = self.number + 1
        monitor, reports = self._monitor, self._reports[number]
        reports[monitor.rank], first, start = has_joined, None, time.monotonic()
        while True:
            staying = self.staying(members)  # asked first: a decision comes before its maker's end
            if number in self._decisions:
                return self._decisions[number]
            silent = [rank for rank in staying if rank not in reports]
            if staying[0] != first:
                first = staying[0]
                self._tell(silent if first == monitor.rank else [first], "here", number, has_joined)
                monitor.watch(staying if first == monitor.rank else [first])
            if first == monitor.rank and not silent:
                decision = self._decisions.setdefault(number, {r: reports[r] for r in staying})
                self._tell(staying[1:], "decided", number, decision)
                return decision
            if (waited := time.monotonic() - start) > monitor.timeout:
                raise failures.timed_out(
                    silent if first == monitor.rank else [first], monitor.timeout
                )
            meanwhile()
            watch.tick(waited, monitor.timeout)
            monitor.control.pause(waited)

    def read(self, sender: int, kind: str, content: Any) -> None:
        if kind == "silent":
            return
        rank, (number, said) = self._monitor.members.index(sender), content
        if self._monitor.presence(rank) is Presence.DEAD:
            return
        if kind == "decided":
            if self._decisions.setdefault(number, said) is said:  # others may wait for this rank's
                self._tell(self._reports[number].keys() - {self._monitor.rank}, kind, *content)
        elif number in self._decisions:
            self._tell([rank], "decided", number, self._decisions[number])
        else:
            self._reports[number][rank] = said

    def _tell(self, ranks: Iterable[int], kind: str, *content: Any) -> None:
        members = self._monitor.members
        self._monitor.control.send([members[rank] for rank in ranks], self._key, kind, content)
