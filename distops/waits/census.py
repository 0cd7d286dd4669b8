"""Asking a job's processes for their facts, and keeping their answers."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from distops.waits.facts import Facts, Link
from distops.waits.messenger import Messenger, label

QUESTION, ANSWER = "question", "answer"
HELD_SECONDS = 4.0  # for which a process that is not waiting keeps a question, to answer once it is

Circles = Mapping[str, Sequence[str]]  # the addresses that have joined something together


class Question(NamedTuple):
    asked_at: float  # by the asker's clock
    at_once: bool  # also if it is not waiting
    in_detail: bool
    circles: list[str]  # those that the asker knows
    leader: tuple[float, int] | None  # one that looks for deadlocks: its wait so far, and its rank
    pace: float  # the seconds until it asks again


class Heard(NamedTuple):
    """A process's latest facts.

    Their state has held from `since` on, and each link too, unless it has `changed` later. After
    `polled_after` every thread that waits has looked again.
    """

    facts: Facts
    asked_at: float
    since: float
    polled_after: float
    mark: tuple[float, dict[int, int]]  # when an earlier answer was asked for, and its polls
    changed: dict[Link, float]


class Census:
    """One thread uses it. Others may `meet`, and read."""

    def __init__(self, messenger: Messenger) -> None:
        self.paths: dict[str, list[str]] = {}
        self.heard: dict[str, Heard] = {}
        self.gone: set[str] = set()
        self.circles: dict[str, Sequence[str]] = {}  # this process's own
        self._messenger = messenger
        self._known: set[str] = set()  # of the circles
        self._unanswered: dict[str, float] = {}
        self._pressed: dict[str, float] = {}  # since when each has owed an answer at once
        self._latest: Question | None = None

    def meet(self, addresses: Sequence[str]) -> None:
        name = label(" ".join(sorted(addresses)))
        self.circles[name] = list(addresses)
        self._known.add(name)
        self.paths |= {address: [address] for address in addresses}

    def ask(
        self,
        *,
        at_once: bool,
        in_detail: bool,
        leader: tuple[float, int] | None = None,
        pace: float = 0.0,
    ) -> None:
        self._latest = Question(time.monotonic(), at_once, in_detail, [], leader, pace)
        self._put(self._latest, list(self.paths))

    def _put(self, question: Question, addresses: Iterable[str]) -> None:
        now, question = time.monotonic(), question._replace(circles=list(self._known))
        for address in addresses:
            is_held = now < self._unanswered.get(address, -math.inf) + HELD_SECONDS
            if address in self.gone or (is_held and not question.at_once):
                continue
            if question.at_once:
                self._pressed.setdefault(address, now)
            else:
                self._unanswered[address] = now
            if not self._messenger.send(self.paths[address], (QUESTION, tuple(question))):
                self.gone.add(address)
                self.heard.pop(address, None)

    def answer(self, back: Sequence[str], question: Question, facts: Any) -> None:
        """`facts` are encoded."""
        circles = {name: self.circles[name] for name in self.circles.keys() - question.circles}
        self._messenger.send(back, (ANSWER, question.asked_at, facts, circles))

    def take(self, back: list[str], asked_at: float, plain: Any, circles: Circles) -> None:
        address, facts = back[-1], Facts.decode(plain)
        self._unanswered.pop(address, None)
        self._pressed.pop(address, None)
        before, now = self.heard.get(address), time.monotonic()
        if before is None or facts.version > before.facts.version:
            asked_at = max(asked_at, before.asked_at) if before else asked_at
            self.heard[address] = Heard(
                facts, asked_at, now, -math.inf, (asked_at, facts.polls), {}
            )
        elif facts.version == before.facts.version and asked_at >= before.asked_at:
            self.heard[address] = _again(before, facts, asked_at, now)
        self._known |= circles.keys()
        members = {each for circle in circles.values() for each in circle}
        strangers = members - self.paths.keys()
        if facts.awaited:
            strangers.update(filter(self._is_behind_an_idler, members - strangers))
        for each in strangers:
            self.paths[each] = [each] if self._messenger.is_neighbour(each) else [*back, each]
        if self._latest:
            self._put(self._latest, strangers)

    def _is_behind_an_idler(self, address: str) -> bool:
        """Only a process that waits moves messages between hosts."""
        path = self.paths[address]
        relay = self.heard.get(path[-2]) if len(path) > 1 and address not in self.heard else None
        return relay is not None and not relay.facts.awaited

    def is_complete(self, since: float, patience: float) -> bool:
        """Tell whether each has answered a question asked `since`, or had `patience` seconds."""
        now = time.monotonic()
        return all(
            address in self.gone
            or ((heard := self.heard.get(address)) and heard.asked_at >= since)
            or now > self._pressed.get(address, math.inf) + patience
            for address in list(self.paths)
        )

    def facts(self, since: float) -> dict[str, Facts]:
        heard = self.heard.copy()
        return {address: each.facts for address, each in heard.items() if each.asked_at >= since}


def _again(before: Heard, facts: Facts, asked_at: float, now: float) -> Heard:
    heard = before._replace(facts=facts, asked_at=asked_at)
    if (facts.places, facts.waits) != (before.facts.places, before.facts.waits):
        changed = {link: now for link, _ in before.facts.links.items() ^ facts.links.items()}
        heard = heard._replace(changed=before.changed | changed)
    marked_at, polls = before.mark
    # Two, since the first may have begun before the mark.
    if all(looks >= polls.get(each, looks) + 2 for each, looks in facts.polls.items()):
        return heard._replace(polled_after=marked_at, mark=(asked_at, facts.polls))
    return heard._replace(mark=(asked_at, facts.polls)) if facts.polls.keys() - polls else heard
