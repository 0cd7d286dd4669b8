"""The launchers of one job, as each of them sees the others."""

import select
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from distops.launcher.node_link import Gone, Link

_HURRIED_SECONDS = 1.0  # for the others to answer after a second Ctrl-C
_LOOK_SECONDS = 0.1  # between looks for one


class _Vote(NamedTuple):
    value: object


class Nodes:
    """Votes divide the messages into stages, so that no attempt hears those of another."""

    def __init__(self, address: str, node: int, count: int, is_hurried: Callable[[], bool]) -> None:
        self._is_hurried = is_hurried
        self.link = Link(address, node, count)
        self.own, self.count = node, count
        self.lost: set[int] = set()
        self._votes: dict[int, Any] = {}
        self._early: list[tuple[int, object]] = []  # of the next stage

    def news(self) -> list[tuple[int, object]]:
        """Return the messages of this stage that have come, each with its node."""
        news, messages, self._early = [], self._early + self.link.take(), []
        for node, message in messages:
            if node in self._votes:
                self._early.append((node, message))
            elif isinstance(message, _Vote):
                self._votes[node] = message.value
            elif node not in self.lost:
                news.append((node, message))
                if isinstance(message, Gone):
                    self.lost.add(node)
        return news

    def patience(self, seconds: float) -> float:
        """Return how long to wait for launchers that usually get `seconds`."""
        return min(seconds, _HURRIED_SECONDS) if self._is_hurried() else seconds

    def vote(
        self, value: object, seconds: float, meanwhile: Callable[[], object] = list
    ) -> dict[int, Any]:
        """End the stage, and return each node's value. One that takes longer is lost."""
        self.link.post(_Vote(value))
        self._votes[self.own], start = value, time.monotonic()
        self.news()
        while absent := set(range(self.count)) - self.lost - self._votes.keys():
            meanwhile()
            has_news = select.select([self.link.descriptor], [], [], _LOOK_SECONDS)[0]
            if not has_news and time.monotonic() > start + self.patience(seconds):
                self.lost |= absent
            self.news()
        votes, self._votes = self._votes, {}
        return dict(sorted(votes.items()))
